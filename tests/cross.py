"""Building the kernels for another system, with the project's CMakeLists.txt and so with the flags
that ship. A build takes minutes, so it is kept in build/cross until one of its inputs changes."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
SERVER = ROOT / "tests/kernels/emulation/serve.cpp"
# zig's name for each system, and CMake's.
TARGETS = {
    "windows": ("x86_64-windows-gnu", "Windows", "AMD64"),
    "macos": ("aarch64-macos.11.0", "Darwin", "arm64"),
}
# A Mac's threads have stacks of 512 KB, and Windows' of 1 MB, where Linux's have 8 MB.
_SMALL_FRAMES = "-Wframe-larger-than=131072 -Werror=frame-larger-than"
# zig spells two of clang's options in its own way. It also builds its C++ library anew for each
# level of optimisation, which takes minutes, so CMake's trials get the final one.
_COMPILER = """#!/bin/sh
for word; do
    shift
    case $word in
    -c) set -- "$@" -c -g0 ;;
    -bundle) set -- "$@" -shared ;;
    -march=armv8.2-a*) set -- "$@" "-mcpu=generic+v8_2a${{word#-march=armv8.2-a}}" ;;
    *) set -- "$@" "$word" ;;
    esac
done
exec "{zig}" c++ -target {target} -O3 -DNDEBUG "$@"
"""


def kept(name: str, compiler: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled, now or in an earlier run. `compiler` names its version."""
    recipes = [ROOT / "CMakeLists.txt", SERVER, Path(__file__), Path(build.__code__.co_filename)]
    inputs = hashlib.sha256(compiler.encode())
    for path in (*recipes, *sorted((ROOT / "csrc").rglob("*.*"))):
        inputs.update(path.name.encode() + path.read_bytes())
    folder = ROOT / "build/cross" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp = folder / inputs.hexdigest()
    with FileLock(folder.with_suffix(".lock")):  # pytest's workers may ask at once
        if not stamp.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            stamp.touch()
    return folder


def run_cmake(folder: Path, system: str, processor: str, options: Sequence[str]) -> None:
    machine = [f"-DCMAKE_SYSTEM_NAME={system}", f"-DCMAKE_SYSTEM_PROCESSOR={processor}"]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count())
    configure = ["cmake", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run([*configure, *machine, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)


def missing_tools() -> list[str]:
    found = {"ziglang": find_spec("ziglang"), "cmake": shutil.which("cmake")}
    return [tool for tool, place in found.items() if not place]


def with_zig(name: str) -> Path:
    target, system, processor = TARGETS[name]

    def build(folder: Path) -> None:
        compiler, zig = folder / "c++", Path(find_spec("ziglang").origin).with_name("zig")
        compiler.write_text(_COMPILER.format(zig=zig, target=target))
        compiler.chmod(0o755)
        options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={_SMALL_FRAMES}"]
        options.append("-DCMAKE_INSTALL_NAME_TOOL=unused")  # Apple's, which only installing runs
        run_cmake(folder, system, processor, options)
        if name == "windows":
            subprocess.run([compiler, SERVER, "-o", folder / "serve.exe"], check=True)

    return kept(name, version("ziglang"), build)
