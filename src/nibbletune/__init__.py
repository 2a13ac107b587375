"""Fine-tune a quantized model on the hardware you have, and get back the model you trained."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from nibbletune.errors import require_torch

if TYPE_CHECKING:
    from nibbletune.adapters.config import BOFTConfig, LoftQConfig, LoraConfig, OFTConfig, TaskType
    from nibbletune.errors import NibbletuneError
    from nibbletune.hf.quantizer import QuantConfig
    from nibbletune.jobs.cache import cache
    from nibbletune.jobs.doctor import doctor
    from nibbletune.jobs.evaluate import evaluate
    from nibbletune.jobs.generate import generate
    from nibbletune.jobs.inspect import inspect
    from nibbletune.jobs.load import load_model
    from nibbletune.jobs.merge.job import merge
    from nibbletune.jobs.predict import predict
    from nibbletune.jobs.preview import preview
    from nibbletune.jobs.quantize import (
        dequantize_model,
        quantize,
        quantize_checkpoint,
        quantize_model,
    )
    from nibbletune.jobs.train.job import train
    from nibbletune.models.peft_model import (
        PeftModel,
        get_peft_model,
        prepare_model_for_kbit_training,
    )
    from nibbletune.quant.model import count_parameters
    from nibbletune.server.job import serve
    from nibbletune.settings import TrainConfig

__all__ = [
    "BOFTConfig",
    "LoftQConfig",
    "LoraConfig",
    "NibbletuneError",
    "OFTConfig",
    "PeftModel",
    "QuantConfig",
    "TaskType",
    "TrainConfig",
    "cache",
    "count_parameters",
    "dequantize_model",
    "doctor",
    "evaluate",
    "generate",
    "get_peft_model",
    "inspect",
    "load_model",
    "merge",
    "predict",
    "prepare_model_for_kbit_training",
    "preview",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "serve",
    "train",
]

# Imported on first use, so that `nibbletune --help` does not wait for torch.
_HOMES = {
    "BOFTConfig": "adapters.config",
    "LoftQConfig": "adapters.config",
    "LoraConfig": "adapters.config",
    "NibbletuneError": "errors",
    "OFTConfig": "adapters.config",
    "PeftModel": "models.peft_model",
    "QuantConfig": "hf.quantizer",  # which registers the plug-in that the config selects
    "TaskType": "adapters.config",
    "TrainConfig": "settings",
    "cache": "jobs.cache",
    "count_parameters": "quant.model",
    "dequantize_model": "jobs.quantize",
    "doctor": "jobs.doctor",
    "evaluate": "jobs.evaluate",
    "generate": "jobs.generate",
    "get_peft_model": "models.peft_model",
    "inspect": "jobs.inspect",
    "load_model": "jobs.load",
    "merge": "jobs.merge.job",
    "predict": "jobs.predict",
    "prepare_model_for_kbit_training": "models.peft_model",
    "preview": "jobs.preview",
    "quantize": "jobs.quantize",
    "quantize_checkpoint": "jobs.quantize",
    "quantize_model": "jobs.quantize",
    "serve": "server.job",
    "train": "jobs.train.job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nibbletune' has no attribute '{name}'")
    require_torch(version("torch"))
    return getattr(import_module(f"nibbletune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
