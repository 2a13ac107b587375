"""Several real processes over gloo, with the base whole in each or sharded."""

import json
import shutil
import signal
import subprocess
import sys

import processes
import pytest
import tiny
from safetensors.torch import load_file

import nibbletune as nt
from nibbletune.data.examples import Example
from nibbletune.formats import checkpoints
from nibbletune.tasks.packing import deal
from nibbletune.team import folders, watch

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")

# Nine rows in fours, so that in each epoch's last step one process has nothing.
SETTINGS = {"batch_size": 4, "max_steps": 6, "lr": 0.01, "save_every": 2, "eval_split": 1}
SETTINGS |= {"device": "cpu", "dtype": "float32"}
either_way = pytest.mark.parametrize("way", [[], ["--shard"]], ids=["whole", "sharded"])


@pytest.fixture
def command(llama, data, tmp_path):
    def command(**changes):
        settings = {"model": llama, "data": data, "out": tmp_path / "team"} | SETTINGS | changes
        flags = [(f"--{name.replace('_', '-')}", value) for name, value in settings.items()]
        return ["train", *(str(part) for flag in flags for part in flag), "--json"]

    return command


def assert_same_adapter(found, expected):
    found, expected = (load_file(f"{run}/adapter_model.safetensors") for run in (found, expected))
    assert found.keys() == expected.keys()
    assert max(tiny.error(found[key], expected[key]) for key in expected) < 1e-3


@either_way
@pytest.mark.parametrize(
    "changes",
    tiny.some_of([{}, {"method": "oft", "quant": "none"}, {"method": "dora", "init": "loftq"}], 3),
    ids=str,
)
def test_two_processes_train_what_one_does(train, command, tmp_path, way, changes):
    alone = train(**SETTINGS | changes)
    assert processes.run_team([*command(**changes), *way], tmp_path / "log") == [0, 0]
    assert_same_adapter(tmp_path / "team", alone.out)
    assert (
        tiny.error(*(tiny.logits(tiny.load(run)) for run in (tmp_path / "team", alone.out))) < 1e-3
    )

    first, second = ((tmp_path / f"log{rank}").read_text().splitlines() for rank in (0, 1))
    (result,) = (json.loads(line) for line in first if line.startswith("{"))
    assert result["tokens"] == alone.tokens
    losses = [result["train_loss"], result["eval_loss"]]
    assert losses == pytest.approx([alone.train_loss, alone.eval_loss], rel=1e-4)
    assert second[-1] == "file events: 0"


@either_way
@pytest.mark.parametrize("survivors", tiny.some_of([1, 3], 2))
def test_a_kill_ends_the_job_and_it_resumes_on_another_number(
    train, command, tmp_path, way, survivors
):
    at_third_step = {"name": "metrics.jsonl", "at": 4}
    statuses = processes.run_team([*command(), *way], tmp_path / "log", **at_third_step)
    assert statuses == [-signal.SIGKILL, 1]
    assert "Another process of this run has stopped" in (tmp_path / "log1").read_text()
    assert checkpoints.stored_in(tmp_path / "team")[0].step == 2

    again = [*command(), "--resume", *way * (survivors > 1)]
    assert processes.run_team(again, tmp_path / "log", size=survivors) == [0] * survivors
    assert "Resuming from" in (tmp_path / "log0").read_text()
    assert "Sending" not in (tmp_path / "log0").read_text()  # they share the folder
    assert_same_adapter(tmp_path / "team", train(**SETTINGS).out)
    assert not list((tmp_path / "team").rglob(".*"))


def test_a_process_without_the_checkpoint_is_sent_it(train, command, llama, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(llama, tmp_path / name)
    train("team", model=tmp_path / "first", **SETTINGS)
    unbroken = (tmp_path / "team").rename(tmp_path / "unbroken")
    checkpoint = "checkpoints/step-000004"
    shutil.copytree(unbroken / checkpoint, tmp_path / "team" / checkpoint)
    commands = [
        [*command(model=tmp_path / "first"), "--resume"],
        [*command(model=tmp_path / "second", out=tmp_path / "far/team"), "--resume"],
    ]
    calls = [(processes._main, (each, tmp_path / f"log{r}"), {}) for r, each in enumerate(commands)]
    assert processes._team_statuses(calls) == [0, 0]
    assert f"Sending {tmp_path / 'team' / checkpoint}" in (tmp_path / "log0").read_text()
    assert_same_adapter(tmp_path / "team", unbroken)
    assert not (tmp_path / "far").exists()


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "C:x", "a\\..\\..\\x", "", "."])
def test_a_name_from_another_machine_stays_inside_its_folder(tmp_path, name):
    assert folders.within(tmp_path, "base/config.json") == tmp_path / "base" / "config.json"
    with pytest.raises(nt.NibbletuneError, match="outside"):
        folders.within(tmp_path, name)


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_a_bad_limit_on_silence_is_refused(train, monkeypatch, seconds):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv(watch.LIMIT_VARIABLE, seconds)
    with pytest.raises(nt.NibbletuneError, match="must be a number of seconds"):
        train(device="cpu")


def test_each_process_holds_half_of_the_packed_bytes(tmp_path):
    model = tiny.save_model(tmp_path / "model", hidden_size=256, intermediate_size=512)
    assert processes.call_in_team(processes.write_held_share, model, tmp_path) == [0, 0]
    assert all(0.49 < float((tmp_path / str(rank)).read_text()) < 0.55 for rank in (0, 1))


@pytest.mark.exhaustive
def test_torchrun_starts_it(train, command, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(processes.free_port())]
    done = subprocess.run([*launcher, "-m", "nibbletune", *command()], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["steps"] == 6
    assert_same_adapter(tmp_path / "team", train(**SETTINGS).out)


def test_processes_get_about_as_many_tokens_each():
    examples = [Example.of([5] * length, [True] * length) for length in (90, 80, 40, 30, 12, 8, 2)]
    assert sorted(sum(map(len, share)) for share in deal(examples, 2)) == [130, 132]


def test_sharding_alone_and_other_engines_are_refused(train, monkeypatch):
    with pytest.raises(nt.NibbletuneError, match="--shard needs several processes"):
        train(shard=True)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(nt.NibbletuneError, match="pass --shard"):
        train()
