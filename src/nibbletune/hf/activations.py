"""What a pass keeps for its backward pass, found by running a model that has no weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from nibbletune.hf.recomputation import repeated_layers

_KEEP_THEIR_INPUT = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.Linear, nn.Conv1d, nn.Conv2d)


class Activations(NamedTuple):
    """Counts of values, for one example."""

    blocks: list[int]  # that each block keeps, in the order in which they are recomputed
    between: int  # the inputs of all the blocks
    largest: int  # of any one result outside them


@torch.no_grad()
def activations(skeleton: Any, run: Callable[[], object]) -> Activations:
    """Each layer's result is the input of another, which keeps it."""
    blocks, between, outside = repeated_layers(skeleton), [0], [0]
    kept = dict.fromkeys(blocks, 0)
    inside = {layer: block for block in blocks for layer in block.modules()}

    def enter(block: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        between.append(next(filter(torch.is_tensor, (*inputs, *named.values()))).numel())

    def note(layer: nn.Module, inputs: tuple[Any, ...], result: torch.Tensor) -> None:
        if layer not in inside:
            outside.append(result.numel())
        else:  # a layer that narrows has a wide input from an activation
            kept[inside[layer]] += result.numel() + inputs[0].numel() * (
                inputs[0].numel() > result.numel()
            )

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
        for layer in skeleton.eval().modules():
            if isinstance(layer, _KEEP_THEIR_INPUT):
                hooks.enter_context(layer.register_forward_hook(note))
        run()
    return Activations([*kept.values()] or [sum(outside)], sum(between), max(outside))
