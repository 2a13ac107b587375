"""Folding adapters into float layers, and checking each result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from nibbletune import kernels
from nibbletune.adapters.lora import LoraLayer, adapted_layers
from nibbletune.errors import NibbletuneError, log
from nibbletune.quant.layers import replace_module, with_float_weight
from nibbletune.quant.tensor import require_finite

_PROBE_ROWS = 16


class MergedLayer(NamedTuple):
    """Norms of outputs on random inputs."""

    name: str
    output: float
    update: float  # the adapter's share of the output
    difference: float  # between the merged layer and the adapted one

    @property
    def error(self) -> float:
        return self.difference / self.output if self.output else self.difference


@torch.no_grad()
def merge_layers(model: nn.Module, dtype: torch.dtype) -> Iterator[MergedLayer]:
    """Replaces each adapted layer in turn, so that only one is in float32 at a time."""
    names = list(adapted_layers(model))
    for name in names:
        for part, factor in model.get_submodule(name).named_parameters(prefix=name):
            if factor.is_floating_point():
                require_finite(factor, part)
    for name in names:
        layer = model.get_submodule(name)
        assert isinstance(layer, LoraLayer)
        weight = layer.merged_weight().to(dtype)
        result = _compare(name, layer, weight)
        # Twice the worst that rounding to `dtype` can do, or what float32 sums may differ by.
        if not result.error <= max(torch.finfo(dtype).eps, 1e-3):
            raise NibbletuneError(
                f"Merged as {dtype}, {name} differs from the adapted layer by {result.error:.2g} "
                "of its output. Merge in float32."
            )
        replace_module(model, name, with_float_weight(layer.base_layer, weight))
        yield result


def warn_if_rounded_away(merged: list[MergedLayer]) -> None:
    update = math.hypot(*(layer.update for layer in merged))
    rounding = math.hypot(*(layer.difference for layer in merged))
    if rounding > update / 2 > 0:
        log.warning(
            f"Rounding the merged weights changed them {rounding / update:.0%} as much as the "
            "fine-tune did. Merge in float32 to keep it exactly."
        )


def _compare(name: str, layer: LoraLayer, weight: torch.Tensor) -> MergedLayer:
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(_PROBE_ROWS, layer.in_features, generator=seeded, dtype=torch.float32)
    x = x.to(weight.device)
    # By the route that training took, which never forms the merged weight.
    projections = [layer.projection()._replace(bias=None), layer.update()]
    adapted, update = kernels.project(x, projections, layer.scale)
    difference = functional.linear(x, weight.float()) - adapted
    return MergedLayer(name, *(float(part.norm()) for part in (adapted, update, difference)))
