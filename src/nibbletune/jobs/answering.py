"""From rows that have been read to the same rows with their predictions."""

import time
from typing import Any, NamedTuple

from nibbletune.data.row_encoder import Draft, RowEncoder
from nibbletune.jobs.draw import Album
from nibbletune.progress import Bar
from nibbletune.tasks.task import Predictor


class Question(NamedTuple):
    row: dict[str, Any]  # as the file has it
    drafts: list[Draft]  # none if it is skipped


class Answering:
    def __init__(
        self,
        encoder: RowEncoder,
        predictor: Predictor,
        typical: dict[str, Any],
        bar: Bar,
        album: Album | None,
    ) -> None:
        self._encoder, self._predictor, self._bar = encoder, predictor, bar
        self._nothing, self.start = dict.fromkeys(typical), time.perf_counter()
        self._album = album
        self.tokens = self.truncated = self.cut = 0

    def rows(self, batch: list[Question]) -> list[dict[str, Any]]:
        asked = [place for place, question in enumerate(batch) if question.drafts]
        encoded = dict(
            zip(asked, self._encoder.encode([batch[p].drafts for p in asked]), strict=True)
        )
        asked = [place for place in asked if any(each.tokens for each in encoded[place])]
        self.truncated += sum(any(each.truncated for each in row) for row in encoded.values())
        rows = [question.row | self._nothing for question in batch]
        for found in self._predictor([[each.example() for each in encoded[p]] for p in asked]):
            rows[asked[found.row]] |= found.values
            if self._album:
                rows[asked[found.row]]["prediction"] = self._album.kept(found.values["prediction"])
            self.tokens, self.cut = self.tokens + found.tokens, self.cut + found.is_cut
            self._bar.advance(
                1, f"{self.tokens / (time.perf_counter() - self.start):,.0f} tokens/s"
            )
        if len(asked) < len(batch):
            self._bar.advance(len(batch) - len(asked))
        return rows
