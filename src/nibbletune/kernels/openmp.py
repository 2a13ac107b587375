"""Finding torch's own OpenMP, so that the C++ kernels run on its threads."""

import ctypes
import sys
from typing import Any

import torch


def fork_join() -> Any:
    """The function that csrc/api.h calls ForkJoin, or None if torch has no OpenMP."""
    if sys.platform == "win32":
        # Only if torch has loaded it: a second OpenMP would end the process.
        loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        loaded.restype = ctypes.c_void_p
        handle = loaded(name := "libiomp5md.dll")
        return handle and getattr(ctypes.CDLL(name, handle=handle), "_vcomp_fork", None)
    # A look-up in torch's extension searches its dependencies.
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
