"""What the engine needs of a model: to read more tokens of several sequences at once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Reading(NamedTuple):
    cache: Any  # the sequence's keys and values, which gain those of `tokens`
    tokens: list[int]
    wants_logits: bool  # of the token that follows
    embeddings: Mapping[int, Any] = {}  # of the negative tokens, which stand for an image


class Stepper(Protocol):
    bytes_per_token: int  # of a cache
    tokens_per_pass: int
    takes_embeddings: bool

    def held(self, lengths: Sequence[int]) -> int:
        """How many tokens' room the caches of a batch take."""

    def new_cache(self, donor: Any = None, length: int = 0) -> Any:
        """One that starts with the donor's first tokens."""

    def read(self, readings: Sequence[Reading]) -> np.ndarray:
        """A row of float32 logits for each reading that wants one."""

    def follow_weights(self) -> None:
        """After the adapter has been trained."""

    def forget(self) -> None:
        """After a failure. No cache that it has seen will be used again."""
