"""Whisper's cross-attention for a short text, without the keys and values of 1,500 positions.

q . (W e) is (W^T q) . e, and a weighted sum of W e is W times that sum of e. For a few tokens, it
is less work to take their queries through W than to take the whole sound through it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from nibbletune.adapters.layer import AdaptedLayer
from nibbletune.adapters.lora import Lora
from nibbletune.adapters.views import view_of
from nibbletune.hf.forwards import forward_replaced

_MOST_TOKENS = 24  # the two ways cost the same at about 32


@contextmanager
def short_cross_attention(model: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for attention in (layer.encoder_attn for layer in model.get_decoder().layers):
            methods = (
                getattr(each, "method", None) for each in (attention.k_proj, attention.v_proj)
            )
            if all(each is None or (type(each) is Lora and not each.dropout) for each in methods):
                forward = partial(_forward, attention, attention.forward)
                undo.enter_context(forward_replaced(attention, forward))
        yield


def _forward(attention: Any, usual: Callable[..., Any], x: torch.Tensor, **given: Any) -> Any:
    is_plain = given.get("cache") is None and given.get("attention_mask") is None
    if not is_plain or x.shape[1] > _MOST_TOKENS:
        return usual(x, **given)
    sound, (rows, tokens, width) = given["key_value_states"], x.shape
    of_keys, of_values = (
        _matrix(layer).view(attention.num_heads, -1, width)
        for layer in (attention.k_proj, attention.v_proj)
    )
    queries = attention.q_proj(x).float().view(rows, tokens, attention.num_heads, -1)
    pulled = torch.einsum("rthd,hdw->rthw", queries * attention.scaling, of_keys).flatten(1, 2)
    weights = (pulled.to(x.dtype) @ sound.mT).softmax(2, dtype=torch.float32)
    mixed = (weights.to(x.dtype) @ sound).float().view(rows, tokens, -1, width)
    values = torch.einsum("rthw,hdw->rthd", mixed, of_values).flatten(2) + attention.v_proj.bias
    return attention.out_proj(values.to(x.dtype)), None


def _matrix(layer: Any) -> torch.Tensor:
    """In float32, where a small update is not rounded away."""
    if isinstance(layer, AdaptedLayer) and layer.method:
        return layer.method.adapted_matrix(view_of(layer.base_layer))
    return view_of(getattr(layer, "base_layer", layer)).dense()
