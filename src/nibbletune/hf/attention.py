"""Attention for examples packed into one row, through transformers' attention interface."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from nibbletune import kernels
from nibbletune.hf.mixers import mixing_each_example_alone
from nibbletune.hf.towers import text_model
from nibbletune.kernels import sharing

_NAME, _SETTING = "nibbletune_packed", "_attn_implementation_internal"


class CannotPack(Exception):
    """The model asks for attention that the packed kernel does not compute."""


@dataclass(frozen=True)
class _Boundaries:
    """Reaches each layer in place of a mask, so no tokens-by-tokens tensor is built."""

    lengths: tuple[int, ...]
    window: int | None = None
    shared: tuple[int, ...] = ()  # as in AttentionPattern

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 cuts its masks down to the positions whose logits are wanted: here, all."""
        if any(part.start or part.stop for part in index):
            raise CannotPack("it cuts its attention mask")
        return self


_row = ContextVar("row", default=_Boundaries(()))  # noqa: B039
Unpacked = Callable[[], AbstractContextManager[object]]
_own_way = ContextVar[Unpacked]("own_way", default=nullcontext)


def _mask(
    *, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _Boundaries:
    if use_vmap:
        raise CannotPack("it has its own attention mask")
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        lengths = _lengths_apart()
        # No token sees beyond its chunk, so each chunk is like an example of its own.
        starts = ((n, start) for n in lengths for start in range(0, n, local_size))
        return _Boundaries(tuple(min(local_size, n - start) for n, start in starts))
    return replace(_row.get(), window=local_size)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    extras = [name for name, extra in others.items() if torch.is_tensor(extra)]
    if not isinstance(attention_mask, _Boundaries) or set(extras) - {"position_ids", "s_aux"}:
        raise CannotPack("its attention takes a bias or a mask of its own")
    pattern = kernels.AttentionPattern(
        attention_mask.lengths,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=attention_mask.window,
        softcap=softcap,
        dropout=dropout,
        shared=attention_mask.shared,
    )
    attend: sharing.Attend = kernels.backend_for(query).attention
    if "s_aux" in extras:
        options = {"scaling": scaling, "dropout": dropout, "softcap": softcap, **others}
        attend = partial(_with_sinks, module, options)
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attend(query, key, value, pattern).unsqueeze(0), None


def _with_sinks(
    module: nn.Module,
    options: dict[str, Any],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: kernels.AttentionPattern,
) -> torch.Tensor:
    """Our kernels have none, so the model's own attention takes one example at a time."""
    if pattern.shared:
        return sharing.attend_apart(
            partial(_with_sinks, module, options), query, key, value, pattern
        )
    attend, results = sys.modules[type(module).__module__].eager_attention_forward, []
    examples = (t.transpose(0, 1)[None].split(pattern.lengths, 2) for t in (query, key, value))
    for parts in zip(*examples, strict=True):
        length = parts[0].shape[2]
        hidden = query.new_full((length, length), torch.finfo(query.dtype).min)
        mask = hidden.triu(1) + hidden.tril(-(pattern.window or length))
        results.append(attend(module, *parts, mask[None, None], **options)[0][0])
    return torch.cat(results)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


@contextmanager
def packed_attention(model: Any) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """While this is open, the model runs only through `run_packed`.

    It yields a context in which the model attends in its own way again, as decoding needs.
    """
    if not text_model(model)._can_set_attn_implementation():
        raise CannotPack("it does not use transformers' attention interface")
    # `set_attn_implementation` would reach the towers too, and some have only one way to attend.
    configs = [model.config, model.config.get_text_config()]
    originals = [config._attn_implementation_internal for config in configs]
    with (
        _attending(configs, [_NAME] * len(configs)),
        mixing_each_example_alone(text_model(model), _lengths_apart),
    ):
        yield partial(_attending, configs, originals)


@contextmanager
def _attending(configs: list[Any], names: list[str]) -> Iterator[None]:
    with ExitStack() as undo:
        for config, name in zip(configs, names, strict=True):
            undo.callback(setattr, config, _SETTING, getattr(config, _SETTING))
            setattr(config, _SETTING, name)
        yield


def is_packed() -> bool:
    """Whether a row of `run_packed` is running."""
    return bool(_row.get().lengths)


def _lengths_apart() -> tuple[int, ...]:
    """Of the examples in the row that is running, for a layer that cannot share their tokens."""
    if _row.get().shared:
        raise CannotPack("some of its layers need each example whole")
    return _row.get().lengths


def in_this_row(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a layer that runs again in the backward pass, after `run_packed` has returned."""
    return attending_in_its_own_way(_own_way.get())(_running(_row.get())(forward))


@contextmanager
def attending_in_its_own_way(unpacked: Unpacked) -> Iterator[None]:
    """In what `packed_attention` yields, for a pass whose layers may run again."""
    previous = _own_way.set(unpacked)
    try:
        with unpacked():
            yield
    finally:
        _own_way.reset(previous)


@contextmanager
def _running(row: _Boundaries) -> Iterator[None]:
    previous = _row.set(row)
    try:
        yield
    finally:
        _row.reset(previous)


def run_packed(
    model: Any,
    tokens: torch.Tensor,
    lengths: tuple[int, ...],
    shared: tuple[int, ...] = (),
    **more: Any,
) -> Any:
    """`lengths` and `shared` are an AttentionPattern's."""
    spans = zip_longest(lengths, shared, fillvalue=0)
    positions = torch.cat([torch.arange(start, start + length) for length, start in spans])
    # With no mask, transformers would look for the examples' ends, and wait for the device.
    inputs = {
        "position_ids": kernels.sent(positions, tokens.device)[None],
        "attention_mask": torch.ones_like(tokens)[None],
    }
    with _running(_Boundaries(lengths, shared=shared if any(shared) else ())):
        return model(input_ids=tokens[None], **inputs | more, use_cache=False)
