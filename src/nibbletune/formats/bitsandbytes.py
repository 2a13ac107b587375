"""bitsandbytes checkpoints, and our extension of them: a layer's tensors, and the config."""

import json
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.kernels import codebooks
from nibbletune.kernels.operands import NESTED_BLOCK_SIZE, NestedScales
from nibbletune.quant.layers import PackedLayer, is_linear
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import PackedTensor, require_finite

OWN_METHOD = "nibbletune"  # for what bitsandbytes cannot load (docs/formats.md)
_OWN_VERSION = 1
PACKS = ("linear",)  # bitsandbytes leaves every other type of layer in float
_STATE = "weight.quant_state.bitsandbytes__"
_OWN_STATE = f"weight.quant_state.{OWN_METHOD}"

# After the layer's name and a dot.
LAYER_KEYS = (
    "weight",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    f"{_STATE}nf4",
    f"{_STATE}fp4",
    _OWN_STATE,
    "SCB",
    "weight_format",
)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: object) -> torch.dtype:
    dtype = getattr(torch, str(name).removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise NibbletuneError(f"'{name}' is not a dtype.")
    return dtype


def write_layer(weight: PackedTensor, storage_dtype: torch.dtype) -> dict[str, torch.Tensor]:
    if weight.type == "int8":
        row_major = torch.tensor(0, dtype=torch.uint8)
        codes = weight.codes.view(weight.shape)
        return {"weight": codes, "SCB": weight.scales, "weight_format": row_major}
    if weight.codes.numel() % storage_dtype.itemsize:
        raise NibbletuneError(
            f"A quantized {list(weight.shape)} weight is not a whole number of {storage_dtype} "
            "values. Use storage_dtype=torch.uint8."
        )
    tensors = {
        "weight": weight.codes.view(-1).view(storage_dtype)[:, None],
        "weight.absmax": weight.scales,
        "weight.quant_map": codebooks.codebook(weight.type, weight.device).clone(),
    }
    state: dict[str, Any] = {
        "quant_type": weight.type,
        "blocksize": weight.block_size,
        "dtype": _name(weight.dtype),
        "shape": list(weight.shape),
    }
    if weight.nested:
        tensors["weight.nested_absmax"] = weight.nested.absmax
        tensors["weight.nested_quant_map"] = weight.nested.codebook
        state["nested_blocksize"] = NESTED_BLOCK_SIZE
        state["nested_dtype"] = "float32"
        state["nested_offset"] = weight.nested.offset.item()
    encoded = list(json.dumps(state).encode())
    key = _STATE + weight.type if weight.bits == 4 else _OWN_STATE
    return tensors | {key: torch.tensor(encoded, dtype=torch.uint8)}


def write_layers(
    layers: Mapping[str, PackedLayer], storage_dtype: torch.dtype = torch.uint8
) -> dict[str, torch.Tensor]:
    return {
        f"{name}.{key}": tensor
        for name, layer in layers.items()
        for key, tensor in write_layer(layer.packed, storage_dtype).items()
    }


def can_hold(layers: Collection[PackedLayer]) -> bool:
    """Whether bitsandbytes could load these."""
    types = {layer.quant_type for layer in layers}
    return len(types) <= 1 and types <= {"nf4", "fp4", "int8"} and all(map(is_linear, layers))


def is_packed_layer(tensors: Mapping[str, torch.Tensor]) -> bool:
    return set(tensors) != {"weight"}


def read_layer(name: str, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> PackedTensor:
    """`dtype` stands in for the source's, which int8 layers do not record."""
    try:
        weight = _read_int8(tensors, dtype) if "SCB" in tensors else _read_nibbles(tensors)
        for part in weight.parts():
            if part.is_floating_point():
                require_finite(part, "A scale")
    except KeyError as error:
        raise NibbletuneError(f"The quantized layer {name} lacks its {error}.") from None
    except (ValueError, TypeError) as error:
        raise NibbletuneError(f"Cannot read the quantized layer {name}. {error}") from None
    return weight


def _read_int8(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> PackedTensor:
    if int(tensors.get("weight_format", 0)):
        raise NibbletuneError("It has an old GPU-tiled layout; quantize the float model again.")
    codes = tensors["weight"]
    return PackedTensor("int8", codes.shape, dtype, codes.shape[-1], codes, tensors["SCB"].float())


def _read_nibbles(tensors: Mapping[str, torch.Tensor]) -> PackedTensor:
    state_key = next((key for key in tensors if key.startswith(_STATE)), _OWN_STATE)
    state = json.loads(bytes(tensors[state_key].tolist()))
    scales, nested = tensors["weight.absmax"], None
    if "nested_offset" in state:
        if state["nested_blocksize"] != NESTED_BLOCK_SIZE:
            raise NibbletuneError(f"Its nested block size is not {NESTED_BLOCK_SIZE}.")
        absmax = tensors["weight.nested_absmax"].float()
        offset = absmax.new_tensor([state["nested_offset"]])
        nested = NestedScales(absmax, tensors["weight.nested_quant_map"].float(), offset)
    else:
        # After CPU inference, bitsandbytes saves its scales transposed, as bfloat16.
        scales = (scales.T if scales.dim() == 2 else scales).float().contiguous().view(-1)
    codes = tensors["weight"].reshape(-1).view(torch.uint8)
    shape, dtype = torch.Size(state["shape"]), _dtype(state["dtype"])
    return PackedTensor(
        state["quant_type"], shape, dtype, state["blocksize"], codes, scales, nested
    )


def is_config(config: Mapping[str, Any]) -> bool:
    return bool(config.get("load_in_4bit") or config.get("load_in_8bit"))


def read_config(config: Mapping[str, Any]) -> QuantSpec:
    """The block size is not in the config; each layer records its own."""
    if config.get("llm_int8_has_fp16_weight"):
        raise NibbletuneError("nibbletune does not implement llm_int8_has_fp16_weight.")
    skip_modules = config.get("llm_int8_skip_modules")
    if config.get("load_in_8bit"):
        return QuantSpec("int8", double_quant=False, skip_modules=skip_modules, layer_types=PACKS)
    return QuantSpec(
        config.get("bnb_4bit_quant_type", "fp4"),
        double_quant=config.get("bnb_4bit_use_double_quant", False),
        storage_dtype=_dtype(config.get("bnb_4bit_quant_storage", "uint8")),
        skip_modules=skip_modules,
        layer_types=PACKS,
    )


def read_own_config(config: Mapping[str, Any]) -> QuantSpec:
    if config.get("format_version", _OWN_VERSION) > _OWN_VERSION:
        raise NibbletuneError("This checkpoint has a newer layout. Upgrade nibbletune.")
    settings = {
        field.name: config[field.name] for field in fields(QuantSpec) if field.name in config
    }
    settings["storage_dtype"] = _dtype(config.get("storage_dtype", "uint8"))
    return QuantSpec(**settings)


def write_own_config(spec: QuantSpec) -> dict[str, Any]:
    settings = {field.name: getattr(spec, field.name) for field in fields(QuantSpec)}
    head = {"quant_method": OWN_METHOD, "format_version": _OWN_VERSION}
    return head | settings | {"storage_dtype": _name(spec.storage_dtype)}


def compute_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    return _dtype(config["bnb_4bit_compute_dtype"]) if config.get("load_in_4bit") else None


def write_config(spec: QuantSpec, dtype: torch.dtype) -> dict[str, Any]:
    four_bit = spec.type != "int8"
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": four_bit,
        "load_in_8bit": not four_bit,
        "bnb_4bit_quant_type": spec.type if four_bit else "fp4",
        "bnb_4bit_use_double_quant": four_bit and spec.double_quant,
        "bnb_4bit_compute_dtype": _name(dtype),
        "bnb_4bit_quant_storage": _name(spec.storage_dtype),
        "llm_int8_threshold": 6.0,
        "llm_int8_skip_modules": spec.skip_modules,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_enable_fp32_cpu_offload": False,
    }
