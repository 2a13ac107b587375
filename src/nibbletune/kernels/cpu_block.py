"""A whole decoder block in C++, with one call each way."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels import abi, buffers
from nibbletune.kernels.cpu_autograd import attention_settings
from nibbletune.kernels.eight_bit import BOTH, directions_of
from nibbletune.kernels.operands import AttentionPattern, DecoderBlock

_GATED_MLP = slice(4, 7)  # of the projections


class WholeBlock:
    """The caller has seen these very projections run one by one, so their shapes fit."""

    def __init__(self, library: abi.Library, block: DecoderBlock) -> None:
        self.library, self._block = library, block
        projections = [each for group, _ in block.groups for each in group]
        self.weights: list[Any] = [each.weight for each in projections]
        self.adapted = [i for i, each in enumerate(projections) if each.down is not None]
        self._factors = [part for i in self.adapted for part in projections[i][2:]]
        self._biases = [
            None if p.bias is None else p.bias.float().contiguous() for p in projections
        ]
        self._frozen = [abi.operand(weight) for weight in self.weights]

    def __call__(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        inputs = (part.contiguous() for part in (x, cos, sin))
        return _Run.apply(self, pattern, *inputs, *self._factors)

    def struct(
        self, pattern: AttentionPattern, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[abi.DecoderBlock, list[abi.Projection]]:
        """With all but its memory, and its seven projections."""
        block, struct, projections = self._block, abi.DecoderBlock(), list[abi.Projection]()
        for place, (group, scale) in enumerate(block.groups):
            array = (abi.Projection * len(group))()
            struct.groups[place] = abi.Projections(array, len(group), scale)
            projections += array
        for each, weight, bias in zip(projections, self._frozen, self._biases, strict=True):
            each.weight, each.bias = weight, None if bias is None else bias.data_ptr()
        matrices = map(abi.flat, self._factors)  # type: ignore[arg-type]
        for index in self.adapted:
            projections[index].down, projections[index].up = next(matrices), next(matrices)
        struct.first_gain, struct.second_gain = (gain.data_ptr() for gain in block.gains)
        struct.first_eps, struct.second_eps = block.eps
        struct.activation = abi.ACTIVATIONS[block.activation]
        heads, groups = (weight.rows // cos.shape[-1] for weight in self._frozen[:2])
        struct.attention = attention_settings(pattern, heads, groups)
        struct.cos, struct.sin, struct.x = map(abi.flat, (cos, sin, x))
        return struct, projections


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: WholeBlock, pattern: AttentionPattern, *tensors: torch.Tensor
    ) -> torch.Tensor:
        struct, projections = block.struct(pattern, *tensors[:3])
        ctx.directions = list(map(directions_of, block.weights))
        for each, directions in zip(projections, ctx.directions, strict=True):
            each.eight_bit = directions.forward
        # They are half of what is kept, and 16 bits lose nothing beside 8-bit products.
        struct.narrow_gates = tensors[0].dtype == torch.float32 and all(
            directions == BOTH for directions in ctx.directions[_GATED_MLP]
        )
        sizes = torch.empty(2, dtype=torch.int64, device="cpu")
        block.library.call("nt_decoder_block_room", struct, sizes.data_ptr())
        kept, work = (buffers.empty((size,), torch.uint8) for size in sizes.tolist())
        struct.kept, struct.work = kept.data_ptr(), work.data_ptr()
        out = buffers.empty_like(tensors[0])
        block.library.call("nt_decoder_block", struct, abi.flat(out))
        ctx.block, ctx.struct, ctx.projections, ctx.work_size = (
            block,
            struct,
            projections,
            len(work),
        )
        ctx.save_for_backward(kept, *tensors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kept, x, cos, sin, *factors = ctx.saved_tensors
        struct, work = ctx.struct, buffers.empty((ctx.work_size,), torch.uint8)
        # After a recomputation, these lie elsewhere.
        struct.kept, struct.work = kept.data_ptr(), work.data_ptr()
        struct.x.data, struct.cos.data, struct.sin.data = (t.data_ptr() for t in (x, cos, sin))
        for each, directions in zip(ctx.projections, ctx.directions, strict=True):
            each.eight_bit = directions.backward
        grads = list(map(torch.empty_like, factors))
        matrices = map(abi.flat, grads)
        for each in (ctx.projections[index] for index in ctx.block.adapted):
            each.grad_down, each.grad_up = next(matrices), next(matrices)
        grad, grad_x, wants_x = grad.contiguous(), buffers.empty_like(x), ctx.needs_input_grad[2]
        operands = (struct, abi.flat(grad), abi.flat(grad_x), wants_x)
        ctx.block.library.call("nt_decoder_block_backward", *operands)
        return None, None, grad_x if wants_x else None, None, None, *grads
