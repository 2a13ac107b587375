"""Rows that say which answers are good: a pair to choose between, or one answer with a rating."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from nibbletune.data.chat import shared_start
from nibbletune.data.columns import RATINGS, Columns, NoSuchColumns, Shape, key_of
from nibbletune.data.fields import fields_of, structure_of, text_of
from nibbletune.data.messages import is_list_of_messages
from nibbletune.data.ratings import BadAnswer, is_good
from nibbletune.data.records import Bundle, Conversation, Exchange, Record, Records, Skipped, Text
from nibbletune.errors import NibbletuneError, muted

_PROMPTS = ("prompt", "instruction", "question", "query", "input", "messages", "conversations")
_OTHER_PROMPTS = ("conversation", "prompts", "instructions", "questions", "inputs", "problem")
_ANSWERS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_TURNS_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*"(role|from)"\s*:""", re.IGNORECASE)
_ROWS_TRIED, _BY_CHANCE = 500, 24  # the latter in characters
_NAMING = "Name other columns with --prompt-column, --chosen-column and --rejected-column."


def pair_columns(
    given: Columns, named: Sequence[str | None] = (None, None), known: Sequence[str | None] = ()
) -> Columns:
    """`named` are the user's names for the two answers, and `known` those that a run had."""
    asked = given.prompt or given.messages
    usual: list[Shape] = [*((name,) for name in (*_PROMPTS, *_OTHER_PROMPTS)), ()]
    answers = [
        tuple(
            key_of(own or name or last)
            for own, name, last in zip(named, pair, _ANSWERS[0], strict=True)
        )
        for pair in filter(any, (known, *_ANSWERS))
    ]
    prompts = [(key_of(asked),)] if asked else usual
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
            records = _texts(row, keys)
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
        whole = [turns for turns in answers if self._role(turns[0]) != "assistant"]
        prompt = self._prompt(row, asked, keys[0]) if asked else []
        if whole:
            system = [turn for turn in prompt[:1] if self._role(turn) == "system"]
            system *= self._role(whole[0][0]) != "system"
            prompt = system + self._unanswered(whole[0])
            answers = [system + turns if turns in whole else prompt + turns for turns in answers]
            shared = shared_start(answers[0][:-1], answers[1][:-1])
        elif prompt := self._unanswered(prompt):
            answers, shared = [prompt + turns for turns in answers], len(prompt)
        elif asked:
            return [Skipped("empty prompt")]
        else:
            raise _no_prompt()
        return [self._conversation(row, turns, shared) for turns in answers]

    def _role(self, turn: Any) -> str:
        return str(self._turns.messages([turn])[0]["role"])

    def _unanswered(self, turns: list[Any]) -> list[Any]:
        while turns and self._role(turns[-1]) == "assistant":
            turns = turns[:-1]
        return turns

    def _prompt(self, row: dict[str, Any], asked: str, answered: str) -> list[Any]:
        if _has_turns(row[asked]):
            return _as_turns(row[asked], asked)
        record = self._exchange(row | {answered: "any answer"}, asked, answered)
        if isinstance(record, Exchange):
            return [{"role": "user", "content": record.prompt}]
        return record.messages[:-1] if isinstance(record, Conversation) else []


def _has_turns(value: object) -> bool:
    as_text = isinstance(value, str) and _TURNS_AS_TEXT.match(value)
    return bool(as_text) or isinstance(value, dict) or is_list_of_messages(value)


def _as_turns(value: Any, name: str) -> list[Any]:
    if _has_turns(value):
        turns = structure_of(value, name) if isinstance(value, str) else value
        return [turns] if isinstance(turns, dict) else list(turns)
    return [{"role": "assistant", "content": value}] if text_of(value, name).strip() else []


def _texts(row: dict[str, Any], keys: Shape) -> list[Record]:
    """The prompt is the whole words that both begin with."""
    texts = [text_of(row[key], key) for key in keys]
    if empty := [key for key, text in zip(keys, texts, strict=True) if not text.strip()]:
        return [Skipped(f"empty {empty[0]}")]
    first, second = (f"{text} " for text in texts)
    shared = first[: shared_start(first, second)]
    # Some scripts have no spaces.
    words = re.match(r".*(\S(?=\s)|[\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef])", shared, re.DOTALL)
    others = (value for key, value in row.items() if key not in keys and isinstance(value, str))
    # Answers often begin alike by chance, and then the prompt is in a column of another name.
    if not words or any(" " in other and len(other) > words.end() < _BY_CHANCE for other in others):
        raise _no_prompt()
    return [Text(text, words.end()) for text in texts]


def _no_prompt() -> NibbletuneError:
    return NibbletuneError(
        f"the answers have no prompt, and too little in common at their start. {_NAMING}"
    )


def rated_columns(given: Columns, named: str | None, known: str | None) -> Columns:
    names = [named] if named else filter(None, [known, *RATINGS])
    return replace(given, also=tuple(map(key_of, names)))


class RatedAnswers(Records):
    """Each is a Bundle of one answer, and whether it is "good"."""

    def _record(self, row: dict[str, Any], shape: Shape) -> Record:
        if len(shape) == 2 and _has_turns(row[shape[0]]):
            row = row | {key: _as_turns(row[key], key) for key in shape}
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


def holds_thumbs_down(rated: Records) -> bool:
    with suppress(NibbletuneError), muted():
        records = (record for _, record in islice(rated, _ROWS_TRIED))
        return False in {each.extras["good"] for each in records if isinstance(each, Bundle)}
    return False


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
