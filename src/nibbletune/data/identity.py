"""What makes two examples the same question, or the same row."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from nibbletune.data.examples import Example


class Sides(NamedTuple):
    """Each is tokens, JSON, or a tuple of those."""

    asked: Any  # what the model is given. Held-out examples share none with the others.
    answer: Any
    about: Any = None  # what the answer judges, where one input may rightly have many


SidesOf = Callable[[Example], Sides]


class Fingerprints(NamedTuple):
    """A number for each example, which is equal where the examples are."""

    inputs: np.ndarray
    questions: np.ndarray  # the input with what its answer is about
    rows: np.ndarray

    @classmethod
    def of(cls, examples: Iterable[Example], sides_of: SidesOf) -> "Fingerprints":
        def numbers(example: Example) -> tuple[int, int, int]:
            sides = sides_of(example)
            asked = _hashed(sides.asked, 0)
            question = _hashed(sides.about, asked)
            return asked, question, _hashed(sides.answer, question)

        return cls(*np.fromiter(map(numbers, examples), dtype=(np.uint64, 3)).T)


def first_alike(numbers: np.ndarray) -> np.ndarray:
    """For each, the index of the first that equals it."""
    _, first, kinds = np.unique(numbers, return_index=True, return_inverse=True)
    return first[kinds]


def _hashed(value: Any, seed: int) -> int:
    if isinstance(value, torch.Tensor):
        return xxhash.xxh3_64_intdigest(value.numpy().tobytes(), seed)
    if isinstance(value, tuple):
        for each in value:
            seed = _hashed(each, seed)
        return seed
    return xxhash.xxh3_64_intdigest(json.dumps(value).encode(), seed)
