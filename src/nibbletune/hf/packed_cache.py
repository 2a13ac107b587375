"""Taking a model's packed layers from the user's cache, instead of packing them again.

transformers loads the model in the same way with the cache as without. Only two steps differ: the
stored tensors that a packed layer is made of are not read, and the layer is not computed.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

from nibbletune import devices
from nibbletune.formats import cache
from nibbletune.formats.mapped import FileInFront
from nibbletune.hf.weight_files import fingerprint
from nibbletune.kernels.operands import BITS, NestedScales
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
        self._about: dict[str, Any] = {}
        self._draft: cache.Draft | None = None
        self._found: dict[str, PackedTensor] = {}
        self._layouts: dict[str, list[Any]] = {}
        self._sources: dict[str, tuple[str, list[int]]] = {}  # each one's dtype and shape
        self._read: list[tuple[str, torch.dtype, torch.Size]] = []

    def begin(
        self, model: Any, layers: Mapping[str, int], spec: QuantSpec, files: Sequence[str]
    ) -> None:
        """`layers` has the number of weights of each that is to be packed."""
        self._files = list(map(str, files))
        if not (layers and files and (stamps := _stamps(self._files))):
            return
        settings = {"quant": spec.type, "block_size": spec.block_size}
        settings["double_quant"] = spec.double_quant
        self._stamps, self._about = stamps, {"model": self._source, **settings}
        key = cache.key_for(
            [
                [_LAYOUT, version("nibbletune"), transformers.__version__],
                [fingerprint(self._files), stamps],
                [type(model).__name__, _without_inert(model.config.to_dict())],
                [settings, sorted(layers)],
            ]
        )
        if stored := cache.fetch(key):
            about, parts = stored[0], iter(stored[1])
            self._found = {name: _restored(each, parts) for name, each in about["layers"].items()}
            self._sources = about["sources"]
        else:
            self._draft = cache.Draft(key, sum(layers.values()) * BITS[spec.type] // 8)

    def read(self, key: str, opened: Any) -> torch.Tensor:
        if self._found and key in self._sources:
            dtype, shape = self._sources[key]
            # It takes no memory. Were it used after all, loading would refuse its values.
            nothing = torch.full((), math.nan, dtype=_dtype(dtype), device=devices.CPU)
            return nothing.expand(shape)
        tensor: torch.Tensor = opened.get_tensor(key)
        self._read.append((key, tensor.dtype, tensor.shape))
        return tensor

    def layer(self, name: str, size: int, pack: Callable[[], PackedTensor]) -> PackedTensor:
        """`size` is the number of its weights."""
        if name in self._found:
            return self._found[name]
        weight, sources = pack(), {}
        if self._draft:
            self._layouts[name] = _layout(weight)
            for part in weight.parts():
                self._draft.add(part.reshape(-1).view(torch.uint8).numpy().data)
        # Each layer is packed as soon as its tensors are read, so they are the latest ones.
        while self._read and size > 0:
            key, dtype, shape = self._read.pop()
            sources[key], size = (devices.dtype_name(dtype), list(shape)), size - shape.numel()
        if size == 0:
            self._sources |= sources
        self._read.clear()
        return weight

    def keep(self) -> None:
        if self._draft and self._layouts and self._stamps == _stamps(self._files):
            self._draft.finish(self._about | {"layers": self._layouts, "sources": self._sources})

    def close(self) -> None:
        self._found = {}  # or a layer that is replaced might stay in memory
        if self._draft:
            self._draft.discard()

    def around(self, opened: Any) -> "_File":
        return _File(opened, self)


current: ContextVar[Packing | None] = ContextVar("packing", default=None)


@contextmanager
def cached_packing(source: str) -> Iterator[Packing]:
    previous = current.set(packing := Packing(source))
    try:
        yield packing
        packing.keep()
    finally:
        current.reset(previous)
        packing.close()


class _File(FileInFront):
    def __init__(self, opened: Any, packing: Packing) -> None:
        super().__init__(opened)
        self._packing = packing

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._packing.read(name, self._opened)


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
