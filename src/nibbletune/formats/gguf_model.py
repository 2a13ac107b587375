"""A float model as a GGUF file, laid out as llama.cpp expects."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import file_names, gguf_vocabulary
from nibbletune.progress import progress_bar

MODEL_FILE = file_names.GGUF_MODEL

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}
_Q8_BLOCK = 32
_OTHER_ROUTE = "Merge without --format gguf, and run llama.cpp's convert_hf_to_gguf.py on that."


def require_writable(config: Any, tokenizer: Any, other_kind: str | None) -> None:
    """`other_kind` says what the model is, if it is not a language model."""
    if not find_spec("gguf"):
        raise NibbletuneError("--format gguf needs the gguf package: pip install gguf")
    fault = other_kind or _unknown_in(config)
    if fault := fault or gguf_vocabulary.unknown_in(tokenizer):
        raise NibbletuneError(
            f"GGUF is written for the usual Llama, Mistral, Qwen2 and Qwen3, and not for {fault}. "
            + _OTHER_ROUTE
        )


def _unknown_in(config: Any) -> str | None:
    if config.model_type not in _ARCHITECTURES:
        return config.model_type
    rope = config.rope_parameters
    allowed = _ROPE_KEYS.get(rope["rope_type"])
    if allowed is None or rope.keys() - allowed - {"rope_type", "type", "rope_theta"}:
        return f"the rotary embedding {rope}"
    if config.model_type == "qwen3" and config.attention_bias:
        return "a Qwen3 with biases"
    if rope["rope_type"] == "llama3" and _ARCHITECTURES[config.model_type] != "llama":
        return "a Qwen with Llama 3's rotary embedding"
    return None if config.hidden_act == "silu" else f"the activation {config.hidden_act}"


def write(model: Any, tokenizer: Any, stops: list[int], folder: Path, kind: str) -> None:
    """`kind` is F32, F16, BF16 or Q8_0. One tensor is in memory at a time."""
    gguf, config = import_module("gguf"), model.config
    writer = gguf.GGUFWriter(folder / MODEL_FILE, _ARCHITECTURES[config.model_type])
    try:
        # Never a name that the user chose: llama.cpp cuts text otherwise if it holds "phi3".
        writer.add_name(f"{config.model_type} fine-tune")
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_settings(writer, model)
        gguf_vocabulary.add(writer, tokenizer, config.vocab_size, stops)
        tensors = _named_tensors(model)
        kinds = {key: _kind_for(tensor, kind) for key, tensor in tensors.items()}
        if kind == "Q8_0" and "F16" in kinds.values():
            log.warning(f"Weights whose rows are not whole blocks of {_Q8_BLOCK} are in F16.")
        for key, tensor in tensors.items():
            stored = gguf.GGMLQuantizationType[kinds[key]]
            values, size = gguf.GGML_QUANT_SIZES[stored]
            writer.add_tensor_info(key, tensor.shape, None, tensor.numel() // values * size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress_bar("write", len(tensors)) as bar:
            for key, tensor in tensors.items():
                writer.write_tensor_data(
                    _encoded(key, _in_their_order(key, tensor, model), kinds[key])
                )
                bar.advance()
    finally:
        writer.close()


def _add_settings(writer: Any, model: Any) -> None:
    config, width = model.config, model.model.layers[0].self_attn.head_dim
    # llama.cpp has no sliding window for these, and up to its length none is needed.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(import_module("gguf").RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _named_tensors(model: Any) -> dict[str, torch.Tensor]:
    """A tied head is left out, and llama.cpp then ties it too."""
    gguf, config = import_module("gguf"), model.config
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type].upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {
        names.get_name(key, (".weight", ".bias")): weight.detach()
        for key, weight in model.named_parameters()
    }
    if config.rope_parameters["rope_type"] == "llama3":  # as what divides each usual frequency
        scaled = type(model.model.rotary_emb)(config).inv_freq
        usual = config.rope_parameters["rope_theta"] ** (torch.arange(len(scaled)) / -len(scaled))
        tensors["rope_freqs.weight"] = usual / scaled
    return tensors


def _kind_for(tensor: torch.Tensor, kind: str) -> str:
    if tensor.dim() == 1:
        return "F32"
    return "F16" if kind == "Q8_0" and tensor.shape[1] % _Q8_BLOCK else kind


def _in_their_order(key: str, tensor: torch.Tensor, model: Any) -> torch.Tensor:
    """llama.cpp's Llama rotates neighbouring values, where transformers' pairs a head's halves."""
    if _ARCHITECTURES[model.config.model_type] != "llama":
        return tensor
    if ".attn_q." not in key and ".attn_k." not in key:
        return tensor
    half = model.model.layers[0].self_attn.head_dim // 2
    return tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)


def _encoded(key: str, tensor: torch.Tensor, kind: str) -> Any:
    gguf = import_module("gguf")
    if kind == "F16" and not tensor.half().isfinite().all():
        raise NibbletuneError(f"{key} is too large for float16. Pass --dtype bfloat16.")
    return gguf.quantize(tensor.float().numpy(), gguf.GGMLQuantizationType[kind])
