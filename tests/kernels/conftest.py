import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import arm
import cross
import on_device
import pytest
import remote
import torch
import wine

from nibbletune.kernels import abi, dispatch
from nibbletune.kernels.cpu import CpuKernels

# A build folder to test in place of the installed libraries.
if _folder := os.environ.get("NIBBLETUNE_TEST_LIBRARIES"):
    _built = {path.stem[1:]: str(path) for path in Path(_folder).glob("_*.so")}
    assert _built, f"There are no libraries in {_folder}."
    abi.library_path = _built.get

SOURCES = Path(__file__).parents[2] / "csrc"
SHIM = Path(__file__).with_name("emulation")
NATIVE = dispatch.native_libraries()
DEFINES = {
    "avx512": ["-DNT_AVX512"],
    "avx512bf16": ["-DNT_AVX512", "-DNT_BYTE_DOT", "-DNT_BF16_DOT"],
}
ONLY_BYTES_DIFFER = ("avxvnni", "avx512vnni", "neondot")  # from the library below them
ONLY_ON_THE_CPU = ("eight_bit", "dropout", "delta_rule", "routing", "decoder_block")
ONLY_ON_THE_CPU += ("codes", "decoder", "block_types")
SLOW_IF_INTERPRETED = ("test_so_do_", "test_one_row_against")  # `make test` runs a fifth of these
EMULATED = [name for name in (*DEFINES, *arm.CPUS, "triton") if name not in NATIVE]
# Each library of the Windows build that this CPU can run. wine does not ask Linux for the tiles.
UNDER_WINE = [wine.PREFIX + name for name in NATIVE if name not in (*arm.CPUS, "amx")]
UNDER_WINE *= sys.platform == "linux"
EMULATED += UNDER_WINE
BUILDS = {"arm_build", "windows_build", "macos_build"}


def build_emulated(name, folder):
    """The same sources, with SIMDe standing in for the instructions that this CPU lacks."""
    if "avx2" not in NATIVE or not shutil.which("c++") or not Path("/usr/include/simde").is_dir():
        pytest.skip(f"this CPU lacks {name}; emulating it takes AVX2, a compiler and SIMDe")
    library = folder / f"{name}.so"
    # From -O1 on, GCC 12 crashes on the emulated vectors.
    flags = ["-std=c++17", "-Og", "-w", "-Wno-psabi", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags += ["-ffp-contract=off", "-mavx2", "-mfma", "-mf16c", "-DNT_INLINE=inline", f"-I{SHIM}"]
    sources = [path for path in SOURCES.glob("*.cpp") if path.stem != "features"]
    subprocess.run(["c++", *flags, *DEFINES[name], *sources, "-o", library], check=True)
    return str(library)


def skip_on_the_reference_run():
    if dispatch.requested_backend() == "reference":
        pytest.skip("emulation is slow to build, and the variable has no bearing on it")


@pytest.fixture(scope="session")
def arm_build():
    skip_on_the_reference_run()
    if missing := arm.missing_tools():
        pytest.skip(
            f"emulating Arm takes {', '.join(missing)} "
            "(on Debian: g++-aarch64-linux-gnu, qemu-user and cmake)"
        )
    return arm.built()


def build_with_zig(system):
    skip_on_the_reference_run()
    if sys.platform != "linux":
        pytest.skip("the other systems' kernels are cross-compiled on Linux")
    if missing := cross.missing_tools():
        pytest.skip(f"building for {system} takes {' and '.join(missing)}")
    return cross.with_zig(system)


@pytest.fixture(scope="session")
def macos_build():
    return build_with_zig("macos")


@pytest.fixture(scope="session")
def windows_build():
    return build_with_zig("windows")


@pytest.fixture(scope="session")
def windows(windows_build, tmp_path_factory):
    if not shutil.which("wine") or not UNDER_WINE:
        pytest.skip("running the Windows build takes wine, and an x86-64 CPU with AVX2")
    with wine.started(windows_build, tmp_path_factory.mktemp("wine")) as running:
        yield running


def _adds_nothing(item):
    """The interpreter leaves bfloat16, and the kernels that Triton does not have, to torch."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    of_the_cpu = item.path.stem.removeprefix("test_") in ONLY_ON_THE_CPU
    if given.get("backend") == "device":
        return item.config.getoption("device") == "cpu" or of_the_cpu
    if given.get("backend", "").removeprefix(wine.PREFIX) in ONLY_BYTES_DIFFER:
        return item.path.name not in ("test_eight_bit.py", "test_codes.py", "test_block_types.py")
    if given.get("backend") != "triton" or of_the_cpu:
        return given.get("backend") == "triton"
    inherited = any(name in item.name for name in ("attention", "block_pro", "skew", "scale_col"))
    return inherited or given.get("dtype") == torch.bfloat16 or given.get("threads", 2) != 2


def _too_slow_for_qemu(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if given.get("backend") not in arm.CPUS or given["backend"] in NATIVE:
        return False
    # In any other dtype, the two libraries run the same code.
    repeat = given["backend"] == "neonbf16" and given.get("dtype", torch.bfloat16) != torch.bfloat16
    return repeat or given.get("rows", 0) > 400 or given.get("threads", 2) != 2


@pytest.hookimpl(tryfirst=True)  # before markers select
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _adds_nothing(item)]
    counter = itertools.count()
    for item in items:  # building an emulation takes minutes, as do large interpreted inputs
        given = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        built = BUILDS & set(item.fixturenames) or (given in EMULATED and given != "triton")
        slow = given == "triton" and any(name in item.name for name in SLOW_IF_INTERPRETED)
        if (
            built
            or (slow and next(counter) % 5)
            or (given == "triton" and "and_release" in item.name)
        ):
            item.add_marker("exhaustive")
    if not os.environ.get("NIBBLETUNE_TEST_ALL_ARM"):
        items[:] = [item for item in items if not _too_slow_for_qemu(item)]


def _backend_id(name):
    return f"{name}-emulated" if name in EMULATED else name


@pytest.fixture(
    scope="session", params=["reference", *NATIVE, *EMULATED, "device"], ids=_backend_id
)
def backend(request, tmp_path_factory, device):
    name = request.param
    if name == "reference":
        yield dispatch.REFERENCE
    elif name in NATIVE:
        yield CpuKernels(name, NATIVE[name])
    elif name == "device":
        kernels = dispatch.backend_for(torch.empty(0, device=device))
        yield on_device.Kernels(kernels.unguarded(), device)
    elif name == "triton":
        skip_on_the_reference_run()
        if reason := on_device.why_not_interpreted():
            pytest.skip(reason)
        if device != "cpu":
            pytest.skip("the interpreter takes --device cpu")
        yield on_device.Kernels(on_device.Interpreted(checked=False), device)
    elif name in arm.CPUS:
        with arm.emulated(request.getfixturevalue("arm_build"), name) as kernels:
            yield kernels
    elif name in UNDER_WINE:
        running, name = request.getfixturevalue("windows"), name.removeprefix(wine.PREFIX)
        with running.kernels(name) as kernels:
            yield kernels
    else:
        skip_on_the_reference_run()
        yield CpuKernels(name, build_emulated(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(autouse=True)
def _share_memory_with_an_emulator(request, monkeypatch):
    if "backend" in request.fixturenames and isinstance(
        request.getfixturevalue("backend"), remote.Kernels
    ):
        remote.watch_addresses(monkeypatch)


@pytest.fixture
def dispatched(backend, monkeypatch):
    """Makes `backend` the one that serves CPU tensors."""
    monkeypatch.setattr(dispatch, "cpu_backend", lambda requested: backend)
