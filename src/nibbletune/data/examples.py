"""Tokenized examples. They wait in a temporary file, so that a data set need not fit in memory."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

_NO_LABEL = -1


@dataclass(frozen=True)
class Example:
    """`extras` holds what else a task needs, as JSON. Some keys mean the same for every task:
    "parts" are the lengths of texts that run through the model apart, and "targets" is the number
    of terms in the example's loss. An example that keeps its row's "columns" gets its "place" too.
    """

    tokens: torch.Tensor
    supervised: torch.Tensor  # never the first token: nothing precedes it
    label: int | None = None  # a classifier's one target, in place of tokens
    extras: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: list[int], supervised: list[bool]) -> "Example":
        mask = [False, *supervised[1:]] if tokens else []
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.tensor(mask, dtype=torch.bool))

    @classmethod
    def from_stored(cls, stored: np.ndarray) -> "Example":
        first, extras = int(stored[0]), {}
        if count := _extra_values(stored):
            stored, extras = stored[:-count], json.loads(stored[-count:].tobytes())
        values = torch.tensor(stored[1:])
        return cls(torch.maximum(values, ~values), values < 0, None if first < 0 else first, extras)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> int:
        if self.label is None and not self.extras:
            return int(self.supervised.sum())
        return int(self.extras.get("targets", 1))

    def stored(self) -> np.ndarray:
        trained = [(at, at + 1) for at in self.supervised.nonzero()[:, 0].tolist()]
        return stored_form(self.tokens.tolist(), trained, self.label, self.extras)

    def parts(self) -> list["Example"]:
        lengths = self.extras.get("parts", [len(self)])
        return list(map(Example, self.tokens.split(lengths), self.supervised.split(lengths)))


def stored_form(
    tokens: list[int],
    trained: list[tuple[int, int]],
    label: int | None,
    extras: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """The label or -1, then the tokens, with the bits of each supervised one inverted.

    Extras follow as JSON, and lower the -1 by their length. Resuming compares a hash of all this.
    """
    values = np.array([_NO_LABEL if label is None else label, *tokens], dtype=np.int32)
    mask = np.zeros(len(values), dtype=bool)
    for start, end in trained:
        mask[1 + max(start, 1) : 1 + end] = True
    np.invert(values, out=values, where=mask)
    if not extras:
        return values
    assert label is None
    text = json.dumps(extras).encode()
    trailer = np.frombuffer(text + b" " * (-len(text) % 4), dtype=np.int32)
    values[0] -= len(trailer)
    return np.concatenate([values, trailer])


def _extra_values(stored: np.ndarray) -> int:
    return max(_NO_LABEL - int(stored[0]), 0)


class Store:
    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])  # in values
        self._lengths = array("i")  # in tokens

    def extend(self, examples: list[np.ndarray]) -> None:
        self._file.seek(4 * self._ends[-1])
        pending = memoryview(b"".join(values.data for values in examples))
        while pending:
            pending = pending[self._file.write(pending) :]
        for values in examples:
            self._ends.append(self._ends[-1] + len(values))
            self._lengths.append(len(values) - 1 - _extra_values(values))

    def read(self, index: int) -> Example:
        start, end = self._ends[index : index + 2]
        self._file.seek(4 * start)
        return Example.from_stored(np.frombuffer(self._file.read(4 * (end - start)), np.int32))

    def examples(self) -> "Examples":
        lengths = np.array(self._lengths, dtype=np.int32)
        return Examples(self, np.arange(len(lengths)), lengths)


@dataclass(frozen=True)
class Examples:
    """A subset of a Store's examples, read on demand."""

    store: Store
    positions: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Example:
        return self.store.read(int(self.positions[index]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.store.read, self.positions)

    def spread(self, count: int) -> "Examples":
        """At most `count`, evenly spaced."""
        count = min(count, len(self))
        chosen = np.arange(count) * len(self) // max(count, 1)
        return Examples(self.store, self.positions[chosen], self.lengths[chosen])

    def changed(self, change: Callable[[Example], Example]) -> "Examples":
        store = Store(None)
        for example in self:
            store.extend([change(example).stored()])
        return store.examples()

    def split(self, count: int, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and `count` that are drawn at random. Both keep their order."""
        drawn = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)) < count
        return self.divided(drawn.numpy())

    def divided(self, is_held_out: np.ndarray) -> tuple["Examples", "Examples"]:
        rest, held_out = (
            Examples(self.store, self.positions[chosen], self.lengths[chosen])
            for chosen in (~is_held_out, is_held_out)
        )
        return rest, held_out
