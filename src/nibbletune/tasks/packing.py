"""A step's examples into passes through the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from nibbletune.data.examples import Example
from nibbletune.kernels import sent
from nibbletune.kernels.sharing import places_of, rows_at

_LEAST_SAVING = 0.05  # of a pass's tokens. Less does not repay the work of sharing them.


@dataclass(frozen=True)
class Pack:
    """Sequences end to end, with no padding. `lengths` and `shared` are an AttentionPattern's."""

    tokens: torch.Tensor
    lengths: tuple[int, ...]
    shared: tuple[int, ...]
    predictors: torch.Tensor  # the positions whose next token is supervised
    targets: torch.Tensor
    # For each supervised token of each sequence, its index in those two. None if they are in order.
    order: torch.Tensor | None
    run: Callable[[], Any] | None = None  # the model on it, if that needs more than the tokens

    @classmethod
    def of(cls, sequences: Sequence[Example], device: torch.device, *, share: bool) -> "Pack":
        """With `share`, a beginning that several sequences have is in the row only once."""
        ranks = sorted(range(len(sequences)), key=lambda index: _key(sequences[index]))
        shared = _shared_with_previous([sequences[index] for index in ranks]) if share else []
        if _is_worth_sharing(sum(shared), sum(map(len, sequences))):
            return cls._sharing(sequences, ranks, shared, device)
        tokens = torch.cat([each.tokens for each in sequences]).long()
        places = torch.cat([each.supervised for each in sequences]).nonzero()[:, 0]
        row, predictors, targets = (sent(t, device) for t in (tokens, places - 1, tokens[places]))
        return cls(row, tuple(map(len, sequences)), (), predictors, targets, None)

    @classmethod
    def _sharing(
        cls, sequences: Sequence[Example], ranks: list[int], shared: list[int], device: torch.device
    ) -> "Pack":
        own = [sequences[index].tokens[count:] for index, count in zip(ranks, shared, strict=True)]
        tokens, lengths = torch.cat(own).long(), list(map(len, own))
        places = dict(zip(ranks, places_of(lengths, shared), strict=True))
        before, wanted = torch.empty_like(tokens), []
        for index, sequence in enumerate(sequences):
            before[places[index][1:]] = places[index][:-1]
            wanted.append(places[index][sequence.supervised])
        distinct, order = torch.cat(wanted).unique(return_inverse=True)
        # A copy of the sequence before it has no tokens of its own.
        spans = [span for span in zip(lengths, shared, strict=True) if span[0]]
        parts = (tokens, before[distinct], tokens[distinct], order)
        row, predictors, targets, order = (sent(part, device) for part in parts)
        sizes, counts = zip(*spans, strict=True)
        return cls(row, sizes, counts, predictors, targets, order)

    def for_each_token(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each predictor."""
        return values if self.order is None else rows_at(values, self.order)


def common_start(sequences: Sequence[Example]) -> int:
    """How many first tokens they all have in common."""
    return min(_shared_with_previous(sequences)[1:], default=0)


def split_sharing(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """As `split_into_passes`, where a shared beginning counts once in each pass.

    An example's parts stay together.
    """
    ordered = sorted(examples, key=_key)
    parts = [example.parts() for example in ordered]
    counts = _shared_with_previous([part for each in parts for part in each])
    if not _is_worth_sharing(sum(counts), sum(map(len, examples))):
        return split_into_passes(examples, budget)
    passes, shared, total, saved = list[list[Example]](), iter(counts), 0, 0
    for example, own in zip(ordered, parts, strict=True):
        outside, *inside = islice(shared, len(own))
        total, saved = total + len(example), saved + outside + sum(inside)
        if not passes or total - saved * _is_worth_sharing(saved, total) > budget:
            passes.append([])
            total, saved = len(example), sum(inside)
        passes[-1].append(example)
    return passes


def _key(example: Example) -> bytes:
    """In this order, each sequence shares most with a neighbour."""
    return example.tokens.numpy().tobytes()


def _shared_with_previous(sequences: Sequence[Example]) -> list[int]:
    counts = [0]
    for first, second in pairwise(each.tokens.numpy() for each in sequences):
        length = min(len(first), len(second))
        counts.append(int(np.append(first[:length] != second[:length], True).argmax()))
    return counts


def _is_worth_sharing(saved: int, total: int) -> bool:
    return saved > _LEAST_SAVING * total


def deal(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Shares with about as many tokens each. Some are empty if there are too few examples."""
    shares: list[list[Example]] = [[] for _ in range(count)]
    loads = [0] * count
    for example in sorted(examples, key=len, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(example)
        loads[lightest] += len(example)
    return shares


def split_into_passes(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """Few and even passes of at most `budget` tokens: the longest first, each into the lightest.

    A longer example is a pass of its own.
    """
    fitting = sum(len(example) for example in examples if len(example) <= budget)
    passes: list[list[Example]] = [[] for _ in range(math.ceil(fitting / max(budget, 1)))]
    loads = [0] * len(passes)
    for example in sorted(examples, key=len, reverse=True):
        index = min(range(len(loads)), key=loads.__getitem__, default=None)
        if index is None or loads[index] + len(example) > budget:
            index = len(passes)
            passes.append([])
            loads.append(0)
        passes[index].append(example)
        loads[index] += len(example)
    return [group for group in passes if group]


def fill_in_order(lengths: np.ndarray, budget: int) -> Iterator[range]:
    """Groups of at most `budget` tokens. A longer example is a group of its own."""
    start, room = 0, budget
    for index, length in enumerate(map(int, lengths)):
        if length > room and index > start:
            yield range(start, index)
            start, room = index, budget
        room -= length
    yield range(start, len(lengths))
