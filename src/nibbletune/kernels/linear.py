"""Frozen weights and their low-rank updates, as differentiable products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nibbletune.kernels import eight_bit_trial
from nibbletune.kernels.autograd import as_rows, batched
from nibbletune.kernels.compiled import traceable_projection
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_projections import ForOneToken
from nibbletune.kernels.dispatch import backend_for
from nibbletune.kernels.eight_bit import directions_of
from nibbletune.kernels.operands import Packed, Projection, Term
from nibbletune.kernels.recompute import Recipe, recipe_of
from nibbletune.kernels.reference import widened


def project(
    x: torch.Tensor,
    projections: Sequence[Projection],
    scale: float = 1.0,
    dropped: torch.Tensor | None = None,
) -> Sequence[torch.Tensor]:
    """Each projection's output. The updates read `dropped` in place of `x`, if it is given."""
    kind = x.device.type
    # Only meta has no autocast, and torch.compile cannot follow the question in torch 2.11.
    if not x.is_meta and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return project(x.to(torch.get_autocast_dtype(kind)), projections, scale, dropped)
    if any(getattr(each.weight, "columns", None) is not None for each in projections):
        return [_in_stored_order(x, each, scale, dropped) for each in projections]
    if torch.compiler.is_compiling():
        return [traceable_projection(x, each, scale, dropped) for each in projections]
    recipe, dropped = (recipe_of(x), None) if dropped is None else (None, dropped.to(x.dtype))
    backend = backend_for(x)
    if dropped is None and backend.can_project(x, projections):
        outs = backend.project(x, projections, scale, recipe)
    else:
        outs = [
            _Linear.apply(x, dropped, bias, down, up, scale, weight, recipe)
            for weight, bias, down, up in projections
        ]
    if trial := eight_bit_trial.current.get():
        trial.see_projections(x, projections, outs)
    return outs


def _in_stored_order(
    x: torch.Tensor, projection: Projection, scale: float, dropped: torch.Tensor | None
) -> torch.Tensor:
    """The weight's columns are shuffled, so all that meets them is shuffled alike."""
    weight, bias, down, up = projection
    if isinstance(weight, Packed) and (order := weight.columns) is not None:
        down, dropped = (t if t is None else t.index_select(-1, order) for t in (down, dropped))
        x, weight = x.index_select(-1, order), replace(weight, columns=None)
    return project(x, [Projection(weight, bias, down, up)], scale, dropped)[0]


class Projector:
    """`project` for one job. Frozen projections skip its checks from the second token on."""

    def __init__(self, projections: Sequence[Projection], scale: float) -> None:
        self._projections, self._scale = projections, scale
        parts = (part for projection in projections for part in projection)
        self._frozen = not any(getattr(part, "requires_grad", False) for part in parts)
        self._ready: ForOneToken | None = None

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        plain = not (x.requires_grad or torch.is_autocast_enabled("cpu"))
        if self._frozen and plain and not torch.compiler.is_compiling():
            if self._ready and self._ready.takes(x):
                return self._ready(x)
            if x.numel() == x.shape[-1]:
                backend = backend_for(x)
                if isinstance(backend, CpuKernels) and backend.can_project(x, self._projections):
                    self._ready = ForOneToken(backend.library, x, self._projections, self._scale)
        return project(x, self._projections, self._scale)


class _Linear(torch.autograd.Function):
    """One projection, from any backend's matmul."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        bias: torch.Tensor | None,
        down: torch.Tensor | None,
        up: torch.Tensor | None,
        scale: float,
        weight: torch.Tensor | Packed | None,
        recipe: Recipe | None,
    ) -> torch.Tensor:
        matmul, batch, x = backend_for(x).matmul, x.shape[:-1], as_rows(x)
        ctx.directions = directions_of(weight)
        terms = [] if weight is None else [Term(x, weight, True, ctx.directions.forward)]
        if down is not None and up is not None:
            source = x if dropped is None else as_rows(dropped)
            narrow = matmul([Term(source, down, transposed=True)], scale=scale)
            terms.append(Term(narrow, up, transposed=True))
            ctx.save_for_backward(None if recipe else source, narrow, down, up)
            ctx.recipe = recipe
        ctx.weight, ctx.scale, ctx.has_dropout = weight, scale, dropped is not None
        return batched(matmul(terms, bias=bias), batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        matmul, batch, grad = backend_for(grad).matmul, grad.shape[:-1], as_rows(grad)
        wants_x, wants_dropped, wants_bias, wants_down, wants_up, *_ = ctx.needs_input_grad
        grad_dropped = grad_down = grad_up = None
        terms = (
            [] if ctx.weight is None else [Term(grad, ctx.weight, False, ctx.directions.backward)]
        )
        if saved := ctx.saved_tensors:
            source, narrow, down, up = saved
            if source is None:
                source = as_rows(ctx.recipe.value)
                del ctx.recipe  # this node lives until the whole pass ends
            grad_narrow = matmul([Term(grad, up)], scale=ctx.scale)
            if wants_down:
                grad_down = matmul([Term(grad_narrow.T, source)], dtype=down.dtype)
            if wants_up:
                grad_up = matmul([Term(narrow.T, grad)], dtype=up.dtype).T
            if not ctx.has_dropout:
                terms.append(Term(grad_narrow, down))
            elif wants_dropped:
                grad_dropped = batched(matmul([Term(grad_narrow, down)]), batch)
        grad_x = batched(matmul(terms), batch) if wants_x and terms else None
        grad_bias = widened(grad).sum(0) if wants_bias else None
        return grad_x, grad_dropped, grad_bias, grad_down, grad_up, None, None, None
