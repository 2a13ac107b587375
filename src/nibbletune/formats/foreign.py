"""Checkpoints of GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 (docs/formats.md).

Their codes and scales are put into blocks that the kernels read. No value is rounded.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.quant.storage import kept
from nibbletune.quant.tensor import PackedTensor, in_stored_blocks

Parts = dict[str, torch.Tensor]  # one layer's tensors, by the last part of their keys
Weight = torch.Tensor | PackedTensor

METHODS = ("gptq", "awq", "auto-round", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4")
_PART = re.compile(
    r"(.*)\.(qweight|qzeros|scales|g_idx|weight(?:_packed|_scale|_scale_inv|_zero_point|_g_idx"
    r"|_shape|_global_scale)?)|(.*_proj)_(blocks|scales|scale_inv)"
)
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|[qkv]|kv)_(scale(_ub)?|zero_point)")
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that each of eight outputs is in


def is_config(settings: Mapping[str, Any]) -> bool:
    return settings.get("quant_method") in METHODS


def bits_in(settings: Mapping[str, Any]) -> float:
    """About, for each weight as it is held."""
    groups = (settings.get("config_groups") or {}).values()
    widths = [(each.get("weights") or {}).get("num_bits", 8) for each in groups]
    usual = 4 if settings["quant_method"] == "mxfp4" else max(widths, default=8)
    return 4.5 if settings.get("bits", usual) <= 4 else 8.5


def read(
    tensors: Mapping[str, Callable[[], torch.Tensor]], settings: Mapping[str, Any], *, fused: bool
) -> dict[str, Weight]:
    """By the keys that a float checkpoint has. With `fused`, a layer's experts become stacks."""
    _require_known(settings)
    layers, weights = defaultdict[str, dict[str, str]](dict), dict[str, Weight]()
    for key in tensors:
        if match := _PART.fullmatch(key):
            layers[f"{match[1]}.weight" if match[1] else match[3]][match[2] or match[4]] = key
    for key in tensors.keys() - {key for parts in layers.values() for key in parts.values()}:
        if key in layers:
            layers[key]["weight"] = key
        elif not _OF_ACTIVATIONS.fullmatch(key):
            weights[key] = tensors[key]()
    uneven = []
    for name, keys in layers.items():
        parts = {part: tensors[key]() for part, key in keys.items()}
        try:
            weights[name] = _layer(parts, settings)
        except (KeyError, RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in parts.items())
            raise NibbletuneError(
                f"{name} is not stored as {settings['quant_method']} usually is: it has {shapes}."
            ) from error
        uneven += [name] * (len(parts) > 1 and torch.is_tensor(weights[name]))
    if uneven:
        log.warning(
            f"{some_of(uneven, 3)} are held in float, since 32 does not divide their groups."
        )
    return dict(_with_stacks(weights)) if fused else weights


def _require_known(settings: Mapping[str, Any]) -> None:
    layouts = (settings.get(key) for key in ("version", "checkpoint_format", "format"))
    unknown = re.compile("gemv|marlin|bitblas|nvfp4|mxfp8|sparse|llm.awq", re.IGNORECASE)
    fault = next((f"in the layout {name}" for name in layouts if unknown.search(str(name))), None)
    if (settings.get("transform_config") or {}).get("config_groups"):
        fault = "with rotations of its activations"
    if fault:
        raise NibbletuneError(
            f"This checkpoint is {settings['quant_method']} {fault}, which nibbletune cannot read. "
            "Use the model's float original, or a GGUF file of it."
        )


def _layer(parts: Parts, settings: Mapping[str, Any]) -> Weight:
    if "qweight" in parts:
        return _gptq_or_awq(parts, settings)
    if "blocks" in parts:
        return _mxfp4(parts["blocks"].flatten(-2), parts["scales"])
    if "weight_packed" in parts and parts["weight_scale"].dtype == torch.uint8:
        return _mxfp4(parts["weight_packed"], parts["weight_scale"])
    if "weight_packed" in parts:
        return _packed_integers(parts)
    weight = parts["weight"]
    if len(parts) == 1 and weight.is_floating_point() and weight.itemsize > 1:
        return weight
    scales = next((parts[key] for key in ("weight_scale_inv", "scale_inv") if key in parts), None)
    scales = (parts["weight_scale"] if scales is None else scales).float()
    if scales.dim() < weight.dim():  # one for the tensor, or for each row
        scales = scales.reshape(*weight.shape[:-2], -1, 1)
    rows, width = _tile(weight.shape, scales.shape, settings)
    scales = scales.repeat_interleave(rows, -2)[..., : weight.shape[-2], :].flatten(0, -2)
    groups, codes = torch.arange(weight.shape[-1]) // width, weight.flatten(0, -2)
    if codes.dtype == torch.float8_e4m3fn:
        return _in_blocks("fp8", codes.view(torch.uint8), scales, None, groups)
    if codes.dtype != torch.int8:
        raise ValueError(codes.dtype)
    zeros = parts.get("weight_zero_point", codes.new_zeros(1, 1)).expand(scales.shape)
    return _in_blocks(
        "int8", _unsigned(codes, 8), scales, _unsigned(zeros, 8), _groups(parts, groups)
    )


def _tile(weight: torch.Size, scales: torch.Size, settings: Mapping[str, Any]) -> list[int]:
    """The rows and columns that share a scale. The last tile may be short."""
    groups = (settings.get("config_groups") or {}).values()
    named = [settings.get("weight_block_size"), [128, 128]]
    named[1:1] = [(each.get("weights") or {}).get("block_structure") for each in groups]
    for tile in filter(None, named):
        if [math.ceil(n / side) for n, side in zip(weight[-2:], tile, strict=True)] == [
            *scales[-2:]
        ]:
            return list(tile)
    if any(n % count for n, count in zip(weight[-2:], scales[-2:], strict=True)):
        raise ValueError(scales)
    return [n // count for n, count in zip(weight[-2:], scales[-2:], strict=True)]


def _unsigned(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    return (numbers.short() + 2 ** (bits - 1)).to(torch.uint8)


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The numbers along each row, which is one stream of bits, the lowest first."""
    if words.dtype != torch.int32 or bits not in (2, 3, 4, 8):
        raise ValueError(bits)
    data = words.contiguous().view(torch.uint8)
    if bits == 3:
        low, middle, high = data.unflatten(1, (-1, 3)).int().unbind(2)
        data = low | middle << 8 | high << 16
    shifts = torch.arange(0, 24 if bits == 3 else 8, bits, dtype=data.dtype)
    return (data[..., None] >> shifts & 2**bits - 1).flatten(1).to(torch.uint8)


def _groups(parts: Parts, usual: torch.Tensor) -> torch.Tensor:
    """Of each column. With act-order, a group's columns are scattered."""
    given = parts.get("g_idx", parts.get("weight_g_idx"))
    return usual if given is None or not given.numel() or given.min() < 0 else given.long()


def _gptq_or_awq(parts: Parts, settings: Mapping[str, Any]) -> Weight:
    words, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"].T
    bits = 32 * zeros.shape[1] // len(scales)
    if words.shape[1] != len(scales):  # AWQ packs the outputs, in an order of its own
        codes, zeros = (
            _unpacked(part, bits).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
            for part in (words, zeros)
        )
    else:
        layout = settings.get("checkpoint_format") or settings.get("format")
        packing = str(settings.get("packing_format", ""))
        lowered = layout != "gptq_v2" and not packing.endswith("gptq_v2")  # each zero, by one
        if lowered and bits != 3:  # which borrows from the next zero in the word
            zeros = zeros + (2**32 - 1) // (2**bits - 1)
        codes, zeros = _unpacked(words.T, bits), _unpacked(zeros, bits).T
        zeros = (zeros + 1) % 8 if lowered and bits == 3 else zeros
    width, count = codes.shape[1], scales.shape[1]
    size = settings["group_size"] if width % count else width // count
    groups = _groups(parts, torch.arange(width) // size)
    return _in_blocks("int8" if bits == 8 else "int4", codes, scales, zeros, groups)


def _packed_integers(parts: Parts) -> Weight:
    words, (rows, width) = parts["weight_packed"], parts["weight_shape"].tolist()
    scales = parts["weight_scale"].reshape(-1, parts["weight_scale"].shape[-1]).expand(rows, -1)
    bits = next((n for n in (4, 8, 2) if math.ceil(width * n / 32) == words.shape[1]), 0)
    zeros = parts.get("weight_zero_point", torch.zeros(1, 1, dtype=torch.int8))
    if zeros.dtype == torch.int32:
        zeros = _unpacked(zeros.T, bits)[:, :rows].T
    else:
        zeros = _unsigned(zeros, bits).expand(scales.shape)
    if width % scales.shape[1]:
        raise ValueError(width)
    groups = _groups(parts, torch.arange(width) // (width // scales.shape[1]))
    codes = _unpacked(words, bits)[:, :width]
    return _in_blocks("int8" if bits == 8 else "int4", codes, scales, zeros, groups)


def _in_blocks(
    kind: str,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    groups: torch.Tensor,
) -> Weight:
    """`scales` and `zeros` are [rows, groups]. Columns are sorted, so a block is of one group."""
    if groups.shape != codes.shape[1:] or len(scales) != len(codes):
        raise ValueError(groups.shape)
    groups, columns = groups.sort(stable=True)
    size = next((size for size in (128, 32) if not (groups.bincount() % size).any()), None)
    if not size:
        groups = groups[columns.argsort()]
        levels = (
            codes.view(torch.float8_e4m3fn) if zeros is None else codes.short() - zeros[:, groups]
        )
        return levels.float() * scales[:, groups].float()
    is_shuffled, name = bool((columns.diff() != 1).any()), f"{kind}_g{size}"
    block, own = BLOCK_TYPES[name], groups[::size]
    runs = (codes[:, columns] if is_shuffled else codes).reshape(-1, size)
    if kind == "int4":
        runs = _paired(runs.view(len(runs), -1, 32)).flatten(1)
    blocks = functional.pad(runs, (0, block.bytes - runs.shape[1]))
    block.scale.write(blocks, scales[:, own])
    if zeros is not None:
        blocks[:, -1] = zeros[:, own].flatten()
    return in_stored_blocks(name, codes.shape, kept(blocks), columns if is_shuffled else None)


def _paired(codes: torch.Tensor) -> torch.Tensor:
    """Runs of 32 as 16 bytes, with the first half in the low nibbles."""
    return codes[..., :16] | codes[..., 16:] << 4


def _mxfp4(pairs: torch.Tensor, powers: torch.Tensor) -> PackedTensor:
    """A byte has neighbouring codes, the first in its low nibble."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).view(*powers.shape, 32)
    blocks = torch.cat([powers.view(torch.uint8)[..., None], _paired(codes)], -1)
    shape = (powers.shape[:-1].numel(), 32 * powers.shape[-1])
    return in_stored_blocks("mxfp4", shape, kept(blocks))


def _with_stacks(weights: dict[str, Weight]) -> Iterator[tuple[str, Weight]]:
    """transformers would stack floats itself."""
    stacks = defaultdict[str, dict[tuple[int, bool], str]](dict)
    for key in list(weights):
        if match := _OF_ONE_EXPERT.fullmatch(key):
            name = "down_proj" if match[3] in ("down_proj", "w2") else "gate_up_proj"
            stacks[f"{match[1]}.{name}"][int(match[2]), match[3] in ("up_proj", "w3")] = key
        else:
            yield key, weights.pop(key)
    for name, keys in stacks.items():
        parts = {keys[place]: weights.pop(keys[place]) for place in sorted(keys)}
        if all(map(torch.is_tensor, parts.values())):
            yield from parts.items()
        else:
            yield name, _stacked(name, parts.values())


def _stacked(name: str, parts: Collection[Any]) -> PackedTensor:
    kinds = {(getattr(part, "type", None), part.shape) for part in parts}
    if len(kinds) > 1 or any(part.columns is not None for part in parts):
        raise NibbletuneError(
            f"The experts of {name} have act-order or several types, and they are one matrix here. "
            "Use the model's float original, or a GGUF file of it."
        )
    ((kind, (rows, width)),) = kinds
    data = kept(torch.cat([part.codes for part in parts]))
    return in_stored_blocks(str(kind), (rows * len(parts), width), data)
