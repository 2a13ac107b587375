"""peft adapter folders."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from nibbletune.adapters.config import LoraConfig
from nibbletune.errors import NibbletuneError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_KEY_PREFIX = "base_model.model."
_CONVENTIONS_OF = "0.22.0"  # peft reads tensors differently when this is older or missing
# These have no bearing on what a stored adapter computes.
_INERT_OPTIONS = {
    "auto_mapping",
    "eva_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
}
_INITS_THAT_LEAVE_THE_BASE = ("eva", "orthogonal")


def write_adapter(folder: Path, config: LoraConfig, tensors: Mapping[str, torch.Tensor]) -> None:
    options = asdict(config) | {
        "peft_type": "LORA",
        "peft_version": _CONVENTIONS_OF,
        "inference_mode": True,
    }
    stored = {_KEY_PREFIX + key: t.detach().cpu().contiguous() for key, t in tensors.items()}
    save_file(stored, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    # Keys stay unsorted: the first rank or alpha pattern to match wins. Sets become lists.
    (folder / CONFIG_FILE).write_text(json.dumps(options, indent=2, default=sorted) + "\n")


def read_config(folder: Path) -> LoraConfig:
    path = folder / CONFIG_FILE
    try:
        options = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise NibbletuneError(f"{path} is not an adapter config: {error}") from None
    if (method := options.pop("peft_type", None)) != "LORA":
        raise NibbletuneError(f"{folder} holds a {method} adapter; only LoRA is implemented.")
    if options.get("init_lora_weights") in _INITS_THAT_LEAVE_THE_BASE:
        options["init_lora_weights"] = True
    known = {field.name for field in fields(LoraConfig)}
    if used := [key for key in options.keys() - known - _INERT_OPTIONS if options[key]]:
        raise NibbletuneError(f"{path}: nibbletune does not implement {', '.join(sorted(used))}.")
    try:
        return LoraConfig(**{key: value for key, value in options.items() if key in known})
    except (NibbletuneError, TypeError) as error:
        raise NibbletuneError(f"{path}: {error}") from None


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Keyed by the adapted model's own parameter names."""
    path = folder / WEIGHTS_FILE
    if not path.exists():
        raise NibbletuneError(
            f"{path} is missing. An adapter_model.bin is a pickle and is not loaded; "
            "save the adapter again as safetensors."
        )
    try:
        return {key.removeprefix(_KEY_PREFIX): tensor for key, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise NibbletuneError(f"{path} is damaged or cut short: {error}") from None
