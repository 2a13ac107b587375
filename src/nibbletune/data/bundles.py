"""A Bundle's records as one example, whose parts run through the model side by side."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nibbletune.data.records import Bundle, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.formats.prompting import Prompting


class BundleEncoder(RowEncoder):
    def __init__(self, inner: RowEncoder, *, answered: bool = True) -> None:
        """With `answered`, each part must have tokens to train on."""
        self._inner, self._answered = inner, answered

    def draft(self, record: Record) -> list[Draft]:
        """One for each record, and a last one that holds the extras."""
        assert isinstance(record, Bundle)
        drafts = list(map(self._inner.draft, record.records))
        if any(len(each) != 1 for each in drafts):
            raise Skip("the chat template cannot lay out the answer's turns as one text")
        return [*(each[0] for each in drafts), Draft("", extras=record.extras)]

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        encoded = self._inner.encode([[draft] for row in rows for draft in row[:-1]])
        for *drafts, last in rows:
            parts = [part for _ in drafts for part in next(encoded)]
            yield [self._joined(parts, last.extras or {})] if len(parts) == len(drafts) else []

    def note_about(self, record: Record) -> str | None:
        assert isinstance(record, Bundle)
        return self._inner.note_about(record.records[0])

    def describe(self, rest: Iterable[Record]) -> list[str]:
        return self._inner.describe(rest)

    def used(self) -> Prompting:
        return self._inner.used()

    def _joined(self, parts: list[Encoded], extras: Mapping[str, Any]) -> Encoded:
        is_cut = any(part.truncated for part in parts)
        unanswered = self._answered and not all(part.example().supervised.any() for part in parts)
        if unanswered or len({tuple(part.tokens) for part in parts}) < len(parts):
            return Encoded([], [], None, is_cut)
        tokens, trained = list[int](), list[tuple[int, int]]()
        for part in parts:
            at, tokens = len(tokens), tokens + part.tokens
            trained += [(at + max(a, 1), min(at + z, len(tokens))) for a, z in part.trained]
        lengths = {"parts": [len(part.tokens) for part in parts]}
        return Encoded(
            tokens, trained, None, is_cut, {**(parts[0].extras or {}), **extras, **lengths}
        )
