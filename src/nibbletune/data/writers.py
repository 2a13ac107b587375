"""Writing rows to a file, in the format that the ending of its name asks for."""

import base64
import csv
import datetime
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

from nibbletune.errors import NibbletuneError

Rows = Iterable[dict[str, Any]]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?")
# XML cannot hold these, and a sheet spells them as _xHHHH_. So that spelling is escaped too.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MOST_IN_A_SHEET, _MOST_IN_A_CELL, _LARGEST_EXACT = 1_048_575, 32_767, 10**15
_ROWS_AT_ONCE = 1024


class Writer:
    """It must `see` every row before it writes the first, since a table's header comes first."""

    def __init__(self, path: Path) -> None:
        self._path, self._suffix = path, path.suffix.lower()
        formats: dict[str, Callable[[IO[bytes], Rows], None]] = {
            ".jsonl": self._jsonl,
            ".csv": self._delimited,
            ".tsv": self._delimited,
            ".xlsx": self._workbook,
            ".parquet": self._parquet,
        }
        if self._suffix not in formats:
            raise NibbletuneError(f"Cannot write {path}: --out ends in {', '.join(formats)}.")
        self.write = formats[self._suffix]
        self.columns: dict[str, Any] = {}  # for Parquet, each one's type; None if it has several
        self._rows = 0

    def see(self, rows: list[dict[str, Any]]) -> None:
        self._rows += len(rows)
        if self._suffix == ".xlsx" and self._rows > _MOST_IN_A_SHEET + 1:
            raise self._too_large(f"{_MOST_IN_A_SHEET:,} rows")
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name) for row in rows]
            if self._suffix == ".parquet":
                self.columns[name] = self._type_with(name, values)
            else:
                self.columns[name] = None
            if self._suffix == ".xlsx":
                self._require_room(name, max(len(_text(value)) for value in values))

    def _jsonl(self, file: IO[bytes], rows: Rows) -> None:
        for row in rows:
            file.write(_json(row).encode(errors="backslashreplace") + b"\n")

    def _delimited(self, file: IO[bytes], rows: Rows) -> None:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        table = csv.writer(text, delimiter="\t" if self._suffix == ".tsv" else ",")
        table.writerows(list(map(_never_a_formula, cells)) for cells in self._lines(rows))
        text.detach()

    def _workbook(self, file: IO[bytes], rows: Rows) -> None:
        import openpyxl
        from openpyxl.cell import WriteOnlyCell

        def cell(name: str, value: Any) -> Any:
            if value is None or value == "" or _is_native_to_a_sheet(value):
                return value if value != "" else None
            text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value))
            self._require_room(name, len(text))
            written = WriteOnlyCell(sheet, text)
            written.data_type = "s"  # whatever it begins with
            return written

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("predictions")
        try:
            for cells in self._lines(rows):
                sheet.append(list(map(cell, self.columns, cells)))
        finally:  # only saving closes the sheet and removes its temporary file
            book.save(file)

    def _parquet(self, file: IO[bytes], rows: Rows) -> None:
        import pyarrow
        from pyarrow import parquet

        schema = pyarrow.schema({name: kind or "string" for name, kind in self.columns.items()})
        mixed, rows = [name for name, kind in self.columns.items() if kind is None], iter(rows)
        with parquet.ParquetWriter(file, schema) as table:
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                for row in batch:
                    row |= {name: _text(row[name]) for name in mixed if row.get(name) is not None}
                table.write_table(pyarrow.Table.from_pylist(batch, schema))

    def _type_with(self, name: str, values: list[Any]) -> Any:
        import pyarrow

        if (before := self.columns.get(name, pyarrow.null())) is None:
            return None
        try:
            schemas = [pyarrow.schema({"": t}) for t in (before, pyarrow.array(values).type)]
            kind = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            return None
        return None if "struct<>" in str(kind) else kind  # Parquet has no empty object

    def _lines(self, rows: Rows) -> Iterator[list[Any]]:
        yield list(self.columns)
        yield from ([row.get(name) for name in self.columns] for row in rows)

    def _require_room(self, name: str, length: int) -> None:
        if length > _MOST_IN_A_CELL:
            raise self._too_large(
                f"{_MOST_IN_A_CELL:,} characters in a cell, and '{name}' has more"
            )

    def _too_large(self, limit: str) -> NibbletuneError:
        return NibbletuneError(
            f"Cannot write {self._path}: a sheet holds {limit}. Write .jsonl, .csv or .parquet."
        )


def _json(value: Any) -> str:
    return json.dumps(_without_nan(value), ensure_ascii=False, default=_plain)


def _plain(value: Any) -> str:
    """Bytes become a data: URL, which can be read again as an image or a sound."""
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    return str(value)


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: Any) -> str:
    """A cell names an image or a sound, and does not hold it."""
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        value = value.get("path") or value["bytes"]
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    if isinstance(value, dict | list | bool):
        return _json(value)
    return "" if _without_nan(value) is None else str(value)


def _never_a_formula(value: Any) -> str:
    """A spreadsheet takes what follows an apostrophe as text."""
    text = _text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _is_native_to_a_sheet(value: Any) -> bool:
    if isinstance(value, datetime.date | datetime.time):
        return not getattr(value, "tzinfo", None)
    if isinstance(value, int):
        return abs(value) < _LARGEST_EXACT
    return isinstance(value, float | Decimal) and math.isfinite(value)
