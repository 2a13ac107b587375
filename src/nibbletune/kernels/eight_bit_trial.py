"""Measuring, in a float pass, how far each weight's products would be off in integers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch

from nibbletune.kernels import eight_bit
from nibbletune.kernels.autograd import as_rows
from nibbletune.kernels.dispatch import backend_for
from nibbletune.kernels.eight_bit import Directions, Weight, key_of
from nibbletune.kernels.operands import Packed, Projection, Term

_ROWS_COMPARED = 48


class Trial:
    def __init__(self) -> None:
        # By a weight's key, the relative errors of its forward and its backward product.
        self._errors = defaultdict[int, list[float]](lambda: [0.0, 0.0])

    def errors_of(self, weight: Weight) -> list[float]:
        """Empty if it did not run. A stack of experts has the errors of its worst."""
        start, size = key_of(weight), weight.codes.nbytes if isinstance(weight, Packed) else 1
        pairs = (pair for key, pair in self._errors.items() if start <= key < start + size)
        return list(map(max, zip(*pairs, strict=True)))

    def see_projections(
        self, x: torch.Tensor, projections: Sequence[Projection], outs: Sequence[torch.Tensor]
    ) -> None:
        for (weight, *_), out in zip(projections, outs, strict=True):
            if isinstance(weight, Packed) or (weight is not None and not torch.is_grad_enabled()):
                self._compare(weight, 0, x)  # a float weight is then a frozen tower's
                if out.requires_grad:
                    out.register_hook(partial(self._compare, weight, 1))

    def see_head(self, weight: Weight, gradient_in: Callable[[Directions], torch.Tensor]) -> None:
        """A softmax magnifies the error of its logits, so the head is judged by its gradient."""
        exact = gradient_in(eight_bit.FLOAT)
        for side, directions in enumerate((Directions(forward=True), Directions(backward=True))):
            error = (gradient_in(directions) - exact).norm() / exact.norm().clamp(min=1e-30)
            self._note(weight, side, error)

    @torch.no_grad()
    def _compare(self, weight: Weight, side: int, values: torch.Tensor | None) -> None:
        if values is None:
            return
        rows = as_rows(values)
        rows = rows[rows.any(1)]  # a token that no loss depends on has no gradient
        if len(rows := rows[:: -(-len(rows) // _ROWS_COMPARED) or 1]):
            multiply = partial(backend_for(rows).matmul, dtype=torch.float32)
            exact, found = (
                multiply([Term(rows, weight, not side, flag)]) for flag in (False, True)
            )
            # Row by row, or the first token's huge values would hide all the others' errors.
            errors = (found - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)
            self._note(weight, side, errors.square().mean().sqrt())

    def _note(self, weight: Weight, side: int, error: torch.Tensor) -> None:
        errors = self._errors[key_of(weight)]
        errors[side] = max(errors[side], float(error.nan_to_num(nan=torch.inf)))


current = ContextVar[Trial | None]("trial", default=None)


@contextmanager
def trial() -> Iterator[Trial]:
    previous = current.set(opened := Trial())
    try:
        yield opened
    finally:
        current.reset(previous)
