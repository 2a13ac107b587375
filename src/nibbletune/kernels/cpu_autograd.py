"""The C++ kernels for a model's own operations, each with its backward pass."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels import abi, buffers
from nibbletune.kernels.abi import with_contiguous_rows
from nibbletune.kernels.dropout import Dropout
from nibbletune.kernels.operands import AttentionPattern

_TASKS_PER_THREAD = 3


def attention_settings(pattern: AttentionPattern, heads: int, groups: int) -> abi.Attention:
    """For causal attention, and with no tensors yet."""
    spans = abi.spans(pattern.lengths)
    # Heads that share keys share the work of unpacking them, unless that leaves threads idle.
    apart = pattern.shared.count(0) or spans.examples
    enough = apart * groups >= _TASKS_PER_THREAD * torch.get_num_threads()
    return abi.Attention(
        bounds=spans.bounds,
        examples=spans.examples,
        heads_per_task=heads // groups if enough else 1,
        window=pattern.window or 0,
        scale=pattern.scale,
        softcap=pattern.softcap or 0,
        causal=True,
        shared=abi.counts(pattern.shared),
    )


def _attention_struct(
    pattern: AttentionPattern,
    dropout: Dropout | None,
    log_sums: torch.Tensor,
    *tensors: torch.Tensor,
) -> abi.Attention:
    problem = attention_settings(pattern, tensors[0].shape[1], tensors[1].shape[1])
    problem.query, problem.key, problem.value, problem.out = map(abi.heads, tensors)
    problem.log_sums = log_sums.data_ptr()
    if dropout is not None:
        problem.causal, problem.dropout = False, abi.Dropout(*dropout)
    return problem


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: abi.Library,
        pattern: AttentionPattern,
        dropout: Dropout | None,  # None for causal attention
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        tokens, heads, _ = query.shape
        out = buffers.empty((tokens, heads, value.shape[2]), query.dtype)
        log_sums = query.new_empty(heads, tokens, dtype=torch.float32)
        library.call(
            "nt_attention", _attention_struct(pattern, dropout, log_sums, query, key, value, out)
        )
        ctx.library, ctx.pattern, ctx.dropout = library, pattern, dropout
        ctx.save_for_backward(log_sums, query, key, value, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        log_sums, query, key, value, out = ctx.saved_tensors
        problem = _attention_struct(ctx.pattern, ctx.dropout, log_sums, query, key, value, out)
        tokens, groups, tasks = len(key), key.shape[1], query.shape[1] // problem.heads_per_task
        dtype = key.dtype if tasks == groups else torch.float32
        per_task = [buffers.empty((tokens, tasks, part.shape[2]), dtype) for part in (key, value)]
        grad, grad_query = with_contiguous_rows(grad), buffers.empty_like(query)
        grads = map(abi.heads, (grad, grad_query, *per_task))
        ctx.library.call("nt_attention_backward", problem, *grads)
        if tasks != groups:
            per_task = [part.unflatten(1, (groups, -1)).sum(2) for part in per_task]
        return None, None, None, grad_query, *per_task


class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: abi.Library, dropout: Dropout, x: torch.Tensor) -> torch.Tensor:
        ctx.library, ctx.dropout = library, dropout
        x, out = x.contiguous(), buffers.empty_like(x)
        library.call("nt_dropout", abi.Dropout(*dropout), abi.flat(x), abi.flat(out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, Drop.apply(ctx.library, ctx.dropout, grad)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        ctx.library = library
        ctx.save_for_backward(cos, sin)
        return _rotate(library, x, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, _rotate(ctx.library, grad, cos, sin, backward=True), None, None


def _rotate(
    library: abi.Library, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, backward: bool
) -> torch.Tensor:
    rows, out = with_contiguous_rows(x.flatten(1)), buffers.empty_like(x)
    inputs = map(abi.matrix, (rows, cos, sin))
    library.call("nt_rotary", *inputs, backward, abi.matrix(out.flatten(1)))
    return out


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, x: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        x, out = x.contiguous(), buffers.empty_like(x)
        library.call("nt_rms_norm", abi.flat(x), weight.data_ptr(), eps, abi.flat(out))
        ctx.library, ctx.eps = library, eps
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad, out = grad.contiguous(), buffers.empty_like(x)
        operands = (abi.flat(grad), abi.flat(x), weight.data_ptr(), ctx.eps)
        ctx.library.call("nt_rms_norm_backward", *operands, abi.flat(out))
        return None, out, None, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, activation: int, gate: torch.Tensor, up: torch.Tensor
    ) -> torch.Tensor:
        inputs, out = (gate.contiguous(), up.contiguous()), buffers.empty_like(gate)
        library.call("nt_gate", activation, None, *map(abi.flat, (*inputs, out)))
        ctx.library, ctx.activation = library, activation
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, grads = (
            (grad.contiguous(), *ctx.saved_tensors),
            (buffers.empty_like(grad), buffers.empty_like(grad)),
        )
        ctx.library.call(
            "nt_gate_backward", ctx.activation, None, *map(abi.flat, (*inputs, *grads))
        )
        return None, None, *grads


class GateHalves(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: abi.Library, activation: int, both: torch.Tensor, gains: torch.Tensor
    ) -> torch.Tensor:
        out = buffers.empty((len(both), both.shape[1] // 2), both.dtype)
        matrices = map(abi.matrix, (*both.chunk(2, 1), out))
        library.call("nt_gate", activation, abi.RowGains(gains.data_ptr()), *matrices)
        ctx.library, ctx.activation = library, activation
        ctx.save_for_backward(both, gains)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (both, gains), grad = ctx.saved_tensors, grad.contiguous()
        grad_both, grad_gains = buffers.empty_like(both), torch.empty_like(gains)
        matrices = map(abi.matrix, (grad, *both.chunk(2, 1), *grad_both.chunk(2, 1)))
        row_gains = abi.RowGains(gains.data_ptr(), grad_gains.data_ptr())
        ctx.library.call("nt_gate_backward", ctx.activation, row_gains, *matrices)
        return None, None, grad_both, grad_gains
