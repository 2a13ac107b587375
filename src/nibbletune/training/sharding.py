"""Sharing a model's frozen weights out over the processes, with FSDP2."""

from typing import Any

import torch
from torch import distributed, nn

from nibbletune import devices
from nibbletune.errors import NibbletuneError
from nibbletune.hf.recomputation import repeated_layers
from nibbletune.quant.layers import LOADED_MARK, PackedLayer, is_linear


def shard(model: Any, device: torch.device) -> None:
    """Moves it from the CPU a block at a time. All that is trained stays whole in each process."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    blocks = repeated_layers(model)
    if not blocks:
        raise NibbletuneError(f"{type(model).__name__} has no blocks to shard. Leave --shard out.")
    world: Any = distributed.group.WORLD  # a new group would be neither watched nor reachable
    mesh = distributed.DeviceMesh.from_group(world, device.type)
    for block in blocks:
        large = {weight for layer in block.to(device).modules() for weight in _large_parts(layer)}
        others = {weight for weight in block.parameters() if weight not in large}
        fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=others)
    model.to(device)
    devices.release_freed_memory()


def _large_parts(layer: nn.Module) -> list[nn.Parameter]:
    if isinstance(layer, PackedLayer):
        return [part for part in (layer.codes, layer.scales) if part.numel()]
    weights = [layer.get_parameter("weight")] if is_linear(layer) else []
    return [each for each in weights if not each.requires_grad and hasattr(each, LOADED_MARK)]
