"""Rows whose answer is marked as good or bad. Supervised training must not learn a bad one."""

import re
from typing import Any

from nibbletune.data.columns import RATINGS, Shape
from nibbletune.errors import NibbletuneError

_BAD = {"false", "f", "no", "n", "0", "-1", "bad", "rejected", "undesirable", "incorrect", "wrong"}
_GOOD = {"true", "t", "yes", "y", "1", "good", "chosen", "accepted", "desirable", "correct"}
_GOOD |= {"right"}
# These count only where the user has asked for ratings, since they could also be classes.
_THUMBS = {"up": True, "positive": True, "like": True, "+1": True, "👍": True}
_THUMBS |= {"down": False, "negative": False, "dislike": False, "👎": False}


def is_good(value: object, name: str) -> bool:
    word = re.sub("^thumbs?[ _-]?", "", _word(value))
    if word not in {*_GOOD, *_BAD, *_THUMBS}:
        raise NibbletuneError(f"'{name}' must be true or false, not {str(value)[:40]}.")
    return _THUMBS.get(word, word in _GOOD)


def _word(value: object) -> str:
    return str(value).strip().lower().removesuffix(".0")


class BadAnswer(NibbletuneError):
    """The data is sound, and meant for KTO."""


class Ratings:
    """A column with other values too, such as the classes 0 to 9, rates nothing."""

    def __init__(self) -> None:
        self._first_bad: dict[str, tuple[str, str]] = {}
        self._other_columns: set[str] = set()

    def see(self, place: str, row: dict[str, Any], used: Shape) -> None:
        for key in RATINGS:
            if row.get(key) is None or key in used:
                continue
            value = _word(row[key])
            if value == "false":
                raise _marked_as_bad(key, place, value)
            if value in _BAD:
                self._first_bad.setdefault(key, (place, value))
            elif value and value not in _GOOD:
                self._other_columns.add(key)

    def require_no_bad_answer(self) -> None:
        for key, (place, value) in self._first_bad.items():
            if key not in self._other_columns:
                raise _marked_as_bad(key, place, value)


def _marked_as_bad(key: str, place: str, value: str) -> NibbletuneError:
    return BadAnswer(
        f"{place}: '{key}' is {value}, which marks a bad answer, and it would be taught like a "
        "good one. To learn from both, use --objective kto. Otherwise remove such rows, or rename "
        "the column if it means something else."
    )
