"""A checkpoint's safetensors files: finding them, telling them apart, and reading them."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import modeling_utils
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import extract_commit_hash

from nibbletune.errors import NibbletuneError
from nibbletune.formats.file_names import PIPELINE_INDEX
from nibbletune.formats.mapped import MappedFile, ReadFile
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.downloads import if_downloaded
from nibbletune.hf.gguf_names import is_gguf
from nibbletune.quant.storage import current_disk

_SAMPLED_VALUES = 4096
_SCALES = re.compile(r"\.(weight_scale(_\w+)?|scale_weight|qweight|SCB|weight[._](absmax|packed))$")
_LARGEST_PLAIN_WEIGHT = 100  # scaled for FP8, a matrix reaches 240 or more


def stored_file(base: BaseRecord, name: str, **hub_options: bool) -> str | None:
    """Downloaded if need be. None if the model has no such file, or cannot be reached."""
    options = {"revision": base.revision, "_raise_exceptions_for_missing_entries": False}
    if not base.source or is_gguf(base.source):
        return None
    hub_options = hub_options or if_downloaded(base.source, base.revision, re.escape(name))
    try:
        return cached_file(base.source, name, **options, **hub_options)
    except (OSError, ValueError):
        return None


def weight_files(base: BaseRecord, **hub_options: bool) -> list[str]:
    """Of a diffusers pipeline, they are its denoiser's."""
    files = _shards(base, "", SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, hub_options)
    if files or not stored_file(base, PIPELINE_INDEX, **hub_options):
        return files
    stem = "diffusion_pytorch_model"
    for folder, half in product(("unet/", "transformer/"), ("", ".fp16")):
        names = f"{stem}{half}.safetensors", f"{stem}.safetensors.index{half}.json"
        if files := _shards(base, folder, *names, hub_options):
            break
    return files


def _shards(
    base: BaseRecord, folder: str, whole: str, index: str, hub_options: dict[str, bool]
) -> list[str]:
    names = {whole}
    if listing := stored_file(base, folder + index, **hub_options):
        try:
            names = set(json.loads(Path(listing).read_bytes())["weight_map"].values())
        except ValueError:
            return []
    files = (stored_file(base, folder + name, **hub_options) for name in sorted(names))
    return list(filter(None, files))


def identify(source: str, files: list[str]) -> BaseRecord:
    if not files:
        return BaseRecord(source=source)
    revision = None if Path(source).is_dir() else extract_commit_hash(files[0], None)
    return BaseRecord(source=source, revision=revision, fingerprint=fingerprint(files))


def open_weights(file: str) -> Any:
    """Every page of a mapped file stays resident, so only `on_disk` maps: it gives them back."""
    opened, disk = safe_open(file, framework="pt", backend="pread"), current_disk()
    return MappedFile(opened, file, disk) if disk else opened


@contextmanager
def reading_tensor_by_tensor(
    *, as_floats: bool, through: Callable[[Any], Any] | None = None
) -> Iterator[list[str]]:
    """Yields the weights files that transformers opens, and has it read them instead of mapping."""
    files: list[str] = []
    original = modeling_utils.safe_open

    def open_unmapped(file: str, *args: Any, **kwargs: Any) -> Any:
        opened, disk = original(file, *args, **kwargs | {"backend": "pread"}), current_disk()
        if str(file) not in files:
            files.append(str(file))
            if as_floats:
                _require_plain_floats(opened, file)
        opened = MappedFile(opened, file, disk) if disk else ReadFile(opened, file)
        return through(opened) if through else opened

    modeling_utils.safe_open = open_unmapped
    try:
        yield files
    finally:
        modeling_utils.safe_open = original


def _require_plain_floats(tensors: Any, file: str) -> None:
    """transformers would cast the codes to floats, and drop their scales as unused."""
    sampled = False
    for name in tensors.keys():  # noqa: SIM118  (not iterable)
        stored = tensors.get_slice(name)
        kind, is_matrix = stored.get_dtype(), len(stored.get_shape()) > 1
        coded = is_matrix and name.endswith(".weight") and kind[0] in "IU"
        if is_matrix and kind.startswith("F8") and not sampled:
            coded, sampled = stored[:].float().abs().max() > _LARGEST_PLAIN_WEIGHT, True
        if coded or _SCALES.search(name):
            raise NibbletuneError(
                f"{file} holds quantized weights ({name}, {kind}), and config.json does not say "
                "how to scale them. Use the model's float original, or a checkpoint whose config "
                "has its quantization_config."
            )


def fingerprint(files: list[str]) -> str:
    """A hash of each tensor's name, type, shape and first rows, however the files are sharded."""
    digests = []
    for file in files:
        with safe_open(file, framework="pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118  (not iterable)
                stored = tensors.get_slice(name)
                shape = stored.get_shape()
                digest = hashlib.sha256(f"{name} {stored.get_dtype()} {shape}".encode())
                if shape and 0 not in shape:
                    rows = min(shape[0], math.ceil(_SAMPLED_VALUES / math.prod(shape[1:])))
                    digest.update(stored[:rows].reshape(-1).view(torch.uint8).numpy().data)
                digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
