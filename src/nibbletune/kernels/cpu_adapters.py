"""The C++ kernels for DoRA, OFT and BOFT, each with its backward pass."""

import ctypes
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels import abi, buffers
from nibbletune.kernels.recompute import Recipe

_SHARES_OF_ROWS = 16  # fixed, so that the thread count does not change a sum


def _blocks_struct(blocks: torch.Tensor, halves: tuple[int, ...] | None) -> abi.Blocks:
    order = (ctypes.c_int64 * len(halves))(*halves) if halves else None
    return abi.Blocks(blocks.data_ptr(), *blocks.shape[:2], order)


class BlockProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: abi.Library,
        halves: tuple[int, ...] | None,
        recipe: Recipe | None,
        x: torch.Tensor,
        blocks: torch.Tensor,
    ) -> torch.Tensor:
        x, blocks, out = x.contiguous(), blocks.contiguous(), buffers.empty_like(x)
        library.call("nt_block_product", _blocks_struct(blocks, halves), abi.flat(x), abi.flat(out))
        ctx.library, ctx.halves, ctx.recipe = library, halves, recipe
        ctx.save_for_backward(None if recipe else x, blocks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, blocks = ctx.saved_tensors
        if x is None:
            x = ctx.recipe.value.contiguous()
            del ctx.recipe  # this node lives until the whole pass ends
        grad, grad_blocks = grad.contiguous(), torch.empty_like(blocks)
        grad_x = buffers.empty_like(grad) if ctx.needs_input_grad[3] else None
        operands = (abi.flat(grad), abi.flat(x), None if grad_x is None else abi.flat(grad_x))
        struct = _blocks_struct(blocks, ctx.halves)
        ctx.library.call("nt_block_product_backward", struct, *operands, grad_blocks.data_ptr())
        return None, None, None, grad_x, grad_blocks


class SkewSeries(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, triangles: torch.Tensor, size: int, degree: int
    ) -> torch.Tensor:
        triangles, out = triangles.contiguous(), triangles.new_empty(len(triangles), size, size)
        library.call("nt_skew_series", abi.flat(triangles), degree, _blocks_struct(out, None))
        ctx.library, ctx.degree = library, degree
        ctx.save_for_backward(triangles)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (triangles,), grad = ctx.saved_tensors, grad.contiguous()
        out, operands = (
            torch.empty_like(triangles),
            (abi.flat(triangles), ctx.degree, _blocks_struct(grad, None)),
        )
        ctx.library.call("nt_skew_series_backward", *operands, out.data_ptr())
        return None, out, None, None


class ScaleColumns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, x: torch.Tensor, gain: torch.Tensor
    ) -> torch.Tensor:
        x, gain, out = x.contiguous(), gain.contiguous(), buffers.empty_like(x)
        library.call("nt_scale_columns", abi.flat(x), gain.data_ptr(), abi.flat(out))
        ctx.library = library
        ctx.save_for_backward(x, gain)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, gain), grad = ctx.saved_tensors, grad.contiguous()
        grad_x, shares = buffers.empty_like(x), gain.new_empty(_SHARES_OF_ROWS, len(gain))
        inputs = (abi.flat(grad), abi.flat(x), gain.data_ptr())
        ctx.library.call("nt_scale_columns_backward", *inputs, abi.flat(grad_x), abi.flat(shares))
        return None, grad_x, shares.sum(0)
