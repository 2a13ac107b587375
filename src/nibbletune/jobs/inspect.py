"""The inspect job: what a model, checkpoint or run holds."""

from dataclasses import dataclass
from typing import Any

from nibbletune import devices
from nibbletune.adapters.config import LoraConfig
from nibbletune.adapters.layer import adapted_layers, unwrapped
from nibbletune.hf.loading import stored_dtype
from nibbletune.hf.stored_blocks import foreign_settings, name_of
from nibbletune.models.loading import load_source, parse_quant
from nibbletune.models.provenance import quantization_of
from nibbletune.models.sources import StrPath, resolve
from nibbletune.quant.model import count_parameters, float_layers


@dataclass(frozen=True)
class Inspection:
    architecture: str
    base: str
    parameters: int
    trainable: int  # a run's adapter, or else every float weight
    quantized: int
    bytes: int  # with float weights in their stored dtype
    dtype: str
    quantization: dict[str, Any] | None
    adapter: dict[str, Any] | None


def inspect(name: StrPath, *, quant: Any = None) -> Inspection:
    """A model's size, quantization and adapter."""
    source = resolve(name)
    model = load_source(source, quant=parse_quant(quant), device=devices.CPU, dtype=None)
    quantization = adapter = None
    with unwrapped(model):
        if record := quantization_of(model):
            quantization = record.model_dump(exclude={"skip_modules"})
            quantization["float_layers"] = list(float_layers(model))
            if stored := foreign_settings(source.config()):
                quantization["type"] = name_of(stored)
    if source.adapter:
        model.set_adapter(model.active_adapter)
        (config,) = model.peft_config.values()
        adapter = {"method": config.peft_type.lower()}
        if isinstance(config, LoraConfig):
            adapter = {
                "method": "dora" if config.use_dora else "lora",
                "rank": config.r,
                "alpha": config.lora_alpha,
            }
        adapter |= {"targets": config.target_modules, "layers": len(adapted_layers(model))}
    count = count_parameters(model)
    return Inspection(
        architecture=type(model).__name__,
        base=source.base,
        parameters=count.total,
        trainable=count.trainable,
        quantized=count.quantized,
        bytes=count.bytes,
        dtype=devices.dtype_name(stored_dtype(model)),
        quantization=quantization,
        adapter=adapter,
    )
