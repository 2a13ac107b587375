"""The C++ backend. What it does not cover (float64, empty tensors) falls to the reference."""

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels import abi, codebooks
from nibbletune.kernels.operands import Activation, AttentionPattern, Packed, Term
from nibbletune.kernels.reference import Reference

_ROWS_FOR_AMX = 32


def _native(*operands: torch.Tensor | Packed) -> bool:
    return all(
        operand.codes.is_cpu and operand.codes.numel() > 0
        if isinstance(operand, Packed)
        else operand.is_cpu and operand.dtype in abi.FORMATS and operand.numel() > 0
        for operand in operands
    )


def _with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return _with_contiguous_rows(tensor.reshape(-1, tensor.shape[-1]))


def _row_major(term: Term) -> Term:
    left, right, transposed = term
    if isinstance(right, torch.Tensor) and right.stride(1) != 1:
        right, transposed = _with_contiguous_rows(right.T), not transposed
    return Term(_with_contiguous_rows(left), right, transposed)


class CpuKernels(Reference):
    def __init__(self, name: str, path: str, *, amx: bool = False) -> None:
        self.name = name
        self.library = abi.Library(path)
        self.amx = amx

    def quantize_nibbles(
        self, values: torch.Tensor, codebook: str, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not _native(values):
            return super().quantize_nibbles(values, codebook, block_size)
        row = _as_rows(values)
        packed = values.new_empty((len(values) + 1) // 2, dtype=torch.uint8)
        absmax = values.new_empty(math.ceil(len(values) / block_size), dtype=torch.float32)
        thresholds, codes = (part.float() for part in codebooks.encoder(codebook, values.device))
        addresses = (part.data_ptr() for part in (thresholds, codes, packed, absmax))
        self.library.call("nt_quantize_nibbles", abi.matrix(row), block_size, *addresses)
        return packed, absmax

    def quantize_int8(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = rows.contiguous()
        if not _native(rows):
            return super().quantize_int8(rows)
        codes = rows.new_empty(rows.shape, dtype=torch.int8)
        absmax = rows.new_empty(len(rows), dtype=torch.float32)
        self.library.call("nt_quantize_int8", abi.matrix(rows), codes.data_ptr(), absmax.data_ptr())
        return codes, absmax

    def dequantize(self, packed: Packed, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in abi.FORMATS or not _native(packed):
            return super().dequantize(packed, dtype)
        out = packed.codes.new_empty(packed.shape, dtype=dtype)
        rows = out.view(-1, out.shape[-1] if out.dim() else 1)
        self.library.call("nt_dequantize", abi.packed_matrix(packed, *rows.shape), abi.matrix(rows))
        return out

    def matmul(
        self,
        terms: Sequence[Term],
        *,
        scale: float = 1.0,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        first = terms[0]
        rows, cols = len(first.left), first.right.shape[0 if first.transposed else 1]
        # torch's matmul reaches the AMX tiles, which vector code cannot keep up with.
        on_amx = self.amx and first.left.dtype == torch.bfloat16 and rows >= _ROWS_FOR_AMX
        if on_amx or not all(_native(term.left, term.right) for term in terms):
            return super().matmul(terms, scale=scale, bias=bias, dtype=dtype)

        terms = [_row_major(term) for term in terms]
        structs = (abi.Term * len(terms))(*(_term_struct(term, rows, cols) for term in terms))
        out = first.left.new_empty(rows, cols, dtype=dtype)
        if bias is not None:
            bias = bias.to(out.device, torch.float32).expand(cols).contiguous()
        address = None if bias is None else bias.data_ptr()
        self.library.call("nt_matmul", structs, len(terms), scale, address, abi.matrix(out))
        return out

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        tokens, heads, width = query.shape
        fits = (
            sum(pattern.lengths) == tokens
            and key.shape == (tokens, value.shape[1], width)
            and len(value) == tokens
            and heads % key.shape[1] == 0
        )
        if pattern.dropout or not fits or not _native(query, key, value):
            return super().attention(query, key, value, pattern)
        inputs = map(_with_contiguous_rows, (query, key, value))
        return _Attention.apply(self.library, pattern, *inputs)

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        if weight.shape != x.shape[-1:] or not _native(x, weight):
            return super().rms_norm(x, weight, eps)
        return _RmsNorm.apply(self.library, x, weight.float().contiguous(), eps)

    def gate(self, gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
        if (gate.shape, gate.dtype) != (up.shape, up.dtype) or not _native(gate, up):
            return super().gate(gate, up, activation)
        return _Gate.apply(self.library, abi.ACTIVATIONS[activation], gate, up)


def _term_struct(term: Term, rows: int, cols: int) -> abi.Term:
    left, right, transposed = term
    depth = left.shape[1]
    if len(left) != rows or right.shape != ((cols, depth) if transposed else (depth, cols)):
        raise RuntimeError(
            f"Cannot multiply {list(left.shape)} by {list(right.shape)}{'.T' * transposed}."
        )
    if isinstance(right, Packed):
        return abi.Term(abi.matrix(left), abi.packed_matrix(right, *right.shape), transposed)
    return abi.Term(abi.matrix(left), abi.matrix(right), transposed)


def _attention_struct(
    pattern: AttentionPattern, log_sums: torch.Tensor, *tensors: torch.Tensor
) -> abi.Attention:
    examples = len(pattern.lengths)
    bounds = (ctypes.c_int64 * (examples + 1))(*accumulate(pattern.lengths, initial=0))
    options = (pattern.window or 0, pattern.scale, pattern.softcap or 0)
    return abi.Attention(*map(abi.heads, tensors), log_sums.data_ptr(), bounds, examples, *options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: abi.Library,
        pattern: AttentionPattern,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        tokens, heads, _ = query.shape
        out = query.new_empty(tokens, heads, value.shape[2])
        log_sums = query.new_empty(heads, tokens, dtype=torch.float32)
        library.call("nt_attention", _attention_struct(pattern, log_sums, query, key, value, out))
        ctx.library, ctx.pattern = library, pattern
        ctx.save_for_backward(log_sums, query, key, value, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        log_sums, query, key, value, out = ctx.saved_tensors
        grad, grad_query = _with_contiguous_rows(grad), query.new_empty(query.shape)
        per_head = [log_sums.new_empty(query.shape), log_sums.new_empty(out.shape)]
        problem = _attention_struct(ctx.pattern, log_sums, query, key, value, out)
        grads = map(abi.heads, (grad, grad_query, *per_head))
        ctx.library.call("nt_attention_backward", problem, *grads)
        grad_key, grad_value = (part.unflatten(1, (key.shape[1], -1)).sum(2) for part in per_head)
        return None, None, grad_query, grad_key, grad_value


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, x: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        rows, out = _as_rows(x), x.new_empty(x.shape)
        written = abi.matrix(_as_rows(out))
        library.call("nt_rms_norm", abi.matrix(rows), weight.data_ptr(), eps, written)
        ctx.library, ctx.eps = library, eps
        ctx.save_for_backward(rows, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad_rows, out = _as_rows(grad), rows.new_empty(rows.shape)
        operands = (abi.matrix(grad_rows), abi.matrix(rows), weight.data_ptr(), ctx.eps)
        ctx.library.call("nt_rms_norm_backward", *operands, abi.matrix(out))
        return None, out.view(grad.shape), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, activation: int, gate: torch.Tensor, up: torch.Tensor
    ) -> torch.Tensor:
        inputs, out = (_as_rows(gate), _as_rows(up)), gate.new_empty(gate.shape)
        library.call("nt_gate", activation, *map(abi.matrix, (*inputs, _as_rows(out))))
        ctx.library, ctx.activation = library, activation
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = (_as_rows(grad), *ctx.saved_tensors)
        grads = [grad.new_empty(inputs[0].shape) for _ in range(2)]
        ctx.library.call("nt_gate_backward", ctx.activation, *map(abi.matrix, (*inputs, *grads)))
        return None, None, *(part.view(grad.shape) for part in grads)
