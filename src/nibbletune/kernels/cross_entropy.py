"""Cross-entropy through a frozen output head, one slice of the vocabulary at a time.

The gradient for a hidden state is the softmax-weighted mean of the head's rows, less the target's
row. A running maximum lets that mean build up slice by slice, so each slice of the head is read
once, whatever the number of tokens, and no logits are kept.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels.dispatch import backend_for
from nibbletune.kernels.operands import Term
from nibbletune.kernels.reference import widened

_WORDS_AT_ONCE = 3072


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def slope(self, transformed: torch.Tensor) -> torch.Tensor | float:
        if self.softcap:
            return (1 - (transformed / self.softcap).square()) * self.scale
        return self.scale


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    transform: LogitTransform,
) -> torch.Tensor:
    """Each token's loss. Only `hidden` gets a gradient."""
    wants_grad = hidden.requires_grad and torch.is_grad_enabled()
    return _LinearCrossEntropy.apply(hidden, weight, bias, targets[:, None], transform, wants_grad)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        transform: LogitTransform,
        wants_grad: bool,
    ) -> torch.Tensor:
        matmul = backend_for(hidden).matmul
        # Sums over the words other than the target, relative to `peak`. Keeping the target apart
        # avoids cancellation when the model is nearly sure of it.
        other_rows = widened(torch.zeros_like(hidden))
        other_mass = other_rows.new_zeros(targets.shape)
        peak = torch.full_like(other_mass, -torch.inf)
        target_logits = torch.full_like(other_mass, torch.nan)

        for start in range(0, len(weight), _WORDS_AT_ONCE):
            words = slice(start, start + _WORDS_AT_ONCE)
            product = [Term(hidden, weight[words], transposed=True)]
            offsets = None if bias is None else bias[words]
            logits = transform(matmul(product, bias=offsets, dtype=peak.dtype))
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            holds_target = column == targets - start
            target_logits = torch.where(holds_target, logits.gather(1, column), target_logits)
            slope = transform.slope(logits)

            old_peak, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            decay = (old_peak - peak).exp()
            mass = logits.sub_(peak).exp_()
            mass.scatter_(1, column, mass.gather(1, column) * ~holds_target)
            other_mass = other_mass * decay + mass.sum(1, keepdim=True)
            if wants_grad:
                if transform != LogitTransform():
                    mass *= slope
                pull = matmul([Term(mass.to(hidden.dtype), weight[words])], dtype=peak.dtype)
                other_rows = pull.addcmul_(other_rows, decay)

        total = other_mass + (target_logits - peak).exp()
        if wants_grad:
            target_rows = weight[targets[:, 0]] * (other_mass * transform.slope(target_logits))
            ctx.save_for_backward((other_rows - target_rows) / total)
        return (total.log() + (peak - target_logits))[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (per_token,) = ctx.saved_tensors
        return per_token * grad[:, None], None, None, None, None, None
