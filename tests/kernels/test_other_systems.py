"""The kernels built for Windows and macOS. Under wine, they are also values of `backend`."""

import struct

import pytest

from nibbletune.kernels import abi

X86 = ["avx2", "avxvnni", "avx512", "avx512vnni", "avx512bf16", "amx"]
MACH_O_64, ARM64, LOAD_DYLIB, SYMBOL_TABLE, EXPORTED = 0xFEEDFACF, 0x0100000C, 0xC, 0x2, 0x0F


def read_mach_o(path):
    """Its processor, the libraries that it needs, and the functions that it exports."""
    data = path.read_bytes()
    magic, processor, _, _, commands = struct.unpack_from("<5I", data)
    assert magic == MACH_O_64

    def text(start):
        return data[start : data.index(b"\0", start)].decode()

    needed, exported, at = set(), set(), 32
    for _ in range(commands):
        kind, size, first, count, names = struct.unpack_from("<5I", data, at)
        if kind == LOAD_DYLIB:
            needed.add(text(at + first))
        elif kind == SYMBOL_TABLE:
            symbols = struct.iter_unpack("<IB11x", data[first : first + 16 * count])
            exported = {text(names + name)[1:] for name, flags in symbols if flags == EXPORTED}
        at += size
    return processor, needed, exported


@pytest.mark.parametrize("name", ["features", "neon", "neondot", "neonbf16"])
def test_a_macs_library_has_every_function_and_needs_only_the_system(macos_build, name):
    processor, needed, exported = read_mach_o(macos_build / f"_{name}.so")
    assert processor == ARM64
    assert needed == {"/usr/lib/libSystem.B.dylib"}
    assert exported >= ({"nt_features"} if name == "features" else {"nt_use_team", *abi._ARGUMENTS})


def test_every_instruction_set_is_built_for_windows(windows_build):
    assert {path.stem[1:] for path in windows_build.glob("_*.pyd")} == {"features", *X86}


def test_windows_finds_the_instruction_sets_that_linux_does(windows):
    found, expected = windows.features(), abi.cpu_features()
    assert [name for name in found if name != "amx"] == [n for n in expected if n != "amx"]
