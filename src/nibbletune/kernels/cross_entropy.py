"""Cross-entropy through a frozen output head, one slice of the vocabulary at a time.

The gradient for a hidden state is the softmax-weighted mean of the head's rows, less the target's
row. A running maximum lets that mean build up slice by slice, so each slice of the head is read
once, whatever the number of tokens, and no logits are kept.
"""

from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels import eight_bit_trial
from nibbletune.kernels.buffers import converted
from nibbletune.kernels.dispatch import backend_for
from nibbletune.kernels.eight_bit import Directions, Weight, directions_of
from nibbletune.kernels.operands import LogitTransform, Packed, RunningSoftmax, Term
from nibbletune.kernels.reference import widened

_WORDS_AT_ONCE, _TOKENS_TRIED = 3072, 48


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    transform: LogitTransform,
) -> torch.Tensor:
    """Each token's loss. Only `hidden` gets a gradient."""
    wants_grad = hidden.requires_grad and torch.is_grad_enabled()
    if trial := eight_bit_trial.current.get():
        some = slice(None, None, -(-len(hidden) // _TOKENS_TRIED) or 1)
        tried = (hidden.detach()[some], weight, bias, targets[some], transform, True)
        trial.see_head(
            weight, lambda directions: _losses_and_gradients(*tried, directions=directions)[1]
        )
    return _LinearCrossEntropy.apply(hidden, weight, bias, targets, transform, wants_grad)


def wide_logits(hidden: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    """A frozen head's, in at least float32. In 16 bits they would be up to 0.06 off."""
    return _WideLogits.apply(hidden, weight, bias)


class _WideLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: Weight, bias: Any) -> torch.Tensor:
        ctx.weight, ctx.dtype = weight, hidden.dtype
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        return backend_for(hidden).matmul([Term(hidden, weight, True)], bias=bias, dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return backend_for(grad).matmul([Term(converted(grad, ctx.dtype), ctx.weight)]), None, None


def _losses_and_gradients(
    hidden: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    transform: LogitTransform,
    wants_grad: bool,
    *,
    directions: Directions,
) -> tuple[torch.Tensor, Any]:
    backend, other_rows = backend_for(hidden), widened(torch.zeros_like(hidden))
    softmax = RunningSoftmax.start(targets, transform, other_rows.dtype)
    multiply = partial(backend.matmul, dtype=other_rows.dtype)
    for start in range(0, weight.shape[0], _WORDS_AT_ONCE):
        words = slice(start, start + _WORDS_AT_ONCE)
        rows = weight.span(words) if isinstance(weight, Packed) else weight[words]
        offsets = None if bias is None else bias[words]
        logits = multiply([Term(hidden, rows, True, directions.forward)], bias=offsets)
        pulls = backend.absorb_logits(logits, start, softmax, hidden.dtype)
        if wants_grad:
            pulled = multiply([Term(pulls, rows, False, directions.backward)])
            other_rows = pulled.addcmul_(other_rows, softmax.decay)

    peak, other_mass, target_logit = softmax.peak, softmax.other_mass, softmax.target_logit
    total = other_mass + (target_logit - peak).exp()
    losses = (total.log() + (peak - target_logit))[:, 0]
    if not wants_grad:
        return losses, None
    if isinstance(weight, Packed):
        target_rows = backend.dequantize(weight.picked(targets), hidden.dtype)
    else:
        target_rows = weight[targets]
    target_rows = target_rows * (other_mass * transform.slope(target_logit))
    return losses, (other_rows - target_rows) / total


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: Weight, *others: Any) -> torch.Tensor:
        losses, gradients = _losses_and_gradients(
            hidden, weight, *others, directions=directions_of(weight)
        )
        ctx.save_for_backward(gradients)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (per_token,) = ctx.saved_tensors
        return per_token * grad[:, None], None, None, None, None, None
