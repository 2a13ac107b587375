"""Running each of a decoder's blocks as one native call, where it is seen to be Llama's.

A block is watched as it runs on packed rows. It must call just Llama's kernels in Llama's order, do
nothing else but add twice, and give the very bits that the one call gives.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from nibbletune import kernels
from nibbletune.hf import probes
from nibbletune.hf.attention import is_packed, run_packed
from nibbletune.hf.forwards import forward_replaced
from nibbletune.hf.recomputation import repeated_layers
from nibbletune.hf.watch import Watch, watching
from nibbletune.kernels import eight_bit_trial
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_block import WholeBlock
from nibbletune.kernels.operands import DecoderBlock
from nibbletune.quant.layers import is_sharded

_STEPS = [
    *("rms_norm", "project", "rotary", "rotary", "attention", "project", "add.Tensor"),
    *("rms_norm", "project", "gate", "project", "add.Tensor"),
]
_GROUP_SIZES = [3, 1, 2, 1]


@contextmanager
def whole_blocks(model: Any) -> Iterator[int]:
    """Yields how many there are. The model must have its fused modules and packed attention."""
    backend, found = kernels.backend_for(torch.empty(0, device=model.device)), {}
    trains = any(weight.requires_grad for weight in model.parameters())
    if isinstance(backend, CpuKernels) and trains and not is_sharded(model):
        found = _probe(model, backend)
    with ExitStack() as undo:
        for layer, forward in found.items():
            undo.enter_context(forward_replaced(layer, forward))
        yield len(found)


def _probe(model: Any, backend: CpuKernels) -> dict[nn.Module, Callable[..., Any]]:
    found, tokens = dict[nn.Module, Callable[..., Any]](), probes.probe_tokens(model)

    def watched(layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        with watching(backend) as watch:
            expected = forward(*args, **kwargs)
        run = len(args) == 1 and torch.is_tensor(expected) and _as_one_call(backend, watch, kwargs)
        if callable(run) and torch.equal(run(*args, **kwargs), expected):
            found[layer] = partial(_forward, run, forward)
        return expected

    with ExitStack() as undo, torch.random.fork_rng([]), torch.enable_grad():
        undo.callback(model.eval)
        for layer in repeated_layers(model.train()):  # so that any dropout shows
            if not any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules()):
                undo.enter_context(forward_replaced(layer, partial(watched, layer, layer.forward)))
        probes.head_input(model, partial(run_packed, model, tokens, (3, len(tokens) - 3)))
    return found


def _as_one_call(backend: CpuKernels, watch: Watch, options: dict[str, Any]) -> Any:
    if [name for name, _ in watch.steps] != _STEPS or not options.get("position_embeddings"):
        return None
    norms, products, (turn, _), (attention,), (gate,) = (
        [arguments for name, arguments in watch.steps if name == wanted]
        for wanted in ("rms_norm", "project", "rotary", "attention", "gate")
    )
    groups = [(each["projections"], each["scale"]) for each in products]
    projections, pattern = [p for group, _ in groups for p in group], attention["pattern"]
    x, mask = norms[0]["x"], options.get("attention_mask")
    if (
        [len(group) for group, _ in groups] != _GROUP_SIZES
        or any(getattr(p.bias, "requires_grad", False) for p in projections)
        or pattern.dropout
        or (pattern.lengths, pattern.window)
        != tuple(getattr(mask, n, ()) for n in ("lengths", "window"))
        or attention["key"].shape != attention["value"].shape
        or options["position_embeddings"][0].shape != (1, *turn["cos"].shape)
        or any(part.dtype != x.dtype for part in (turn["cos"], turn["x"], gate["gate"]))
    ):
        return None
    gains, eps = (tuple(norm[key] for norm in norms) for key in ("weight", "eps"))
    block = WholeBlock(backend.library, DecoderBlock(groups, gains, eps, gate["activation"]))

    def run(x: torch.Tensor, *, attention_mask: Any, position_embeddings: Any, **_: Any) -> Any:
        cos, sin = position_embeddings
        return block(x, cos, sin, replace(pattern, **vars(attention_mask)))

    return run


def _forward(whole: Any, by_parts: Any, x: torch.Tensor, **options: Any) -> Any:
    # The trial must see each product.
    return (whole if is_packed() and not eight_bit_trial.current.get() else by_parts)(x, **options)
