import shutil
import subprocess
from pathlib import Path

import pytest

from nibbletune.kernels import dispatch
from nibbletune.kernels.cpu import CpuKernels

SOURCES = Path(__file__).parents[2] / "csrc"
SHIM = Path(__file__).with_name("emulation")
NATIVE = dispatch.native_libraries()
DEFINES = {"avx512": ["-DNT_AVX512"], "avx512bf16": ["-DNT_AVX512", "-DNT_BF16_DOT"]}


def build_emulated(name, folder):
    """The same sources, with SIMDe standing in for the instructions that this CPU lacks."""
    if "avx2" not in NATIVE or not shutil.which("c++") or not Path("/usr/include/simde").is_dir():
        pytest.skip(f"this CPU lacks {name}; emulating it takes AVX2, a compiler and SIMDe")
    library = folder / f"{name}.so"
    flags = ["-std=c++17", "-O1", "-w", "-Wno-psabi", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags += ["-ffp-contract=off", "-mavx2", "-mfma", "-mf16c", "-DNT_INLINE=inline", f"-I{SHIM}"]
    sources = [path for path in SOURCES.glob("*.cpp") if path.stem != "features"]
    subprocess.run(["c++", *flags, *DEFINES[name], *sources, "-o", library], check=True)
    return str(library)


def _backend_id(name):
    return f"{name}-emulated" if name in DEFINES and name not in NATIVE else name


@pytest.fixture(
    scope="session", params=list(dict.fromkeys(["reference", *NATIVE, *DEFINES])), ids=_backend_id
)
def backend(request, tmp_path_factory):
    name = request.param
    if name == "reference":
        return dispatch.REFERENCE
    if name in NATIVE:
        return CpuKernels(name, NATIVE[name])
    if dispatch.requested_backend() == "reference":
        pytest.skip("emulation is slow to build, and the variable has no bearing on it")
    return CpuKernels(name, build_emulated(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def dispatched(backend, monkeypatch):
    """Makes `backend` the one that serves CPU tensors."""
    monkeypatch.setattr(dispatch, "cpu_backend", lambda requested: backend)
