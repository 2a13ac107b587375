"""Quantizing a tensor, a module, or a stored model."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from nibbletune import devices
from nibbletune.adapters.layer import adapted_layers
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import file_names
from nibbletune.formats.output import new_result
from nibbletune.hf.loaded_models import dequantize_model as unpack
from nibbletune.hf.loaded_models import quantize_loaded_model
from nibbletune.hf.media_models import is_pipeline
from nibbletune.hf.quant_config import as_quant_config
from nibbletune.hf.quantizer import report_weights_left_in_float
from nibbletune.hf.saving import make_saving_atomic, save_in_shards
from nibbletune.jobs.calibrate import read_calibration, require_calibratable
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.models.calibration import calibrate
from nibbletune.models.loading import load_source
from nibbletune.models.sources import Source, StrPath, resolve
from nibbletune.quant import model as layers
from nibbletune.quant.spec import is_skipped, report_unused_skips
from nibbletune.quant.storage import on_disk
from nibbletune.quant.tensor import PackedTensor, quantize_tensor
from nibbletune.settings import GGUF_TYPES, given_data_sets, known_gguf_type
from nibbletune.tasks.table import own_task
from nibbletune.tasks.writing import WritingTask

Module = TypeVar("Module", bound=nn.Module)


def quantize(tensor: torch.Tensor, config: Any = None) -> PackedTensor:
    """Quantizes a float tensor of any shape. `config` is as `quant` in load_model; NF4 if None."""
    return quantize_tensor(tensor, as_quant_config(config or "nf4"))


def quantize_model(module: Module, config: Any = None) -> Module:
    """Packs the layers of `module` in place. Tied and newly initialised weights stay float."""
    spec = as_quant_config(config or "nf4")
    if layers.packed_layers(module) or adapted_layers(module):
        raise NibbletuneError("Quantize a model once, and before adding an adapter.")
    if "" in layers.float_layers(module, spec.layer_types):
        raise NibbletuneError("A lone layer cannot be replaced in place; wrap it in nn.Sequential.")
    report_unused_skips(spec.skip_modules, dict(module.named_modules()))
    if isinstance(module, PreTrainedModel):
        quantize_loaded_model(module, spec)
        make_saving_atomic(module)
        return module
    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    names = [
        name
        for name, layer in layers.float_layers(module, spec.layer_types).items()
        if uses[id(layer.weight)] == 1 and not is_skipped(name, spec.skip_modules or [])
    ]
    layers.quantize_layers(module, names, spec)
    report_weights_left_in_float(module)
    return module


def dequantize_model(module: Module) -> Module:
    """Turns every packed layer into a float one of its original class, in place."""
    if adapted_layers(module):
        raise NibbletuneError("Call unload() or merge_and_unload() first.")
    unpack(module)
    return module


@dataclass(frozen=True)
class QuantizeResult:
    out: str
    bits_per_weight: float  # of the packed layers, scales included
    quantized: int
    parameters: int
    bytes: int


def quantize_checkpoint(
    model: StrPath,
    out: StrPath,
    quant: Any = None,
    *,
    format: str | None = None,
    calibration: Any = None,
    encoding: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
) -> QuantizeResult:
    """Writes a stored model packed. `quant` is a type's name or a QuantConfig.

    It is nf4 by default, or q4_k_m if `format` is gguf. One of GGUF's types implies that format.
    """
    source, out = resolve(model), Path(out)
    chosen, examples = devices.choose_device(device), None
    compute = devices.choose_dtype(dtype, chosen)
    if source.adapter:
        raise NibbletuneError(
            f"{model} is an adapter. Quantizing its merge would round much of the fine-tune away: "
            "keep it beside its base, or run `nibbletune merge` first if that is acceptable."
        )
    if is_pipeline(source.config()):
        raise NibbletuneError(f"{model} is a diffusers pipeline. It is quantized as it is loaded.")
    if (format := format and format.lower()) not in (None, "safetensors", "gguf"):
        raise NibbletuneError(f"format is safetensors or gguf, not '{format}'.")
    if format == "gguf" or (not format and str(quant).lower() in GGUF_TYPES):
        mix = known_gguf_type(str(getattr(quant, "type", quant or GGUF_TYPES[0])))
        data = given_data_sets(calibration) if calibration else None
        return _quantize_to_gguf(source, out, mix, data, encoding, compute, overwrite)
    config = as_quant_config(quant or "nf4")
    if calibration:
        require_calibratable(source, config)
        examples = read_calibration(source, given_data_sets(calibration), encoding)
    with new_result(out, overwrite=overwrite, inputs=source.folders()) as stage, on_disk(out):
        packed = load_source(source, quant=config, device=chosen, dtype=None)
        count = layers.count_parameters(packed)
        if not count.quantized:
            raise NibbletuneError(f"{model} has no layer that can be quantized.")
        if examples:
            calibrate(packed, examples, compute)
        tokenizer = source.copy_preprocessing_to(stage)
        if (kind := own_task(source)) and not issubclass(kind, WritingTask):
            kind.as_stored(source).export(packed, source, tokenizer, stage)
        save_in_shards(packed, stage)
    packed_bytes = sum(layer.packed.nbytes for layer in layers.packed_layers(packed).values())
    bits = 8 * packed_bytes / count.quantized
    return QuantizeResult(str(out), bits, count.quantized, count.total, count.bytes)


def _quantize_to_gguf(
    source: Source,
    out: Path,
    mix: str,
    data: list[Any] | None,
    encoding: str | None,
    dtype: torch.dtype,
    overwrite: bool,
) -> QuantizeResult:
    # The gguf package is slow to import.
    from nibbletune.formats.gguf.header import read_header
    from nibbletune.jobs.gguf_export import Rounding, export, require_exportable

    require_exportable(source)
    examples = read_calibration(source, data, encoding) if data else None
    if not examples and mix != "q8_0":
        log.warning("Without --calibration, this is plain rounding, which loses more.")
    with new_result(out, overwrite=overwrite, inputs=source.folders()) as stage, on_disk(out):
        model = load_source(source, quant=None, device=devices.CPU, dtype=None)
        if stored := {name: layer.packed for name, layer in layers.packed_layers(model).items()}:
            log.warning(f"{source.base} is already quantized. Its float original would lose less.")
            unpack(model)
        export(model, source, Rounding(mix, examples, dtype, stored), stage, out)
    tensors = read_header(path := out / file_names.GGUF_MODEL).tensors.values()
    packed = [tensor for tensor in tensors if tensor.type in BLOCK_TYPES]
    quantized, total = (sum(math.prod(t.shape) for t in some) for some in (packed, tensors))
    bits = 8 * sum(tensor.size for tensor in packed) / max(quantized, 1)
    return QuantizeResult(str(out), bits, quantized, total, path.stat().st_size)
