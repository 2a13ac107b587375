"""Which backend serves a tensor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec

import torch

from nibbletune.errors import NibbletuneError, log
from nibbletune.kernels import abi
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.gpu.backend import GpuKernels, TritonKernels
from nibbletune.kernels.reference import Reference

BACKEND_VARIABLE = "NIBBLETUNE_BACKEND"
REFERENCE = Reference()

_forced = ContextVar("backend", default="")


def backend_for(tensor: torch.Tensor) -> Reference:
    if torch.compiler.is_compiling():  # it fuses plain operations itself, and cannot follow ours
        return REFERENCE
    if tensor.is_cpu:
        return cpu_backend(requested_backend())
    return gpu_backend(requested_backend()) if tensor.is_cuda or tensor.is_xpu else REFERENCE


def cpu_multiplies_bfloat16() -> bool:
    """Whether bfloat16 is the faster dtype. It is not on Apple's, which default to `neondot`."""
    backend = cpu_backend(requested_backend())
    if backend is REFERENCE:
        return bool(torch.cpu._is_avx512_bf16_supported())
    return backend.name in ("amx", "avx512bf16", "neonbf16")


def native_libraries() -> dict[str, str]:
    """The paths of the built libraries that this CPU can run, the fastest first."""
    return {name: path for name in abi.cpu_features() if (path := abi.library_path(name))}


def requested_backend() -> str:
    return _forced.get() or os.environ.get(BACKEND_VARIABLE) or "auto"


@contextmanager
def only_the_reference() -> Iterator[None]:
    previous = _forced.set(REFERENCE.name)
    try:
        yield
    finally:
        _forced.reset(previous)


@cache
def gpu_backend(requested: str) -> Reference:
    """The name of a CPU's kernels says nothing about these."""
    if requested == REFERENCE.name:
        return REFERENCE
    if find_spec("triton"):
        return TritonKernels()
    log.warning("Using the slower PyTorch reference path: Triton is not installed.")
    return GpuKernels()


@cache
def cpu_backend(requested: str) -> Reference:
    if requested == REFERENCE.name:
        return REFERENCE
    libraries = native_libraries()
    if requested == "auto" and not libraries:
        reason = (
            "there are no C++ kernels for this CPU"
            if abi.library_path("features")
            else "nibbletune was installed without a C++ compiler; install one and reinstall"
        )
        log.warning(f"Using the slower PyTorch reference path: {reason}.")
        return REFERENCE
    name = next(iter(libraries)) if requested == "auto" else requested
    if name not in libraries:
        raise NibbletuneError(
            f"{BACKEND_VARIABLE}={name} cannot run here. "
            f"Choose from: {', '.join(['auto', *libraries, REFERENCE.name])}."
        )
    return CpuKernels(name, libraries[name])
