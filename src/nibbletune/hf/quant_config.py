"""The public quantization settings, and their translation to and from transformers' configs."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import torch
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibbletune.errors import NibbletuneError
from nibbletune.formats import bitsandbytes
from nibbletune.quant.spec import QuantSpec

METHOD = bitsandbytes.OWN_METHOD


def _fields_of(spec: QuantSpec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in fields(QuantSpec)}


@register_quantization_config(METHOD)
class QuantConfig(QuantSpec, QuantizationConfigMixin):
    """How to quantize. Also works as `from_pretrained(..., quantization_config=...)`.

    In memory it selects our quantizer. In config.json it is written as bitsandbytes' settings,
    if bitsandbytes can load the result.
    """

    quant_method = METHOD
    _compute_dtype = torch.float32
    _for_bitsandbytes = False  # known once there are packed layers

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        theirs = bitsandbytes.is_config(config)
        read = bitsandbytes.read_config if theirs else bitsandbytes.read_own_config
        return cls(**_fields_of(read(config)))

    def to_dict(self) -> dict[str, Any]:
        if self._for_bitsandbytes:
            return bitsandbytes.write_config(self, self._compute_dtype)
        return bitsandbytes.write_own_config(self)


def as_quant_config(quant: object) -> QuantConfig:
    """A copy of a QuantConfig, or one made from a type's name or a BitsAndBytesConfig."""
    if isinstance(quant, str):
        return QuantConfig(quant)
    if isinstance(quant, QuantSpec):
        return QuantConfig(**_fields_of(quant))
    if isinstance(quant, QuantizationConfigMixin) and bitsandbytes.is_config(quant.to_dict()):
        return QuantConfig.from_dict(quant.to_dict())
    raise NibbletuneError(
        f"Expected a name, a QuantConfig or a BitsAndBytesConfig, not {type(quant).__name__}."
    )


def requested_compute_dtype(quant: object) -> torch.dtype | None:
    """The one that a 4-bit BitsAndBytesConfig carries."""
    if isinstance(quant, QuantizationConfigMixin) and not isinstance(quant, QuantSpec):
        return bitsandbytes.compute_dtype(quant.to_dict())
    return None


def stored_settings(model_config: Any) -> Any:
    """What a checkpoint says of its quantization. None for a float one."""
    places = (
        getattr(config, key, None)
        for config in (model_config, model_config.get_text_config(decoder=True))
        for key in ("quantization_config", "compression_config")
    )
    return next(filter(None, places), None)


def adopt_stored_quantization(model_config: Any) -> QuantConfig | None:
    """Hands a bitsandbytes checkpoint to our quantizer, in memory only. None for a float one."""
    if not (stored := stored_settings(model_config)):
        return None
    if not bitsandbytes.is_config(stored) and stored.get("quant_method") != METHOD:
        method = stored.get("quant_method") or stored.get("quant_algo") or "another tool's method"
        raise NibbletuneError(
            f"This checkpoint is quantized with {method}. "
            "nibbletune reads bitsandbytes, GPTQ, AWQ, compressed-tensors, FP8, MXFP4 and GGUF; "
            "use one of those, or the model's float original."
        )
    config = QuantConfig.from_dict(stored)
    model_config.quantization_config = config.to_dict()
    return config
