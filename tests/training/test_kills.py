"""Real training processes, stopped by real signals."""

import json
import random
import shlex
import shutil
import signal
import sys

import processes
import pytest
import tiny

from nibbletune.formats import checkpoints

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")

ADAPTER = "adapter_model.safetensors"
# Three shuffled epochs with dropout, warm-up, scores, and checkpoints that push older ones out.
SETTINGS = shlex.split(
    "--max-steps 12 --batch-size 3 --lr 0.01 --warmup-steps 2 --dropout 0.2 --save-every 2 "
    "--eval-split 1 --eval-every 5 --device cpu"
)


@pytest.fixture(scope="module")
def command(llama, data):
    return ["train", "--model", llama, "--data", data, *SETTINGS, "--out"]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    """The run, and how many times it touched a file."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert processes.run([*command, folder / "run"], folder / "log") == 0
    return folder / "run", int((folder / "log").read_text().split()[-1])


def assert_same_run(found, expected):
    def metrics(folder):
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) | {"seconds": None, "peak_memory_mb": None} for line in lines]

    assert (found / ADAPTER).read_bytes() == (expected / ADAPTER).read_bytes()
    assert metrics(found) == metrics(expected)
    assert not list(found.rglob(".*"))


@pytest.mark.parametrize("moment", tiny.some_of(range(20), every=7))
def test_a_run_killed_at_any_moment_resumes_to_the_same_bytes(command, unbroken, tmp_path, moment):
    """Most uses of a file are in a save. A delay moves the kill into a write or a step."""
    expected, events = unbroken
    draw, out, log = random.Random(moment), tmp_path / "run", tmp_path / "log"
    at = 1 + int((moment + draw.random()) / 20 * events)
    delay = draw.uniform(0.001, 0.03) if moment % 2 and moment < 15 else 0
    assert processes.run([*command, out], log, at=at, delay=delay) == -signal.SIGKILL
    saved = checkpoints.stored_in(out)
    assert all(checkpoint.is_whole() for checkpoint in saved)

    assert processes.run([*command, out, "--resume"], log) == 0, log.read_text()
    if saved and "already finished" not in log.read_text():
        assert f"Resuming from {saved[0].folder}" in log.read_text()
    assert_same_run(out, expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_continues(command, unbroken, tmp_path, number):
    out, log = tmp_path / "my run", tmp_path / "log"
    rarely = ["--save-every", 99]
    at_second_step = {"name": "metrics.jsonl", "at": 3, "send": number}
    assert processes.run([*command, out, *rarely], log, **at_second_step) == 128 + number
    (saved,) = checkpoints.stored_in(out)
    assert saved.step == 2
    assert "Traceback" not in log.read_text()
    program, *arguments = shlex.split(log.read_text().partition("To continue:\n")[2].split("\n")[0])
    assert program == "nibbletune"
    assert processes.run(arguments, log) == 0
    assert_same_run(out, unbroken[0])


def test_a_kill_while_a_result_is_replaced_leaves_the_old_or_the_new(llama, data, run, tmp_path):
    command = ["train", "--model", llama, "--data", data, "--max-steps", 1, "--rank", 2]
    models = {16: tiny.logits(tiny.load(run))}
    assert processes.run([*command, "--out", tmp_path / "new"], tmp_path / "log") == 0
    models[2], ranks = tiny.logits(tiny.load(tmp_path / "new")), []
    for at in (1, 2, 5, 9, 10, 13, 15):
        out = shutil.copytree(run, tmp_path / str(at))
        arguments = [*command, "--out", out, "--overwrite"]
        status = processes.run(arguments, tmp_path / "log", events=["os.rename"], at=at)
        assert status == -signal.SIGKILL
        if (out / "adapter_config.json").exists():  # or else no other tool would load it
            assert tiny.contents(run).items() <= tiny.contents(out).items()
        model = tiny.load(out)
        ranks.append(model.peft_config["default"].r)
        assert tiny.error(tiny.logits(model), models[ranks[-1]]) == 0
    assert ranks == [16, 2, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("job", ["train", "merge"])
def test_a_full_disk_loses_nothing(llama, data, run, tmp_path, job):
    out, log = shutil.copytree(run, tmp_path / "out"), tmp_path / "log"
    inputs = [run] if job == "merge" else ["--model", llama, "--data", data, "--save-every", 1]
    assert processes.run([job, *inputs, "--out", out, "--overwrite"], log, file_limit=50_000) == 1
    assert "error: There is no space left" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert tiny.contents(out) == tiny.contents(run)


def test_a_run_goes_on_when_there_is_room_for_its_result_alone(command, unbroken, tmp_path):
    limit = (unbroken[0] / ADAPTER).stat().st_size
    assert processes.run([*command, tmp_path / "run"], tmp_path / "log", file_limit=limit) == 0
    assert "No checkpoint at step 2" in (tmp_path / "log").read_text()
    assert_same_run(tmp_path / "run", unbroken[0])
