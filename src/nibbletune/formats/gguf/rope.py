"""The rotary embedding's settings, to GGUF's keys and small tensors and back."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from nibbletune.formats.gguf.families import Family, Values

DIVISORS = "rope_freqs.weight"  # of each usual frequency
_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
TENSORS = (DIVISORS, _LONG, _SHORT)

_FIRST_LENGTH = "original_max_position_embeddings"
_ANY_KIND = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_ANY_KIND |= {"mrope_section", "mrope_interleaved"}  # text has one position in every section
_KEYS = {
    "default": {_FIRST_LENGTH},
    "linear": {"factor"},
    "yarn": {"factor", _FIRST_LENGTH, "truncate"},
    "llama3": {"factor", _FIRST_LENGTH, "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", _FIRST_LENGTH, "long_factor", "short_factor", "attention_factor"},
    "proportional": set(),
}
_USUAL = {"beta_fast": 32, "beta_slow": 1}
_STILL = 1e30  # the divisor of a pair that is not rotated


def _of_full_attention(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    return {key: rope[key] for key in rope if rope[key] not in (None, _USUAL.get(key))}


def unknown_in(config: Any, family: Family) -> str | None:
    rope, sliding = _of_full_attention(config), config.rope_parameters.get("sliding_attention", {})
    known = (
        rope["rope_type"] in family.ropes and rope.keys() <= _ANY_KIND | _KEYS[rope["rope_type"]]
    )
    if known and sliding.get("rope_type", "default") == "default":
        return None
    return f"the rotary embedding {config.rope_parameters}"


def write(config: Any, width: int) -> tuple[Values, dict[str, torch.Tensor]]:
    """`width` is that of a head."""
    rope, tensors = _of_full_attention(config), dict[str, torch.Tensor]()
    kind, rotated = rope["rope_type"], int(width * rope.get("partial_rotary_factor", 1))
    values: Values = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if sliding := config.rope_parameters.get("sliding_attention"):
        values["rope.freq_base_swa"] = float(sliding["rope_theta"])
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        values["rope.scaling.original_context_length"] = rope[_FIRST_LENGTH]
    if not rope.get("truncate", True):
        values["rope.scaling.yarn_truncate"] = False
    if kind == "llama3":
        tensors[DIVISORS] = _llama3_divisors(rope, rotated)
    elif kind == "proportional":
        values["rope.dimension_count"] = width
        tensors[DIVISORS] = torch.where(torch.arange(width // 2) < rotated // 2, 1.0, _STILL)
    elif kind == "longrope":
        stretch = rope.get("factor", config.max_position_embeddings / rope[_FIRST_LENGTH])
        usual = math.sqrt(1 + max(math.log(stretch, rope[_FIRST_LENGTH]), 0))
        values["rope.scaling.attn_factor"] = float(rope.get("attention_factor", usual))
        tensors[_LONG], tensors[_SHORT] = (
            torch.tensor(rope[f"{side}_factor"]).float() for side in ("long", "short")
        )
    return values, tensors


def read(values: Values, tensors: Mapping[str, torch.Tensor], family: Family) -> dict[str, Any]:
    width, context = values["attention.key_length"], values["context_length"]
    rotated, first = values.get("rope.dimension_count", width), context
    rope = {"rope_type": "default", "rope_theta": values.get("rope.freq_base", 10000.0)}
    first = values.get("rope.scaling.original_context_length") or context
    factor = values.get("rope.scaling.factor", values.get("rope.scale_linear"))
    if rotated != width:
        rope["partial_rotary_factor"] = rotated / width
    if sections := values.get("rope.dimension_sections"):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if _LONG in tensors:
        gain = values.get("rope.scaling.attn_factor", 1.0)
        rope |= _long_rope(tensors[_LONG], tensors[_SHORT], first, gain, context)
    elif DIVISORS in tensors and "proportional" in family.ropes:
        share = float((tensors[DIVISORS] < _STILL / 2).float().mean())
        rope |= {"rope_type": "proportional", "partial_rotary_factor": share}
    elif (divisors := tensors.get(DIVISORS)) is not None:
        rope |= _as_llama3(rope, divisors) or _long_rope(divisors, divisors, first, 1.0, context)
    elif factor and (kind := values.get("rope.scaling.type", "linear")) in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope |= {
                _FIRST_LENGTH: first,
                "truncate": values.get("rope.scaling.yarn_truncate", True),
            }
            for key, name in {"attn_factor": "attention_factor", **{k: k for k in _USUAL}}.items():
                rope |= {name: given} if (given := values.get(f"rope.scaling.yarn_{key}")) else {}
    settings: dict[str, Any] = {_FIRST_LENGTH: first} if family.architecture == "phi3" else {}
    if "rope.freq_base_swa" in family.defaults:
        sliding = {"rope_type": "default", "rope_theta": values["rope.freq_base_swa"]}
        rope = {"full_attention": rope, "sliding_attention": sliding}
    return settings | {"rope_parameters": rope}


def _long_rope(
    long: torch.Tensor, short: torch.Tensor, first: int, gain: float, context: int
) -> dict[str, Any]:
    factors = {"long_factor": long.tolist(), "short_factor": short.tolist()}
    lengths = {_FIRST_LENGTH: first, "factor": context / first}
    return {"rope_type": "longrope", "attention_factor": gain, **factors, **lengths}


def _llama3_divisors(rope: Mapping[str, Any], width: int) -> torch.Tensor:
    usual = rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float64) / -width)
    turns, low = rope[_FIRST_LENGTH] * usual / math.tau, rope["low_freq_factor"]
    kept = ((turns - low) / (rope["high_freq_factor"] - low)).clamp(0, 1)
    return (kept + (1 - kept) / rope["factor"]).reciprocal().float()


def _as_llama3(rope: dict[str, Any], divisors: torch.Tensor) -> dict[str, Any] | None:
    """The file has only the outcome. Any other form of it would decode more slowly."""
    usual = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for power in (13, *range(4, 18)):
        tried = usual | {"factor": float(divisors.max()), _FIRST_LENGTH: 2**power}
        if torch.allclose(_llama3_divisors(rope | tried, 2 * len(divisors)), divisors, rtol=1e-4):
            return tried
    return None
