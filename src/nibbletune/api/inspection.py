"""The inspect job: what a model, checkpoint or run holds."""

from dataclasses import dataclass
from typing import Any

from nibbletune import devices
from nibbletune.adapters.lora import adapted_layers, name_without_adapter
from nibbletune.api.loading import load_source, parse_quant
from nibbletune.api.peft_model import set_adapter_trainable
from nibbletune.api.provenance import quantization_of
from nibbletune.api.sources import resolve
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


def inspect_model(name: str, *, quant: str | None) -> Inspection:
    source = resolve(name)
    model = load_source(source, quant=parse_quant(quant), task=None, device=devices.CPU, dtype=None)
    set_adapter_trainable(model, True)
    count, quantization, adapter = count_parameters(model), None, None
    if record := quantization_of(model):
        quantization = record.model_dump(exclude={"skip_modules"})
        quantization["float_layers"] = [name_without_adapter(name) for name in float_layers(model)]
    if source.adapter:
        (config,) = model.peft_config.values()
        adapter = {
            "method": "lora",
            "rank": config.r,
            "alpha": config.lora_alpha,
            "targets": config.target_modules,
            "layers": len(adapted_layers(model)),
        }
    return Inspection(
        architecture=type(model).__name__,
        base=source.base,
        parameters=count.total,
        trainable=count.trainable,
        quantized=count.quantized,
        bytes=count.bytes,
        dtype=devices.dtype_name(model.config.dtype),
        quantization=quantization,
        adapter=adapter,
    )
