"""Quantizing, counting and identifying the layers of any module."""

import hashlib
import re
from dataclasses import dataclass

import torch
from torch import nn

from nibbletune.quant.layers import (
    PackedLinear,
    is_plain_linear,
    replace_module,
    weight_of,
    with_float_weight,
)
from nibbletune.quant.spec import QuantSpec, is_skipped
from nibbletune.quant.tensor import quantize_tensor, require_finite


def packed_layers(module: nn.Module) -> dict[str, PackedLinear]:
    return {
        name: layer for name, layer in module.named_modules() if isinstance(layer, PackedLinear)
    }


def float_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that could be quantized."""
    return {name: layer for name, layer in module.named_modules() if is_plain_linear(layer)}


def quantize_layers(module: nn.Module, names: list[str], spec: QuantSpec) -> None:
    # Checked first, so that a bad weight leaves the whole module as it was.
    for name in names:
        require_finite(module.get_parameter(f"{name}.weight"), f"{name}.weight")
    for name in names:
        layer = module.get_submodule(name)
        weight = weight_of(layer)
        assert isinstance(weight, torch.Tensor)
        packed = quantize_tensor(weight, spec, f"{name}.weight")
        replace_module(module, name, PackedLinear(packed, layer))


def dequantize_layers(module: nn.Module, dtype: torch.dtype) -> None:
    for name in list(packed_layers(module)):
        layer = module.get_submodule(name)
        assert isinstance(layer, PackedLinear)
        replace_module(module, name, with_float_weight(layer, layer.packed.dequantize(dtype)))


def skip_entries(float_names: list[str], packed_names: list[str]) -> list[str]:
    """A skip list that matches the first names and none of the second."""
    return [
        f"{re.escape(name)}$" if any(is_skipped(other, [name]) for other in packed_names) else name
        for name in float_names
    ]


def packed_hash(module: nn.Module) -> str:
    """Identifies the packed weights, whatever the layers are called or wrapped in."""
    digests = []
    for layer in packed_layers(module).values():
        digest = hashlib.sha256()
        for part in layer.packed.parts():
            digest.update(part.cpu().numpy().data)
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


@dataclass(frozen=True)
class ParameterCount:
    total: int
    trainable: int
    quantized: int
    bytes: int


def count_parameters(module: nn.Module) -> ParameterCount:
    """Counts a packed weight by its logical shape, and a tied weight once."""
    layers = packed_layers(module).values()
    quantized = sum(layer.in_features * layer.out_features for layer in layers)
    storage = {id(p) for layer in layers for p in layer.parameters() if p is not layer.bias}
    plain = [p for p in module.parameters() if id(p) not in storage]
    return ParameterCount(
        total=quantized + sum(p.numel() for p in plain),
        trainable=sum(p.numel() for p in plain if p.requires_grad),
        quantized=quantized,
        bytes=sum(p.numel() * p.element_size() for p in module.parameters()),
    )
