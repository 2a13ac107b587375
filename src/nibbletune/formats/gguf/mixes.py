"""Which type each tensor has in a file of a given name, as llama.cpp's quantizer chooses."""

import re
from typing import Any

from nibbletune.formats.gguf.families import Shapes
from nibbletune.kernels.block_types import BLOCK_TYPES

_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}  # for rows that are not whole blocks
_EXACT = re.compile(r".*(_norm\.weight|ffn_gate_inp(_shexp)?\.weight|ssm_conv1d\.weight|\.bias)")
_VALUES = re.compile(r"blk\.(\d+)\.attn_(v|qkv)\.weight")


def types_in(mix: str, shapes: Shapes, config: Any, *, calibrated: bool) -> dict[str, str]:
    """`mix` is one of GGUF_TYPES, or a float type.

    llama.cpp's choice depends on whether it has an importance matrix. `calibrated` stands for that.
    """
    usual = mix.removesuffix("_m")
    values = sorted(int(match[1]) for match in map(_VALUES.fullmatch, shapes) if match)
    types = {}
    for name, shape in shapes.items():
        if len(shape) < 2 or _EXACT.fullmatch(name):
            kind = "f32"
        elif usual not in BLOCK_TYPES:
            kind = usual
        elif name.startswith("per_layer_model_proj"):
            kind = "f16"
        elif name == "output.weight" or ("token_embd" in name and "output.weight" not in shapes):
            kind = usual if usual == "q8_0" else "q6_k"
        else:
            kind = _exception(mix, name, config, values, calibrated) or usual
        if kind in BLOCK_TYPES and shape[-1] % BLOCK_TYPES[kind].weights:
            kind = "f16" if shape[-1] % 32 else _FALLBACKS[kind]
        types[name] = kind
    return types


def _is_sensitive(index: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _exception(mix: str, name: str, config: Any, values: list[int], calibrated: bool) -> str | None:
    """`values` are the blocks that have a projection for values."""
    if not (match := re.fullmatch(r"blk\.(\d+)\.(\w+)\.weight", name)):
        return None
    index, part, count = int(match[1]), match[2], config.num_hidden_layers
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    if experts == 8 and part in ("attn_v", "attn_qkv", "attn_k"):
        return "q8_0"
    if experts == 8 and part == "attn_output" and mix in ("q4_k_m", "iq4_nl"):
        return "q5_k"
    if _VALUES.fullmatch(name):
        sharing = config.num_attention_heads // config.per_layer_config[0].num_key_value_heads
        if mix.endswith("_m") and _is_sensitive(values.index(index), len(values)):
            return "q6_k"
        is_70b = count == 80 and sharing > 1
        return (
            "q5_k" if (mix == "iq4_nl" and sharing >= 4) or (mix == "q4_k_m" and is_70b) else None
        )
    if not part.startswith("ffn_down"):
        return None
    if mix.endswith("_m"):
        return "q6_k" if _is_sensitive(index, count) else None
    early = {("iq4_nl", False): "q5_k", ("q4_0", True): "q4_1"}
    return early.get((mix, calibrated)) if index < count // 8 else None
