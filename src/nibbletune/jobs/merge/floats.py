"""Merging into plain float weights, which every kind of merge begins with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nibbletune import devices
from nibbletune.adapters import merging, whole
from nibbletune.adapters.layer import unwrapped
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import bitsandbytes, peft
from nibbletune.formats.output import new_result
from nibbletune.hf.loading import stored_dtype
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.hf.saving import save_in_shards
from nibbletune.models.loading import load_source, parse_quant
from nibbletune.models.peft_model import merge_and_restore
from nibbletune.models.sources import Source, resolve
from nibbletune.quant.model import packed_layers
from nibbletune.quant.storage import kept, on_disk
from nibbletune.quant.tensor import PackedTensor
from nibbletune.tasks.table import own_task


@dataclass(frozen=True)
class Check:
    """How llama.cpp runs the result, beside the model that was trained."""

    passed: bool
    same_tokens: bool
    same_prompt: bool | None  # None without a chat template
    stops: bool
    kl_divergence: float  # of the next token
    agreement: float  # the share of places where both rank the same token first
    places: int


@dataclass(frozen=True)
class MergeResult:
    out: str
    max_error: float  # the largest relative difference between a merged and an adapted layer
    worst_layer: str
    layers: int
    dtype: str
    kl_divergence: float | None = None  # of a packed result, from the adapted model
    kept: float | None = None  # 1 - that / the divergence of the base without the adapter
    check: Check | None = None


def require_adapter(source: Source, name: str) -> None:
    if not source.adapter:
        raise NibbletuneError(f"{name} is not an adapter or a run: it has no adapter_config.json.")


def merge_to_floats(
    adapter: str,
    out: Path,
    *,
    base: str | None,
    base_quant: str | None,
    onto_original: bool,
    dtype: str,
    overwrite: bool,
    pack: Callable[[Any, dict[str, PackedTensor], set[str]], None] | None = None,
    save: Callable[[Any, Source, Path], None] | None = None,
) -> MergeResult:
    """`pack` gets the merged model, the packed weights that it was trained on, and what changed.

    `save` writes it into a folder, in another format than transformers'.
    """
    source = resolve(adapter, base=base)
    require_adapter(source, adapter)
    assert source.adapter
    if base_quant and (source.record or onto_original):
        raise NibbletuneError(
            "--base-quant is for merging another tool's adapter onto the weights that it was "
            "trained on. A run records its own, and --onto original uses none."
        )
    if source.record and source.record.own_base and (onto_original or base):
        raise NibbletuneError(
            f"{adapter} corrects its own quantized base, and is right on no other. "
            "Merge it without --onto original and --base."
        )
    if dtype == "auto" and (kind := own_task(source)):
        dtype = kind.dtype
    wanted_dtype = None if dtype == "auto" else devices.parse_dtype(dtype)
    if onto_original and getattr(source.config(), "quantization_config", None):
        raise NibbletuneError(
            f"{source.base} is stored quantized. Name its float original with --base."
        )

    with new_result(out, overwrite=overwrite, inputs=source.folders()) as stage, on_disk(out):
        # In the stored dtype, so that nothing is rounded before the one rounding at the end.
        quant = parse_quant("none" if onto_original else base_quant)
        if isinstance(quant, QuantConfig):
            quant.layer_types = bitsandbytes.PACKS
        place: dict[str, Any] = {"device": devices.CPU, "dtype": None, "uncast": bool(wanted_dtype)}
        load = partial(load_source, source, **place)
        # A run on one of our packed checkpoints knows the float original only by what it packs to.
        trained = source.record and source.record.quantization
        can_pack = source.record and not (trained and trained.is_in_blocks)
        packs_alike = bool(onto_original and base and can_pack and load(quant=None))
        model = load(quant=quant, check_base=not packs_alike)
        if not (source.record or quant or packed_layers(model)):
            log.warning(
                f"{adapter} does not say how its base was quantized; merging onto float weights. "
                "If it was trained in 4 or 8 bits, pass --base-quant."
            )
        out_dtype = wanted_dtype or stored_dtype(model)
        if wanted_dtype:
            _take_trained_tensors_unrounded(model, source.adapter)
        with unwrapped(model):
            trained_on = {name: layer.packed for name, layer in packed_layers(model).items()}
        merged = merge_and_restore(model, out_dtype, progressbar=True)
        if not pack:  # whose own rounding is far coarser
            merging.warn_if_rounded_away(merged)
        if wanted_dtype:
            for tensor in whole.own_tensors(model).values():
                if tensor.is_floating_point():
                    tensor.data = kept(tensor.data.to(out_dtype))
        if pack:
            pack(model, trained_on, {layer.name for layer in merged})
        (save or _save_for_transformers)(model, source, stage)
    worst = max(merged, key=lambda layer: layer.error)
    return MergeResult(
        str(out), worst.error, worst.name, len(merged), devices.dtype_name(out_dtype)
    )


def _take_trained_tensors_unrounded(model: Any, adapter: Path) -> None:
    """Loading gave those that are trained whole the dtype of the base's own."""
    own = whole.own_tensors(model)
    for key, values in peft.read_tensors(adapter).items():
        tensor = own.get(peft.unwrapped_key(key))
        if tensor is not None and tensor.shape == values.shape and tensor.is_floating_point():
            tensor.data = values if values.itemsize >= tensor.itemsize else tensor.data


def _save_for_transformers(model: Any, source: Source, stage: Path) -> None:
    if kind := own_task(source):
        kind.as_stored(source).save_merged(model, source, stage)
    else:
        source.copy_preprocessing_to(stage)
        save_in_shards(model, stage)
