"""A request's rows as examples, by the readers and encoders that `predict` has for a file's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from nibbletune.data.columns import Columns, NoSuchColumns, key_of
from nibbletune.data.examples import Example
from nibbletune.data.media.shelf import keeping_nothing
from nibbletune.data.records import Record, Skipped
from nibbletune.data.row_encoder import Skip
from nibbletune.data.sources import name_of
from nibbletune.errors import NibbletuneError
from nibbletune.models.sources import Source
from nibbletune.server.refusals import Refusal
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Task


class EncodedRow(NamedTuple):
    examples: list[Example]  # none if it is skipped
    fault: str | None  # why it is skipped, or what of it is lost


class Rows:
    def __init__(self, source: Source, task: Task) -> None:
        columns = Columns(predicting=True)
        self._reader = reader = Reader.of(source, columns, None, task, None, as_taught=True)
        self._encoder = task.question_encoder(reader.tokenizer, reader.max_length, reader.asking)
        self.tokenizer, self.blank = reader.tokenizer, dict.fromkeys(task.typical_prediction)

    def encode(self, rows: list[dict[str, Any]]) -> list[EncodedRow]:
        if taken := next((key for row in rows for key in row if key_of(key) in self.blank), None):
            raise Refusal(f"A row already has '{taken}'. Rename or remove it.", param="rows")
        data = _DataSet(rows)
        try:
            with keeping_nothing():
                return [self._row(place, record) for place, record in self._reader.records(data)]
        except NibbletuneError as error:
            message = str(error).removeprefix(f"{name_of(data)}, ")
            if isinstance(error, NoSuchColumns):  # its advice is about the command's flags
                message = message.rpartition(" Name ")[0] or message
            raise Refusal(message, param="rows") from None

    def _row(self, place: str, record: Record) -> EncodedRow:
        if isinstance(record, Skipped):
            return EncodedRow([], record.reason)
        try:
            (encoded,) = self._encoder.encode([self._encoder.draft(record)])
        except Skip as reason:
            return EncodedRow([], str(reason))
        except NibbletuneError as error:
            raise NibbletuneError(f"{place}: {error}") from None
        if not any(each.tokens for each in encoded):
            return EncodedRow([], "no tokens")
        too_long = f"longer than the {self._reader.max_length:,} tokens that the model reads"
        is_cut = any(each.truncated for each in encoded)
        return EncodedRow([each.example() for each in encoded], too_long if is_cut else None)


@dataclass(frozen=True)
class _DataSet:
    """What a reader needs of a `datasets` stream. A real one would give a column one type."""

    rows: list[dict[str, Any]]
    column_names = features = None
    may_name_files = False

    def with_format(self, kind: None) -> Self:
        return self

    def iter(self, batch_size: int) -> Iterator[dict[str, list[Any]]]:
        for row in self.rows:  # a batch without columns would hold no row
            yield {key: [value] for key, value in row.items()} or {"": [None]}
