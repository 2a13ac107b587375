"""Installs nibbletune into .venv, and runs its demo, tests or linters there. It needs no make."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if sys.platform == "win32" else "bin")
BUILD_INPUTS = ("pyproject.toml", "constraints.txt", "*.cmake", "CMakeLists.txt", "csrc/**/*.*")
# The file that marks an install, and its extras. Each has all that those above it have.
INSTALLS = {"installed": "", "dev-installed": "[dev]", "cross-installed": "[dev,cross]"}


def run(program: str | Path, *arguments: str | Path, **variables: str) -> None:
    """A program in .venv, unless its path is absolute. If it fails, so does this script."""
    settings = [f"{name}={value}" for name, value in variables.items()]
    print(*settings, Path(program).name, *arguments, flush=True)
    environment = os.environ | variables
    # The tests use a small part of what is installed, and Python compiles that part as it is used.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if status := subprocess.run([BIN / program, *arguments], cwd=ROOT, env=environment).returncode:
        sys.exit(status)


def ensure(mark: str) -> None:
    """Installs again only if what the build reads has changed since."""
    changed = max(path.stat().st_mtime for pattern in BUILD_INPUTS for path in ROOT.glob(pattern))
    if (VENV / mark).exists() and (VENV / mark).stat().st_mtime >= changed:
        return
    if not any(BIN.glob("python*")):
        run(sys.executable, "-m", "venv", VENV)
    extras = INSTALLS[mark]
    options = ["--quiet", "--constraint", "constraints.txt", *["--no-compile"] * bool(extras)]
    run("python", "-m", "pip", "install", *options, "--editable", f".{extras}")
    marks = list(INSTALLS)
    for each in marks[: marks.index(mark) + 1]:
        (VENV / each).touch()


def pytest(*arguments: str, **variables: str) -> None:
    workers = ["--numprocesses", "2", "--dist", "loadfile"]
    # A spinning thread would take the core that the other worker needs.
    run("pytest", "-q", *workers, *arguments, OMP_WAIT_POLICY="passive", **variables)


def install() -> None:
    """Installs the package alone."""
    ensure("installed")


def demo() -> None:
    """Teaches a small model a few facts, merges it and asks it."""
    install()
    run("python", "examples/demo/demo.py")


def lint() -> None:
    """Runs ruff, mypy and import-linter."""
    ensure("dev-installed")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports", "--no-cache")


def test() -> None:
    """Runs the linters and the quick tests."""
    lint()
    pytest()
    pytest("tests/quant", "tests/training/test_loss.py", NIBBLETUNE_BACKEND="reference")


def test_all() -> None:
    """Also runs the slow tests, and builds the kernels for other systems."""
    ensure("cross-installed")
    test()
    pytest("--dist", "load", "-m", "exhaustive")
    folders = ("adapters", "decoding", "hf", "models", "objectives", "tasks", "training")
    pytest(*(f"tests/{name}" for name in folders), NIBBLETUNE_BACKEND="reference")


def benchmark(gsm8k: str) -> None:
    """Times training beside peft, on the folder of GSM8K that --gsm8k names."""
    ensure("dev-installed")
    run("python", "benchmarks/training.py", "--gsm8k", gsm8k and Path(gsm8k).resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for job in (install, demo, lint, test, test_all, benchmark):
        command = commands.add_parser(job.__name__.replace("_", "-"), help=job.__doc__)
        command.set_defaults(job=job)
        if job is benchmark:
            command.add_argument("--gsm8k", required=True)
    options = vars(parser.parse_args())
    options.pop("job")(**options)


if __name__ == "__main__":
    main()
