"""One named adapter: a method on each target layer, and the tensors that it holds whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nibbletune.adapters import whole
from nibbletune.adapters.config import AdapterConfig, BOFTConfig, LoraConfig, OFTConfig
from nibbletune.adapters.expert_lora import ExpertLora, find_expert_targets
from nibbletune.adapters.layer import AdaptedLayer, Method, adapted_layers
from nibbletune.adapters.lora import Dora, Lora
from nibbletune.adapters.rotations import Boft, Oft
from nibbletune.adapters.targeting import find_targets, matches
from nibbletune.adapters.tokens import TokenRows
from nibbletune.adapters.views import EmbeddingView, LinearView, view_of, why_no_view
from nibbletune.errors import NibbletuneError
from nibbletune.quant.experts import open_experts
from nibbletune.quant.layers import replace_module
from nibbletune.quant.storage import kept_copy


@dataclass
class Adapter:
    name: str
    config: AdapterConfig
    methods: dict[str, Method]  # by layer
    kept_whole: list[str]  # modules
    trained_whole: list[str] = field(default_factory=list)  # tensors
    # The model's parameters stay the same objects, and so stay tied and in their optimizer. Their
    # values change places with these: the base's wait here while this adapter is active.
    set_aside: dict[str, torch.Tensor] = field(default_factory=dict)
    own_base: bool = False  # it is right only on packed weights that were made for it
    end_tokens: list[int] = field(default_factory=list)  # that it was taught to stop at
    # Its first values, if LoftQ chose them and it is to be exported for the float base too.
    start: dict[str, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def new(
        cls,
        model: nn.Module,
        name: str,
        config: AdapterConfig,
        stored: Mapping[str, torch.Tensor] | None = None,
    ) -> "Adapter":
        """`model` has no adapted layers just now, and only has its target experts opened.

        Parameters take the `stored` values that fit them, each as soon as it is made.
        """

        def filled(target: str, method: Method) -> Method:
            for key, parameter in method.keyed(target).items():
                values = (stored or {}).get(key)
                if values is not None and values.shape == parameter.shape:
                    parameter.data = kept_copy(values, like=parameter)
            return method

        kept = whole.modules_kept_whole(model, config)
        methods = {
            target: filled(
                target, _new_method(model.get_submodule(target), target, config, stored is not None)
            )
            for target in find_targets(model, config, kept)
        }
        for target, method in _expert_methods(model, config):
            methods[target] = filled(target, method)
        for target, rows in _token_rows(model, config).items():
            if target in methods or whole.is_inside(target, kept):
                raise NibbletuneError(
                    f"{target} has trainable_token_indices, so it cannot also be a target or be "
                    "in modules_to_save."
                )
            methods[target] = filled(target, rows)
        return cls(name, config, methods, kept)

    def parameters(self) -> dict[str, nn.Parameter]:
        """The methods', by their keys in a file."""
        return {
            key: parameter
            for layer, method in self.methods.items()
            for key, parameter in method.keyed(layer).items()
        }

    def install(self, model: nn.Module, values: dict[str, torch.Tensor]) -> None:
        """Inactive, as every other adapter must be. `values` replace the base's own tensors."""
        tensors = whole.own_tensors(model)
        self.trained_whole = whole.trained_names(
            tensors, self.kept_whole, self.methods, self.config.bias
        )
        seen = set()
        for name in [*values, *self.trained_whole]:
            if id(tensors[name]) not in seen:
                seen.add(id(tensors[name]))
                own = tensors[name].detach()
                self.set_aside[name] = kept_copy(values.get(name, own), like=own)
        for name, method in self.methods.items():
            layer = model.get_submodule(name)
            if not isinstance(layer, AdaptedLayer):
                replace_module(model, name, layer := AdaptedLayer(layer))
            layer.adapters[self.name] = method.train(layer.training)

    def exchange_whole_tensors(self, model: nn.Module) -> None:
        tensors = whole.own_tensors(model) if self.set_aside else {}
        for name, waiting in self.set_aside.items():
            live = tensors[name]
            live.data, self.set_aside[name] = waiting.to(live), live.data

    def set_trainable(self, model: nn.Module, trainable: bool) -> None:
        tensors = whole.own_tensors(model)
        for tensor in (*self.parameters().values(), *(tensors[n] for n in self.trained_whole)):
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(trainable)


def switch(model: nn.Module, old: Adapter | None, new: Adapter | None) -> None:
    for adapter in filter(None, (old, new)):
        adapter.exchange_whole_tensors(model)
    for layer in adapted_layers(model).values():
        layer.active = new.name if new else None


def _new_method(layer: nn.Module, name: str, config: AdapterConfig, blank: bool) -> Method:
    if isinstance(config, OFTConfig):
        return Oft(view_of(layer), name, config)
    if isinstance(config, BOFTConfig):
        return Boft(view_of(layer), name, config)
    assert isinstance(config, LoraConfig)
    return (Dora if config.use_dora else Lora)(view_of(layer), name, config, blank=blank)


def _expert_methods(model: nn.Module, config: AdapterConfig) -> Iterator[tuple[str, Method]]:
    if not (isinstance(config, LoraConfig) and config.target_parameters):
        return
    targets = find_expert_targets(model, config.target_parameters)
    open_experts(model, targets)
    owners = [target.rpartition(".")[0] for target in targets]
    for index, target in enumerate(targets):
        base, wrapped = view_of(model.get_submodule(target)), owners[index] in owners[index + 1 :]
        yield target, ExpertLora(base, target, config, wrapped=wrapped)


def token_indices(model: Any, config: AdapterConfig) -> dict[str, list[int]]:
    """The config's trainable rows, by the whole name of each layer that it names."""
    wanted = getattr(config, "trainable_token_indices", None) or {}
    modules, found = dict(model.named_modules()), dict[str, list[int]]()
    if not isinstance(wanted, dict):
        embedding = getattr(model, "get_input_embeddings", lambda: None)()
        wanted = {next((n for n in modules if modules[n] is embedding), "embed_tokens"): wanted}
    for entry, indices in wanted.items():
        names = [name for name in modules if matches(name, [entry])]
        if not names or any(why_no_view(modules[name]) for name in names):
            raise NibbletuneError(
                f"trainable_token_indices: {entry} is not an embedding or a head."
            )
        found |= {name: list(indices) for name in names if name not in found}
    return found


def _token_rows(model: nn.Module, config: AdapterConfig) -> dict[str, TokenRows]:
    found: dict[str, TokenRows] = {}
    for name, indices in token_indices(model, config).items():
        if name in found:
            continue
        base = view_of(model.get_submodule(name))
        if not isinstance(base, EmbeddingView | LinearView):
            raise NibbletuneError(f"trainable_token_indices: {name} has no rows for tokens.")
        found[name] = TokenRows(base, indices)
        groups = whole.tied_groups(whole.own_tensors(model))
        tied = next((group for group in groups if f"{name}.weight" in group), [])
        for other in {key.removesuffix(".weight") for key in tied} - {name}:
            found[other] = TokenRows(view_of(model.get_submodule(other)), indices, found[name])
    return found
