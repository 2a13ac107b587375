"""Memory for the C++ kernels' results, reused from one pass of training to the next.

Passes differ in length, so their tensors fragment the C heap, by a third of the peak. Within one
pass they come in a few sizes, which exact-size free lists serve with no waste.
"""

import math
import mmap
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

_SMALLEST = 1 << 17
_SLAB_BYTES = 1 << 26
_ALIGNMENT = 64


def pages(size: int) -> mmap.mmap:
    """Zeros straight from the system, which a forked process does not share."""
    # Windows has no fork, and would count pages that are copied on writing twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    return mmap.mmap(-1, size, access=access)


class _Slab:
    def __init__(self, size: int) -> None:
        memory = pages(size)
        with suppress(AttributeError, OSError):  # a hint, which only Linux takes
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.memory, self.used, self.live = memoryview(memory), 0, 0


class Pool:
    def __init__(self) -> None:
        self._slabs: list[_Slab] = []
        self._free: defaultdict[int, list[tuple[_Slab, int]]] = defaultdict(list)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """A tensor that outlives its pass stays valid: its slab just leaves the pool."""
        self._slabs = [slab for slab in self._slabs if slab.used and not slab.live]
        self._free = defaultdict(list)
        for slab in self._slabs:
            slab.used = 0
        _current.pool = self
        try:
            yield
        finally:
            _current.pool = None

    def release(self) -> None:
        """Between passes, for other work that needs the memory."""
        self._slabs, self._free = [], defaultdict(list)

    def take(self, size: int) -> memoryview:
        free = self._free[size]
        slab, start = free.pop() if free else self._carve(size)  # the latest is the warmest
        block = slab.memory[start : start + size]
        slab.live += 1
        weakref.finalize(block, _give_back, free, slab, start)
        return block

    def _carve(self, size: int) -> tuple[_Slab, int]:
        slab = next((slab for slab in self._slabs if slab.used + size <= len(slab.memory)), None)
        if slab is None:
            slab = _Slab(max(_SLAB_BYTES, 4 * size))
            self._slabs.append(slab)
        start = slab.used
        slab.used += size + -size % _ALIGNMENT
        return slab, start


def _give_back(free: list[tuple[_Slab, int]], slab: _Slab, start: int) -> None:
    slab.live -= 1
    free.append((slab, start))


_current = threading.local()


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    pool, size = getattr(_current, "pool", None), math.prod(shape) * dtype.itemsize
    if pool is None or size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Not a view, which autograd would not let a model change in place.
    return torch.frombuffer(pool.take(size), dtype=dtype).resize_(shape)


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous."""
    return empty(tensor.shape, tensor.dtype)


def converted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, for a temporary."""
    if tensor.dtype == dtype or not tensor.is_cpu:
        return tensor.to(dtype)
    return empty(tensor.shape, dtype).copy_(tensor)
