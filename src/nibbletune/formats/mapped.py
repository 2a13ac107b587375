"""Other ways than safetensors' own to get the tensors of its files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import torch

from nibbletune.quant.storage import Disk, tensor_in

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
_BYTES_AT_ONCE = 1 << 20


class FileInFront:
    """Stands in for `opened`, which safetensors has checked and which serves all else."""

    def __init__(self, opened: Any) -> None:
        self._opened = opened

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name, self._opened.get_slice(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._opened.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)


class MappedFile(FileInFront):
    """Its tensors stay where they are."""

    def __init__(self, opened: Any, path: str | Path, disk: Disk) -> None:
        super().__init__(opened)
        with Path(path).open("rb") as file:
            self._header, start = _header_of(file)
            self._data = disk.map(file)[start:]

    def get_tensor(self, name: str) -> torch.Tensor:
        entry = self._header[name]
        data, dtype = self._data[slice(*entry["data_offsets"])], _DTYPES.get(entry["dtype"])
        if dtype is None or not len(data) or data.data_ptr() % dtype.itemsize:
            return self._opened.get_tensor(name)
        return tensor_in(data, dtype, entry["shape"])


class ReadFile(FileInFront):
    """Its slices are cut from `get_tensor`'s result, since safetensors' own make a second copy."""

    def __init__(self, opened: Any, path: str | Path) -> None:
        super().__init__(opened)
        self._path = Path(path)

    def pieces(self, name: str) -> Iterator[bytes]:
        """A tensor's bytes, a few at a time, even after the file is closed."""
        with self._path.open("rb") as file:
            header, first = _header_of(file)
            start, end = header[name]["data_offsets"]
            file.seek(first + start)
            for done in range(start, end, _BYTES_AT_ONCE):
                yield file.read(min(_BYTES_AT_ONCE, end - done))


def _header_of(file: IO[bytes]) -> tuple[Any, int]:
    """With the place where the tensors start."""
    size = int.from_bytes(file.read(8), "little")
    return json.loads(file.read(size)), 8 + size


class _Slice:
    def __init__(self, file: FileInFront, name: str, original: Any) -> None:
        self._file, self._name, self._original = file, name, original

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._file.get_tensor(self._name)[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
