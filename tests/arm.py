"""The AArch64 kernels as a backend on another CPU: cross-compiled, and run under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import cross
import remote

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
# `neon` gets an ARMv8.0 core, so that any newer instruction in it is a crash.
CPUS = {"neon": "cortex-a53", "neondot": "neoverse-n1", "neonbf16": "max,pauth=off"}


def missing_tools():
    return [tool for tool in (COMPILER, QEMU, "cmake") if not shutil.which(tool)]


def built():
    def build(folder):
        cross.run_cmake(folder, "Linux", "aarch64", [f"-DCMAKE_CXX_COMPILER={COMPILER}"])
        subprocess.run([COMPILER, "-O1", cross.SERVER, "-ldl", "-o", folder / "serve"], check=True)

    return cross.kept("arm", subprocess.check_output([COMPILER, "--version"], text=True), build)


def command(folder, library, cpu):
    libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True)
    prefix = Path(libc.strip()).resolve().parents[1]
    return [QEMU, "-L", prefix, "-cpu", cpu, folder / "serve", folder / f"_{library}.so"]


def emulated(folder, name):
    return remote.served(name, command(folder, name, CPUS[name]))
