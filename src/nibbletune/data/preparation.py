"""One pass over a data set: its examples go into a store, and every row is accounted for."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from nibbletune.data.examples import Store, stored_form
from nibbletune.data.notes import Notes
from nibbletune.data.records import Records, Skipped
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.data.sources import Stream
from nibbletune.data.special_tokens import SpeltTokens
from nibbletune.errors import NibbletuneError, some_of
from nibbletune.progress import say

MOST_PLACES = 100_000  # of examples whose rows can be named later
_CHARACTERS_AT_ONCE = 1 << 17
_SECONDS_BETWEEN_LINES = 10
_SEVERAL = "an answer is an example of its own, so that it follows the prompt that asks for it"


class Tally:
    def __init__(self, name: str, max_length: int) -> None:
        self.name, self.max_length = name, max_length
        self.rows = self.examples = self.tokens = self.supervised = self.truncated = 0
        self.cut_answers, self.first_cut_answer = 0, ""
        self.places: list[str] = []  # of the first examples' rows
        self.vocabulary: set[int] = set()  # the tokens that occur
        self.used: list[str] = []
        self.unused: list[str] = []
        self.stopped_early = False
        self.notes, self.skipped = Notes(), Notes()
        self.description: list[str] = []  # the task's lines, such as a list of classes
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Of what training will see, so a file that is moved or saved again stays the same."""
        return self._hash.hexdigest()

    @property
    def highest_token(self) -> int:
        return max(self.vocabulary, default=0)

    def keep(self, rows: Iterable[tuple[str, list[Encoded]]], store: Store) -> None:
        kept = list[np.ndarray]()
        for place, examples in rows:
            before, is_cut = len(kept), any(example.truncated for example in examples)
            for tokens, trained, label, _, extras in examples:
                values = stored_form(tokens, trained, label, extras)
                marked = int((values[1 : 1 + len(tokens)] < 0).sum())
                if label is None and not extras:
                    targets = marked
                else:
                    targets = marked or ((extras or {}).get("targets", 1) if tokens else 0)
                if not targets:
                    continue
                self._hash.update(len(values).to_bytes(4) + values.tobytes())
                if extras and "columns" in extras:  # after the hash, which a move must not change
                    values = stored_form(tokens, trained, label, {**extras, "place": place})
                kept.append(values)
                self.tokens += len(tokens)
                self.supervised += targets
                self.vocabulary.update(tokens)
            if len(kept) == before:
                beyond = f"no answer within --max-length {self.max_length}"
                self.skipped.add(place, beyond if is_cut else "too short")
                continue
            self.truncated += is_cut
            if is_cut and any(map(self._has_cut_answer, examples)):
                self.cut_answers += 1
                self.first_cut_answer = self.first_cut_answer or place
            if len(self.places) < MOST_PLACES:
                self.places += [place] * (len(kept) - before)
            if len(kept) > before + 1:
                self.notes.add(place, _SEVERAL)
        self.examples += len(kept)
        store.extend(kept)

    def _has_cut_answer(self, example: Encoded) -> bool:
        extras = example.extras or {}
        parts = extras.get("parts", [len(example.tokens)])
        if not example.trained:  # an encoder-decoder's answer is a part of its own
            return len(parts) > 1 and "answer" in extras and parts[-1] >= self.max_length
        full = [
            (end - length, end)
            for length, end in zip(parts, accumulate(parts), strict=True)
            if length >= self.max_length
        ]
        # Plain text is trained on from its start, and has no answer.
        return example.truncated and any(
            start + 1 < first < end <= last
            for start, end in full
            for first, last in example.trained
        )

    def summary(self) -> str:
        read = f"{'the first ' * self.stopped_early}{self.rows:,} rows read"
        columns = f" ({', '.join(self.used)})" if self.used else ""
        made = f"{self.examples:,} examples, {self.tokens:,} tokens, {self.supervised:,} supervised"
        lost = f"{self.truncated:,} truncated, {self.skipped.total():,} skipped"
        lines = [f"{self.name}: {read}{columns}, {lost}; {made}"]
        if self.truncated:
            lines.append(
                f"{self.truncated:,} truncated at {self.max_length:,} tokens (see --max-length)"
            )
        lines += self.skipped.lines(self.name, "{count:,} skipped ({note})")
        lines += [*self.notes.lines(self.name), *self.description]
        if self.unused:
            lines.append(f"columns not used: {some_of(self.unused, 8)}")
        return "\n  ".join(lines)


def prepare(
    records: Records,
    encoder: RowEncoder,
    store: Store,
    *,
    tokenizer: Any,
    max_length: int,
    most_rows: int | None = None,
) -> Tally:
    tally = Tally(records.name, max_length)
    tally.notes, last_line = records.notes, time.monotonic()
    for batch in _batches(records, encoder, tally, SpeltTokens(tokenizer)):
        tally.keep(batch, store)
        if most_rows and tally.rows >= most_rows and tally.examples:
            tally.stopped_early = True
            break
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            say(f"{tally.name}: {tally.rows:,} rows so far")
            last_line = time.monotonic()
    records.ratings.require_no_bad_answer()
    tally.description = encoder.describe(record for _, record in records)
    tally.used, tally.unused = list(records.used), records.unused
    if not tally.examples:
        raise NibbletuneError(f"Nothing to learn from or to score. {tally.summary()}")
    return tally


def _batches(
    records: Records, encoder: RowEncoder, tally: Tally, spelt: SpeltTokens
) -> Iterator[Iterable[tuple[str, list[Encoded]]]]:
    places, drafts, characters = list[str](), list[list[Draft]](), 0
    for place, record in records:
        if isinstance(record, Stream):
            yield zip(places, encoder.encode(drafts), strict=True)
            places, drafts, characters = [], [], 0
        if note := spelt.note_about(record):
            tally.notes.add(place, note)
        if isinstance(record, Stream):
            for windows in encoder.windows(record):
                tally.rows += len(windows)
                yield [(place, [window]) for window in windows]
            continue
        tally.rows += 1
        if isinstance(record, Skipped):
            tally.skipped.add(place, record.reason)
            continue
        try:
            drafts.append(encoder.draft(record))
        except Skip as reason:
            tally.skipped.add(place, str(reason))
            continue
        except NibbletuneError as error:
            raise NibbletuneError(f"{place}: {error}") from None
        if note := encoder.note_about(record):
            tally.notes.add(place, note)
        places.append(place)
        characters += sum(len(draft.text) for draft in drafts[-1]) + 32
        if characters > _CHARACTERS_AT_ONCE:
            yield zip(places, encoder.encode(drafts), strict=True)
            places, drafts, characters = [], [], 0
    yield zip(places, encoder.encode(drafts), strict=True)
