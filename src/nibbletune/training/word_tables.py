"""Holding less of a frozen embedding, output head and tower in memory. No value changes."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from nibbletune import devices, kernels
from nibbletune.adapters.config import AdapterConfig
from nibbletune.adapters.targeting import is_all_linear
from nibbletune.hf import probes
from nibbletune.hf.image_features import towers_are_trained
from nibbletune.hf.towers import tower_names
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.quant.storage import Disk, unnamed_file

_SMALLEST = 1 << 25  # bytes that are worth the trouble
_ROWS_AT_ONCE = 1024


def movable_embedding(model: Any) -> nn.Embedding | None:
    """One that only looks up rows. A tied one is also the head, which reads them all."""
    table = model.get_input_embeddings()
    if not isinstance(table, nn.Embedding) or table.weight.nbytes < _SMALLEST:
        return None
    return table if _is_untied(model, table.weight) else None


def movable_towers(model: Any, adapter: AdapterConfig | None) -> list[nn.Module]:
    """Of a model without weights. None if the adapter may reach into them."""
    is_apart = adapter and is_all_linear(adapter.target_modules) and not adapter.modules_to_save
    return list(map(model.get_submodule, tower_names(model))) if is_apart else []


def put_towers_away(model: Any, folder: Path) -> None:
    """Frozen ones see each image once. They are then read from a file, a block at a time."""
    if model.device != devices.CPU or towers_are_trained(model):
        return
    with suppress(OSError), unnamed_file(folder) as file:  # or they stay
        disk = Disk(file)
        for tower in map(model.get_submodule, tower_names(model)):
            for weight in (each for each in tower.parameters() if each.is_floating_point()):
                weight.data = disk.keep(weight.data)
            blocks = (m for m in tower.modules() if isinstance(m, GradientCheckpointingLayer))
            for part in (*blocks, tower):
                part.register_forward_hook(lambda *_: disk.release_pages())


def shrink(model: Any, folder: Path) -> None:
    """The embedding goes to an unnamed file in `folder`, from which a pass reads its own rows."""
    if model.device != devices.CPU:
        return
    if (table := movable_embedding(model)) and not table.weight.requires_grad:
        with suppress(OSError), unnamed_file(folder) as file:  # or it stays
            disk = Disk(file)
            table.weight.data = disk.keep(table.weight.data)
            table.register_forward_hook(lambda *_: disk.release_pages())
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and model.can_generate() and not model.config.is_encoder_decoder:
        _narrow(model, head)
    devices.release_freed_memory()


@torch.no_grad()
def _narrow(model: Any, head: nn.Linear) -> None:
    """In a float32 run, the head is usually a copy of 16-bit values, which the kernels can read."""
    wide = head.weight.data
    if wide.dtype != torch.float32 or wide.nbytes < _SMALLEST or head.weight.requires_grad:
        return
    if not (_is_untied(model, head.weight) and isinstance(kernels.backend_for(wide), CpuKernels)):
        return
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows, rows.to(dtype).float()) for rows in wide.split(_ROWS_AT_ONCE)):
            head.weight.data, vars(head)["forward"] = wide.to(dtype), partial(_project, head)
            run = partial(probes.run_alone, model, probes.probe_tokens(model)[:1])
            if probes.head_input(model, run).dtype != wide.dtype:  # it is cast to the head's dtype
                head.weight.data = wide
                del head.forward
            return


def _project(head: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if not x.numel():  # the reference would widen the whole weight
        return x.new_empty(*x.shape[:-1], head.out_features)
    return kernels.project(x, [kernels.Projection(head.weight, head.bias)])[0]


def _is_untied(model: Any, weight: torch.Tensor) -> bool:
    return sum(each is weight for _, each in model.named_parameters(remove_duplicate=False)) == 1
