"""Fine-tune a quantized model on the hardware you have, and get back the model you trained."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nibbletune.adapters.config import LoraConfig, TaskType
    from nibbletune.api.loading import load_model
    from nibbletune.api.peft_model import PeftModel, get_peft_model
    from nibbletune.api.quantizing import quantize, quantize_model
    from nibbletune.errors import NibbletuneError
    from nibbletune.hf.quantizer import QuantConfig
    from nibbletune.quant.model import count_parameters
    from nibbletune.training.config import TrainConfig
    from nibbletune.training.job import train

__all__ = [
    "LoraConfig",
    "NibbletuneError",
    "PeftModel",
    "QuantConfig",
    "TaskType",
    "TrainConfig",
    "count_parameters",
    "get_peft_model",
    "load_model",
    "quantize",
    "quantize_model",
    "train",
]

# Imported on first use, so that `nibbletune --help` does not wait for torch.
_HOMES = {
    "LoraConfig": "adapters.config",
    "NibbletuneError": "errors",
    "PeftModel": "api.peft_model",
    "QuantConfig": "hf.quantizer",  # which registers the plug-in that the config selects
    "TaskType": "adapters.config",
    "TrainConfig": "training.config",
    "count_parameters": "quant.model",
    "get_peft_model": "api.peft_model",
    "load_model": "api.loading",
    "quantize": "api.quantizing",
    "quantize_model": "api.quantizing",
    "train": "training.job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nibbletune' has no attribute '{name}'")
    return getattr(import_module(f"nibbletune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
