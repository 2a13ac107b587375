"""A model's configuration, to GGUF's keys and back."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from nibbletune.errors import NibbletuneError
from nibbletune.formats.gguf import rope
from nibbletune.formats.gguf.families import FAMILIES, Family, Shapes, Values, head_width

_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
# They do not bear on a trained model's outputs, or are compared in another form.
_INERT = {"initializer_range", "use_cache", "pretraining_tp", "output_router_logits"}
_INERT |= {"router_aux_loss_coef", "router_jitter_noise", "no_rope_layer_interval"}
_INERT |= {"rope_parameters", "original_max_position_embeddings", "max_position_embeddings"}
_INERT |= {"tie_word_embeddings", "vocab_size_per_layer_input", "num_global_key_value_heads"}
_OF_WINDOWS = {"sliding_window", "use_sliding_window", "max_window_layers"}
KNOWN = (
    "Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3.5, Gemma 2 to 4, Phi-3 and 4, SmolLM3, Granite 3 "
    "and gpt-oss"
)


def family_of(config: Any) -> Family | None:
    return next((each for each in FAMILIES if config.model_type in each.model_types), None)


def family_in(values: Mapping[str, Any]) -> Family | None:
    """`values` are all a file's."""
    name = values.get("general.architecture")
    has_experts = bool(values.get(f"{name}.expert_count"))
    named = [each for each in FAMILIES if each.architecture == name]
    suiting = (each for each in named if has_experts == ("expert_count" in each.keys))
    return next(suiting, named[0] if named else None)


def write(config: Any, family: Family) -> tuple[Values, dict[str, torch.Tensor]]:
    """With the small tensors that hold settings."""
    own = family.write(config)
    width = own.get("attention.key_length") or head_width(config)
    keys = {key: name for key, name in {**_KEYS, **family.keys}.items() if key not in own}
    values: Values = {key: getattr(config, name, None) for key, name in keys.items()}
    values |= {key: float(values[key]) for key in values if values[key] and _is_real(key)}
    values |= {"attention.key_length": width, "attention.value_length": width}
    window = getattr(config, "sliding_window", None)
    if family.window_period:
        period = [*config.layer_types, "full_attention"].index("full_attention") + 1
        is_usual = config.layer_types == _layer_types(family.window_period, len(config.layer_types))
        values |= {_WINDOW: window, _PATTERN: None if is_usual else period}
    elif window:  # llama.cpp has none for this family, and up to its length none is needed
        values["context_length"] = min(window, config.max_position_embeddings)
    of_rope, tensors = rope.write(config, width)
    values |= {"vocab_size": config.vocab_size, **of_rope, **own}
    return {key: value for key, value in values.items() if value is not None}, tensors


def read(
    stored: Values, shapes: Shapes, tensors: Mapping[str, torch.Tensor], family: Family
) -> Any:
    """Raises KeyError for a key that the file must have. `tensors` are those of the rope."""
    values = family.defaults | {key: _as_typed(value) for key, value in stored.items()}
    values["block_count"] -= values.get("nextn_predict_layers", 0)  # they only draft tokens
    if not 0 < values["block_count"] <= len(shapes):
        raise ValueError(f"it cannot hold {values['block_count']:,} blocks")
    values.setdefault("attention.head_count_kv", values["attention.head_count"])
    values.setdefault(
        "attention.key_length", values["embedding_length"] // values["attention.head_count"]
    )
    if "expert_count" in family.keys:  # such a file need not have a dense width
        values.setdefault("feed_forward_length", values.get("expert_feed_forward_length"))
    settings = {name: values[key] for key, name in {**_KEYS, **family.keys}.items()}
    settings |= {
        "head_dim": values["attention.key_length"],
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if family.window_period:
        pattern = values.get(_PATTERN, family.window_period) if values.get(_WINDOW) else 1
        settings["layer_types"] = _layer_types(pattern, values["block_count"])
        settings["sliding_window"] = values.get(_WINDOW) or values["context_length"]
    settings |= rope.read(values, tensors, family) | family.read(values, shapes)
    return transformers.AutoConfig.for_model(family.model_types[0], **settings)


def lost_settings(config: Any, shapes: Shapes, family: Family) -> Iterator[str]:
    """Those that a file would not give back, and so that llama.cpp would not follow."""
    if fault := rope.unknown_in(config, family):
        yield fault
        return
    values, tensors = write(config, family)
    ours, theirs = config.to_dict(), read(values, shapes, tensors, family).to_dict()
    names = {field.name for field in dataclasses.fields(config)} - _INERT
    names -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    if not family.window_period:
        names -= _OF_WINDOWS | ({"layer_types"} if ours.get("sliding_window") else set())
    for name in sorted(names & ours.keys() & theirs.keys()):
        is_inert = name.endswith(("_token_id", "drop", "dropout"))
        if not (
            is_inert or _agree(ours[name], theirs[name]) or (name == "head_dim" and not ours[name])
        ):
            yield f"{name} = {ours[name]}"


def not_for(what: str) -> NibbletuneError:
    return NibbletuneError(
        f"GGUF is written for the usual {KNOWN}, and not for {what}. llama.cpp's "
        "convert_hf_to_gguf.py may take the float model, which `merge` writes without --format."
    )


def _is_real(key: str) -> bool:
    return key.endswith(("scale", "softcapping", "epsilon"))


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == theirs or not (ours or theirs))


def _as_typed(value: Any) -> Any:
    """The shortest decimal that has this float32, as 1e-05."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _layer_types(pattern: int | list[bool], count: int) -> list[str]:
    slides = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(count)]
    return ["sliding_attention" if each else "full_attention" for each in slides[:count]]
