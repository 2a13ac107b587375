"""What Windows does differently, simulated on any system."""

import _thread
import errno
import io
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import nibbletune as nt
from nibbletune.cli import windows
from nibbletune.formats import atomic, cache, checkpoints
from nibbletune.jobs import doctor
from nibbletune.server.worker import Worker
from nibbletune.training import signals


def paging_file_too_small():
    error = OSError(errno.EINVAL, "The paging file is too small for this operation to complete")
    error.winerror = 1455
    return error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("bad allocation"),
        paging_file_too_small(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("Invalid buffer size: 20.00 GiB"),  # Metal's
    ],
    ids=str,
)
def test_each_systems_way_to_run_out_of_memory_is_one_line(call, monkeypatch, error):
    def fail(*flags):
        raise error

    monkeypatch.setattr(doctor, "doctor", fail)
    status, _, stderr = call("doctor")
    assert (status, stderr.partition(".")[0]) == (1, "error: Out of memory")


def test_pipes_are_utf8_and_only_a_home_folder_is_expanded(monkeypatch):
    text, written = "naïve 日本語", io.BytesIO()
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "cp1252"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "cp1252"))
    monkeypatch.setattr(sys, "stderr", None)  # as under pythonw
    monkeypatch.setattr(sys, "argv", ["nibbletune", "~/run", "*", "~ $$5"])
    windows.prepare()
    assert sys.stdin.read() == text
    print(text, end="", flush=True)
    assert written.getvalue() == text.encode()
    assert (Path(sys.argv[1]), sys.argv[2:]) == (Path.home() / "run", ["*", "~ $$5"])


@pytest.fixture
def held(monkeypatch):
    """For each name, how many more times Windows refuses to rename or remove it."""
    refusals = {}

    def refusing(usual):
        def method(path, *arguments, **options):
            if refusals.get(path.name, 0) and path.exists():
                refusals[path.name] -= 1
                raise PermissionError(errno.EACCES, "Access is denied", str(path))
            return usual(path, *arguments, **options)

        return method

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    monkeypatch.setattr(atomic, "_SECONDS_FOR_A_RENAME", 0.3)
    return refusals


def write(folder, text):
    with atomic.claimed(folder), atomic.replacing_files(folder) as stage:
        (stage / "weights").write_bytes(text)


def test_a_virus_scanner_only_delays_a_result(held, tmp_path):
    held |= {"files": 2, "weights": 2}
    write(tmp_path, b"new")
    assert (tmp_path / "weights").read_bytes() == b"new"
    assert not any(held.values())


def test_a_result_that_is_open_elsewhere_is_named_and_replaced_once_it_is_closed(held, tmp_path):
    write(tmp_path, b"old")
    held["weights"] = 10**6
    with pytest.raises(PermissionError, match="weights is open in another program"):
        write(tmp_path, b"new")
    assert (tmp_path / "weights").read_bytes() == b"old"
    held.clear()
    atomic.complete_interrupted_write(tmp_path)
    assert (tmp_path / "weights").read_bytes() == b"new"


def test_an_old_checkpoint_that_is_open_does_not_stop_the_run(held, llama, data, tmp_path, caplog):
    held["step-000001"] = 10**6
    settings = {"max_steps": 3, "save_every": 1, "keep_checkpoints": 1, "samples": 0}
    nt.train(nt.TrainConfig(model=llama, data=data, out=tmp_path, device="cpu", **settings))
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert "step-000001 is in use" in caplog.text
    assert [each.step for each in checkpoints.stored_in(tmp_path)][-1] == 1


def test_a_result_is_not_made_in_a_folder_that_is_only_its_owners(tmp_path, monkeypatch):
    """Windows hands such a folder's permissions down to all that is made in it."""
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), mkdir(path, mode)))
    write(tmp_path, b"new")
    assert set(modes) == {0o777}


def test_the_cache_passes_over_a_model_that_is_mapped(held, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLETUNE_CACHE", str(tmp_path))
    monkeypatch.setenv("NIBBLETUNE_CACHE_SIZE", "2500B")
    monkeypatch.setattr(cache, "_LEFT_FREE", 0)

    def store(digit):
        draft = cache.Draft(digit * 32, 1000)
        draft.add([bytes(1000)])
        draft.finish({})

    def stored():
        return sorted(entry.path.name[0] for entry in cache.entries())

    for digit in "ab":
        store(digit)
    os.utime(oldest := tmp_path / f"{'a' * 32}.packed", (1e9, 1e9))
    held[oldest.name] = 10**6
    store("c")
    assert stored() == ["a", "c"]
    with pytest.raises(nt.NibbletuneError, match=r"a\.packed cannot be removed"):
        cache.clear()
    assert stored() == ["a"]


def test_ctrl_break_waits_until_the_run_can_be_saved(monkeypatch):
    number = getattr(signal, "SIGBREAK", None) or signal.SIGWINCH  # which ends no process
    monkeypatch.setattr(signal, "SIGBREAK", number, raising=False)
    reached = []
    with pytest.raises(SystemExit) as stop, signals.held_back():
        signal.raise_signal(number)
        reached.append("the end of the step")
    assert (stop.value.code, len(reached)) == (128 + number, 1)


def test_an_idle_server_notices_ctrl_c_that_does_not_end_its_wait():
    worker, start = Worker(), time.monotonic()
    threading.Timer(0.1, _thread.interrupt_main).start()  # only sets a flag, as Windows does
    (giving_up := threading.Timer(10, worker.stop)).start()
    with pytest.raises(KeyboardInterrupt):
        worker.run([])
    giving_up.cancel()
    assert time.monotonic() - start < 10
