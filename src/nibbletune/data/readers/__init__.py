"""One module per kind of file. Each yields rows one at a time, with their place for messages."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from nibbletune.data.columns import Columns
from nibbletune.data.media import INLINE
from nibbletune.errors import NibbletuneError

RECORD_LIMIT = 1_000_000  # characters. Tokenizing takes over a hundred bytes for each.
MOST_WRITTEN_PER_CHARACTER = 13  # JSON writes an emoji as two escapes of six, and has syntax too

_JSON_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.")
_HOW_TO_DECODE = (
    "Name its encoding with --encoding (Excel's plain CSV is often cp1252), or save it as UTF-8."
)

Rows = Iterator[tuple[str, object]]


class Row(dict[str, Any]):
    """A row as it is read, which also knows how it was written, so that it can be copied."""

    def __init__(self, read: dict[str, Any], written: dict[str, Any]) -> None:
        super().__init__(read)
        self.written = written


class Cell(str):
    """The text that a sheet shows for a number, a date or a truth value."""

    value: Any


@dataclass(frozen=True)
class Reading:
    """What a reader needs to know, beside the file."""

    columns: Columns
    encoding: str | None = None
    legacy: bool = False  # as runs of the first layout read it
    on_folder: Callable[[Path], None] = lambda folder: None  # that the next rows' paths start from


def characters(value: object) -> int:
    """What counts towards the limit. An escape is one, also in JSON that is held as text."""
    if isinstance(value, dict | list):
        return sum(map(characters, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str) and INLINE.match(value):
        return 1
    if isinstance(value, str) and value.startswith(("[", "{")) and "\\" in value:
        too_long = len(value) > MOST_WRITTEN_PER_CHARACTER * RECORD_LIMIT
        return len(value if too_long else _JSON_ESCAPE.sub("?", value))
    return len(value) if isinstance(value, str) else 1


def too_large(place: str) -> NibbletuneError:
    return NibbletuneError(
        f"{place}: the record is over the limit of {RECORD_LIMIT:,} characters. "
        "Split it, or save a long document as .txt, which has no limit."
    )


def data_file(path: Path, encoding: str | None) -> AbstractContextManager[TextIO]:
    return text_file(path, encoding, _HOW_TO_DECODE)


def holds_nul(path: Path, encoding: str | None) -> NibbletuneError:
    return NibbletuneError(
        f"{path} is not {encoding or 'UTF-8'} text: it holds NUL bytes. {_HOW_TO_DECODE}"
    )


@contextmanager
def text_file(
    path: Path, encoding: str | None = None, fix: str = "Save the file as UTF-8."
) -> Iterator[TextIO]:
    name = encoding or "UTF-8"
    try:
        codec = "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
        opened = path.open(encoding=codec)
    except LookupError:
        raise NibbletuneError(
            f"'{name[:40]}' is not a text encoding. --encoding takes Python's names, such as "
            "cp1252, utf-16 or shift_jis."
        ) from None
    try:
        with opened as file:
            yield file
    except UnicodeError as error:
        where, reason = "", getattr(error, "reason", str(error))
        if "BOM" not in reason:
            with path.open(encoding=codec, errors="replace") as file:
                lines = (number for number, text in enumerate(file, start=1) if "\ufffd" in text)
                where = f", line {next(lines, 1)}"
        raise NibbletuneError(f"{path}{where} is not {name} text ({reason}). {fix}") from None
