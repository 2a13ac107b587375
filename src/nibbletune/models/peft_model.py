"""peft's model API. The model is changed in place and keeps its own class's behaviour."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers import PreTrainedModel

from nibbletune.adapters import merging, whole
from nibbletune.adapters.adapter import Adapter, switch
from nibbletune.adapters.config import AdapterConfig
from nibbletune.adapters.layer import adapted_layers
from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats import peft, run
from nibbletune.formats.output import staged
from nibbletune.hf.loaded_models import dequantize_model, take_over_from_bitsandbytes
from nibbletune.hf.loading import HUB_OPTIONS
from nibbletune.hf.saving import make_saving_atomic
from nibbletune.hf.trainer import mend_trainer_if_imported
from nibbletune.models import adapter_files, end_tokens, other_spellings, provenance
from nibbletune.models.adapter_files import BaseCheck
from nibbletune.models.new_adapter import new_adapter, pack_again_from_source
from nibbletune.models.sources import StrPath, find_adapter
from nibbletune.progress import progress_bar
from nibbletune.quant.layers import dtype_of
from nibbletune.quant.model import count_parameters

DEFAULT = "default"
_NOT_GIVEN: Any = object()


class PeftModel(nn.Module):
    """A model with adapters. Get one from `get_peft_model` or `PeftModel.from_pretrained`."""

    _adapters: dict[str, Adapter]
    _active: Adapter | None  # None while disabled
    active_adapter: str

    @classmethod
    def from_pretrained(
        cls, model: nn.Module, model_id: StrPath, adapter_name: str = DEFAULT, **options: Any
    ) -> Any:
        """Puts a stored adapter, ours or peft's, into `model`. The options are load_adapter's."""
        _require_no_adapter(model)
        _load_adapter(model, model_id, adapter_name, **options)
        return model

    def load_adapter(
        self,
        model_id: StrPath,
        adapter_name: str,
        is_trainable: bool = False,
        *,
        allow_different_base: bool = False,
        **hub_options: Any,
    ) -> None:
        """Adds a stored adapter. The active one stays active."""
        options = {"is_trainable": is_trainable, "allow_different_base": allow_different_base}
        _load_adapter(self, model_id, adapter_name, **options, **hub_options)

    def add_adapter(self, adapter_name: str, peft_config: AdapterConfig) -> None:
        """Adds a new adapter. The active one stays active."""
        attach_new_adapter(self, adapter_name, peft_config)

    def set_adapter(self, adapter_name: str, inference_mode: bool = False) -> None:
        """Makes this the one adapter that is used and, unless `inference_mode`, trained."""
        if not isinstance(adapter_name, str) or adapter_name not in self._adapters:
            raise NibbletuneError(f"set_adapter takes one of: {some_of(self._adapters)}.")
        self._adapters[self.active_adapter].set_trainable(self, False)
        self.active_adapter, adapter = adapter_name, self._adapters[adapter_name]
        if self._active:
            self._activate(adapter)
        adapter.set_trainable(self, not inference_mode)

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """The base model, heads and biases included."""
        was_enabled = self._active is not None
        self._activate(None)
        try:
            yield
        finally:
            if was_enabled:
                self._activate(self._adapters[self.active_adapter])

    def _activate(self, adapter: Adapter | None) -> None:
        if adapter is not self._active:
            switch(self, self._active, adapter)
            self._active = adapter

    @property
    def peft_config(self) -> dict[str, AdapterConfig]:
        return {name: adapter.config for name, adapter in self._adapters.items()}

    @property
    def active_adapters(self) -> list[str]:
        return [self.active_adapter]

    def train(self, mode: bool = True) -> Self:
        mend_trainer_if_imported(PeftModel)  # it calls this in every process
        return super().train(mode)

    def get_base_model(self) -> Any:
        return self

    def save_pretrained(
        self,
        save_directory: StrPath,
        safe_serialization: bool = True,
        selected_adapters: list[str] | None = None,
        is_main_process: bool = True,
        *,
        state_dict: object = _NOT_GIVEN,
    ) -> None:
        """Writes each adapter as a peft folder: "default" here, and others in subfolders."""
        if not safe_serialization:
            raise NibbletuneError("nibbletune writes safetensors only, never a pickle.")
        if unknown := set(selected_adapters or ()) - set(self._adapters):
            raise NibbletuneError(f"There is no adapter named {some_of(unknown)}.")
        if not is_main_process:
            return
        before = self._active
        try:
            for name in selected_adapters or self._adapters:
                self._activate(self._adapters[name])
                folder = Path(save_directory, "" if name == DEFAULT else name)
                with staged(folder) as stage:
                    adapter_files.write(self, self._adapters[name], stage, folder)
        finally:
            self._activate(before)
        if state_dict is not _NOT_GIVEN and before:  # only Trainer passes it
            subfolder = "" if before.name == DEFAULT else before.name
            peft.write_trainer_index(Path(save_directory), subfolder, self.state_dict())

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Also takes an adapter file's tensors, which is what Trainer resumes from."""
        if not (self._active and peft.is_adapter_state(state_dict)):
            return super().load_state_dict(state_dict, strict, assign)
        adapter_files.restore(self, self._active, peft.without_prefix(state_dict))
        return _IncompatibleKeys([], [])

    def merge_and_unload(self, progressbar: bool = False, safe_merge: bool = True) -> Any:
        """Turns this into a plain float model, in place. Every layer is always checked."""
        layer = next(iter(adapted_layers(self).values()))
        merged = merge_and_restore(self, dtype_of(layer.base_layer), progressbar=progressbar)
        merging.warn_if_rounded_away(merged)
        return self

    def unload(self) -> Any:
        """Drops every adapter, in place, and returns the base model."""
        self._activate(None)
        merging.remove_adapted_layers(self)
        _restore_class(self)
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # This class is made at run time, so pickle cannot find it by name.
        return _blank_adapted_model, (type(self).__bases__[1],), self.__getstate__()

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        count = count_parameters(self)
        return count.trainable, count.total

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_nb_trainable_parameters()
        print(f"{trainable:,} of {total:,} parameters are trainable ({trainable / total:.2%})")


def get_peft_model(
    model: nn.Module,
    peft_config: AdapterConfig | None = None,
    adapter_name: str = DEFAULT,
    **lora_options: Any,
) -> Any:
    """Freezes `model` and adds a new adapter, in place.

    In place of a config it takes a LoRA's options, as Unsloth's function of this name does.
    """
    _require_no_adapter(model)
    if peft_config is None:
        peft_config, checkpointing = other_spellings.lora_config(lora_options)
        attach_new_adapter(model, adapter_name, peft_config)
        return prepare_model_for_kbit_training(model, checkpointing)
    if lora_options:
        raise NibbletuneError(
            f"Beside a config, get_peft_model takes no {some_of(lora_options)}. Leave that out."
        )
    attach_new_adapter(model, adapter_name, peft_config)
    return model


def prepare_model_for_kbit_training(
    model: Any,
    use_gradient_checkpointing: bool = True,
    gradient_checkpointing_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Freezes the base and turns on activation checkpointing. Unlike peft's, it casts nothing."""
    if not isinstance(model, PeftModel):
        model.requires_grad_(False)
    if use_gradient_checkpointing and getattr(model, "supports_gradient_checkpointing", False):
        model.activation_checkpointing_enable(gradient_checkpointing_kwargs)
    return model


def attach_new_adapter(
    model: nn.Module, name: str, config: AdapterConfig, tokens: Collection[int] | None = None
) -> None:
    if take_over_from_bitsandbytes(model):
        pack_again_from_source(model)
    with _adding(model, name) as others:
        adapter = new_adapter(model, name, config, others, tokens)
    register(model, adapter, trainable=not config.inference_mode)


def attach_stored_adapter(
    model: nn.Module, folder: Path, name: str, check: BaseCheck, *, trainable: bool
) -> None:
    if take_over_from_bitsandbytes(model) and run.read_record(folder):
        pack_again_from_source(model)
    with _adding(model, name) as others:
        adapter = adapter_files.read(model, folder, name, check, others)
    register(model, adapter, trainable=trainable)
    if isinstance(model, PreTrainedModel) and model.can_generate():
        end_tokens.stop_at(model, adapter, end_tokens.taught_in(folder))


def _load_adapter(
    model: nn.Module,
    model_id: StrPath,
    name: str,
    *,
    is_trainable: bool = False,
    allow_different_base: bool = False,
    **hub_options: Any,
) -> None:
    if unknown := hub_options.keys() - set(HUB_OPTIONS):
        raise NibbletuneError(f"nibbletune does not implement {some_of(sorted(unknown))}.")
    folder = find_adapter(model_id, **hub_options)
    if folder is None:
        raise NibbletuneError(f"{model_id} is not an adapter: it has no {peft.CONFIG_FILE}.")
    check = BaseCheck.NONE if allow_different_base else BaseCheck.SAME_MODEL
    attach_stored_adapter(model, folder, name, check, trainable=is_trainable)
    if not is_trainable:
        model.eval()


def merge_and_restore(
    model: Any, dtype: torch.dtype, *, progressbar: bool
) -> list[merging.MergedLayer]:
    """Leaves a float model of its original class."""
    adapter, merged = model._adapters[model.active_adapter], []
    model._activate(adapter)
    with progress_bar("merge", len(adapter.methods), shown=progressbar) as bar:
        for layer in merging.merge_layers(model, dtype):
            merged.append(layer)
            bar.advance()
    _restore_class(model)
    dequantize_model(model, dtype)
    for tensor in whole.own_tensors(model).values():
        tensor.data = tensor.data.contiguous()
    provenance.remember_base(model, run.BaseRecord())  # no stored model has these weights
    return merged


def _require_no_adapter(model: nn.Module) -> None:
    if isinstance(model, PeftModel) or adapted_layers(model):
        raise NibbletuneError("This model already has an adapter. Use add_adapter or load_adapter.")


@contextmanager
def _adding(model: nn.Module, name: str) -> Iterator[list[Adapter]]:
    """Yields the adapters that the model has, disabled."""
    if (
        not name
        or "." in name
        or Path(name).name != name
        or name == run.BASE_FOLDER
        or hasattr(nn.ModuleDict(), name)
    ):
        raise NibbletuneError(f"'{name}' cannot be the name of an adapter. Choose another.")
    if not isinstance(model, PeftModel):
        yield []
        return
    if name in model._adapters:
        raise NibbletuneError(f"There is already an adapter named {name}.")
    with model.disable_adapter():
        yield list(model._adapters.values())


def register(model: Any, adapter: Adapter, *, trainable: bool) -> None:
    if isinstance(model, PeftModel):
        model._adapters[adapter.name] = adapter
        for parameter in adapter.parameters().values():
            parameter.requires_grad_(False)
        return
    model.requires_grad_(False)
    model.__class__ = _with_peft_methods(model.__class__)
    vars(model).pop("save_pretrained", None)  # see make_saving_atomic
    model._adapters, model._active, model.active_adapter = (
        {adapter.name: adapter},
        None,
        adapter.name,
    )
    model._activate(adapter)
    adapter.set_trainable(model, trainable)


@cache
def _with_peft_methods(cls: type) -> type:
    # transformers looks up a model's source file and recorded outputs by its class's name.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    calls = {
        name: _refusing_adapter_names(getattr(cls, name))
        for name in ("forward", "generate")
        if hasattr(cls, name)
    }
    return type(cls.__name__, (PeftModel, cls), names | calls)


def _refusing_adapter_names(method: Callable[..., Any]) -> Callable[..., Any]:
    """transformers' models accept any keyword, and would pass this one over."""

    @wraps(method)
    def checked(self: Any, *args: Any, adapter_names: Any = None, **kwargs: Any) -> Any:
        if adapter_names is not None and set(adapter_names) != {
            getattr(self._active, "name", "__base__")
        }:
            raise NibbletuneError(
                "adapter_names= cannot choose an adapter for each row. Call set_adapter(name), or "
                "open disable_adapter() for the base, and then run that adapter's rows."
            )
        return method(self, *args, **kwargs)

    return checked


def _blank_adapted_model(cls: type) -> object:
    return object.__new__(_with_peft_methods(cls))


def _restore_class(model: Any) -> None:
    del model._adapters, model._active, model.active_adapter
    model.__class__ = type(model).__bases__[1]
    make_saving_atomic(model)
