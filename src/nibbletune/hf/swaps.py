"""Fused RMSNorm and gated MLP, attached only to modules that are shown to compute the same."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import nn

from nibbletune import kernels

Forward = Callable[[torch.Tensor], torch.Tensor]

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@contextmanager
def fused_modules(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Yields the modules that were swapped."""
    swapped: list[nn.Module] = []
    try:
        for module in list(model.modules()):
            if forward := _fused_forward(module):
                module.forward = forward
                swapped.append(module)
        yield swapped
    finally:
        for module in swapped:
            del module.forward


@torch.no_grad()
def _fused_forward(module: nn.Module) -> Forward | None:
    if "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    children = {name for name, _ in module.named_children()}
    own = [name for name, _ in module.named_parameters(recurse=False)]
    if type(module).__name__.endswith("RMSNorm") and own == ["weight"] and not children:
        return _fused_norm(module)
    if children == {*_PROJECTIONS, "act_fn"} and not own:
        return _fused_mlp(module)
    return None


def _fused_norm(norm: Any) -> Forward | None:
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if eps is None or norm.weight.dim() != 1 or norm.weight.requires_grad:
        return None

    def with_gain(gain: torch.Tensor) -> Forward:
        def forward(x: torch.Tensor) -> torch.Tensor:
            if x.dtype != norm.weight.dtype:  # each model has its own rule for the result's dtype
                return type(norm).forward(norm, x)
            return kernels.backend_for(x).rms_norm(x, gain, eps)

        return forward

    x = _probe(len(norm.weight), norm.weight.device).to(norm.weight.dtype)
    gains = (norm.weight.float(), norm.weight.float() + 1)  # Gemma stores the gain less one
    return _first_equal(map(with_gain, gains), x, norm.forward(x))


def _fused_mlp(mlp: Any) -> Forward | None:
    def with_activation(activation: kernels.Activation) -> Forward:
        def forward(x: torch.Tensor) -> torch.Tensor:
            gated = kernels.backend_for(x).gate(mlp.gate_proj(x), mlp.up_proj(x), activation)
            return mlp.down_proj(gated)

        return forward

    # Stand-ins leave only the module's own arithmetic, and reach values where a clamp would show.
    stand_ins = (nn.Identity(), nn.ZeroPad1d((1, -1)), nn.ZeroPad1d((2, -2)))
    projections = {name: getattr(mlp, name) for name in _PROJECTIONS}
    x = _probe(64, next(mlp.parameters()).device)
    mlp._modules.update(zip(_PROJECTIONS, stand_ins, strict=True))
    was_training, mlp.training = mlp.training, True  # so that any dropout shows
    try:
        candidates = map(with_activation, get_args(kernels.Activation))
        return _first_equal(candidates, x, mlp.forward(x))
    except Exception:  # it does something with its projections other than call them
        return None
    finally:
        mlp._modules.update(projections)
        mlp.training = was_training


def _probe(width: int, device: torch.device) -> torch.Tensor:
    """Rows from tiny to large, each growing along its length."""
    noise = torch.randn(1, 4, width, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor([1e-3, 1, 3, 300])[:, None]
    return (noise * sizes * torch.linspace(0.2, 2, width)).to(device)


def _first_equal(
    candidates: Iterator[Forward], x: torch.Tensor, expected: torch.Tensor
) -> Forward | None:
    tolerance = max(2 * torch.finfo(x.dtype).eps, 4e-6)
    for candidate in candidates:
        found = candidate(x)
        if (found.shape, found.dtype) == (expected.shape, expected.dtype):
            error = (found.float() - expected.float()).norm(dim=-1)
            if (error <= tolerance * expected.float().norm(dim=-1)).all():
                return candidate
    return None
