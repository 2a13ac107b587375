"""Packing a model's blocks again, one after another, so that it behaves as the float one does."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nibbletune import devices
from nibbletune.adapters.adapter import Adapter
from nibbletune.adapters.layer import unwrapped
from nibbletune.adapters.loftq import Split
from nibbletune.adapters.lora import Lora
from nibbletune.adapters.repair import repair
from nibbletune.adapters.views import view_of
from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.hf.blocks import Call, record_calls, tapped_copy
from nibbletune.hf.loaded_models import record_packed_layers
from nibbletune.hf.originals import original_matrices
from nibbletune.hf.streams import Streams
from nibbletune.hf.swaps import fused_modules
from nibbletune.models import provenance
from nibbletune.progress import progress_bar, say
from nibbletune.quant import layers
from nibbletune.quant.model import packed_layers
from nibbletune.quant.rounding import Grid
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.storage import kept
from nibbletune.quant.tensor import PackedTensor

_FEWEST_TOKENS_WANTED, _TOKENS_FOR_EACH_INPUT = 16384, 4
_NEW_ROW_LENGTH = 3**-0.5  # of a new lora_A, so that the usual learning rates suit this one


@dataclass(frozen=True)
class _Layer:
    module: nn.Module
    grid: Grid
    update: Lora | None = None

    @property
    def rank(self) -> int:
        return len(self.update.lora_A.weight) if self.update else 0

    def install(self, model: nn.Module, name: str, split: Split) -> None:
        layer = layers.with_packed_weight(self.module, split.packed)
        layers.replace_module(model, name, layer)
        if self.update:
            balance = _NEW_ROW_LENGTH * math.sqrt(self.update.scale)
            self.update.start_from(view_of(layer), split.right * balance, split.left / balance)


@torch.no_grad()
def calibrate(
    model: Any,
    examples: Examples,
    dtype: torch.dtype,
    *,
    adapter: Adapter | None = None,
    floats: Mapping[str, Any] | None = None,
    keep_scales_of: Collection[str] = (),
) -> list[str]:
    """Computes in `dtype`, and returns the layers that it does not reach.

    Without `floats`, each block's matrices come from the model's files.
    """
    updates = {n: m for n, m in (adapter.methods if adapter else {}).items() if isinstance(m, Lora)}
    with unwrapped(model):
        waiting = {
            name: _Layer(layer, _grid_of(layer, name in keep_scales_of), updates.get(name))
            for name, layer in packed_layers(model).items()
            if isinstance(layer, layers.PackedLinear)
        }
        stacks = [name for name, layer in packed_layers(model).items() if layers.is_stack(layer)]
        for name, split in _block_by_block(model, dict(waiting), examples, dtype, floats):
            waiting.pop(name).install(model, name, split)
        record_packed_layers(model)
    if left := [*waiting, *stacks]:
        log.warning(f"Calibration does not reach {some_of(left, 3)}, which keep plain rounding.")
    if adapter:
        adapter.own_base = True
    return left


@torch.no_grad()
def calibrated_weights(
    model: Any, examples: Examples, dtype: torch.dtype, grids: Mapping[str, Grid]
) -> dict[str, PackedTensor]:
    """Of those of a float model's linear layers that it reaches. The model stays as it is."""
    wanted = {name: _Layer(model.get_submodule(name), grid) for name, grid in grids.items()}
    floats = {name: layers.weight_of(layer.module) for name, layer in wanted.items()}
    return {
        name: replace(split.packed, codes=kept(split.packed.codes))
        for name, split in _block_by_block(model, wanted, examples, dtype, floats)
    }


def _grid_of(layer: layers.PackedLayer, keeps_scales: bool) -> Grid:
    if keeps_scales:
        return layer.packed
    return QuantSpec(layer.quant_type, layer.block_size, layer.double_quant)


def _block_by_block(
    model: Any,
    waiting: dict[str, _Layer],
    examples: Examples,
    dtype: torch.dtype,
    floats: Mapping[str, Any] | None,
) -> Iterator[tuple[str, Split]]:
    widest = max((layers.weight_of(each.module).shape[1] for each in waiting.values()), default=0)
    hidden, calls = record_calls(model.eval(), _sample(examples, widest), dtype)
    streams = Streams(hidden)
    with progress_bar("calibrate", len(calls)) as bar:
        for block, block_calls in calls.items():
            inside = set(block.modules())
            own = {
                name: waiting.pop(name) for name in list(waiting) if waiting[name].module in inside
            }
            matrices = floats or _originals(model, own)
            yield from _repairs(block, own, matrices, streams, block_calls, dtype)
            devices.release_freed_memory()
            bar.advance()


def _originals(model: nn.Module, own: dict[str, _Layer]) -> dict[str, torch.Tensor]:
    packed: dict[str, Any] = {name: layer.module for name, layer in own.items()}
    with original_matrices(provenance.base_of(model), packed) as original:
        return {name: original(name) for name in own}


def _repairs(
    block: nn.Module,
    own: dict[str, _Layer],
    matrices: Mapping[str, torch.Tensor],
    streams: Streams,
    calls: list[Call],
    dtype: torch.dtype,
) -> Iterator[tuple[str, Split]]:
    twin, taps = tapped_copy(block, {n: (own[n].module, matrices[n]) for n in own}, dtype)
    with fused_modules(twin):
        for stage, statistics in streams.through(twin, taps, calls):
            if not (statistics.moments.isfinite().all() and statistics.drift.isfinite().all()):
                raise NibbletuneError(
                    f"The inputs of {stage[0].name} are not finite in {dtype}. Use --dtype float32."
                )
            for tap in stage:
                layer = own[tap.name]
                split = repair(matrices[tap.name], statistics, layer.grid, layer.rank)
                dense = split.packed.dequantize(torch.float32)
                tap.matrix.copy_(dense.addmm_(split.left, split.right))
                yield tap.name, split


def _sample(examples: Examples, widest: int) -> list[torch.Tensor]:
    """Drawn from all over the data, and the same for every seed."""
    wanted = max(_FEWEST_TOKENS_WANTED, _TOKENS_FOR_EACH_INPUT * widest)
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0)).numpy()
    count = int(examples.lengths[order].cumsum().searchsorted(wanted)) + 1
    rows = [part.tokens for index in order[:count] for part in examples[index].parts()]
    tokens = sum(map(len, rows))
    say(f"Calibrating on {tokens:,} tokens of {len(rows):,} examples")
    if tokens < wanted // 4:
        log.warning(
            f"That is little: the model will suit text like it, and gain less on other text. "
            f"Give --calibration about {wanted:,} tokens."
        )
    return rows
