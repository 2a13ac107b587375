"""Keeping a model's weights in files, for jobs that pass over it once: merging and quantizing.

The tensors are ordinary ones, mapped read-only, so the same code serves a model in memory and one
that is larger than memory.
"""

import mmap
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO
from weakref import WeakSet

import torch

_SMALLEST_WINDOW, _LARGEST_WINDOW = 1 << 20, 1 << 30  # each one holds a file descriptor
_ALIGNMENT = 64
_SECONDS_BETWEEN_RELEASES = 0.05


class Disk:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._window_start, self._end, self._used = scratch, 0, 0, 0
        self._window = torch.empty(0, dtype=torch.uint8)
        self._mappings: list[tuple[mmap.mmap, range]] = []
        _disks.add(self)

    def map(self, file: IO[bytes], start: int = 0, size: int = 0) -> torch.Tensor:
        """A file's bytes, by default all of them."""
        mapping = mmap.mmap(file.fileno(), size, offset=start, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(action="ignore"):  # that it is read-only
            data = torch.frombuffer(mapping, dtype=torch.uint8)
        self._mappings.append((mapping, range(data.data_ptr(), data.data_ptr() + len(data))))
        return data

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        mapped = any(tensor.data_ptr() in addresses for _, addresses in self._mappings)
        if mapped or not tensor.numel():
            return tensor
        if self._used + tensor.nbytes > self._end:
            size = max(tensor.nbytes, min(max(self._end, _SMALLEST_WINDOW), _LARGEST_WINDOW))
            size += -size % mmap.ALLOCATIONGRANULARITY
            self._scratch.seek(self._end + size - 1)  # Windows may not truncate a mapped file
            self._scratch.write(b"\0")
            self._scratch.flush()
            self._window = self.map(self._scratch, self._end, size)
            self._window_start = self._used = self._end
            self._end += size
        start = self._used - self._window_start
        # Not through the mapping, where a full disk would be a crash.
        self._scratch.seek(self._used)
        self._scratch.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        self._scratch.flush()
        self._used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return tensor_in(self._window[start : start + tensor.nbytes], tensor.dtype, tensor.shape)

    def release_pages(self) -> None:
        """They stay in the system's cache while it has room, and come back when they are read."""
        for mapping, _ in list(self._mappings) if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)


_disks = WeakSet[Disk]()


@contextmanager
def unnamed_file(folder: Path) -> Iterator[IO[bytes]]:
    """Its room on the disk is given back once it is closed and no longer mapped."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # On Windows it would keep its name until then, and no program could copy the folder.
        if sys.platform == "win32":
            Path(file.name).unlink()
        yield file


def release_pages() -> None:
    """Of every weight that is kept in a file. For code that reads each of them once."""
    for disk in _disks:
        disk.release_pages()


def tensor_in(data: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """With a storage of its own, or saving would take its neighbours for tied weights."""
    return torch.frombuffer(data.numpy(), dtype=dtype).view(tuple(shape))


_disk: ContextVar[Disk | None] = ContextVar("disk", default=None)


@contextmanager
def on_disk(folder: Path) -> Iterator[None]:
    """While this is open, weights are read in place, and new ones go to a file in `folder`."""
    with unnamed_file(folder) as scratch:
        disk, done = Disk(scratch), threading.Event()

        def keep_releasing() -> None:
            # Every check reads the whole model, and what was read would stay resident.
            while not done.wait(_SECONDS_BETWEEN_RELEASES):
                disk.release_pages()

        previous = _disk.set(disk)
        threading.Thread(target=keep_releasing, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            _disk.reset(previous)


def current_disk() -> Disk | None:
    return _disk.get()


def kept(tensor: torch.Tensor) -> torch.Tensor:
    """A weight that will not change again, where such weights are kept just now."""
    disk = _disk.get()
    return disk.keep(tensor) if disk else tensor


def kept_copy(tensor: torch.Tensor, *, like: torch.Tensor) -> torch.Tensor:
    """On disk nothing changes, so there the tensor itself will do."""
    return kept(tensor.to(like, copy=not _disk.get()))
