"""Choosing an answer's next token from the model's logits."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nibbletune.errors import NibbletuneError

_COLDEST = 1e-5  # sampling below this is greedy anyway, and overflows
_STRETCH = 256  # tokens
_UNLESS_STORED = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_RANGES = {
    "temperature": (lambda value: value >= 0, "at least 0"),
    "top_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "top_k": (lambda value: value >= 0 and value == int(value), "a whole number, at least 0"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0.01 <= value <= 100, "from 0.01 to 100"),
    "presence_penalty": (lambda value: abs(value) <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda value: abs(value) <= 2, "from -2 to 2"),
}


@dataclass(frozen=True)
class Sampling:
    """None is the model's stored setting. At temperature 0, no stored setting applies."""

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token
    min_p: float | None = None
    repetition_penalty: float | None = None  # transformers': it counts the prompt too
    presence_penalty: float = 0.0  # these two are OpenAI's, and count only the answer
    frequency_penalty: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (is_allowed, wanted) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (abs(value) < math.inf and is_allowed(value)):
                raise NibbletuneError(f"{name} must be {wanted}, not {value}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= _COLDEST

    def completed_from(self, stored: Any) -> "Sampling":
        """`stored` is the model's generation config."""
        filled: dict[str, Any] = {}
        for name, usual in _UNLESS_STORED.items():
            if getattr(self, name) is None:
                own = None if self.is_greedy else getattr(stored, name, None)
                filled[name] = usual if own is None else max(own, 0)
        return replace(self, **filled)


class Sampler:
    """For one answer. It has its own random numbers, so other answers cannot change it."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling, self._prompt, self._written = sampling, set(prompt), Counter[int]()
        seed = sampling.seed
        if seed is None and not sampling.is_greedy:
            seed = int(torch.randint(2**62, ()))
        self._random = random.Random(f"{seed} {prompt}")  # or a file's rows would draw alike
        self._filters = bool(sampling.top_k or sampling.min_p or sampling.top_p not in (None, 1))
        self.log_odds: list[float] = []  # of each token that was drawn

    def choose(self, logits: np.ndarray) -> int:
        logits = self._penalised(logits)
        token = int(logits.argmax())  # which is a NaN's place, if there is one
        if not math.isfinite(logits[token]):
            raise NibbletuneError(
                "The model's output is not a finite number. Try --dtype float32; if that does not "
                "help, its weights or its adapter are damaged."
            )
        if not self._sampling.is_greedy:
            token = (
                self._draw(*self.candidates(logits)) if self._filters else self._draw_any(logits)
            )
        self._written[token] += 1
        return token

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, in the order of their ids, and their relative odds."""
        settings, tokens = self._sampling, np.arange(len(logits))
        if settings.top_k and (count := int(settings.top_k)) < len(logits):
            tokens = np.sort(np.argpartition(logits, -count)[-count:])
        chosen = logits[tokens].astype(np.float64)
        odds = np.exp((chosen - chosen.max()) / settings.temperature)
        least = settings.min_p or 0.0
        if settings.top_p is not None and settings.top_p < 1:
            falling = np.sort(odds)[::-1]
            totals = falling.cumsum()
            least = max(least, falling[totals.searchsorted(settings.top_p * totals[-1])])
        kept = (odds >= least) & (odds > 0)
        return tokens[kept], odds[kept]

    def _draw(self, tokens: np.ndarray, odds: np.ndarray) -> int:
        totals = odds.cumsum()
        place = totals.searchsorted(self._random.random() * totals[-1])
        self.log_odds.append(math.log(odds[place] / totals[-1]))
        return int(tokens[place])

    def _draw_any(self, logits: np.ndarray) -> int:
        """`_draw` from the whole vocabulary. It finds a stretch first, since a cumsum is slow."""
        odds = np.exp((logits - logits.max()) / logits.dtype.type(self._sampling.temperature))
        sums = np.add.reduceat(odds, np.arange(0, len(odds), _STRETCH)).astype(np.float64)
        totals = sums.cumsum()
        point = (self._random.random() or 1) * totals[-1]
        stretch = int(totals.searchsorted(point))
        inside = odds[stretch * _STRETCH :][:_STRETCH].cumsum(dtype=np.float64)
        share = np.clip(1 - (totals[stretch] - point) / sums[stretch], 1e-30, 1)
        token = stretch * _STRETCH + int(inside.searchsorted(share * inside[-1]))
        self.log_odds.append(math.log(odds[token] / totals[-1]))
        return token

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        settings, factor = self._sampling, self._sampling.repetition_penalty or 1
        if factor != 1:
            seen, logits = list(self._prompt | self._written.keys()), logits.astype(np.float64)
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * factor, logits[seen] / factor)
        if settings.presence_penalty or settings.frequency_penalty:
            counts, logits = np.array(list(self._written.values())), logits.copy()
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            logits[list(self._written)] -= penalties
        return logits
