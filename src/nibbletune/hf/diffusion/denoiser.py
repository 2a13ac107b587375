"""Loading a pipeline's denoiser, one tensor at a time, and saving the pipeline around one."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from nibbletune import devices
from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.file_names import PIPELINE_INDEX
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.diffusion.layout import PipelineConfig
from nibbletune.hf.downloads import names_in
from nibbletune.hf.recomputation import repeated_layers
from nibbletune.hf.weight_files import identify, open_weights, stored_file, weight_files
from nibbletune.quant import layers, storage
from nibbletune.quant.model import float_layers
from nibbletune.quant.spec import QuantSpec, is_skipped
from nibbletune.quant.tensor import quantize_tensor, require_finite

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_FOR_OTHER_ENGINES = (".onnx", ".onnx_data", ".msgpack", ".xml", ".pb", ".py")


def outside_blocks(model: nn.Module) -> list[str]:
    """The linear layers at its entrance and exit, which are few and matter most."""
    inside = {layer for block in repeated_layers(model) for layer in block.modules()}
    return [name for name, layer in float_layers(model).items() if layer not in inside]


def load_denoiser(
    base: BaseRecord,
    config: PipelineConfig,
    quant: QuantSpec | None,
    device: torch.device,
    dtype: torch.dtype | None,
) -> tuple[Any, BaseRecord]:
    """With no dtype, each tensor keeps the one that it has."""
    from accelerate import init_empty_weights

    if not (files := weight_files(base)):
        raise NibbletuneError(
            f"{base.source} has no safetensors weights in {config.family.denoiser}/. Pickled .bin "
            "weights are not loaded."
        )
    with init_empty_weights(include_buffers=False):
        model = config.built().eval()
    skipped = outside_blocks(model) if not quant or quant.skip_modules is None else None
    packed = {
        f"{name}.weight"
        for name in (float_layers(model, quant.layer_types) if quant else ())
        if not (
            name in skipped if skipped else is_skipped(name, (quant and quant.skip_modules) or [])
        )
    }
    shapes, read = {name: t.shape for name, t in model.state_dict().items()}, {}
    try:
        for file in files:
            with open_weights(file) as tensors:
                for name in filter(shapes.__contains__, tensors.keys()):
                    values = tensors.get_tensor(name)
                    if values.shape != shapes[name]:
                        raise NibbletuneError(
                            f"{base.source}: the config gives {name} another shape."
                        )
                    read[name] = _prepared(
                        values, name, quant if name in packed else None, device, dtype
                    )
                    storage.release_pages()
    except SafetensorError as error:
        raise NibbletuneError(
            f"A weights file of {base.source} is damaged or cut short ({error}). Download or copy "
            "it again."
        ) from None
    if missing := sorted(dict(model.named_parameters()).keys() - read.keys()):
        raise NibbletuneError(f"{base.source} has no weights for {some_of(missing)}.")
    floats = {name: each for name, each in read.items() if name not in packed}
    model.load_state_dict(floats, strict=False, assign=True)
    for name in (key.removesuffix(".weight") for key in sorted(packed)):
        layer, weight = model.get_submodule(name), read[f"{name}.weight"]
        layer.weight.data = layer.weight.data.to(dtype or weight.dtype)
        layers.replace_module(model, name, layers.with_packed_weight(layer, weight))
    devices.release_freed_memory()
    source = str(
        Path(str(base.source)).resolve() if Path(str(base.source)).is_dir() else base.source
    )
    return nn.Module.to(model, device), identify(source, files)


def _prepared(
    values: torch.Tensor,
    name: str,
    quant: QuantSpec | None,
    device: torch.device,
    dtype: torch.dtype | None,
) -> Any:
    if quant:
        return quantize_tensor(values.flatten(1).to(device), quant, name)
    if values.is_floating_point():
        require_finite(values := values.to(dtype or values.dtype), name)
    return values.to(device)


def save_pipeline(model: Any, base: BaseRecord, config: PipelineConfig, folder: Path) -> None:
    """All but the denoiser are the base's own files."""
    root, denoiser = Path(str(base.source)), config.family.denoiser
    if root.is_dir():
        names = [path.relative_to(root).as_posix() for path in root.glob("*/*") if path.is_file()]
    else:
        names = names_in(str(base.source), base.revision, "*")
    for name in (PIPELINE_INDEX, *names):
        part, plain = name.partition("/")[0], name.replace(".fp16", "")
        is_wanted = name == PIPELINE_INDEX or (part in config.parts and part != denoiser)
        if not is_wanted or name.endswith((*_PICKLES, *_FOR_OTHER_ENGINES)):
            continue
        has_plain = any(n.startswith(f"{part}/") and _is_plain_weights(n) for n in names)
        if plain == name or not has_plain:
            if not (file := stored_file(base, name)):
                raise NibbletuneError(f"Cannot download {name} of {base.source}.")
            (folder / name).parent.mkdir(exist_ok=True)
            _copy(Path(file), folder / plain)
    model.save_pretrained(folder / denoiser, max_shard_size="1GB")


def _is_plain_weights(name: str) -> bool:
    return name.endswith(".safetensors") and ".fp16" not in name


def _copy(source: Path, destination: Path) -> None:
    if destination.name.endswith(".index.json"):  # it names the other files
        destination.write_bytes(source.read_bytes().replace(b".fp16", b""))
    else:
        shutil.copyfile(source, destination)
