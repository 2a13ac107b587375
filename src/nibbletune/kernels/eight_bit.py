"""Products in 8-bit integers: their arithmetic, and which weights take them.

A few channels of a model's activations are far larger than the rest, and would use up a byte's
range. So both operands are first multiplied, 64 values of the summed axis at a time, by one
orthogonal matrix. That leaves their product as it was, and spreads each outlier over its group.
Then 768 values can share a scale, and a product is about 1% off whatever the outliers are.

The weights' mean over those 768 is taken out and multiplied in float. A softmax's smallest odds
round to zero, always downwards, and a head's rows have much in common. Together they would push
every step the same wrong way.

An x86 CPU without VNNI has *short sums*, of 16 bits. Each takes a chain of products: those at two
neighbouring places in every group. For that to fit, the weights have 7 bits, and a scale also
limits the length of each chain's values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

from nibbletune.kernels.operands import Packed

_GROUP, _PIECE, _LEVELS = 64, 768, 127
_SHORT_LEVELS, _LONGEST_CHAIN = 63, 1.98
FEWEST_ROUTED_ROWS = 64  # an expert with fewer would not repay the rounding of its weights


class Directions(NamedTuple):
    """Which of a weight's two products are in integers."""

    forward: bool = False
    backward: bool = False


FLOAT, BOTH = Directions(), Directions(forward=True, backward=True)
Weight = torch.Tensor | Packed
Choice = Callable[[Weight], Directions]

_choice = ContextVar[Choice | None]("eight_bit", default=None)


def key_of(weight: Weight) -> int:
    return (weight.codes if isinstance(weight, Packed) else weight).data_ptr()


def directions_of(weight: Weight | None) -> Directions:
    choice = _choice.get()
    return choice(weight) if choice and weight is not None else FLOAT


def is_chosen() -> bool:
    """Whether any products may now be in integers."""
    return _choice.get() is not None


@contextmanager
def chosen(choice: Choice | None) -> Iterator[None]:
    """For the passes that begin while this is open."""
    previous = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(previous)


def product(left: torch.Tensor, right: torch.Tensor, short_sums: bool = False) -> torch.Tensor:
    """left @ right in float32. The sums of 768 products of bytes are exact in that."""
    weight_levels = _SHORT_LEVELS if short_sums else _LEVELS
    total = torch.zeros(len(left), right.shape[1], device=left.device)
    for rows, columns in zip(left.split(_PIECE, 1), right.T.split(_PIECE, 1), strict=True):
        means = columns.float().mean(1, keepdim=True)
        first, row_scales = _bytes(rows, _LEVELS, short_sums)
        second, column_scales = _bytes(columns - means, weight_levels, short_sums)
        total.addcmul_((first @ second.T) * row_scales, column_scales.T)
        total.addcmul_(rows.float().sum(1, keepdim=True), means.T)
    return total


def _bytes(rows: torch.Tensor, levels: int, short_sums: bool) -> tuple[torch.Tensor, torch.Tensor]:
    groups = functional.pad(rows.float(), (0, -rows.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    rotated = (groups @ _rotation(rows.device)).flatten(1)
    top = rotated.abs().amax(1, keepdim=True).clamp(min=1e-31)
    if short_sums:
        lengths = (rotated / top).unflatten(1, (-1, _GROUP // 2, 2)).square().sum((1, 3)).sqrt()
        top = top * (lengths.amax(1, keepdim=True) / _LONGEST_CHAIN).clamp(min=1)
    return (rotated / (top / levels)).round(), top / levels


@cache
def _rotation(device: torch.device) -> torch.Tensor:
    """Hadamard's matrix, after signs with which it spreads a constant too."""
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    eight = two.kron(two).kron(two)
    return (eight.reshape(-1, 1) * eight.kron(eight) / 8).to(device)
