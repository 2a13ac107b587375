"""Adding a new adapter: what else the model needs trained, and LoftQ's change to the base."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nibbletune.adapters import loftq, whole
from nibbletune.adapters.adapter import Adapter, token_indices
from nibbletune.adapters.config import LOFTQ_TYPES, AdapterConfig, LoftQConfig, LoraConfig
from nibbletune.adapters.expert_lora import ExpertLora, adaptable_expert_layers, expert_layers
from nibbletune.adapters.layer import unwrapped
from nibbletune.adapters.lora import Lora
from nibbletune.adapters.targeting import find_targets, is_all_linear, matches, shortest_list
from nibbletune.adapters.tokens import TokenRows
from nibbletune.adapters.views import EmbeddingView, view_of
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats import peft
from nibbletune.hf import vocabulary
from nibbletune.hf.loaded_models import record_packed_layers
from nibbletune.hf.originals import original_matrices
from nibbletune.models import provenance
from nibbletune.progress import progress_bar
from nibbletune.quant import layers
from nibbletune.quant.model import dequantize_layers, packed_layers
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import quantize_tensor

_MLP_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def new_adapter(
    model: nn.Module,
    name: str,
    config: AdapterConfig,
    others: list[Adapter],
    tokens: Collection[int] | None = None,
) -> Adapter:
    """`tokens` are those whose rows must be learnt: by default, all that were added."""
    if not isinstance(config, AdapterConfig):
        kind = type(config)
        raise NibbletuneError(
            f"Expected one of nibbletune's adapter configs, not {kind.__module__}.{kind.__name__}."
        )
    with unwrapped(model):
        config = _covering_new_weights(model, covering_tokens(model, config, tokens))
        adapter = Adapter.new(model, name, config)
        for entry in config.modules_to_save or ():
            if not any(matches(kept, [entry]) for kept in adapter.kept_whole):
                log.warning(f"modules_to_save: no module is named {entry}.")
        _spell_out_targets(model, adapter, config)
        if isinstance(config, LoraConfig) and config.loftq_config:
            if others:
                raise NibbletuneError("LoftQ changes the base, so it must be the first adapter.")
            _start_from_loftq(model, adapter, config.loftq_config)
        unpack_what_is_kept_whole(model, adapter)
    adapter.install(model, {})
    return adapter


def _spell_out_targets(model: nn.Module, adapter: Adapter, config: AdapterConfig) -> None:
    """So that other tools need not agree on what a shorthand means."""
    no_modules, wanted = TokenRows | ExpertLora, config.target_modules
    targets = [name for name, m in adapter.methods.items() if not isinstance(m, no_modules)]
    if expert_layers(model):
        config.target_modules = targets  # peft takes a bare `up_proj` for the experts'
        means_them = is_all_linear(wanted) or any(matches(n, wanted or ()) for n in _MLP_LAYERS)
        if means_them and not getattr(config, "target_parameters", None):
            plain = isinstance(config, LoraConfig) and not (config.use_dora or config.lora_dropout)
            advice = " To give each a LoRA, add --target-parameters gate_up_proj,down_proj."
            possible = plain and adaptable_expert_layers(model)
            log.warning(f"The experts stay frozen.{advice if possible else ''}")
    elif wanted is None or is_all_linear(wanted):
        config.target_modules = shortest_list(model, targets)


def pack_again_from_source(model: nn.Module) -> None:
    """bitsandbytes' bytes vary with the machine, and a run has to derive its base again."""
    packed, base = packed_layers(model), provenance.base_of(model)
    # With no originals, the source is the packed checkpoint itself.
    with suppress(NibbletuneError), original_matrices(base, packed) as original:
        for name, layer in packed.items():
            weight = quantize_tensor(original(name), _spec_for(layer, layer.packed.bits))
            layers.replace_module(model, name, layers.with_packed_weight(layer, weight))


def unpack_what_is_kept_whole(model: nn.Module, adapter: Adapter) -> None:
    names = [name for name in packed_layers(model) if whole.is_inside(name, adapter.kept_whole)]
    if names:
        dequantize_layers(model, names=names)
        provenance.remember_decoded(model, [f"{name}.weight" for name in names])
        record_packed_layers(model)


def unpack_changed_tables(
    model: nn.Module, config: AdapterConfig, stored: Collection[str] = ()
) -> None:
    """`stored` are the keys in the adapter's file. Only a float table can be trained."""
    if not (tables := vocabulary.in_blocks(model)):
        return
    changed = [*find_targets(model, config, []), *whole.modules_kept_whole(model, config)]
    changed += [peft.unwrapped_key(key).removesuffix(".weight") for key in stored]
    if getattr(config, "trainable_token_indices", None) or any(n in changed for n in tables):
        vocabulary.unpack(model)


def covering_tokens(
    model: Any, config: AdapterConfig, tokens: Collection[int] | None
) -> AdapterConfig:
    """A copy that also trains these tokens' rows, in each table that it would leave frozen."""
    if tokens:
        vocabulary.unpack(model)
    unpack_changed_tables(model, config)
    config, tables = replace(config), vocabulary.tensors(model)
    wanted: Mapping[str, Collection[int]] = provenance.added_rows(model)
    if tokens is not None:
        wanted = {name: [t for t in sorted(tokens) if t < len(tables[name])] for name in tables}
    rows = {
        name.removesuffix(".weight"): list(indices)
        for name, indices in wanted.items()
        if indices and tables[name].dim() > 1 and _stays_frozen(model, config, name)
    }
    if not rows:
        return config
    if not isinstance(config, LoraConfig):
        config.modules_to_save = [*(config.modules_to_save or ()), *rows]
        log.warning(f"Also training all of {some_of(rows)}: the base has no rows for some tokens.")
    elif tokens is not None or not config.trainable_token_indices:
        had = token_indices(model, config)
        joined = {name: [*dict.fromkeys([*had.get(name, ()), *rows[name]])] for name in rows}
        config.trainable_token_indices = had | joined
        if tokens is None:
            log.warning(f"Also training the rows of the added tokens in {some_of(rows)}.")
    return config


def _covering_new_weights(model: Any, config: AdapterConfig) -> AdapterConfig:
    """A new head is random. Left frozen, it would be of no use."""
    added = provenance.added_rows(model)
    new = [
        name.rpartition(".")[0]
        for name in whole.newly_initialised(model)
        if name not in added and _stays_frozen(model, config, name)
    ]
    if owners := [name for name in dict.fromkeys(new) if name]:
        config.modules_to_save = [*(config.modules_to_save or ()), *owners]
        log.warning(f"Also training {some_of(owners)}: the base has no weights for them.")
    return config


def _stays_frozen(model: nn.Module, config: AdapterConfig, tensor: str) -> bool:
    kept = whole.modules_kept_whole(model, config)
    named = config.target_modules if not is_all_linear(config.target_modules) else None
    aliases = whole.with_aliases([tensor], whole.own_tensors(model))
    owners = [name.rpartition(".")[0] for name in aliases]
    return not any(whole.is_inside(name, kept) or matches(name, named or ()) for name in owners)


def _start_from_loftq(model: nn.Module, adapter: Adapter, settings: LoftQConfig) -> None:
    """The model changes only once every layer has its result."""
    methods = {name: m for name, m in adapter.methods.items() if isinstance(m, Lora)}
    bases = {name: model.get_submodule(name) for name in methods}
    tied = {name for group in whole.tied_groups(whole.own_tensors(model)) for name in group}
    if left := [
        name
        for name, layer in bases.items()
        if f"{name}.weight" in tied or not layers.plain_type(layers.unpacked(layer))
    ]:
        log.warning(f"LoftQ leaves {some_of(left)} in float: tied, or a layer of its own kind.")
    packed = {name: layer for name, layer in bases.items() if isinstance(layer, layers.PackedLayer)}
    results = {}
    with (
        original_matrices(provenance.base_of(model), packed) as original,
        progress_bar("LoftQ", len(bases) - len(left), shown=len(bases) > 50) as bar,
    ):
        for name, layer in bases.items():
            if name in left:
                continue
            weight = original(name) if name in packed else layers.weight_of(layer)
            assert isinstance(weight, torch.Tensor)
            spec, rank = _spec_for(layer, settings.loftq_bits), len(methods[name].lora_A.weight)
            results[name] = loftq.split(weight, spec, rank, settings.loftq_iter, f"{name}.weight")
            bar.advance()
    for name, (weight, left_factor, right_factor) in results.items():
        layers.replace_module(model, name, layers.with_packed_weight(bases[name], weight))
        base = view_of(model.get_submodule(name))
        if isinstance(base, EmbeddingView):
            left_factor, right_factor = right_factor.T, left_factor.T
        methods[name].start_from(base, right_factor, left_factor)
    adapter.own_base = True
    record_packed_layers(model)


def _spec_for(layer: nn.Module, bits: int) -> QuantSpec:
    """A packed layer keeps its own settings, as far as they fit the width."""
    kind = LOFTQ_TYPES[bits]
    if not isinstance(layer, layers.PackedLayer) or "int8" in (kind, layer.quant_type):
        return QuantSpec(kind, double_quant=False)
    return QuantSpec(
        layer.quant_type if (layer.quant_type, bits) == ("fp4", 4) else kind,
        layer.block_size,
        layer.double_quant,
    )
