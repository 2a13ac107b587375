"""Rounding a matrix so that its outputs, rather than its values, change least.

Columns are rounded one at a time, and the later ones make up for the error so far (GPTQ, Frantar et
al. 2022). Scales are fixed beforehand, so any order of columns gives the ordinary layout.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from nibbletune import devices
from nibbletune.kernels import codebooks
from nibbletune.kernels.operands import BITS
from nibbletune.kernels.reference import block_scales, in_blocks, pack_codes
from nibbletune.quant.block_scales import ladder_of, scales_and_offsets, with_best_block_scales
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import PackedTensor, nest


class NewBlocks(NamedTuple):
    type: str
    columns: torch.Tensor | None = None  # as in Packed


Grid = QuantSpec | NewBlocks | PackedTensor  # how to choose scales, or whose scales to keep

_COLUMNS_AT_ONCE = 96
_VALUES_AT_ONCE = 1 << 18
_SHARES_OF_ABSMAX = {4: (0.85, 1.1, 11), 3: (0.6, 1.05, 10), 2: (0.35, 0.9, 12)}  # from, to, count
_STEPS, _REACH = 1024, 3  # of the table of errors: in one unit, and the units on each side of zero


def round_for_outputs(matrix: torch.Tensor, moments: torch.Tensor, grid: Grid) -> PackedTensor:
    """`moments` is the inputs' X^T X, positive definite. Both tensors are float32."""
    if not isinstance(grid, QuantSpec) and (stored := grid.columns) is not None:
        matrix, moments = matrix[:, stored], moments[stored][:, stored]
    order = moments.diagonal().argsort(descending=True, stable=True)
    feedback, costs = _factor(moments, order)
    if isinstance(grid, QuantSpec):
        grid = _with_best_scales(matrix, costs[order.argsort()], grid)
    elif isinstance(grid, NewBlocks):
        scaled = with_best_block_scales(matrix, costs[order.argsort()], grid.type)
        grid = replace(scaled, columns=grid.columns)
    if block := grid.block_type:
        blocks = grid.codes.view(-1, block.bytes).clone()
        scales, offsets = scales_and_offsets(blocks, block)
        levels, codes, thresholds, _ = ladder_of(block.codes, matrix.device)
        if block.bits == 8:  # llama.cpp cannot multiply by -128
            levels, codes, thresholds = levels[1:], codes[1:], thresholds[1:]
        matrix = matrix - offsets.view(matrix.shape)
    else:
        scales = block_scales(grid).repeat_interleave(grid.block_size)[: matrix.numel()]
        thresholds, codes = codebooks.encoder(grid.type, matrix.device)
        levels = codebooks.codebook(grid.type, matrix.device)[codes.long()]
    columns, scales = (part.view(matrix.shape).T[order] for part in (matrix.contiguous(), scales))
    intervals = _round_in_turn(columns, scales, feedback, thresholds, levels)
    codes = codes.index_select(0, intervals.view(-1)).view(columns.shape)[order.argsort()].T
    if not block:
        return replace(grid, codes=pack_codes(codes.flatten(), grid.bits))
    block.codes.write(blocks, codes)
    return replace(grid, codes=blocks.view(-1))


def _factor(moments: torch.Tensor, order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In that order, moments = F^T diag(costs) F. F is lower triangular with a unit diagonal."""
    backwards, aside = order.flip(0), devices.for_decompositions(moments.device)
    # One name, so that each of these large copies is freed as soon as it can be.
    root = moments[backwards][:, backwards].to(aside)
    root = torch.linalg.cholesky(root)
    root = root.T.flip(0, 1).contiguous().to(moments.device)
    diagonal = root.diagonal().clone()
    return root.div_(diagonal[:, None]), diagonal.square()


def _round_in_turn(
    columns: torch.Tensor,
    scales: torch.Tensor,
    feedback: torch.Tensor,
    thresholds: torch.Tensor,
    levels: torch.Tensor,
) -> torch.Tensor:
    """Each value's place among `levels`. A column is a row here, and becomes its error."""
    intervals = torch.empty_like(columns, dtype=torch.int32)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        wanted = columns[part].addmm(feedback[part, :start], columns[:start])
        divisors = scales[part].where(scales[part] != 0, 1)
        rows = zip(wanted, divisors, scales[part], columns[part], intervals[part], strict=True)
        for index, (aim, divisor, scale, column, interval) in enumerate(rows, start):
            aim.addmv_(columns[start:index].T, feedback[index, start:index]).div_(divisor)
            torch.bucketize(aim, thresholds, out_int32=True, out=interval)
            column.addcmul_(levels.index_select(0, interval), scale, value=-1)
    return intervals


def _with_best_scales(matrix: torch.Tensor, costs: torch.Tensor, spec: QuantSpec) -> PackedTensor:
    """With its codes still to be chosen. `costs` is what an error in each column costs."""
    bits, table = BITS[spec.type], _squared_errors(spec.type, matrix.device)
    shares = torch.linspace(*_SHARES_OF_ABSMAX[bits], device=matrix.device)
    pieces = (
        in_blocks(part.reshape(-1), spec.block_size).split(_VALUES_AT_ONCE // spec.block_size)
        for part in (matrix, costs.expand_as(matrix))
    )
    chosen = []
    for blocks, weights in zip(*pieces, strict=True):
        absmax = blocks.abs().amax(1)
        unit, losses = blocks / absmax.clamp(min=1e-38)[:, None], []
        for share in shares.tolist():
            places = unit.mul(_STEPS / share).add_(_REACH * _STEPS + 0.5).int()
            errors = table.index_select(0, places.view(-1)).view_as(unit)
            losses.append(errors.mul_(weights).sum(1) * share**2)
        chosen.append(absmax * shares[torch.stack(losses, 1).argmin(1)])
    scales, nested = nest(torch.cat(chosen)) if spec.double_quant else (torch.cat(chosen), None)
    codes = matrix.new_empty((matrix.numel() * bits + 7) // 8, dtype=torch.uint8)
    return PackedTensor(
        spec.type, matrix.shape, matrix.dtype, spec.block_size, codes, scales, nested
    )


@cache
def _squared_errors(kind: str, device: torch.device) -> torch.Tensor:
    """Of rounding each of many evenly spaced values. A look-up is far faster than a search."""
    values = torch.linspace(-_REACH, _REACH, 2 * _REACH * _STEPS + 1, device=device)
    return (values[:, None] - codebooks.codebook(kind, device)).square().amin(1)
