"""Reading a data file into records."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibbletune.errors import NibbletuneError, some_of

_ROLES = ("system", "user", "assistant")
_TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]


@dataclass(frozen=True)
class Exchange:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Stream:
    """A whole text file, to be cut into windows."""

    text: str


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str


Record = Conversation | Exchange | Text | Stream | Labelled


@dataclass(frozen=True)
class Columns:
    """Names for columns that are not called prompt, completion and text."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    label: str | None = None  # set whenever rows are to be classified

    def __post_init__(self) -> None:
        if (self.text or self.label) and (self.prompt or self.completion):
            raise NibbletuneError("Name either text and label, or prompt and completion columns.")


def read_records(path: Path, columns: Columns) -> Iterator[tuple[str, Record]]:
    """Each record with its place in the file, for messages."""
    if not path.is_file():
        raise NibbletuneError(f"There is no data file at {path}.")
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl", ".ndjson"):
        raise NibbletuneError(f"Cannot read {path}: a data file ends in .jsonl or .txt.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix == ".txt":
                yield str(path), Stream(file.read())
                return
            for number, line in enumerate(file, start=1):
                if line.strip():
                    place = f"{path}, line {number}"
                    yield place, _parse_line(line, columns, place)
    except UnicodeDecodeError as error:
        raise NibbletuneError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None


def _parse_line(line: str, columns: Columns, place: str) -> Record:
    try:
        # Numbers stay as they were written: 1.50 is not 1.5 to a language model.
        return _record(json.loads(line.strip(), parse_int=str, parse_float=str), columns)
    except json.JSONDecodeError as error:
        raise NibbletuneError(
            f"{place} is not valid JSON ({error.msg}: column {error.colno}). "
            "Each line must be one whole JSON object."
        ) from None
    except NibbletuneError as error:
        raise NibbletuneError(f"{place}: {error}") from None


def _record(value: object, columns: Columns) -> Record:
    row = _fields(value, "the row")
    if columns.label:
        key = columns.label.strip().lower()
        label = json.dumps(row[key]) if isinstance(row.get(key), bool) else _text(row, key)
        return Labelled(_text(row, columns.text or "text"), label.strip())
    if row.get("system"):
        raise NibbletuneError("a 'system' column is not read. Make it the first of 'messages'.")
    named = columns != Columns()
    if not named and row.get("messages") is not None:
        return Conversation(_messages(row))
    if not columns.text and (
        named or any(row.get(key) is not None for key in ("prompt", "completion"))
    ):
        return Exchange(
            _text(row, columns.prompt or "prompt"), _text(row, columns.completion or "completion")
        )
    if named or "text" in row:
        return Text(_text(row, columns.text or "text"))
    raise NibbletuneError(
        f"expected 'messages', 'prompt' and 'completion', or 'text', but found: {some_of(row)}. "
        "Name other columns with --prompt-column and --completion-column, or --text-column."
    )


def _fields(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise NibbletuneError(f"{what} must be a JSON object.")
    fields = {key.strip().lower(): field for key, field in value.items()}
    if len(fields) < len(value):
        raise NibbletuneError(f"{what} has names that differ only in case: {some_of(value)}.")
    return fields


def _text(fields: dict[str, Any], name: str) -> str:
    key = name.strip().lower()
    if key not in fields:
        raise NibbletuneError(f"'{name}' is missing; found: {some_of(fields)}.")
    text = fields[key]
    if not isinstance(text, str):
        raise NibbletuneError(f"'{name}' must be text, not {json.dumps(text)[:40]}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise NibbletuneError(f"'{name}' holds half of an escaped character pair.") from None
    return text


def _messages(row: dict[str, Any]) -> list[dict[str, str]]:
    if not isinstance(row["messages"], list):
        raise NibbletuneError("'messages' must be a list.")
    turns = [_fields(turn, "each message") for turn in row["messages"]]
    if any(fields.get(name) for fields in (row, *turns) for name in _TOOL_FIELDS):
        raise NibbletuneError("tools and function calls are not supported.")
    if any(
        turn.get("reasoning_content") or turn.get("weight", "1") not in ("1", "1.0", None)
        for turn in turns
    ):
        raise NibbletuneError("a message's 'weight' or 'reasoning_content' is not supported.")
    messages = [
        {"role": _text(turn, "role").strip().lower(), "content": _text(turn, "content")}
        for turn in turns
    ]
    for message in messages:
        if message["role"] not in _ROLES:
            raise NibbletuneError(f"the role '{message['role']}' is not one of {some_of(_ROLES)}.")
    return messages
