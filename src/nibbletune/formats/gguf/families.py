"""Each family of model that llama.cpp runs, as data: its settings, and how its tensors differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

Values = dict[str, Any]  # GGUF's keys, without the architecture before them
Shapes = Mapping[str, tuple[int, ...]]  # of GGUF's tensors
Order = Callable[[Any, int], torch.Tensor]  # from a config and a count: ours at each of its places
Change = Callable[[torch.Tensor], torch.Tensor]


class Rule(NamedTuple):
    """For each parameter whose name ends with a match for `pattern`."""

    pattern: str
    names: tuple[
        str, ...
    ] = ()  # in a block, if the gguf package does not know. Two share its rows.
    rows: Order | None = None
    columns: Order | None = None
    changes: tuple[Change, Change] | None = None  # on the way there, and back
    transposed: bool = False


@dataclass(frozen=True)
class Family:
    architecture: str
    model_types: tuple[str, ...]  # a file is read as the first
    keys: Mapping[str, str] = field(default_factory=dict)  # GGUF's, and the setting that each holds
    defaults: Values = field(default_factory=dict)  # llama.cpp's, for those that a file may lack
    rules: Sequence[Rule] = ()
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    window_period: int | None = None  # the usual one. Without it, llama.cpp has no sliding window.
    read: Callable[[Values, Shapes], dict[str, Any]] = lambda values, shapes: {}  # more settings
    write: Callable[[Any], Values] = lambda config: {}  # more values


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _rotary_pairs(config: Any, count: int) -> torch.Tensor:
    """llama.cpp's Llama rotates neighbouring values, where transformers' pairs a head's halves."""
    return torch.arange(count).view(-1, 2, head_width(config) // 2).mT.flatten()


def _evens_first(config: Any, count: int) -> torch.Tensor:
    return torch.arange(count).view(-1, 2).T.flatten()


def _value_heads(config: Any, count: int) -> torch.Tensor:
    """They come last. In llama.cpp, the heads that share a key head are not neighbours."""
    heads = config.linear_num_value_heads
    width = config.linear_value_head_dim if count > heads else 1
    places = torch.arange(count)
    values = places[-heads * width :].view(config.linear_num_key_heads, -1, width)
    return torch.cat([places[: -heads * width], values.transpose(0, 1).flatten()])


def _biases(values: Values, shapes: Shapes) -> dict[str, Any]:
    return {
        "attention_bias": "blk.0.attn_q.bias" in shapes,
        "mlp_bias": "blk.0.ffn_up.bias" in shapes,
    }


def _smollm3(values: Values, shapes: Shapes) -> dict[str, Any]:
    rotates = [int(index % 4 != 3) for index in range(values["block_count"])]
    return _biases(values, shapes) | {"no_rope_layers": rotates}


def _granite(values: Values, shapes: Shapes) -> dict[str, Any]:
    scale = values.get("attention.scale") or values["attention.key_length"] ** -0.5
    return _biases(values, shapes) | {"attention_multiplier": scale}


def _gemma(blocks_of_27b: int) -> Callable[[Values, Shapes], dict[str, Any]]:
    """The file does not say how attention is scaled. llama.cpp knows the odd one by its depth."""

    def read(values: Values, shapes: Shapes) -> dict[str, Any]:
        thin = values["embedding_length"] // values["attention.head_count"]
        is_27b = values["block_count"] == blocks_of_27b
        return {"query_pre_attn_scalar": thin if is_27b else values["attention.key_length"]}

    return read


def _read_qwen3_5(values: Values, shapes: Shapes) -> dict[str, Any]:
    blocks = range(values["block_count"])
    return {
        "linear_value_head_dim": values["ssm.inner_size"] // values["ssm.time_step_rank"],
        "layer_types": [
            "linear_attention" if _is_recurrent(values, index) else "full_attention"
            for index in blocks
        ],
    }


def _is_recurrent(values: Values, index: int) -> bool:
    if listed := values.get("attention.recurrent_layers"):
        return bool(listed[index])
    return bool((index + 1) % values.get("full_attention_interval", 4))


def _write_qwen3_5(config: Any) -> Values:
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    return {
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "full_attention_interval": [*config.layer_types, "full_attention"].index("full_attention")
        + 1,
        "rope.dimension_sections": [*sections, 0][:4],
    }


def _for_each_block(values: Values, key: str) -> list[int]:
    return values[key] if isinstance(values[key], list) else [values[key]] * values["block_count"]


def _read_gemma4(values: Values, shapes: Shapes) -> dict[str, Any]:
    slides = values["attention.sliding_window_pattern"]
    inner = _for_each_block(values, "feed_forward_length")
    key_heads, full = _for_each_block(values, "attention.head_count_kv"), slides.index(False)
    return {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "head_dim": values["attention.key_length_swa"],
        "global_head_dim": values["attention.key_length"],
        "num_key_value_heads": key_heads[slides.index(True)],
        "num_global_key_value_heads": key_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in shapes,
        "enable_moe_block": bool(values.get("expert_count")),
        "vocab_size_per_layer_input": shapes["token_embd.weight"][0],
    }


def _write_gemma4(config: Any) -> Values:
    blocks, slides = config.per_layer_config, [t != "full_attention" for t in config.layer_types]
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    wide = [config.use_double_wide_mlp and index >= first_shared for index in range(len(slides))]
    values = {
        "attention.sliding_window_pattern": slides,
        "feed_forward_length": [config.intermediate_size * (1 + each) for each in wide],
        "attention.head_count_kv": [blocks[i].num_key_value_heads for i in range(len(slides))],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        values[key] = blocks[slides.index(False)].head_dim
        values[f"{key}_swa"] = blocks[slides.index(True)].head_dim
    return values


_PAIRED = Rule(r"[qk]_proj\.(weight|bias)", rows=_rotary_pairs)
_PLUS_ONE = Rule(r"(?<!linear_attn\.)norm\.weight", changes=(lambda w: w + 1, lambda w: w - 1))
_GATE_UP = Rule(r"experts\.gate_up_proj", ("ffn_gate_exps.weight", "ffn_up_exps.weight"))
_EXPERTS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_LOCAL_EXPERTS = _EXPERTS | {"expert_count": "num_local_experts"}
_EXPERT_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
_FINAL_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_LLAMA_ROPES = ("default", "linear", "yarn", "llama3", "longrope")

_QWEN3_5 = Family(
    "qwen35",
    ("qwen3_5_text",),
    keys={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    rules=[
        _PLUS_ONE,
        _GATE_UP,
        Rule(r"(in_proj_(qkv|z|a|b)|conv1d)\.weight", rows=_value_heads),
        Rule(r"linear_attn\.out_proj\.weight", columns=_value_heads),
        Rule("dt_bias", ("ssm_dt.bias",), _value_heads),
        Rule("A_log", ("ssm_a",), _value_heads, changes=(lambda a: -a.exp(), lambda a: (-a).log())),
    ],
    read=_read_qwen3_5,
    write=_write_qwen3_5,
)

FAMILIES = [
    Family("llama", ("llama", "mistral"), rules=[_PAIRED], ropes=_LLAMA_ROPES, read=_biases),
    Family("llama", ("mixtral",), _LOCAL_EXPERTS, rules=[_PAIRED, _GATE_UP]),
    Family("smollm3", ("smollm3",), rules=[_PAIRED], read=_smollm3),
    Family(
        "granite",
        ("granite",),
        keys={
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        defaults={"embedding_scale": 1.0, "residual_scale": 1.0},
        rules=[_PAIRED],
        read=_granite,
        write=lambda config: {"attention.scale": float(config.attention_multiplier)},
    ),
    Family("qwen2", ("qwen2",)),
    Family("qwen3", ("qwen3",)),
    Family(
        "qwen3moe",
        ("qwen3_moe",),
        _EXPERTS | _EXPERT_WIDTH,
        rules=[_GATE_UP],
        read=lambda values, shapes: {"norm_topk_prob": True},
    ),
    _QWEN3_5,
    replace(
        _QWEN3_5,
        architecture="qwen35moe",
        model_types=("qwen3_5_moe_text",),
        keys={**_QWEN3_5.keys, **_EXPERTS, **_EXPERT_WIDTH}
        | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    ),
    Family(
        "gemma2",
        ("gemma2",),
        _FINAL_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
        defaults={"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        | {"attention.sliding_window": 4096},
        rules=[_PLUS_ONE],
        window_period=2,
        read=_gemma(46),
    ),
    Family(
        "gemma3",
        ("gemma3_text",),
        _FINAL_CAP,
        defaults={"final_logit_softcapping": None, "rope.freq_base_swa": 10000.0},
        rules=[_PLUS_ONE],
        window_period=6,
        read=_gemma(62),
    ),
    Family(
        "gemma4",
        ("gemma4_text",),
        keys={**_FINAL_CAP, **_EXPERTS, **_EXPERT_WIDTH, "expert_used_count": "top_k_experts"}
        | {"attention.shared_kv_layers": "num_kv_shared_layers"}
        | {"embedding_length_per_layer_input": "hidden_size_per_layer_input"},
        defaults=dict.fromkeys([*_FINAL_CAP, *_EXPERTS, *_EXPERT_WIDTH])
        | {"attention.shared_kv_layers": 0, "rope.freq_base_swa": 10000.0},
        rules=[
            Rule(r"router\.scale", ("ffn_gate_inp.scale",)),
            Rule(r"router\.per_expert_scale", ("ffn_down_exps.scale",)),
        ],
        ropes=("proportional",),
        window_period=6,
        read=_read_gemma4,
        write=_write_gemma4,
    ),
    Family(
        "phi3",
        ("phi3",),
        ropes=("default", "longrope"),
        write=lambda config: {"attention.sliding_window": 0},
    ),
    Family(
        "gpt-oss",
        ("gpt_oss",),
        _LOCAL_EXPERTS | {"expert_feed_forward_length": "intermediate_size"},
        rules=[
            _GATE_UP._replace(rows=_evens_first, transposed=True),
            Rule("gate_up_proj_bias", ("ffn_gate_exps.bias", "ffn_up_exps.bias"), _evens_first),
            Rule(r"experts\.down_proj", transposed=True),
            Rule("down_proj_bias", ("ffn_down_exps.bias",)),
        ],
        window_period=2,
    ),
]
