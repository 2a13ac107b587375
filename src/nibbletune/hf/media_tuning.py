"""Speed-ups for models of images and sound, whose attention looks both ways and has no mask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nibbletune import kernels
from nibbletune.adapters.layer import adapted_layers
from nibbletune.hf.swaps import fused_modules

_ATTENTION = "scaled_dot_product_attention"


@contextmanager
def tuned_for_media(model: Any) -> Iterator[None]:
    """Only the adapters have a training mode meanwhile.

    The base's batch statistics would make an example's result depend on the others in its pass,
    and wav2vec2 draws its masks and skipped layers from generators that no checkpoint holds.
    """
    with fused_modules(model.eval()), own_attention(), ExitStack() as undo:
        vars(model)["train"] = partial(_train_adapters, model)
        undo.callback(vars(model).pop, "train")
        yield


def _train_adapters(model: nn.Module, mode: bool = True) -> nn.Module:
    model.training = mode
    for layer in adapted_layers(model).values():
        layer.adapters.train(mode)
    return model


@contextmanager
def own_attention() -> Iterator[None]:
    """Models call torch's function themselves, so that is what is wrapped."""
    original = functional.scaled_dot_product_attention

    def attention(*inputs: Any, **named: Any) -> torch.Tensor:
        given = dict(zip(("query", "key", "value", "attn_mask"), inputs, strict=False)) | named
        parts, scale = [given.pop(n) for n in ("query", "key", "value")], given.pop("scale", None)
        is_plain = len(inputs) <= 4 and not any(torch.is_tensor(v) or v for v in given.values())
        is_plain &= parts[0].dim() == 4 and len({part.shape for part in parts}) == 1
        if not (is_plain and (backend := kernels.backend_for(parts[0])).skips_padding):
            return original(*inputs, **named)
        rows, _, tokens, width = parts[0].shape
        pattern = kernels.AttentionPattern((tokens,) * rows, scale or width**-0.5)
        query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in parts)
        result = backend.two_way_attention(query, key, value, pattern)
        return result.unflatten(0, (rows, tokens)).transpose(1, 2)

    vars(functional)[_ATTENTION] = attention
    try:
        yield
    finally:
        vars(functional)[_ATTENTION] = original
