"""The backend for GPUs. Each kernel is tried against the reference before its first use."""

from collections.abc import Sequence
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import torch

from nibbletune.errors import log
from nibbletune.kernels import checks
from nibbletune.kernels.autograd import applied
from nibbletune.kernels.gpu import flash
from nibbletune.kernels.operands import (
    Activation,
    AttentionPattern,
    Packed,
    Projection,
    RunningSoftmax,
    Term,
)
from nibbletune.kernels.recompute import Recipe
from nibbletune.kernels.reference import Reference

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FEW_ROWS = 4  # with more, it pays to unpack the weight for the vendor's matmul
_WIDEST_ROW = 1 << 15


class GpuKernels(Reference):
    """What needs no Triton."""

    def __init__(self, *, checked: bool = True) -> None:
        self._checked = checked

    def unguarded(self) -> Reference:
        return type(self)(checked=False)

    def _can(self, kernel: str, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> bool:
        dtype = dtype or tensor.dtype
        if dtype not in _DTYPES or not tensor.numel():
            return False
        return not self._checked or _works(self, kernel, tensor.device, dtype)

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        width = query.shape[2]
        fits = query.dtype.itemsize == 2 and not (
            pattern.softcap or pattern.dropout or pattern.shared
        )
        fits &= key.shape == value.shape and width % 8 == 0 and width <= 256
        if not (fits and flash.runs_on(query.device) and self._can("attention", query)):
            return super().attention(query, key, value, pattern)
        return applied(flash.Attention, pattern, query, key, value)


class TritonKernels(GpuKernels):
    name = "triton"

    @cached_property
    def _launches(self) -> Any:
        """Imported under the first check, which reports a Triton that does not load."""
        return import_module("nibbletune.kernels.gpu.launches")

    def quantize_nibbles(
        self, values: torch.Tensor, codebook: str, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        whole = len(values) - len(values) % block_size
        if not self._can("quantize", values[:whole]):
            return super().quantize_nibbles(values, codebook, block_size)
        packed, absmax = self._launches.quantize(values[:whole], codebook, block_size)
        if whole == len(values):
            return packed, absmax
        last_bytes, last_absmax = super().quantize_nibbles(values[whole:], codebook, block_size)
        return torch.cat([packed, last_bytes]), torch.cat([absmax, last_absmax])

    def dequantize(self, packed: Packed, dtype: torch.dtype) -> torch.Tensor:
        if not _is_in_runs(packed) or not self._can("dequantize", packed.codes, dtype):
            return super().dequantize(packed, dtype)
        return self._launches.dequantize(packed, dtype)

    def product(self, term: Term) -> torch.Tensor:
        left, right, transposed, _ = term
        if isinstance(right, Packed) and _is_in_runs(right) and transposed:
            fits = len(left) <= _FEW_ROWS and right.shape[1:] == left.shape[1:]
            if fits and left.shape[1] % 32 == 0 and self._can("matmul", left):
                return self._launches.matvec(left, right)
        return super().product(term)

    def can_project(self, x: torch.Tensor, projections: Sequence[Projection]) -> bool:
        width = x.shape[-1]
        if width % 32 or x.numel() <= _FEW_ROWS * width:
            return False
        fitting = all(_is_in_runs(each.weight) and each.fits(x) for each in projections)
        return fitting and self._can("projection", x) and self._can("dequantize", x)

    def project(
        self,
        x: torch.Tensor,
        projections: Sequence[Projection],
        scale: float,
        recipe: Recipe | None,
    ) -> Sequence[torch.Tensor]:
        weights = [projection.weight for projection in projections]
        others = [part for projection in projections for part in projection[1:]]
        return applied(self._launches.Project, weights, float(scale), recipe, x, *others)

    def absorb_logits(
        self, logits: torch.Tensor, first_word: int, softmax: RunningSoftmax, dtype: torch.dtype
    ) -> torch.Tensor:
        fits = softmax.peak.dtype == torch.float32 and len(softmax.targets) == len(logits)
        if not (fits and _is_narrow(logits) and self._can("cross-entropy", logits, dtype)):
            return super().absorb_logits(logits, first_word, softmax, dtype)
        return self._launches.absorb_logits(logits, first_word, softmax, dtype)

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        if not (weight.shape == x.shape[-1:] and _is_narrow(x) and self._can("RMSNorm", x)):
            return super().rms_norm(x, weight, eps)
        return applied(self._launches.RmsNorm, x, weight.float().contiguous(), eps)

    def rotary(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        tokens, heads, width = x.shape
        fits = all((part.shape, part.dtype) == ((tokens, width), x.dtype) for part in (cos, sin))
        fits &= width % 2 == 0 and heads * width <= _WIDEST_ROW
        if not (fits and self._can("rotary", x)):
            return super().rotary(x, cos, sin)
        return applied(self._launches.Rotary, x, cos.contiguous(), sin.contiguous())

    def gate(self, gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
        if (gate.shape, gate.dtype) != (up.shape, up.dtype) or not self._can("gate", gate):
            return super().gate(gate, up, activation)
        return applied(self._launches.Gate, gate, up, activation == "gelu_tanh")


def _is_in_runs(weight: torch.Tensor | Packed | None) -> bool:
    is_ours = isinstance(weight, Packed) and weight.type != "int8" and not weight.block_type
    return is_ours and weight is not None and weight.shape.numel() > 0


def _is_narrow(rows: torch.Tensor) -> bool:
    return rows.shape[-1] <= _WIDEST_ROW


@cache
def _works(backend: Reference, kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    result = checks.run(kernel, backend.unguarded(), device, dtype)
    if not result.passed:
        log.warning(
            f"The {kernel} kernel fails in {dtype} on {device} ({result.detail}), so the slower "
            "reference does its work. Please report this, with the output of `nibbletune doctor`."
        )
    return result.passed
