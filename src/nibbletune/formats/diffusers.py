"""The LoRA file that a diffusers pipeline loads."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from nibbletune.adapters.config import AdapterConfig, LoraConfig
from nibbletune.errors import log
from nibbletune.formats import file_names

WEIGHTS_FILE = file_names.DIFFUSERS_WEIGHTS
Tensors = Mapping[str, torch.Tensor]

# diffusers builds peft's config from these. Without them it takes alpha to be the rank.
_OPTIONS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def write_lora_if_it_applies(
    folder: Path, model: nn.Module, config: AdapterConfig, tensors: Tensors, start: Tensors
) -> None:
    """With LoftQ's `start`, the file holds the change from it, and so is for the float base."""
    from_diffusers = any(cls.__module__.startswith("diffusers.") for cls in type(model).__mro__)
    if not from_diffusers or not isinstance(config, LoraConfig):
        return
    if any(".lora_" not in key for key in tensors):
        log.warning(f"No {WEIGHTS_FILE} is written: it cannot hold weights that are trained whole.")
        return
    component = "unet" if "UNet" in type(model).__name__ else "transformer"
    options = {name: getattr(config, name) for name in _OPTIONS}
    if start:
        tensors = {
            key: _less(values.detach().cpu(), start[key], key) for key, values in tensors.items()
        }
        more = 2**0.5 if config.use_rslora else 2
        options |= {"r": 2 * config.r, "lora_alpha": more * config.lora_alpha}
    options["target_modules"] = sorted({key.partition(".lora_")[0] for key in tensors})
    described = json.dumps({f"{component}.{name}": value for name, value in options.items()})
    save_file(
        {f"{component}.{key}": t.detach().cpu().contiguous() for key, t in tensors.items()},
        folder / WEIGHTS_FILE,
        metadata={"format": "pt", "lora_adapter_metadata": described},
    )


def _less(now: torch.Tensor, first: torch.Tensor, key: str) -> torch.Tensor:
    """B A - B0 A0 is one product of twice the rank."""
    if ".lora_A." in key:
        return torch.cat([now, first])
    return torch.cat([now, -first], 1) if ".lora_B." in key else now
