"""Taking a model's packed layers from the user's cache, instead of packing them again.

transformers loads the model in the same way with the cache as without. Only two steps differ: the
stored tensors that a packed layer is made of are not read, and the layer is not computed.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from nibbletune import devices
from nibbletune.formats import cache
from nibbletune.hf.weight_files import fingerprint
from nibbletune.kernels.operands import NestedScales
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import PackedTensor

_LAYOUT = 1  # raise it when the same weights and settings give other bytes, or another index
# A run and its base differ in these, and no conversion of a stored weight reads them.
_INERT = re.compile(
    r"_.*|.*_token_id|.*drop(out)?(_\w+)?|id2label|label2id|problem_type|dtype|use_cache"
    r"|architectures|quantization_config"
)


class Packing:
    """The layers that one load packs, and the stored tensors that each is made of."""

    def __init__(self, source: str) -> None:
        self._source, self._files = source, list[str]()
        self._stamps: list[Any] | None = None
        self._key, self._about = "", dict[str, Any]()
        self._found: dict[str, PackedTensor] = {}
        self._made: dict[str, PackedTensor] = {}
        self._sources: dict[str, tuple[str, list[int]]] = {}  # each one's dtype and shape
        self._read: list[tuple[str, torch.dtype, torch.Size]] = []

    def begin(
        self, model: Any, layers: Sequence[str], spec: QuantSpec, files: Sequence[str]
    ) -> None:
        self._files = list(map(str, files))
        if not (files and (stamps := _stamps(self._files))):
            return
        settings = {"quant": spec.type, "block_size": spec.block_size}
        settings["double_quant"] = spec.double_quant
        self._stamps, self._about = stamps, {"model": self._source, **settings}
        self._key = cache.key_for(
            [
                [_LAYOUT, version("nibbletune"), transformers.__version__],
                [fingerprint(self._files), stamps],
                [type(model).__name__, _without_inert(model.config.to_dict())],
                [settings, sorted(layers)],
            ]
        )
        if stored := cache.fetch(self._key):
            about, parts = stored[0], iter(stored[1])
            self._found = {name: _restored(each, parts) for name, each in about["layers"].items()}
            self._sources = about["sources"]

    def read(self, key: str, stored: Any, index: Any) -> torch.Tensor:
        if self._found and key in self._sources:
            dtype, shape = self._sources[key]
            # It takes no memory. Were it used after all, loading would refuse its values.
            nothing = torch.full((), math.nan, dtype=_dtype(dtype), device=devices.CPU)
            return nothing.expand(shape)[index]
        tensor: torch.Tensor = stored[index]
        self._read.append((key, tensor.dtype, tensor.shape))
        return tensor

    def layer(self, name: str, size: int, pack: Callable[[], PackedTensor]) -> PackedTensor:
        """`size` is the number of its weights."""
        if name in self._found:
            return self._found[name]
        self._made[name], sources = pack(), {}
        # Each layer is packed as soon as its tensors are read, so they are the latest ones.
        while self._read and size > 0:
            key, dtype, shape = self._read.pop()
            sources[key], size = (devices.dtype_name(dtype), list(shape)), size - shape.numel()
        if size == 0:
            self._sources |= sources
        self._read.clear()
        return self._made[name]

    def keep(self) -> None:
        """Once the model has passed its checks."""
        made, was_found = self._made, bool(self._found)
        self._made, self._found = {}, {}  # or a layer that is replaced might stay in memory
        if was_found or not (made and self._stamps) or self._stamps != _stamps(self._files):
            return
        layers = {name: _layout(weight) for name, weight in made.items()}
        parts = [
            part.reshape(-1).view(torch.uint8).numpy().data
            for weight in made.values()
            for part in weight.parts()
        ]
        cache.store(self._key, self._about | {"layers": layers, "sources": self._sources}, parts)

    def around(self, opened: Any) -> "_File":
        return _File(opened, self)


current: ContextVar[Packing | None] = ContextVar("packing", default=None)


@contextmanager
def cached_packing(source: str) -> Iterator[Packing]:
    previous = current.set(packing := Packing(source))
    try:
        yield packing
    finally:
        current.reset(previous)


class _File:
    """Stands in for an open safetensors file."""

    def __init__(self, opened: Any, packing: Packing) -> None:
        self._opened, self._packing = opened, packing

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(key, self._opened.get_slice(key), self._packing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._opened.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)


class _Slice:
    def __init__(self, key: str, stored: Any, packing: Packing) -> None:
        self._key, self._stored, self._packing = key, stored, packing

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._packing.read(self._key, self._stored, index)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)


def _stamps(files: Sequence[str]) -> list[Any] | None:
    """What any edit changes, since the fingerprint reads only first rows.

    None if a file is so new that a further edit could get the same time.
    """
    stamps = []
    for path in (Path(file).resolve() for file in files):
        status = path.stat()
        tick = 0.01 if status.st_mtime_ns % 10**7 else 2  # FAT's clock is the coarsest
        if abs(time.time() - status.st_mtime) < tick:
            return None
        stamps.append([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps


def _without_inert(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {str(k): _without_inert(v) for k, v in settings.items() if not _INERT.fullmatch(str(k))}


def _layout(weight: PackedTensor) -> list[Any]:
    parts = [(devices.dtype_name(part.dtype), part.shape) for part in weight.parts()]
    return [weight.type, weight.shape, devices.dtype_name(weight.dtype), weight.block_size, parts]


def _restored(layout: list[Any], data: Iterator[memoryview]) -> PackedTensor:
    kind, shape, dtype, block_size, parts = layout
    codes, scales, *nested = (_tensor(next(data), _dtype(held), size) for held, size in parts)
    scaled = NestedScales(*nested) if nested else None
    return PackedTensor(kind, torch.Size(shape), _dtype(dtype), block_size, codes, scales, scaled)


def _tensor(data: memoryview, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(
        shape
    )


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
