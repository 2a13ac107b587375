"""A model, or a LoRA adapter, as a GGUF file."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gguf
import torch

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.gguf import layout, settings, vocabulary
from nibbletune.formats.gguf.families import Family
from nibbletune.formats.gguf.layout import Place
from nibbletune.formats.gguf.reading import FLOATS
from nibbletune.progress import progress_bar
from nibbletune.quant.block_scales import quantize_in_blocks
from nibbletune.quant.tensor import PackedTensor

Weight = torch.Tensor | PackedTensor


@dataclass(frozen=True)
class Contents:
    """What a model's file will hold. The model need have no weights."""

    config: Any
    family: Family
    places: dict[str, Place]  # by the model's own names for its parameters

    @classmethod
    def of(cls, model: Any) -> Self:
        """Refuses a model that llama.cpp would run otherwise."""
        config = model.config.get_text_config()
        if not (family := settings.family_of(config)):
            raise settings.not_for(config.model_type)
        parameters = layout.text_parameters(model)
        shapes = {key: tensor.shape for key, (_, tensor) in parameters.items()}
        places, unknown = layout.places_of(shapes, config, family)
        contents = cls(config, family, {parameters[each.key][0]: each for each in places})
        lost = list(settings.lost_settings(config, contents.shapes, family))
        if faults := lost or [f"a model with {name}" for name in unknown]:
            raise settings.not_for(some_of(faults, 3))
        return contents

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for each in self.places.values() for name, shape in each.shapes.items()}


def write_model(
    path: Path,
    contents: Contents,
    weight_of: Callable[[str], Weight],
    types: Mapping[str, str],
    mix: str,
    words: vocabulary.Words,
) -> None:
    """Floats are rounded to their `types` here, one tensor at a time."""
    values, small = settings.write(contents.config, contents.family)
    shapes = {name: tuple(tensor.shape) for name, tensor in small.items()} | contents.shapes

    def tensors() -> Iterator[torch.Tensor]:
        yield from small.values()
        for name, place in contents.places.items():
            yield from place.split(_encoded(place, weight_of(name), types[place.names[0]])).values()

    architecture = contents.family.architecture
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        file_type = "ALL_F32" if mix == "f32" else f"MOSTLY_{mix.upper()}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in values.items():
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32
            writer.add_key_value(f"{architecture}.{key}", value, kind.UINT32 if is_count else kind)
        vocabulary.add(writer, words, contents.config)
        _write_tensors(writer, {n: (shapes[n], types.get(n, "f32")) for n in shapes}, tensors())


def write_adapter(
    path: Path, family: Family, updates: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
) -> None:
    """For each of the base's tensors, the down and the up whose product is added to it."""
    alpha = max(down.shape[-2] for down, _ in updates.values())
    tensors: dict[str, torch.Tensor] = {}
    for name, (down, up) in updates.items():
        # llama.cpp scales every update by the one alpha over its own rank.
        tensors |= {f"{name}.lora_a": down, f"{name}.lora_b": up * (down.shape[-2] / alpha)}
    with closing(gguf.GGUFWriter(path, family.architecture)) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        kinds = {name: (tuple(tensor.shape), "f32") for name, tensor in tensors.items()}
        _write_tensors(writer, kinds, (tensor.float() for tensor in tensors.values()))


def _encoded(place: Place, weight: Weight, kind: str) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        values = place.to_file(weight.detach())
        if kind in FLOATS:
            values = values.to(FLOATS[kind])
            if kind == "f16" and not values.isfinite().all():
                raise NibbletuneError(
                    f"{place.key} is too large for float16. Pass --dtype bfloat16."
                )
            return values
        weight = quantize_in_blocks(values.flatten(0, -2), kind, place.key)
    return weight.codes.cpu().view(*place.whole_shape[:-1], -1)


def _write_tensors(
    writer: Any, kinds: Mapping[str, tuple[tuple[int, ...], str]], tensors: Iterator[torch.Tensor]
) -> None:
    for name, (shape, kind) in kinds.items():
        stored = gguf.GGMLQuantizationType[kind.upper()]
        weights, size = gguf.GGML_QUANT_SIZES[stored]
        writer.add_tensor_info(name, shape, None, math.prod(shape) // weights * size, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress_bar("write", len(kinds)) as bar:
        for tensor in tensors:
            writer.write_tensor_data(tensor.detach().contiguous().view(torch.uint8).numpy())
            bar.advance()
