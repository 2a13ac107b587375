"""The files that install, test and ship the package."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]


@pytest.fixture
def dev(tmp_path, monkeypatch):
    """scripts/dev.py in an empty clone, listing its commands in place of running them."""
    spec = importlib.util.spec_from_file_location("dev", ROOT / "scripts/dev.py")
    spec.loader.exec_module(dev := importlib.util.module_from_spec(spec))
    dev.ROOT, dev.VENV, dev.BIN = tmp_path, tmp_path / ".venv", tmp_path / ".venv/bin"
    dev.commands, dev.failing = [], None
    (tmp_path / "csrc/simd").mkdir(parents=True)
    (tmp_path / "csrc/simd/vec.h").touch()

    def run(command, **options):
        dev.commands.append(" ".join([command[0].name, *map(str, command[1:])]))
        dev.BIN.mkdir(parents=True, exist_ok=True)
        (dev.BIN / "python").touch()
        return subprocess.CompletedProcess(command, 3 * (dev.failing in command[1:]))

    def call(name):
        dev.commands.clear()
        monkeypatch.setattr(sys, "argv", ["dev.py", name])
        dev.main()
        return [command.split()[-1] for command in dev.commands if "pip install" in command]

    monkeypatch.setattr(subprocess, "run", run)
    dev.call = call
    return dev


def test_each_command_installs_only_what_it_lacks(dev, tmp_path):
    assert dev.call("demo") == ["."]
    assert "-m venv" in dev.commands[0]
    assert dev.call("test") == [".[dev]"]
    assert dev.call("test-all") == [".[dev,cross]"]
    assert [dev.call(name) for name in ("install", "lint", "test-all")] == [[], [], []]
    later = (dev.VENV / "installed").stat().st_mtime + 5
    os.utime(tmp_path / "csrc/simd/vec.h", (later, later))
    assert dev.call("install") == ["."]


@pytest.mark.parametrize(("failing", "installs_again"), [("pip", True), ("format", False)])
def test_a_step_that_fails_ends_the_command_with_its_status(dev, failing, installs_again):
    dev.failing = failing
    with pytest.raises(SystemExit) as stop:
        dev.call("test")
    assert stop.value.code == 3 and failing in dev.commands[-1]
    dev.failing = None
    assert bool(dev.call("lint")) == installs_again


def test_windows_without_visual_studio_gets_as_far_as_the_reference_path(tmp_path):
    """On any system, since CMake is only told that it is on Windows."""
    if not (shutil.which("cmake") and shutil.which("ninja")):
        pytest.skip("needs cmake and ninja")
    variables = {name: value for name, value in os.environ.items() if name != "CMAKE_GENERATOR"}
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_HOST_WIN32=1", "-DSKBUILD=2"]
    done = subprocess.run(
        command, env=variables | {"CXX": "no-such-compiler"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "No C++ compiler" in done.stderr
    assert (tmp_path / "build.ninja").exists()


@pytest.mark.exhaustive
def test_the_workflows_pass_actionlint():
    prefix = ROOT / "build/actionlint"
    if not (program := shutil.which("actionlint")):
        if not shutil.which("micromamba"):
            pytest.skip("needs actionlint, or micromamba and conda-forge to install it")
        with FileLock(f"{prefix}.lock"):
            if not (program := prefix / "bin/actionlint").exists():
                create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
                subprocess.run([*create, "actionlint"], check=True, capture_output=True)
    workflows = list((ROOT / ".github/workflows").glob("*.yml"))
    done = subprocess.run([program, *workflows], capture_output=True, text=True)
    assert workflows and done.returncode == 0, done.stdout + done.stderr
