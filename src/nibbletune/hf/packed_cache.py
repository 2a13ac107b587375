"""Taking a model's packed layers from the user's cache, instead of packing them again.

transformers loads the model in the same way with the cache as without. Only two steps differ: the
stored tensors that a packed layer is made of are not read, and the layer is not computed. Large
float tensors are in the cache too, since a mapping of the model's own file would follow its edits.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from nibbletune import devices
from nibbletune.formats import cache
from nibbletune.formats.mapped import FileInFront
from nibbletune.hf.weight_files import fingerprint
from nibbletune.kernels.operands import BITS, NestedScales
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import PackedTensor

_LARGE = 1 << 22  # bytes of a float tensor that are worth mapping
_LAYOUT = 2  # raise it when the same weights and settings give other bytes, or another index
# A run and its base differ in these, and no conversion of a stored weight reads them.
_INERT = re.compile(
    r"_.*|.*_token_id|.*drop(out)?(_\w+)?|id2label|label2id|problem_type|dtype|use_cache"
    r"|architectures|quantization_config"
)


class _Read(NamedTuple):
    key: str
    dtype: str
    shape: torch.Size
    pieces: Iterator[bytes] | None  # if it is worth keeping as it is


class Packing:
    """The layers that one load packs, and the stored tensors that each is made of."""

    def __init__(self, source: str) -> None:
        self._files: list[str] = []
        self._stamps: list[Any] | None = None
        self._draft: cache.Draft | None = None
        self._parts: list[memoryview] | None = None  # on a hit
        # By name: the layout of each layer and each float tensor, and the shape of each source.
        self._index: dict[str, Any] = {"model": source, "layers": {}, "floats": {}, "sources": {}}
        self._unused: list[_Read] = []
        self._finite: set[int] = set()

    def begin(
        self, model: Any, layers: Mapping[str, int], spec: QuantSpec, files: Sequence[str]
    ) -> None:
        """`layers` has the number of weights of each that is to be packed."""
        self._files = list(map(str, files))
        if not (layers and files and (stamps := _stamps(self._files))):
            return
        settings = {"quant": spec.type, "block_size": spec.block_size}
        settings["double_quant"] = spec.double_quant
        self._stamps, self._index = stamps, self._index | settings
        key = cache.key_for(
            [
                [_LAYOUT, version("nibbletune"), transformers.__version__],
                [fingerprint(self._files), stamps],
                [type(model).__name__, _without_inert(model.config.to_dict())],
                [settings, sorted(layers)],
            ]
        )
        if stored := cache.fetch(key):
            self._index, self._parts = stored
        else:
            self._draft = cache.Draft(key, sum(layers.values()) * BITS[spec.type] // 8)

    def read(self, key: str, opened: Any) -> torch.Tensor:
        if self._parts and key in self._index["sources"]:
            dtype, shape = self._index["sources"][key]
            # It takes no memory. Were it used after all, loading would refuse its values.
            return torch.full((), math.nan, dtype=_dtype(dtype), device=devices.CPU).expand(shape)
        if self._parts and key in self._index["floats"]:
            mapped = _tensor(self._parts, *self._index["floats"][key])
            self._finite.add(mapped.data_ptr())
            return mapped
        tensor: torch.Tensor = opened.get_tensor(key)
        is_large = tensor.is_floating_point() and tensor.nbytes >= _LARGE
        pieces = opened.pieces(key) if is_large else None
        self._unused.append(_Read(key, devices.dtype_name(tensor.dtype), tensor.shape, pieces))
        return tensor

    def layer(self, name: str, size: int, pack: Callable[[], PackedTensor]) -> PackedTensor:
        """`size` is the number of its weights."""
        if self._parts and name in self._index["layers"]:
            return _restored(self._parts, *self._index["layers"][name])
        weight, sources = pack(), {}
        # Each layer is packed as soon as its tensors are read, so they are the latest ones.
        while self._unused and size > 0:
            key, dtype, shape, _ = self._unused.pop()
            sources[key], size = (dtype, shape), size - shape.numel()
        if self._draft:
            self._index["sources"] |= sources if size == 0 else {}
            self._add_floats(self._draft)
            self._index["layers"][name] = _added(weight, self._draft)
        return weight

    def keep(self) -> None:
        """Once every weight of the model is known to be finite."""
        if self._draft and self._index["layers"]:
            self._add_floats(self._draft)
            self._draft.finish(self._index, is_true=lambda: self._stamps == _stamps(self._files))

    def is_known_finite(self, weight: torch.Tensor) -> bool:
        """Checking it again would bring every row of an embedding into memory."""
        return weight.data_ptr() in self._finite

    def close(self) -> None:
        self._parts = None  # or a tensor that is replaced would stay in memory
        if self._draft:
            self._draft.discard()

    def _add_floats(self, draft: cache.Draft) -> None:
        for key, dtype, shape, pieces in self._unused:
            if pieces:
                self._index["floats"][key] = draft.add(pieces), dtype, shape
        self._unused.clear()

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


def _added(weight: PackedTensor, draft: cache.Draft) -> list[Any]:
    """Returns what `_restored` takes."""
    parts = []
    for part in weight.parts():
        number = draft.add([part.reshape(-1).view(torch.uint8).numpy().data])
        parts.append((number, devices.dtype_name(part.dtype), part.shape))
    return [weight.type, weight.shape, devices.dtype_name(weight.dtype), weight.block_size, parts]


def _restored(
    data: list[memoryview], kind: str, shape: list[int], dtype: str, block: int, parts: list[Any]
) -> PackedTensor:
    codes, scales, *nested = (_tensor(data, *part) for part in parts)
    scaled = NestedScales(*nested) if nested else None
    return PackedTensor(kind, torch.Size(shape), _dtype(dtype), block, codes, scales, scaled)


def _tensor(data: list[memoryview], number: int, dtype: str, shape: list[int]) -> torch.Tensor:
    if not data[number]:
        return torch.empty(shape, dtype=_dtype(dtype))
    return torch.frombuffer(data[number], dtype=_dtype(dtype)).view(shape)


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
