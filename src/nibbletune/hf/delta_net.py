"""Qwen3.5's linear attention in our own kernels, where a probe shows that they agree with it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nibbletune import kernels
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.operands import DeltaHeads

_LAYERS = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj", "conv1d", "norm"}
_FROZEN = ("A_log", "dt_bias", "conv1d.weight", "norm.weight")
_SIZES = ("num_k_heads", "head_k_dim", "num_v_heads", "head_v_dim")
_PROBE_TOKENS = 12


@contextmanager
def no_advice_to_install_kernels(model: Any) -> Iterator[None]:
    """transformers calls its own code slow and names two packages. Neither runs on a CPU."""

    def applies(record: logging.LogRecord) -> bool:
        return (
            model.device.type != "cpu" or "falling back to its reference" not in record.getMessage()
        )

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(applies)
    try:
        yield
    finally:
        logger.removeFilter(applies)


@torch.no_grad()
def fused_delta_net(
    mixer: Any, lengths: Callable[[], tuple[int, ...]]
) -> Callable[..., Any] | None:
    """On other devices, transformers' chunked form is the faster."""
    weights = dict(mixer.named_parameters())
    if (
        mixer._modules.keys() != _LAYERS
        or not all(name in weights and not weights[name].requires_grad for name in _FROZEN)
        or any(hasattr(weights[name], "placements") for name in _FROZEN)
        or not all(hasattr(mixer, name) for name in _SIZES)
        or not isinstance(kernels.backend_for(mixer.A_log), CpuKernels)
    ):
        return None
    fused, dtype = _Fused(mixer), mixer.conv1d.weight.dtype
    noise = torch.Generator().manual_seed(0)
    x = torch.randn(1, _PROBE_TOKENS, mixer.hidden_size, generator=noise).to(dtype)
    expected = mixer.forward(x).float()
    error = (fused(x, (_PROBE_TOKENS,)) - expected).norm() / expected.norm()
    if not error <= max(4 * torch.finfo(dtype).eps, 1e-4):
        return None
    own = mixer.forward

    def forward(hidden_states: torch.Tensor, **options: Any) -> Any:
        sizes = lengths()
        return fused(hidden_states, sizes) if sizes else own(hidden_states, **options)

    return forward


class _Fused:
    def __init__(self, mixer: Any) -> None:
        self._mixer, self._heads = mixer, DeltaHeads(*(getattr(mixer, name) for name in _SIZES))
        self._taps = mixer.conv1d.weight[:, 0].T.float().contiguous()
        self._rates, self._gain = -mixer.A_log.float().exp(), mixer.norm.weight.float()

    def __call__(self, x: torch.Tensor, lengths: tuple[int, ...]) -> torch.Tensor:
        mixer, backend, by_head = self._mixer, kernels.backend_for(x), (-1, self._heads.value_width)
        layers: list[nn.Module] = [mixer._modules[f"in_proj_{n}"] for n in ("qkv", "z", "b", "a")]
        mixed, gates, strengths, steps = (layer(x).squeeze(0) for layer in layers)
        log_decays = self._rates * functional.softplus(steps.float() + mixer.dt_bias)
        mixed = backend.short_convolution(mixed, self._taps, lengths)
        read = backend.delta_rule(
            mixed, log_decays, strengths.float().sigmoid(), self._heads, lengths
        )
        normed = backend.rms_norm(read.view(by_head), self._gain, mixer.norm.variance_epsilon)
        gated = (part.view(1, len(read), -1) for part in (gates, normed))
        return mixer.out_proj(
            kernels.recomputable(partial(backend.gate, activation="silu"), *gated)
        )
