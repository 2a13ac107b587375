"""Quantizing, counting and identifying the layers of any module."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import nn

from nibbletune.quant.experts import fused_parameters
from nibbletune.quant.layers import (
    PackedLayer,
    dtype_of,
    packable_type,
    plain_type,
    replace_module,
    weight_of,
    with_float_weight,
    with_packed_weight,
)
from nibbletune.quant.spec import QuantSpec, is_skipped
from nibbletune.quant.tensor import PackedTensor, quantize_tensor, require_finite


def packed_layers(module: nn.Module) -> dict[str, PackedLayer]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, PackedLayer)}


def commonest_type(layers: Iterable[PackedLayer]) -> str:
    """A GGUF file mixes several."""
    return Counter(layer.quant_type for layer in layers).most_common(1)[0][0]


def float_layers(module: nn.Module, types: Collection[str] = ("linear",)) -> dict[str, nn.Module]:
    """The layers that could be quantized."""
    return {name: layer for name, layer in module.named_modules() if plain_type(layer) in types}


def float_names(module: nn.Module, types: Collection[str]) -> list[str]:
    """Of those, and of the layers that fused experts would have once opened."""
    return [*float_layers(module, types), *(fused_parameters(module) if "experts" in types else ())]


def packed_types(module: nn.Module) -> list[str]:
    found = {str(packable_type(layer.shell)) for layer in packed_layers(module).values()}
    return sorted(found | {"linear"})


def quantize_layers(module: nn.Module, names: list[str], spec: QuantSpec) -> None:
    # Checked first, so that a bad weight leaves the whole module as it was.
    for name in names:
        require_finite(module.get_parameter(f"{name}.weight"), f"{name}.weight")
    for name in names:
        layer = module.get_submodule(name)
        weight = weight_of(layer)
        assert isinstance(weight, torch.Tensor)
        packed = quantize_tensor(weight, spec, f"{name}.weight")
        replace_module(module, name, with_packed_weight(layer, packed))


def dequantize_layers(
    module: nn.Module, dtype: torch.dtype | None = None, names: list[str] | None = None
) -> None:
    """By default all of them, each into the dtype that it computes in. Tied ones stay tied."""
    decoded: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    uses = Counter(id(layer.codes) for layer in packed_layers(module).values())
    for name in list(packed_layers(module)) if names is None else names:
        layer = module.get_submodule(name)
        assert isinstance(layer, PackedLayer)
        _, shared = decoded.get(id(layer.codes), (None, None))
        matrix = layer.packed.dequantize(dtype or dtype_of(layer)) if shared is None else shared
        replace_module(module, name, plain := with_float_weight(layer, matrix))
        if shared is not None:
            plain.weight = shared
        elif uses[id(layer.codes)] > 1:
            decoded[id(layer.codes)] = layer.codes, plain.get_parameter("weight")


def skip_entries(float_names: list[str], packed_names: list[str]) -> list[str]:
    """A skip list that matches the first names and none of the second."""
    return [
        f"{re.escape(name)}$" if any(is_skipped(other, [name]) for other in packed_names) else name
        for name in float_names
    ]


def packed_hash(module: nn.Module) -> str:
    """Identifies the packed weights, whatever the layers are called or wrapped in."""
    return hash_of(layer.packed for layer in packed_layers(module).values())


def hash_of(weights: Iterable[PackedTensor]) -> str:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # every load of a run waits for it
        return hashlib.sha256(b"".join(sorted(threads.map(_digest, weights)))).hexdigest()


def _digest(weight: PackedTensor) -> bytes:
    digest = hashlib.sha256()
    for part in weight.parts():
        digest.update(part.cpu().numpy().data)
    return digest.digest()


@dataclass(frozen=True)
class ParameterCount:
    total: int
    trainable: int
    quantized: int
    bytes: int


def count_parameters(module: nn.Module) -> ParameterCount:
    """Counts a packed weight by its logical shape, and a tied weight once."""
    layers = packed_layers(module).values()
    quantized = sum({id(layer.codes): layer.matrix_shape.numel() for layer in layers}.values())
    storage = {id(p) for layer in layers for p in layer.parameters() if p is not layer.bias}
    plain = [p for p in module.parameters() if id(p) not in storage]
    return ParameterCount(
        total=quantized + sum(p.numel() for p in plain),
        trainable=sum(p.numel() for p in plain if p.requires_grad),
        quantized=quantized,
        bytes=sum(p.numel() * p.element_size() for p in module.parameters()),
    )
