"""Rows whose prompt the model is to answer itself, with all that a reward may want to know."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nibbletune.data.columns import Columns, NoSuchColumns, Shape, key_of
from nibbletune.data.fields import list_of, text_of
from nibbletune.data.messages import is_list_of_messages
from nibbletune.data.readers.json_values import with_real_numbers
from nibbletune.data.records import Bundle, Conversation, Record, Records, Skipped

_ANSWERS = ("answer", "completion", "output", "response", "solution", "target", "ground_truth")
_ANSWERS_TOO = ("label", "expected", "reference")


class Prompts(Records):
    """Each is a Bundle of the prompt, with the row's "answer", and "prompt" and "columns" in the
    form that TRL gives them to a reward."""

    def __init__(
        self,
        data: Any,
        columns: Columns,
        answer: str | None,
        check: Callable[[str | None], None],
        **options: Any,
    ) -> None:
        """`check` refuses an answer that a reward cannot use."""
        super().__init__(data, replace(columns, predicting=True), **options)
        self._answer_column, self._check = answer and key_of(answer), check

    @property
    def unused(self) -> list[str]:
        return []  # a reward gets them all

    def _record(self, row: dict[str, Any], shape: Shape) -> Record:
        if isinstance(record := super()._record(row, shape), Skipped):
            return record
        prompt: Any = row[shape[0]]
        self._check(answer := self._answer(row, prompt))
        if is_list_of_messages(prompt) and isinstance(record, Conversation):
            prompt = record.messages
        elif isinstance(record, Conversation):
            prompt = record.messages[-1]["content"]
        else:
            prompt = getattr(record, "prompt", prompt)
        written = with_real_numbers(dict(getattr(self.row, "written", self.row)))
        columns = json.loads(json.dumps(written, default=str))
        return Bundle((record,), {"prompt": prompt, "answer": answer, "columns": columns})

    def _answer(self, row: dict[str, Any], prompt: Any) -> str | None:
        if (named := self._answer_column) and named not in row:
            raise NoSuchColumns(f"'{named}' is missing, which --completion-column names.")
        keys = [named] if named else [*_ANSWERS, *_ANSWERS_TOO]
        key = next((key for key in keys if row.get(key) is not None), None)
        value = self._take(row, key) if key else prompt if is_list_of_messages(prompt) else None
        if is_list_of_messages(value) and _are_turns(turns := list_of(value, key or "messages")):
            last = self._turns.messages(turns[-1:])[0]
            value = last["content"] if last["role"] == "assistant" else None
        elif isinstance(value, dict | list):
            value = json.dumps(with_real_numbers(value), ensure_ascii=False, default=str)
        return text_of(value, key or "answer").strip() or None


def _are_turns(values: list[Any]) -> bool:
    last = values[-1] if values else None
    return isinstance(last, dict) and bool({"role", "from"} & set(map(key_of, last)))
