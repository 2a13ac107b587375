"""Rows in which examples share their first tokens, as `AttentionPattern.shared` describes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch.nn import functional

from nibbletune.kernels.operands import AttentionPattern
from nibbletune.kernels.transfers import sent

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionPattern], torch.Tensor]


def places_of(lengths: Sequence[int], shared: Sequence[int]) -> list[torch.Tensor]:
    """For each example, where in the row each of its tokens is."""
    places = [torch.arange(0)]
    for count, own in zip(shared, torch.arange(sum(lengths)).split(list(lengths)), strict=True):
        places.append(torch.cat([places[-1][:count], own]))
    return places[1:]


def rows_at(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`x[places]`, whose gradient is summed in a fixed order even where places repeat."""
    return functional.embedding(places, x.reshape(len(x), -1)).view(len(places), *x.shape[1:])


def attend_apart(
    attend: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: AttentionPattern,
) -> torch.Tensor:
    """For an `attend` that cannot share: each example gets a copy of its beginning."""
    lengths, places, own = _apart(pattern.lengths, pattern.shared, query.device)
    query, key, value = (rows_at(part, places) for part in (query, key, value))
    return rows_at(attend(query, key, value, replace(pattern, lengths=lengths, shared=())), own)


@lru_cache(maxsize=1)  # every layer of a pass asks for the same
def _apart(
    lengths: tuple[int, ...], shared: tuple[int, ...], device: torch.device
) -> tuple[tuple[int, ...], torch.Tensor, torch.Tensor]:
    places = places_of(lengths, shared)
    is_own = [torch.arange(len(each)) >= n for each, n in zip(places, shared, strict=True)]
    own = torch.cat(is_own).nonzero()[:, 0]
    return tuple(map(len, places)), sent(torch.cat(places), device), sent(own, device)
