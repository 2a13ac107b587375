"""Speed-ups for models of images and sound, whose attention looks both ways and has no mask."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import GELUTanh
from transformers.modeling_layers import GradientCheckpointingLayer

from nibbletune import kernels
from nibbletune.adapters.layer import adapted_layers
from nibbletune.adapters.siblings import Siblings
from nibbletune.hf.forwards import forward_replaced
from nibbletune.hf.swaps import fused_modules

_ATTENTION = "scaled_dot_product_attention"


@contextmanager
def tuned_for_media(model: Any) -> Iterator[None]:
    """Only the adapters have a training mode meanwhile.

    The base's batch statistics would make an example's result depend on the others in its pass,
    and wav2vec2 draws its masks and skipped layers from generators that no checkpoint holds.
    """
    with fused_modules(model.eval()), own_attention(), _in_rows(model), ExitStack() as undo:
        vars(model)["train"] = partial(_train_adapters, model)
        undo.callback(vars(model).pop, "train")
        yield


def _train_adapters(model: nn.Module, mode: bool = True) -> nn.Module:
    model.training = mode
    for layer in adapted_layers(model).values():
        layer.adapters.train(mode)
    return model


@contextmanager
def frozen_towers(towers: Iterable[nn.Module]) -> Iterator[None]:
    """Their float layers go through our kernels too, which can multiply in integers."""
    ones = lru_cache(1)(lambda shape, dtype, device: torch.ones(shape, dtype=dtype, device=device))

    def gelu(x: torch.Tensor) -> torch.Tensor:  # on a CPU, torch's takes a tenth of a tower's time
        return kernels.backend_for(x).gate(x, ones(x.shape, x.dtype, x.device), "gelu_tanh")

    with torch.no_grad(), ExitStack() as undo:
        for tower in towers:
            undo.enter_context(_in_rows(tower.eval()))
            for layer in (layer for layer in tower.modules() if "forward" not in vars(layer)):
                if type(layer) is nn.Linear and (alone := Siblings.of([layer])):
                    undo.enter_context(forward_replaced(layer, partial(alone.forward, 0)))
                elif type(layer) is GELUTanh:
                    undo.enter_context(forward_replaced(layer, gelu))
        yield


@contextmanager
def _in_rows(model: nn.Module) -> Iterator[None]:
    """A convolution leaves the tokens transposed, and every later sum and norm would pay for it."""

    def contiguous(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0].contiguous(), *inputs[1:]) if inputs and inputs[0].dim() == 3 else inputs

    with ExitStack() as hooks:
        for block in (m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)):
            hooks.enter_context(block.register_forward_pre_hook(contiguous))
        yield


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
