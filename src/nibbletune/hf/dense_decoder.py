"""Recognising a dense, Llama-like decoder by watching it run.

Each block must call only the kernels of `kernels.cpu_decoder.Layer`, in its order, and add twice.
Nothing may happen between the embedding, the blocks, the last norm and the head.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from nibbletune.hf import probes
from nibbletune.hf.attention import packed_attention, run_packed
from nibbletune.hf.forwards import forward_replaced
from nibbletune.hf.recomputation import repeated_layers
from nibbletune.hf.towers import text_model
from nibbletune.hf.watch import watching
from nibbletune.kernels import LogitTransform
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_decoder import Decoder, Group, Layer, Norm, Rotary

_BLOCK = re.compile(
    "(rms_norm )project (?:(rms_norm )(rms_norm ))?(?:rotary rotary )?attention project "
    "(rms_norm )?add.Tensor (rms_norm )project gate project (rms_norm )?add.Tensor "
)
_GROUP_SIZES = [3, 1, 2, 1]

Steps = list[tuple[str, dict[str, Any]]]


class _Call(NamedTuple):
    x: torch.Tensor
    steps: Steps
    out: Any
    end: int  # of its steps, among all


def describe(
    model: Any, backend: CpuKernels, tokens: torch.Tensor
) -> tuple[Decoder, torch.Tensor] | None:
    """With the last token's logits, against which the caller checks the description.

    The model must have its fused modules.
    """
    blocks, head = repeated_layers(model), model.get_output_embeddings()
    calls, rotaries = list[_Call](), dict[int, Rotary]()
    parts = (part for block in blocks for part in block.modules())
    if not (blocks and head) or any(
        part._forward_hooks or part._forward_pre_hooks for part in parts
    ):
        return None

    def noted(forward: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start, out = len(watch.steps), forward(x, *args, **kwargs)
        calls.append(_Call(x, watch.steps[start:], out, len(watch.steps)))
        return out

    def note_rotary(module: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
        rotaries[out[0].data_ptr()] = partial(_tables, model, module, args, kwargs)

    with ExitStack() as undo:
        for module in (*blocks, head):
            undo.enter_context(forward_replaced(module, partial(noted, module.forward)))
        for module in text_model(model).modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                undo.enter_context(module.register_forward_hook(note_rotary, with_kwargs=True))
        with packed_attention(model), watching(backend) as watch:
            logits = run_packed(model, tokens, (len(tokens),)).logits[0, -1]

    *inner, last = calls
    between = watch.steps[inner[-1].end : last.end - len(last.steps)]
    inputs = [model.get_input_embeddings()(tokens[None]), *(call.out for call in inner)]
    if len(inner) != len(blocks) or _names(between) != "rms_norm ":
        return None
    if not all(map(torch.equal, inputs, [*(call.x for call in inner), between[0][1]["x"]])):
        return None
    found = [_layer(call.steps, rotaries, len(tokens)) for call in inner]
    layers = [each[0] for each in found if each]
    if len(layers) < len(found) or len({each[1] for each in found if each}) > 1:
        return None
    width = _of(inner[0].steps, "attention")[0]["query"].shape[-1]
    plain_head = _groups(last.steps)[0] if _names(last.steps) == "project " else None
    return Decoder(layers, width, _norm(between[0][1]), plain_head), logits


def logit_transform(model: Any) -> LogitTransform | None:
    """For a model that `describe` accepts. Its blocks have no bearing, and are skipped."""
    with ExitStack() as undo:
        for block in repeated_layers(model):
            undo.enter_context(forward_replaced(block, lambda x, *_, **__: x))
        return probes.logit_transform(model)


def _layer(steps: Steps, rotaries: dict[int, Rotary], tokens: int) -> tuple[Layer, Any] | None:
    """With its shapes."""
    if not (match := _BLOCK.fullmatch(_names(steps))):
        return None
    seen, groups = map(_norm, _of(steps, "rms_norm")), _groups(steps)
    norms = [present and next(seen) for present in match.groups()]
    (attention,), (gate,), turns = (_of(steps, name) for name in ("attention", "gate", "rotary"))
    pattern, query, key = attention["pattern"], attention["query"], attention["key"]
    shapes = [p.weight.shape for group, _ in groups for p in group if p.weight is not None]
    rotary, width = rotaries.get(turns[0]["cos"].data_ptr()) if turns else None, query.shape[-1]
    thin, inner = shapes[0][1], shapes[-1][1]
    queries, keys = query.shape[1] * width, key.shape[1] * width
    expected = [(queries, thin), (keys, thin), (keys, thin), (thin, queries)]
    expected += [(inner, thin), (inner, thin), (thin, inner)]
    norm_widths = zip(norms, (thin, width, width, thin, thin, thin), strict=True)
    if (
        [len(group) for group, _ in groups] != _GROUP_SIZES
        or shapes != expected
        or any(norm and norm.gain.shape != (size,) for norm, size in norm_widths)
        or (pattern.lengths, pattern.dropout, width % 2, queries % keys) != ((tokens,), 0, 0, 0)
        or (turns and not (rotary and rotary(tokens)[0].shape == (tokens, width)))
    ):
        return None
    settings = (gate["activation"], pattern.scale, pattern.softcap, pattern.window, rotary)
    return Layer(groups, [norm or None for norm in norms], *settings), (*shapes, width)


def _tables(
    model: Any, module: nn.Module, args: Any, kwargs: dict[str, Any], count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Calls the rotary module as the model did, for other positions and in float32."""
    positions = torch.arange(min(count, probes.longest_shared_row(model) or count))

    def changed(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return (
            value.float() if value.is_floating_point() else positions.expand(*value.shape[:-1], -1)
        )

    cos, sin = module(*map(changed, args), **{name: changed(v) for name, v in kwargs.items()})
    return cos[0], sin[0]


def _names(steps: Steps) -> str:
    return "".join(f"{name} " for name, _ in steps)


def _of(steps: Steps, kernel: str) -> list[dict[str, Any]]:
    return [arguments for name, arguments in steps if name == kernel]


def _groups(steps: Steps) -> list[Group]:
    return [(each["projections"], each["scale"]) for each in _of(steps, "project")]


def _norm(arguments: dict[str, Any]) -> Norm:
    return Norm(arguments["weight"], arguments["eps"])
