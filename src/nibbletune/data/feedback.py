"""Rows that say which answers are good: a pair to choose between, or one answer with a rating."""

import re
from dataclasses import replace
from itertools import islice
from typing import Any

from nibbletune.data.chat import shared_start
from nibbletune.data.columns import RATINGS, Columns, NoSuchColumns, Shape, key_of
from nibbletune.data.fields import fields_of, list_of, text_of
from nibbletune.data.messages import is_list_of_messages
from nibbletune.data.ratings import BadAnswer, is_good
from nibbletune.data.records import Bundle, Conversation, Exchange, Record, Records, Skipped, Text
from nibbletune.errors import NibbletuneError, muted

_PROMPTS = ("prompt", "instruction", "question", "query", "input", "messages", "conversations")
_ANSWERS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_ROWS_TRIED = 500
_NAMING = "Name other columns with --prompt-column, --chosen-column and --rejected-column."


def pair_columns(given: Columns, chosen: str | None = None, rejected: str | None = None) -> Columns:
    if given.completion or given.text or given.label or given.pair:
        raise NibbletuneError(f"A pair has a prompt and two answers. {_NAMING}")
    named = given.prompt or given.messages
    prompts: list[Shape] = [(key_of(named),)] if named else [*((name,) for name in _PROMPTS), ()]
    answers = [(key_of(chosen or good), key_of(rejected or bad)) for good, bad in _ANSWERS]
    shapes = dict.fromkeys((*prompt, *pair) for pair in answers for prompt in prompts)
    return replace(given, fields=tuple(shapes), hint=_NAMING)


class Pairs(Records):
    """Each is a Bundle of the chosen answer and the rejected one, both with their prompt."""

    def _shape(self, row: dict[str, Any]) -> Shape:
        shapes = self._columns.shapes_in(row)
        asked = (shape for shape in shapes if len(shape) == 3 and row[shape[0]] is not None)
        return next(asked, None) or super()._shape(row)

    def _record(self, row: dict[str, Any], shape: Shape) -> Record:
        asked, keys = shape[0] if len(shape) == 3 else "", shape[-2:]
        if any(_has_turns(row[key]) for key in shape):
            records = self._conversations(row, asked, keys)
        elif asked:
            records = [self._exchange(row, asked, key) for key in keys]
        else:
            records = _texts([text_of(row[key], key) for key in keys], keys)
        if skipped := next((each for each in records if isinstance(each, Skipped)), None):
            return skipped
        return (
            Skipped("the answers are the same") if records[0] == records[1] else Bundle((*records,))
        )

    def _conversations(self, row: dict[str, Any], asked: str, keys: Shape) -> list[Record]:
        answers = [_as_turns(row[key], key) for key in keys]
        if empty := [key for key, turns in zip(keys, answers, strict=True) if not turns]:
            return [Skipped(f"empty {empty[0]}")]
        # Many data sets repeat the prompt in each answer.
        if self._turns.messages(answers[0][:1])[0]["role"] != "assistant":
            prompt = []
            shared = shared_start(answers[0][:-1], answers[1][:-1])
        elif not (prompt := self._prompt(row, asked, keys[0])):
            return [Skipped("empty prompt")]
        else:
            shared = len(prompt)
        return [self._conversation(row, prompt + turns, shared) for turns in answers]

    def _prompt(self, row: dict[str, Any], asked: str, answered: str) -> list[Any]:
        if not asked:
            raise _no_prompt()
        if _has_turns(row[asked]):
            return _as_turns(row[asked], asked)
        record = self._exchange(row | {answered: "any answer"}, asked, answered)
        if isinstance(record, Exchange):
            return [{"role": "user", "content": record.prompt}]
        return record.messages[:-1] if isinstance(record, Conversation) else []


def _has_turns(value: object) -> bool:
    return isinstance(value, dict) or is_list_of_messages(value)


def _as_turns(value: Any, name: str) -> list[Any]:
    if _has_turns(value):
        return [value] if isinstance(value, dict) else list_of(value, name)
    return [{"role": "assistant", "content": value}] if text_of(value, name).strip() else []


def _texts(texts: list[str], keys: Shape) -> list[Record]:
    """The prompt is the whole words that both begin with."""
    if empty := [key for key, text in zip(keys, texts, strict=True) if not text.strip()]:
        return [Skipped(f"empty {empty[0]}")]
    first, second = (f"{text} " for text in texts)
    shared = first[: shared_start(first, second)]
    words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
    if not (start := words.end() if words else len(shared.strip())):
        raise _no_prompt()
    return [Text(text, start) for text in texts]


def _no_prompt() -> NibbletuneError:
    return NibbletuneError(f"the answers have no prompt, and no beginning in common. {_NAMING}")


def rated_columns(given: Columns, label: str | None = None) -> Columns:
    return replace(given, also=(key_of(label),) if label else RATINGS)


class RatedAnswers(Records):
    """Each is a Bundle of one answer, and whether it is "good"."""

    def _record(self, row: dict[str, Any], shape: Shape) -> Record:
        names, record = self._columns.also, super()._record(row, shape)
        if isinstance(record, Text):
            raise NoSuchColumns("a rating is of an answer to a prompt, and this row is plain text.")
        if not (key := next((key for key in names if key in row), None)):
            raise NoSuchColumns(
                f"'{names[0]}' is missing, which says whether the answer is good. Name another "
                "column with --label-column."
            )
        if not text_of(self._take(row, key), key).strip():
            return Skipped(f"empty {key}")
        if isinstance(record, Conversation):  # the rating is of the last answer
            asked = [at for at, turn in enumerate(record.messages) if turn["role"] == "user"]
            for turn in record.messages[: max(asked, default=0)]:
                turn["weight"] = 0
        good = is_good(row[key], key)
        return record if isinstance(record, Skipped) else Bundle((record,), {"good": good})


def begins_well(records: Records) -> bool:
    """Whether the first rows have the columns that they look for, and are not all skipped."""
    try:
        with muted():
            return any(not isinstance(each, Skipped) for _, each in islice(records, _ROWS_TRIED))
    except NoSuchColumns:
        return False
    except NibbletuneError:  # reading them will report it
        return bool(records.used)


def holds_bad_answers(records: Records) -> bool:
    """Whether supervised training would refuse them for that."""
    try:
        with muted():
            for _ in records:
                if (
                    not isinstance(records.row, dict)
                    or not fields_of(records.row, "").keys() & RATINGS
                ):
                    return False
            records.ratings.require_no_bad_answer()
    except NibbletuneError as error:
        return isinstance(error, BadAnswer)
    return False
