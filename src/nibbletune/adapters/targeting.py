"""Which layers a config adapts, by peft's rules."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from torch import nn

from nibbletune.adapters.config import ALL_LINEAR, AdapterConfig
from nibbletune.adapters.views import does_more, why_no_view
from nibbletune.adapters.whole import is_inside
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.quant.layers import is_linear

T = TypeVar("T")

_MODEL_TYPES_BY_TARGETS = {
    "q_proj v_proj": "bart gemma gemma2 gemma3_text gpt_neo gptj llama llama4 mistral mixtral opt "
    "qwen2 qwen3 stablelm",
    "q_proj v_proj fc1 fc2": "phi",
    "c_attn": "gpt2 gpt_bigcode",
    "query_key_value": "bloom chatglm falcon gpt_neox RefinedWeb RefinedWebModel",
    "query value": "bert electra layoutlm roberta xlm-roberta",
    "q v": "mt5 t5",
    "qkv_proj": "codegen",
    "Wqkv": "mpt",
    "q v q_proj v_proj": "blip-2",
    "query_proj value_proj": "deberta-v2",
    "in_proj": "deberta",
    "c_proj c_attn": "btlm",
    "q_proj k_proj v_proj o_proj": "nemotron_h",
    "key value receptance output": "rwkv",
    "r_proj k_proj v_proj o_proj key value": "rwkv7",
}
DEFAULT_TARGETS: dict[str, str | list[str]] = {
    model_type: targets.split()
    for targets, model_types in _MODEL_TYPES_BY_TARGETS.items()
    for model_type in model_types.split()
}
DEFAULT_TARGETS["gemma4"] = r".*language_model\..*\.(q_proj|v_proj)"


def output_head(model: Any) -> Any:
    """None for a model that writes no tokens. One of diffusers cannot even be asked."""
    return getattr(model, "get_output_embeddings", lambda: None)()


def find_targets(model: nn.Module, config: AdapterConfig, kept_whole: list[str]) -> list[str]:
    modules = {name: module for name, module in model.named_modules() if name}
    linear = [name for name, module in modules.items() if is_linear(module)]
    known = some_of(dict.fromkeys(_last_part(name) for name in linear), shown=12)
    wanted = config.target_modules
    if wanted is None:
        wanted = DEFAULT_TARGETS.get(getattr(getattr(model, "config", None), "model_type", ""))
    if not wanted and getattr(config, "target_parameters", None):
        return []
    if wanted is None:
        raise NibbletuneError(f"Set target_modules: '{ALL_LINEAR}', or some of {known}.")
    if is_all_linear(wanted):
        head = output_head(model)
        wanted = {
            name
            for name in linear
            if not (modules[name] is head or _is_router(name, modules) or does_more(modules[name]))
        }

    names = [
        name
        for name in modules
        if matches(name, wanted)
        and not matches(name, config.exclude_modules or ())
        and not is_inside(name, kept_whole)
        and (isinstance(wanted, str) or name in wanted or _in_chosen_layer(name, config))
    ]
    if not names:
        raise NibbletuneError(
            f"The targets {config.target_modules or wanted} select no layer. "
            f"This model's linear layers are: {known}."
        )
    for name in names:
        if reason := why_no_view(modules[name]):
            raise NibbletuneError(
                f"Cannot adapt {name} ({type(modules[name]).__name__}): {reason}."
            )
    if not isinstance(wanted, str):
        unused = [entry for entry in wanted if not any(matches(name, [entry]) for name in modules)]
        if unused and config.target_modules is not None:
            log.warning(f"No layer is named {some_of(unused)}. This model has: {known}.")
    return names


def _is_router(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Or a part of one. Training it with no balancing loss would starve some experts."""
    gates = re.finditer(r"\.(router|gate)(?=\.|$)", name)
    return any(f"{name[: gate.start()]}.experts" in modules for gate in gates)


def is_all_linear(targets: object) -> bool:
    return isinstance(targets, str) and targets.lower() == ALL_LINEAR


def shortest_list(model: nn.Module, names: list[str]) -> list[str]:
    """A target list that selects exactly `names`: their last parts, if nothing else has those."""
    endings = sorted({_last_part(name) for name in names})
    selected = [name for name, _ in model.named_modules() if matches(name, endings)]
    return endings if selected == names else names


def setting_for(name: str, by_pattern: Mapping[str, T], default: T) -> T:
    """The value of the first pattern that matches the name, or its ending after a dot."""
    for pattern, value in by_pattern.items():
        if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name):
            return value
    return default


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def matches(name: str, choice: str | Collection[str]) -> bool:
    if isinstance(choice, str):
        return re.fullmatch(choice, name) is not None
    parts = name.split(".")
    return any(".".join(parts[start:]) in choice for start in range(len(parts)))


def _in_chosen_layer(name: str, config: AdapterConfig) -> bool:
    chosen = config.layers_to_transform
    if chosen is None or chosen == []:
        return True
    stacks = config.layers_pattern or []
    stacks = [stacks] if isinstance(stacks, str) else stacks
    for stack in [rf"(?:^|\.)(?:{stack})" for stack in stacks] or [r"\.[^.]*"]:
        if found := re.search(rf"{stack}\.(?P<index>\d+)\.", name):
            return int(found["index"]) in ([chosen] if isinstance(chosen, int) else chosen)
    return False
