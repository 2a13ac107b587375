"""peft's model API. The model is changed in place and keeps its own class's behaviour."""

import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nibbletune.adapters.config import LoraConfig
from nibbletune.adapters.lora import LoraLayer, adapted_layers
from nibbletune.adapters.merging import MergedLayer, merge_layers, warn_if_rounded_away
from nibbletune.adapters.targeting import find_targets, is_all_linear, shortest_list
from nibbletune.api import provenance
from nibbletune.api.sources import StrPath, find_adapter
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats import peft, run
from nibbletune.formats.output import staged
from nibbletune.hf.loading import HUB_OPTIONS
from nibbletune.progress import progress_bar
from nibbletune.quant.layers import is_conv1d, replace_module
from nibbletune.quant.model import count_parameters, dequantize_layers, packed_layers
from nibbletune.quant.tensor import require_finite

_ADAPTER_NAME = "default"


class PeftModel(nn.Module):
    """A model with an adapter. Get one from `get_peft_model` or `PeftModel.from_pretrained`."""

    peft_config: dict[str, LoraConfig]

    @classmethod
    def from_pretrained(
        cls,
        model: nn.Module,
        model_id: StrPath,
        *,
        is_trainable: bool = False,
        allow_different_base: bool = False,
        **hub_options: Any,
    ) -> Any:
        """Puts a stored adapter, ours or peft's, into `model`."""
        if unknown := hub_options.keys() - set(HUB_OPTIONS):
            raise NibbletuneError(f"nibbletune does not implement {some_of(sorted(unknown))}.")
        folder = find_adapter(model_id, **hub_options)
        if folder is None:
            raise NibbletuneError(f"{model_id} is not an adapter: it has no {peft.CONFIG_FILE}.")
        attach_stored_adapter(model, folder, check_base=not allow_different_base)
        set_adapter_trainable(model, is_trainable)
        return model if is_trainable else model.eval()

    def save_pretrained(self, save_directory: StrPath, safe_serialization: bool = True) -> None:
        """Writes the adapter alone, as a peft folder."""
        if not safe_serialization:
            raise NibbletuneError("nibbletune writes safetensors only, never a pickle.")
        with staged(Path(save_directory)) as stage:
            write_adapter(self, stage, Path(save_directory))

    def merge_and_unload(self, progressbar: bool = False, safe_merge: bool = True) -> Any:
        """Turns this into a plain float model, in place. Every layer is always checked."""
        merge_and_restore(self, _float_dtype(self), progressbar=progressbar)
        return self

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        count = count_parameters(self)
        return count.trainable, count.total

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_nb_trainable_parameters()
        print(f"{trainable:,} of {total:,} parameters are trainable ({trainable / total:.2%})")


@cache
def _with_peft_methods(cls: type) -> type:
    # transformers looks up a model's source file and recorded outputs by its class's name.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (PeftModel, cls), names)


def get_peft_model(model: nn.Module, peft_config: LoraConfig) -> Any:
    """Freezes `model` and adds a new adapter, in place."""
    if not isinstance(peft_config, LoraConfig):
        kind = type(peft_config)
        raise NibbletuneError(
            f"Expected nibbletune's LoraConfig, not {kind.__module__}.{kind.__name__}."
        )
    _install(model, _new_layers(model, peft_config), peft_config)
    set_adapter_trainable(model, not peft_config.inference_mode)
    return model


def attach_stored_adapter(
    model: nn.Module, folder: Path, *, check_base: bool = True, exact_base: bool = False
) -> None:
    """The model is left as it was unless everything fits."""
    config, record = peft.read_config(folder), run.read_record(folder)
    layers, stored = _new_layers(model, config), peft.read_tensors(folder)
    if record and check_base:
        provenance.check_base(model, record, folder, exact=exact_base)
    for name, layer in layers.items():
        # peft stores an adapted output head whole. That adds nothing if it is the base's own.
        for key, own in layer.base_layer.state_dict(prefix=f"{name}.base_layer.").items():
            if key in stored and _same_values(stored[key], own):
                del stored[key]
    factors = _factors(layers)
    _check_fit(factors, stored, folder)
    with torch.no_grad():
        for key, factor in factors.items():
            require_finite(stored[key], f"{key} in {folder}")
            factor.copy_(stored[key])
    _install(model, layers, config)


def set_adapter_trainable(model: nn.Module, trainable: bool) -> None:
    for factor in _factors(adapted_layers(model)).values():
        factor.requires_grad_(trainable)


def write_adapter(
    model: PeftModel, stage: Path, destination: Path, settings: dict[str, Any] | None = None
) -> None:
    """Writes into `stage` the files that will live in `destination`."""
    layers, base = adapted_layers(model), provenance.base_of(model)
    config = replace(
        model.peft_config[_ADAPTER_NAME],
        base_model_name_or_path=base.source,
        revision=base.revision,
        fan_in_fan_out=any(is_conv1d(layer.base_layer) for layer in layers.values()),
    )
    factors = _factors(layers)
    if others := [
        name for name, p in model.named_parameters() if p.requires_grad and name not in factors
    ]:
        log.warning(f"Trainable, but not part of the adapter and not saved: {some_of(others)}.")
    peft.write_adapter(stage, config, factors)
    quantization = provenance.quantization_of(model)
    run.write_record(
        stage,
        run.RunRecord(
            base=base.seen_from(destination), quantization=quantization, settings=settings
        ),
    )


def merge_and_restore(model: Any, dtype: torch.dtype, *, progressbar: bool) -> list[MergedLayer]:
    """Leaves a float model of its original class."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    merged = []
    with progress_bar("merge", len(adapted_layers(model)), shown=progressbar) as bar:
        for layer in merge_layers(model, dtype):
            merged.append(layer)
            bar.advance()
    warn_if_rounded_away(merged)
    if hasattr(model, "hf_quantizer"):
        model.dequantize(dtype)
    dequantize_layers(model, dtype)
    if isinstance(head, LoraLayer):  # it no longer equals the embedding that it may have shared
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    del model.peft_config
    model.__class__ = type(model).__bases__[1]
    provenance.remember_base(model, run.BaseRecord())  # no stored model has these weights
    return merged


def _new_layers(model: nn.Module, config: LoraConfig) -> dict[str, LoraLayer]:
    if isinstance(model, PeftModel) or adapted_layers(model):
        raise NibbletuneError("This model already has an adapter. Merge it before adding another.")
    names = find_targets(model, config)
    return {name: LoraLayer(model.get_submodule(name), name, config) for name in names}


def _install(model: Any, layers: dict[str, LoraLayer], config: LoraConfig) -> None:
    if config.target_modules is None or is_all_linear(config.target_modules):
        # Spelt out, so that other tools need not agree on what the shorthand means.
        config = replace(config, target_modules=shortest_list(model, list(layers)))
    for name, layer in layers.items():
        replace_module(model, name, layer)
    model.requires_grad_(False)
    model.__class__ = _with_peft_methods(model.__class__)
    model.peft_config = {_ADAPTER_NAME: copy.deepcopy(config)}


def _factors(layers: dict[str, LoraLayer]) -> dict[str, nn.Parameter]:
    return {
        f"{name}.{part}": factor
        for name, layer in layers.items()
        for part, factor in layer.factors().items()
    }


def _same_values(stored: torch.Tensor, own: torch.Tensor) -> bool:
    coarser = min(stored.dtype, own.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(stored.to(coarser), own.cpu().to(coarser))


def _check_fit(
    factors: dict[str, nn.Parameter], stored: dict[str, torch.Tensor], folder: Path
) -> None:
    misshapen = [
        f"{key} ({list(stored[key].shape)}, not {list(factor.shape)})"
        for key, factor in factors.items()
        if key in stored and stored[key].shape != factor.shape
    ]
    faults = {
        "Missing": [key for key in factors if key not in stored],
        "Unused": [key for key in stored if key not in factors],
        "Misshapen": misshapen,
    }
    if listed := [f"{kind}: {some_of(keys, shown=3)}." for kind, keys in faults.items() if keys]:
        raise NibbletuneError(
            f"The adapter in {folder} does not fit this model. {' '.join(listed)} "
            "Check that this is the base, and the model class, that it was trained on."
        )


def _float_dtype(model: nn.Module) -> torch.dtype:
    """The dtype that the model computes in: that of its float weights, the adapter's aside."""
    adapter = _factors(adapted_layers(model))
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and name not in adapter:
            return weight.dtype
    return next(iter(packed_layers(model).values())).in_compute_dtype.dtype
