"""Seeing all that a model computes: which of our kernels it calls, and what it does besides."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from nibbletune.kernels.cpu import CpuKernels

_KERNELS = ("rms_norm", "project", "rotary", "attention", "gate")


class Watch(TorchDispatchMode):
    """Notes each kernel with its arguments, and each of torch's operations outside them."""

    def __init__(self) -> None:
        super().__init__()
        self.steps, self._inside = list[tuple[str, dict[str, Any]]](), False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (self._inside or func.is_view or "_unsafe_view" in func.__name__):
            self.steps.append((func.__name__, {}))
        return func(*args, **kwargs or {})

    def through(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.steps.append((kernel.__name__, signature(kernel).bind(*args, **kwargs).arguments))
        self._inside = True
        try:
            return kernel(*args, **kwargs)
        finally:
            self._inside = False


@contextmanager
def watching(backend: CpuKernels) -> Iterator[Watch]:
    with ExitStack() as undo, Watch() as watch:
        for name in _KERNELS:
            setattr(backend, name, partial(watch.through, getattr(backend, name)))
            undo.callback(delattr, backend, name)
        yield watch
