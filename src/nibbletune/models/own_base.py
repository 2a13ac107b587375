"""A run's base/ folder: packed weights that cannot be derived from the original again."""

import os
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from nibbletune.adapters.adapter import Adapter
from nibbletune.errors import NibbletuneError
from nibbletune.formats import bitsandbytes, run
from nibbletune.hf.loaded_models import record_packed_layers
from nibbletune.hf.saving import save_model
from nibbletune.quant import layers
from nibbletune.quant.model import hash_of, packed_hash, packed_layers

_START_FILE = "start.safetensors"


def write(model: Any, adapter: Adapter, folder: Path) -> None:
    """A whole checkpoint for a transformers model, and only the packed layers for any other."""
    folder.mkdir()
    if not isinstance(model, PreTrainedModel):
        save_file(bitsandbytes.write_layers(packed_layers(model)), folder / "model.safetensors")
        if adapter.start:
            save_file(adapter.start, folder / _START_FILE)
        return
    adapter.exchange_whole_tensors(model)
    try:
        save_model(model, folder, save_original_format=False)
    finally:
        adapter.exchange_whole_tensors(model)


def start_in(folder: Path) -> dict[str, Any]:
    """The adapter's first values, if its run kept them."""
    path = folder / run.BASE_FOLDER / _START_FILE
    return load_file(path, backend="pread") if path.exists() else {}


def share(earlier: Path, later: Path) -> bool:
    """Links one run's base into another. False where the file system has no links."""
    try:
        shutil.copytree(earlier / run.BASE_FOLDER, later / run.BASE_FOLDER, copy_function=os.link)
    except OSError:
        shutil.rmtree(later / run.BASE_FOLDER, ignore_errors=True)
        return False
    return True


def install(model: nn.Module, record: run.RunRecord, folder: Path, *, allowed: bool) -> None:
    """Puts the run's packed layers into `model`, unless it has them."""
    wanted = record.quantization.packed_hash if record.quantization else None
    if packed_hash(model) == wanted:
        return
    if not allowed:
        raise NibbletuneError(
            f"{folder} brings its own quantized base, so it must be loaded first."
        )
    try:
        files = sorted((folder / run.BASE_FOLDER).glob("*.safetensors"))
        tensors = {
            key: tensor
            for file in files
            for key, tensor in load_file(file, backend="pread").items()
        }
    except SafetensorError as error:
        raise NibbletuneError(f"{folder / run.BASE_FOLDER} is damaged: {error}") from None
    found = {}
    for name, layer in model.named_modules():
        keys = [key for key in bitsandbytes.LAYER_KEYS if f"{name}.{key}" in tensors]
        parts = {key: tensors[f"{name}.{key}"] for key in keys}
        if parts and bitsandbytes.is_packed_layer(parts):
            weight, own = (
                bitsandbytes.read_layer(name, parts, layers.dtype_of(layer)),
                layers.weight_of(layer),
            )
            if weight.shape == own.shape:
                found[name] = weight.to(own.device)
    if hash_of(found.values()) != wanted:
        raise NibbletuneError(
            f"{folder} works only with the quantized weights that were saved with it, and "
            f"{folder / run.BASE_FOLDER} is missing, changed, or for another model."
        )
    for name, weight in found.items():
        layer = layers.with_packed_weight(model.get_submodule(name), weight)
        layers.replace_module(model, name, layer)
    record_packed_layers(model)
