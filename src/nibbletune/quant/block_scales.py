"""Choosing the scales and offsets of GGUF's blocks, and rounding to the nearest codes."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.kernels.block_types import BLOCK_TYPES, BlockType, Factor, Numbers
from nibbletune.quant.tensor import PackedTensor, in_stored_blocks

_WEIGHTS_AT_ONCE = 1 << 18
# How far past the last level a group's extreme may land, in steps between levels.
_OVERSHOOTS = (-1.0, -0.7, -0.4, -0.2, 0.0, 0.2, 0.4, 0.7, 1.0)
_NEIGHBOURS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1))


class Ladder(NamedTuple):
    """The levels of some numbers, in rising order."""

    levels: torch.Tensor
    numbers: torch.Tensor
    thresholds: torch.Tensor
    is_even: bool

    def rungs(self, values: torch.Tensor) -> torch.Tensor:
        if self.is_even:
            return (self.nearest(values) - self.levels[0]).int()
        return torch.bucketize(values, self.thresholds, out_int32=True)

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        if self.is_even:
            return values.round().clamp_(float(self.levels[0]), float(self.levels[-1]))
        return self.levels.index_select(0, self.rungs(values).flatten()).view_as(values)

    def write(self, field: Numbers, blocks: torch.Tensor, values: torch.Tensor) -> None:
        field.write(blocks, self.numbers.index_select(0, self.rungs(values).flatten()))


@cache
def ladder_of(field: Numbers, device: torch.device) -> Ladder:
    levels, numbers = torch.tensor(field.levels, dtype=torch.float32, device=device).sort()
    is_even = bool((levels.diff() == 1).all())
    return Ladder(levels, numbers.to(torch.uint8), (levels[1:] + levels[:-1]) / 2, is_even)


def quantize_in_blocks(matrix: torch.Tensor, kind: str, name: str = "A weight") -> PackedTensor:
    """With no knowledge of its inputs."""
    block, parts = BLOCK_TYPES[kind], []
    ladder = ladder_of(block.codes, matrix.device)
    for rows in _pieces(matrix):
        # Large weights tend to meet large inputs.
        costs = rows.abs() + rows.square().mean(1, keepdim=True).sqrt()
        blocks = _scaled_blocks(rows, costs, block, name)
        scales, offsets = scales_and_offsets(blocks, block)
        ladder.write(block.codes, blocks, _divided(rows.flatten() - offsets, scales))
        parts.append(blocks)
    return in_stored_blocks(kind, matrix.shape, torch.cat(parts))


def with_best_block_scales(matrix: torch.Tensor, costs: torch.Tensor, kind: str) -> PackedTensor:
    """With its codes still to be chosen. `costs` is what an error in each column costs."""
    block = BLOCK_TYPES[kind]
    parts = [_scaled_blocks(rows, costs.expand_as(rows), block) for rows in _pieces(matrix)]
    return in_stored_blocks(kind, matrix.shape, torch.cat(parts))


def scales_and_offsets(blocks: torch.Tensor, block: BlockType) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each weight."""
    scales = block.scale.read(blocks).flatten().repeat_interleave(block.group)
    if not block.offset:
        return scales, scales.new_zeros(1).expand_as(scales)
    return scales, block.offset.read(blocks).flatten().repeat_interleave(block.group)


def _pieces(matrix: torch.Tensor) -> Iterator[torch.Tensor]:
    return (rows.float() for rows in matrix.split(max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1)))


def _divided(values: torch.Tensor, divisors: torch.Tensor) -> torch.Tensor:
    return values / divisors.where(divisors != 0, torch.inf)


class _Groups(NamedTuple):
    """A row for each."""

    values: torch.Tensor
    costs: torch.Tensor
    ladder: Ladder

    def levels(self, scale: torch.Tensor, offset: torch.Tensor | None) -> torch.Tensor:
        shifted = self.values if offset is None else self.values - offset
        return self.ladder.nearest(_divided(shifted, scale))

    def total(self, values: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vecdot(self.costs, values)[:, None]

    def loss(self, scale: torch.Tensor, offset: torch.Tensor | None) -> torch.Tensor:
        errors = self.levels(scale, offset).mul_(scale).sub_(self.values)
        return self.total((errors if offset is None else errors.add_(offset)).square_())


def _scaled_blocks(
    rows: torch.Tensor, costs: torch.Tensor, block: BlockType, name: str = "A weight"
) -> torch.Tensor:
    values, costs = (part.reshape(-1, block.group) for part in (rows, costs))
    costs = _divided(costs, costs.amax(1, keepdim=True))
    groups = _Groups(values, costs, ladder_of(block.codes, rows.device))
    blocks = rows.new_zeros((rows.numel() // block.weights, block.bytes), dtype=torch.uint8)
    if not block.offset:
        _store(block.scale, blocks, _best_scale(groups))
    else:
        scale, offset = _best_scale_and_offset(groups, below_zero=bool(block.offset.levels))
        units = _store(block.scale, blocks, scale), _store(block.offset, blocks, offset)
        if block.scale.levels and block.offset.levels:
            _try_neighbours(groups, blocks, (block.scale, block.offset), units)
    if not all(each.read(blocks).isfinite().all() for each in (block.scale, block.offset) if each):
        raise NibbletuneError(f"{name} is too large for the float16 scales of GGUF's blocks.")
    return blocks


def _best(losses: Sequence[torch.Tensor], *choices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    best = torch.cat([*losses], 1).argmin(1, keepdim=True)
    return [torch.cat([*each], 1).gather(1, best) for each in choices]


def _best_scale(groups: _Groups) -> torch.Tensor:
    """The scale's sign puts the largest weight on the longer side of the levels."""
    peak = groups.values.gather(1, groups.values.abs().argmax(1, keepdim=True))
    levels = groups.ladder.levels.tolist()
    if len(levels) == 256:  # too fine to gain by a search, and llama.cpp cannot multiply by -128
        return peak.abs() / 127
    step = levels[1] - levels[0]
    ends = [levels[0] - step * past for past in _OVERSHOOTS] + [levels[-1], levels[-1] + step / 2]
    scales, losses = [], []
    for end in ends:
        found = groups.levels(peak / end, None)
        agreement = groups.total(found * groups.values)
        scales.append(_divided(agreement, groups.total(found.square_())))
        losses.append(-scales[-1] * agreement)
    return _best(losses, scales)[0]


def _best_scale_and_offset(groups: _Groups, *, below_zero: bool) -> list[torch.Tensor]:
    low, high = groups.values.aminmax(dim=1, keepdim=True)
    low = low.clamp(max=0) if below_zero else low
    weight, top = groups.costs.sum(1, keepdim=True), len(groups.ladder.levels) - 1
    mean = _divided(groups.total(groups.values), weight)
    centred = groups.values - mean

    def refitted(scale: torch.Tensor, offset: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The loss, and the best two for the codes that these give."""
        found = groups.levels(scale, offset)
        middle = _divided(groups.total(found), weight)
        agreement = groups.total(found.sub_(middle) * centred)
        scale = _divided(agreement, groups.total(found.square_()))
        return -scale * agreement, scale, mean - scale * middle

    tried = []
    for past in _OVERSHOOTS:
        step = (high - low) / (top + 1.5 * past)
        tried += [refitted(step, low + step * past * share) for share in (0.25, 1.25)]
    _, scale, offset = refitted(*_best(*zip(*tried, strict=True)))
    if not below_zero:
        return [scale, offset]
    return [scale.where(offset <= 0, high / top), offset.clamp(max=0)]


def _store(factor: Factor, blocks: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Returns each group's unit, which is its block's float."""
    wanted = wanted.view(len(blocks), -1)
    if not factor.levels:
        factor.write(blocks, wanted)
        return wanted
    peak = wanted.gather(1, wanted.abs().argmax(1, keepdim=True))
    unit = (peak / max(factor.levels.levels, key=abs)).to(factor.dtype).float()
    factor.write(blocks, unit)
    ladder_of(factor.levels, blocks.device).write(factor.levels, blocks, _divided(wanted, unit))
    return unit.expand_as(wanted).reshape(-1, 1)


def _try_neighbours(
    groups: _Groups, blocks: torch.Tensor, factors: Sequence[Factor], units: Sequence[torch.Tensor]
) -> None:
    """With six bits each, the nearest scale and the nearest offset are often not the best pair."""
    fields = [factor.levels for factor in factors if factor.levels]
    ladders = [ladder_of(field, blocks.device) for field in fields]
    scale, offset = (field.read(blocks).view(-1, 1) for field in fields)
    scales = [ladders[0].nearest(scale + more) for more, _ in _NEIGHBOURS]
    offsets = [ladders[1].nearest(offset - more) for _, more in _NEIGHBOURS]
    pairs = zip(scales, offsets, strict=True)
    losses = [groups.loss(first * units[0], second * units[1]) for first, second in pairs]
    for field, ladder, best in zip(fields, ladders, _best(losses, scales, offsets), strict=True):
        ladder.write(field, blocks, best)
