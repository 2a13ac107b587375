"""Building a model around weights that another tool quantized, which stay as they are."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.hub import extract_commit_hash

from nibbletune import devices
from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats import foreign
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.gguf_names import gguf_file, is_gguf, lasting_name
from nibbletune.hf.loaded_models import record_packed_layers
from nibbletune.hf.quant_config import stored_settings
from nibbletune.hf.weight_files import identify, open_weights, stored_file, weight_files
from nibbletune.quant import experts, layers
from nibbletune.quant.tensor import PackedTensor

Weights = dict[str, torch.Tensor | PackedTensor]


def foreign_settings(config: Any) -> Mapping[str, Any] | None:
    """If the weights are in another tool's blocks."""
    stored = stored_settings(config)
    return (
        stored
        if stored and (stored.get("quant_method") == "gguf" or foreign.is_config(stored))
        else None
    )


def name_of(settings: Mapping[str, Any]) -> str:
    return str(settings.get("type") or settings["quant_method"])


def bits_of(settings: Mapping[str, Any]) -> float:
    return foreign.bits_in(settings) if foreign.is_config(settings) else float(settings["bits"])


@dataclass(frozen=True)
class Stored:
    weights: Weights
    record: BaseRecord
    generation: dict[str, Any]  # settings
    generation_file: str | None = None


def read_stored(source: str, config: Any, skeleton: Any, hub: dict[str, Any]) -> Stored:
    revision = hub.get("revision")
    if is_gguf(source):
        from nibbletune.formats.gguf import header, reading  # slow to import

        file = header.read_header(gguf_file(source, revision))
        on_hub = lasting_name(source) == source and not file.path.is_relative_to(source)
        commit = extract_commit_hash(str(file.path), None) if on_hub else None
        record = BaseRecord(
            source=lasting_name(source), revision=commit, fingerprint=file.fingerprint()
        )
        ends = reading.end_tokens(file, config.vocab_size)
        return Stored(reading.weights_of(file), record, {"eos_token_id": ends or None})
    place = BaseRecord(source=lasting_name(source), revision=revision)
    hub = {key: value for key, value in hub.items() if key != "revision"}
    if not (files := weight_files(place, **hub)):
        raise NibbletuneError(f"{source} has no weights in safetensors files.")
    with ExitStack() as stack:
        opened = [stack.enter_context(open_weights(file)) for file in files]
        tensors = {key: partial(each.get_tensor, key) for each in opened for key in each.keys()}  # noqa: SIM118
        fused = bool(experts.fused_parameters(skeleton))
        weights = foreign.read(tensors, foreign_settings(config) or {}, fused=fused)
    file_name = stored_file(place, GENERATION_CONFIG_NAME, **hub)
    return Stored(weights, identify(str(place.source), files), {}, file_name)


def build(
    stored: Stored, skeleton: Any, dtype: torch.dtype | None, **options: Any
) -> tuple[Any, Any]:
    """The model, with transformers' report. That loads a stand-in for each packed weight."""
    config, place = skeleton.config, options.pop("device_map")
    for part in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    dtype = dtype or config.dtype or torch.float32
    state, packed = dict[str, torch.Tensor](), dict[int, tuple[str, PackedTensor]]()
    for key, weight in stored.weights.items():
        if isinstance(weight, PackedTensor):
            value = torch.zeros((), dtype=dtype, device=devices.CPU)
            packed[value.data_ptr()] = key, weight
            weight = value.expand(_shape_in(skeleton, key, weight))
        state[key] = weight
    model, report = type(skeleton).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    _install(
        model, packed, {*report["unexpected_keys"], *(k for k, *_ in report["mismatched_keys"])}
    )
    if model.can_generate() and stored.generation_file:
        folder, name = stored.generation_file.rpartition(GENERATION_CONFIG_NAME)[:2]
        model.generation_config = type(model.generation_config).from_pretrained(folder, name)
    elif model.can_generate():
        model.generation_config.update(**stored.generation)
    if not isinstance(place, dict) or place.keys() != {""}:
        raise NibbletuneError("This model goes on one device. Pass device=, and not device_map=.")
    return model.to(place[""]), report


def _shape_in(skeleton: Any, key: str, weight: PackedTensor) -> tuple[int, ...]:
    """Of the float parameter that the matrix stands for."""
    rows, width = weight.shape
    part = key.rpartition(".")[2]
    if part in experts.LAYER_OF:
        owners = (name.rpartition(".")[0] for name in experts.fused_parameters(skeleton))
        fused = skeleton.get_submodule(next(owners, ""))
        count = len(getattr(fused, part, [0]))
        shape = (rows // count, width)
        return (count, *(shape[::-1] if experts.is_transposed(fused) else shape))
    in_conv1d = layers.is_conv1d(
        next((m for m in skeleton.modules() if hasattr(m, "nf")), skeleton)
    )
    return (width, rows) if in_conv1d else (rows, width)


def _install(model: Any, packed: dict[int, tuple[str, PackedTensor]], unloaded: set[str]) -> None:
    """A stand-in is known by its address, whatever transformers has renamed it to."""
    found = {
        name: weight.data_ptr()
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.data_ptr() in packed
    }
    lost = [packed[at][0] for at in packed.keys() - found.values()]
    # A model with another head has no use for the stored one.
    lost = [key for key in lost if not (key in unloaded or key.startswith(("lm_head.", "mtp.")))]
    if lost:
        raise NibbletuneError(
            f"{some_of(sorted(lost), 3)} cannot be loaded as quantized into "
            f"{type(model).__name__}. Use the model's float original."
        )
    made: dict[int, layers.PackedLayer] = {}
    for key, at in found.items():
        name, weight = experts.layer_name(key), packed[at][1]
        experts.open_experts(model, [name])
        layer = model.get_submodule(name)
        if layers.packable_type(layer):
            new = layers.with_packed_weight(layer, weight.to(layer.weight.dtype))
            new.codes = made.setdefault(at, new).codes  # a tied head has the embedding's
            layers.replace_module(model, name, new)
        else:  # a router, for one
            parameter = model.get_parameter(key)
            parameter.data = weight.dequantize(parameter.dtype).view(parameter.shape)
    record_packed_layers(model)
