"""A job's data sets, for looking into before they are turned into examples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from nibbletune.data.columns import Columns, NoSuchColumns
from nibbletune.data.records import Fields, Records
from nibbletune.data.sources import name_of
from nibbletune.errors import muted, some_of

_ROWS_SAMPLED = 500


@dataclass(frozen=True)
class DataSets:
    data: list[Any]
    columns: Columns  # as the user named them
    encoding: str | None = None
    legacy: bool = False
    held_out: bool = False

    @property
    def name(self) -> str:
        return some_of(map(name_of, self.data))

    def records(self, columns: Columns) -> list[Records]:
        return [
            Records(
                each, columns, held_out=self.held_out, encoding=self.encoding, legacy=self.legacy
            )
            for each in self.data
        ]

    def first(self, columns: Columns, kind: Callable[..., Records] = Records) -> Records:
        """Of the first data set."""
        options = {"held_out": self.held_out, "legacy": self.legacy}
        return kind(self.data[0], columns, encoding=self.encoding, **options)

    def fields(self, columns: Columns) -> Iterator[tuple[str, Fields]]:
        """Every row, with its place."""
        for place, record in (entry for each in self.records(columns) for entry in each):
            assert isinstance(record, Fields)
            yield place, record

    def sample(self, columns: Columns, count: int = _ROWS_SAMPLED) -> list[Any] | None:
        """The first records, or None if the data lacks those columns."""
        try:
            with muted():
                return [record for _, record in islice(self.records(columns)[0], count)]
        except NoSuchColumns:
            return None
