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

# diffusers builds peft's config from these. Without them it takes alpha to be the rank.
_OPTIONS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def write_lora_if_it_applies(
    folder: Path, model: nn.Module, config: AdapterConfig, tensors: Mapping[str, torch.Tensor]
) -> None:
    from_diffusers = any(cls.__module__.startswith("diffusers.") for cls in type(model).__mro__)
    if not from_diffusers or not isinstance(config, LoraConfig):
        return
    if any(".lora_" not in key for key in tensors):
        log.warning(f"No {WEIGHTS_FILE} is written: it cannot hold weights that are trained whole.")
        return
    component = "unet" if "UNet" in type(model).__name__ else "transformer"
    options = {name: getattr(config, name) for name in _OPTIONS}
    options["target_modules"] = sorted({key.partition(".lora_")[0] for key in tensors})
    described = json.dumps({f"{component}.{name}": value for name, value in options.items()})
    save_file(
        {f"{component}.{key}": t.detach().cpu().contiguous() for key, t in tensors.items()},
        folder / WEIGHTS_FILE,
        metadata={"format": "pt", "lora_adapter_metadata": described},
    )
