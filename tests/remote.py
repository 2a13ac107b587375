"""Kernels that run in another process, which an emulator holds.

Each call's memory is copied to kernels/emulation/serve.cpp and back, with its pointers moved.
"""

import ctypes
import struct
import subprocess
from contextlib import contextmanager

import torch

from nibbletune.kernels import abi
from nibbletune.kernels.cpu import CpuKernels

_CALL = struct.Struct("=48sif8qQ")
_storages = {}  # for each address handed out, the start and size of its storage


def watch_addresses(monkeypatch):
    """A struct has only addresses, so how much lies behind each is noted when it is taken."""
    data_ptr = torch.Tensor.data_ptr

    def noting(tensor):
        storage = tensor.untyped_storage()
        _storages[data_ptr(tensor)] = storage.data_ptr(), storage.nbytes()
        return data_ptr(tensor)

    _storages.clear()
    monkeypatch.setattr(torch.Tensor, "data_ptr", noting)


class _Image:
    """All that a call can reach, laid out for the address `base`."""

    def __init__(self, base):
        self.base, self.memory, self.storages = base, bytearray(), {}

    def add(self, data):
        self.memory += b"\xff" * (64 + -len(self.memory) % 64)  # NaN to whatever reads too far
        offset = len(self.memory)
        self.memory += data
        return offset

    def tensor_address(self, address):
        if not address:
            return 0
        start, _ = storage = _storages[address]
        if storage not in self.storages:
            self.storages[storage] = self.add(ctypes.string_at(*storage))
        return self.base + self.storages[storage] + address - start

    def struct_address(self, value):
        if value is None:
            return 0
        offset = self.add(bytes(value))
        self._move_pointers(value, offset)
        return self.base + offset

    def _move_pointers(self, value, offset):
        if isinstance(value, ctypes.Array):
            for index, item in enumerate(value):
                self._move_pointers(item, offset + index * ctypes.sizeof(value._type_))
        for name, kind in getattr(value, "_fields_", ()):
            field, at = getattr(value, name), offset + getattr(type(value), name).offset
            if kind is ctypes.c_void_p:
                struct.pack_into("Q", self.memory, at, self.tensor_address(field))
            elif hasattr(kind, "contents") and field:
                array = (kind._type_ * _length(value)).from_address(
                    ctypes.addressof(field.contents)
                )
                struct.pack_into("Q", self.memory, at, self.struct_address(array))
            else:
                self._move_pointers(field, at)

    def write_back(self, memory):
        for (start, size), offset in self.storages.items():
            if (data := memory[offset : offset + size]) != self.memory[offset : offset + size]:
                ctypes.memmove(start, data, size)


def _length(owner):
    """Of the one array that a struct points to."""
    if isinstance(owner, abi.Attention | abi.Spans):
        return owner.examples + 1
    return 2 * owner.count if isinstance(owner, abi.Blocks) else owner.count


class _Library:
    def __init__(self, server):
        self.server = server
        (self.base,) = struct.unpack("Q", self._read(8))

    def _read(self, size):
        data = self.server.stdout.read(size)
        assert len(data) == size, f"the emulated kernels ended with status {self.server.wait()}"
        return data

    def call(self, name, *arguments):
        image, integers, real = _Image(self.base), [torch.get_num_threads()], (-1, 0.0)
        for kind, argument in zip(abi._ARGUMENTS[name], arguments, strict=True):
            if kind is ctypes.c_float:
                real = len(integers), argument
            elif kind is ctypes.c_void_p:
                integers.append(image.tensor_address(argument))
            elif hasattr(kind, "contents"):
                integers.append(image.struct_address(argument))
            else:
                integers.append(argument)
        integers += [0] * (8 - len(integers))
        self.server.stdin.write(_CALL.pack(name.encode(), *real, *integers, len(image.memory)))
        self.server.stdin.write(image.memory)
        self.server.stdin.flush()
        status = self._read(1)
        image.write_back(self._read(len(image.memory)))
        assert status == b"\0", f"{name} ran out of memory or threads"


class Kernels(CpuKernels):
    def __init__(self, name, server):
        self.name, self.library = name, _Library(server)
        self.short_sums = name in ("avx2", "avx512")


@contextmanager
def served(name, command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **options) as server:
        try:
            yield Kernels(name, server)
        finally:
            server.kill()  # a forked process may hold the pipe open
