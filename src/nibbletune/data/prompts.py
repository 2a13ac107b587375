"""Rows whose prompt the model is to answer itself, with all that a reward may want to know."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nibbletune.data.answers import is_in_a_thought
from nibbletune.data.columns import Columns, NoSuchColumns, Shape, key_of
from nibbletune.data.encoding import Encoder
from nibbletune.data.fields import list_of, text_of
from nibbletune.data.messages import is_list_of_messages
from nibbletune.data.questions import QuestionEncoder
from nibbletune.data.readers.json_values import with_real_numbers
from nibbletune.data.records import Bundle, Conversation, Exchange, Record, Records, Skipped
from nibbletune.data.row_encoder import Draft
from nibbletune.formats.prompting import Prompting

_ANSWERS = ("answer", "completion", "output", "response", "solution", "target", "ground_truth")
_TOKENS_OF_A_TAG = 12
_ANSWERS_TOO = ("label", "expected", "reference")


class Prompts(Records):
    """Each is a Bundle of the prompt, with the row's "answer", and "prompt" and "columns" in the
    form that TRL gives them to a reward."""

    def __init__(
        self,
        data: Any,
        columns: Columns,
        named: str | None,
        known: str | None,
        check: Callable[[str | None], None],
        **options: Any,
    ) -> None:
        """The answer's column is `named` by the user, or `known` from a run. `check` refuses an
        answer that a reward cannot use, with NoSuchColumns if there is none."""
        known, columns = known or columns.completion, replace(columns, completion=None)
        super().__init__(data, replace(columns, predicting=True), **options)
        names = [named] if named else filter(None, [known, *_ANSWERS, *_ANSWERS_TOO])
        self._answers, self._named, self._check = list(map(key_of, names)), named, check

    @property
    def unused(self) -> list[str]:
        return []  # a reward gets them all

    def _record(self, row: dict[str, Any], shape: Shape) -> Record:
        if isinstance(record := super()._record(row, shape), Skipped):
            return record
        prompt: Any = row[shape[0]]
        try:
            self._check(answer := self._answer(row, prompt))
        except NoSuchColumns:
            if row.keys() & self._answers:
                return Skipped("empty answer")
            raise
        if isinstance(record, Exchange):
            record = replace(record, continues=shape[0].startswith("prompt"))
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
        if self._named and self._answers[0] not in row:
            raise NoSuchColumns(f"'{self._named}' is missing, which --completion-column names.")
        key = next((key for key in self._answers if row.get(key) is not None), None)
        value = self._take(row, key) if key else prompt if is_list_of_messages(prompt) else None
        if is_list_of_messages(value) and _are_turns(turns := list_of(value, key or "messages")):
            last = self._turns.messages(turns[-1:])[0]
            value = last["content"] if last["role"] == "assistant" else None
        elif isinstance(value, dict | list):
            value = json.dumps(with_real_numbers(value), ensure_ascii=False, default=str)
        return text_of(value, key or "answer").strip() or None


class PromptEncoder(QuestionEncoder):
    """It settles the template, the separator and the system prompt as supervised rows would."""

    def __init__(self, tokenizer: Any, max_length: int, prompting: Prompting) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._answered = Encoder(tokenizer, max_length, prompting)

    def draft(self, record: Record) -> list[Draft]:
        if isinstance(record, Conversation):
            answer = {"role": "assistant", "content": "a"}
            self._answered.draft(replace(record, messages=[*record.messages, answer]))
        elif isinstance(record, Exchange):
            self._answered.draft(replace(record, completion="a"))
        (draft,) = super().draft(record)
        extras = dict(draft.extras or {})
        ending = self._tokenizer.decode(extras["tokens"][-_TOKENS_OF_A_TAG:])
        return [draft._replace(extras=extras | {"in_thought": is_in_a_thought(ending)})]

    def used(self) -> Prompting:
        return self._answered.used()


def _are_turns(values: list[Any]) -> bool:
    last = values[-1] if values else None
    return isinstance(last, dict) and bool({"role", "from"} & set(map(key_of, last)))
