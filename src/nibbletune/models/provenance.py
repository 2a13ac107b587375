"""Which base a model in memory came from, and how it differs from what is stored there.

Everything here takes a model whose adapted layers are unwrapped.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from nibbletune.adapters import whole
from nibbletune.adapters.adapter import Adapter
from nibbletune.adapters.config import TaskType
from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import BaseRecord, QuantRecord
from nibbletune.hf import vocabulary
from nibbletune.hf.classes import label_head_of
from nibbletune.hf.loading import load_config
from nibbletune.hf.weight_files import identify, weight_files
from nibbletune.quant import model as layers
from nibbletune.quant.layers import dense_weight_of, is_in_blocks
from nibbletune.quant.spec import QuantSpec

_ATTRIBUTE = "_nibbletune_base"
_SAMPLE_SIZE = 64
_DECODED = "_nibbletune_decoded"
# Settings that loading chooses, or works out from an adapter's tensors.
_OWN_BUSINESS = {"dtype", "quantization_config", "tie_word_embeddings", "use_cache", "vocab_size"}
_OWN_BUSINESS |= {"architectures", "transformers_version", "vocab_size_per_layer_input"}


def remember_base(model: nn.Module, base: BaseRecord) -> None:
    setattr(model, _ATTRIBUTE, base)


def base_of(model: nn.Module) -> BaseRecord:
    if hasattr(model, _ATTRIBUTE):
        return getattr(model, _ATTRIBUTE)
    # transformers or diffusers loaded it, or nobody did.
    name = str(getattr(getattr(model, "config", None), "_name_or_path", None) or "")
    if not name:
        return BaseRecord()
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    remember_base(
        model, identify(source, weight_files(BaseRecord(source=source), local_files_only=True))
    )
    return base_of(model)


def sample_of(model: nn.Module, adapter: Adapter) -> list[float]:
    matrix = dense_weight_of(model.get_submodule(next(iter(adapter.methods))))
    return [float(f"{value:.3g}") for value in matrix.flatten()[:_SAMPLE_SIZE].tolist()]


def remember_decoded(model: nn.Module, weights: list[str]) -> None:
    """These were packed and are float again, so they no longer equal the base's stored ones."""
    setattr(model, _DECODED, [*getattr(model, _DECODED, ()), *weights])


def not_in_base(model: nn.Module) -> list[str]:
    """The tensors that loading the base again would not give back."""
    return [*whole.newly_initialised(model), *added_rows(model), *getattr(model, _DECODED, ())]


def describe_base(model: nn.Module, adapter: Adapter) -> BaseRecord:
    """With what it takes to build the same model around those weights again."""
    base = base_of(model).model_copy(update={"sample": sample_of(model, adapter)})
    if not isinstance(model, PreTrainedModel):
        return base
    update: dict[str, Any] = {"architecture": type(model).__name__}
    if label_head_of(type(model).__name__) == TaskType.SEQ_CLS:
        base = base.with_head(TaskType.SEQ_CLS)
    if stored := _stored_config(model):
        update["config_changes"] = _changes(stored, model.config)
    return base.model_copy(update=update)


def _stored_config(model: nn.Module) -> Any:
    base = base_of(model)
    with suppress(NibbletuneError):
        return base.source and load_config(base.source, base.revision, local_files_only=True)
    return None


def settings_of(config: Any) -> dict[str, Any]:
    """Without those that loading chooses."""
    every = json.loads(config.to_json_string(use_diff=False))
    return {key: every[key] for key in every if key not in _OWN_BUSINESS and key[0] != "_"}


def _changes(stored: Any, config: Any) -> dict[str, Any]:
    for key in stored.sub_configs if type(stored) is not type(config) else ():
        if type(getattr(stored, key)) is type(config):  # only this part of it was loaded
            return {key: inner} if (inner := _changes(getattr(stored, key), config)) else {}
    old, new = settings_of(stored), settings_of(config)
    changes = {}
    for key, value in new.items():
        if key in config.sub_configs and value and old.get(key):
            if inner := _changes(getattr(stored, key), getattr(config, key)):
                changes[key] = inner
        elif key in old and value != old[key]:
            changes[key] = value
    return changes


def added_rows(model: Any) -> dict[str, range]:
    """The rows that `resize_token_embeddings` has added to each tensor since it was loaded."""
    tensors = vocabulary.tensors(model)
    if not tensors or not (stored := _stored_config(model)):
        return {}
    text, now = stored.get_text_config(), getattr(model.config.get_text_config(), "vocab_size", 0)
    words = getattr(text, "vocab_size", now)
    return {
        name: range(vocabulary.stored_rows(name, text), now)
        for name, tensor in tensors.items()
        if words < now == len(tensor)
    }


def quantization_of(model: nn.Module, ignored: Collection[str] = ()) -> QuantRecord | None:
    """As if the modules named in `ignored` were float."""
    packed = layers.packed_layers(model)
    packed = {name: layer for name, layer in packed.items() if not whole.is_inside(name, ignored)}
    if not packed:
        return None
    first, types = next(iter(packed.values())), layers.packed_types(model)
    return QuantRecord(
        type=layers.commonest_type(packed.values()) if is_in_blocks(first) else first.quant_type,
        block_size=QuantSpec.block_size if first.quant_type == "int8" else first.block_size,
        double_quant=first.double_quant,
        skip_modules=layers.skip_entries(layers.float_names(model, types), list(packed)),
        layer_types=types,
        packed_hash=layers.hash_of(layer.packed for layer in packed.values()),
    )
