"""Running some of a model's layers again in the backward pass, instead of keeping their insides."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from nibbletune.hf.attention import in_this_row
from nibbletune.hf.forwards import forward_replaced
from nibbletune.hf.towers import text_model
from nibbletune.kernels.recompute import without_recipes


def repeated_layers(model: Any) -> list[nn.Module]:
    """The blocks of the text model, in order. A model of images names their classes."""
    found = [m for m in text_model(model).modules() if isinstance(m, GradientCheckpointingLayer)]
    if found or getattr(model, "main_input_name", None) == "input_ids":
        return found
    names = getattr(model, "_no_split_modules", None) or ()
    named = [module for module in model.modules() if type(module).__name__ in names]
    return [module for module in named if len({*module.modules()}.intersection(named)) == 1]


@contextmanager
def recomputing(model: Any, count: int) -> Iterator[None]:
    """The first layers: by the time that they run again, the later ones' memory is free."""
    # transformers' own switch needs training mode, which would bring dropout with it.
    with ExitStack() as undo:
        for layer in repeated_layers(model)[:count]:
            undo.enter_context(forward_replaced(layer, partial(_checkpointed, layer.forward)))
        yield


def _checkpointed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    again = without_recipes()(in_this_row(partial(forward, **options)))
    return checkpoint(again, *inputs, use_reentrant=False)
