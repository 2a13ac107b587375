"""One run on two hosts that share a network and nothing else (tests/hosts.py)."""

import shlex
import shutil
import sys
import time
from functools import partial

import hosts
import pytest
import tiny
from safetensors.torch import load_file

from nibbletune.formats import checkpoints
from nibbletune.team import watch

pytestmark = pytest.mark.exhaustive

SETTINGS = {"batch_size": 4, "max_steps": 6, "lr": 0.01, "save_every": 2, "eval_split": 1}
SETTINGS |= {"device": "cpu", "dtype": "float32", "samples": 0}
LIMIT = 5
SLACK = 30  # for saving and exiting on a busy machine
# Holds the main process after its third step, until the test has done its harm.
GATE = """
import os, sys, time
opened = []
def hold(event, details):
    if event == "open" and str(details[0]).endswith("out/metrics.jsonl"):
        opened.append(event)
        if len(opened) == 4:
            open("troubled", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
sys.addaudithook(hold)
"""


@pytest.fixture
def pair(llama, data, tmp_path):
    """Each has the model and the data at a path of its own."""
    with hosts.pair(tmp_path) as both:
        for host in both:
            shutil.copytree(llama, host.disk / f"{host.name}-model")
            shutil.copy(data, host.disk / f"{host.name}.jsonl")
        yield both


def arguments(host, *more, **changes):
    own = {"model": f"{host.name}-model", "data": f"{host.name}.jsonl", "out": "out"}
    settings = (own | SETTINGS | changes).items()
    flags = [word for key, value in settings for word in (f"--{key.replace('_', '-')}", str(value))]
    return ["train", *flags, *more]


def start(pair, *more, troubles=None, each=1, variables=None, **changes):
    """With the variables that torchrun sets, but forked, which is quicker. Troubles go by rank."""
    shared = {"MASTER_ADDR": pair[0].address, "MASTER_PORT": hosts.PORT, "WORLD_SIZE": 2 * each}
    shared |= {"LOCAL_WORLD_SIZE": each, watch.LIMIT_VARIABLE: LIMIT} | (variables or {})
    return [
        host.start(
            hosts.command,
            arguments(host, *more, **changes),
            (troubles or {}).get(rank),
            **shared | {"RANK": rank, "LOCAL_RANK": rank % each},
        )
        for rank, host in enumerate(host for host in pair for _ in range(each))
    ]


def assert_succeed(runs):
    assert [run.status() for run in runs] == [0] * len(runs), [run.output() for run in runs]


def assert_stops_in_time(run, troubled, message):
    assert run.status() == 1, run.output()
    seconds = time.time() - (troubled.disk / "troubled").stat().st_mtime
    print(f"stopped after {seconds:.1f} s")
    assert seconds < LIMIT + SLACK
    assert f"error: Another process of this run has stopped: {message}" in run.output()


def assert_same_adapter(found, expected):
    found, expected = (load_file(f"{run}/adapter_model.safetensors") for run in (found, expected))
    assert found.keys() == expected.keys()
    error = max(tiny.error(found[key], expected[key]) for key in expected)
    print(f"the adapters differ by {error:.1e}")
    assert error < 1e-3


def saved_step(host):
    return checkpoints.stored_in(host.disk / "out")[0].step


def resume(pair, *more, **changes):
    for host in pair:
        host.kill()
        host.set_link("up")
    assert_succeed(runs := start(pair, *more, "--resume", **changes))
    assert "Sending" in runs[0].output()
    assert "Resuming from" in runs[0].output()
    assert not (pair[1].disk / "out").exists()


def test_torchrun_survives_a_dead_host_by_the_command_that_it_prints(pair, train):
    alpha, beta = pair
    (alpha.disk / "gate").mkdir()
    (alpha.disk / "gate/sitecustomize.py").write_text(GATE)

    def torchrun(node, *more):
        words = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--node-rank"]
        words += [str(node), "--master-addr", alpha.address, "-m", "nibbletune"]
        return [*words, *arguments(pair[node], *more)]

    first = alpha.start(hosts.execute, torchrun(0), PYTHONPATH="gate")
    beta.start(hosts.execute, torchrun(1))
    hosts.wait_for(alpha.disk / "troubled")
    beta.kill()
    (alpha.disk / "go").touch()
    assert_stops_in_time(first, alpha, "process 1 on beta is gone.")
    assert saved_step(alpha) == 3

    printed = shlex.split(first.output().partition("To continue:\n")[2].splitlines()[0])
    again = [
        alpha.start(hosts.execute, printed),
        beta.start(hosts.execute, torchrun(1, "--resume")),
    ]
    assert_succeed(again)
    assert "in 2 processes" in again[0].output()
    assert "Resuming from" in again[0].output()
    assert_same_adapter(alpha.disk / "out", train(**SETTINGS).out)


def test_a_slow_host_is_waited_for_and_a_broken_run_ends_with_the_same_bytes(pair, train):
    alpha, beta = pair
    assert_succeed(start(pair, troubles={1: partial(hosts.hold_the_interpreter, 2 * LIMIT)}))
    assert (beta.disk / "troubled").exists()
    assert_same_adapter(alpha.disk / "out", train(**SETTINGS).out)
    unbroken = (alpha.disk / "out").rename(alpha.disk / "unbroken")

    main, other = start(pair, troubles={1: hosts.unplug})
    assert_stops_in_time(main, beta, f"process 1 on beta has been silent for {LIMIT} s")
    assert_stops_in_time(other, beta, f"process 0 on alpha has been silent for {LIMIT} s")
    assert saved_step(alpha) == 3
    resume(pair)
    name = "adapter_model.safetensors"
    assert (alpha.disk / "out" / name).read_bytes() == (unbroken / name).read_bytes()


def test_a_sharded_run_with_its_own_base_is_saved_from_the_middle_of_a_pass(pair, train):
    alpha, beta = pair
    main, _ = start(pair, "--shard", init="loftq", troubles={1: hosts.freeze})
    assert_stops_in_time(main, beta, "process 1 on beta has been silent")
    assert saved_step(alpha) == 3
    resume(pair, "--shard", init="loftq")
    assert_same_adapter(alpha.disk / "out", train(**SETTINGS, init="loftq").out)


@pytest.mark.parametrize(
    ("trouble", "message"), [(hosts.die, "is gone"), (hosts.freeze, "has been silent")]
)
def test_the_loss_of_the_main_host_costs_the_steps_since_its_checkpoint(
    pair, train, trouble, message
):
    _, other = start(pair, troubles={0: trouble})
    assert_stops_in_time(other, pair[0], f"process 0 on alpha {message}")
    assert saved_step(pair[0]) == 2
    resume(pair)
    assert_same_adapter(pair[0].disk / "out", train(**SETTINGS).out)


def test_two_processes_on_each_host_all_hear_of_a_death_and_share_one_copy(pair, train):
    runs = start(pair, each=2, troubles={3: hosts.die})
    for run in runs[:3]:
        assert_stops_in_time(run, pair[1], "process 3 on beta is gone")
    assert saved_step(pair[0]) == 3
    resume(pair, each=2)
    assert_same_adapter(pair[0].disk / "out", train(**SETTINGS).out)


@pytest.mark.parametrize(("work", "step"), [(hosts.work_for_an_hour, 3), (hosts.be_stuck, 2)])
def test_a_host_stops_in_the_middle_of_long_work(pair, work, step):
    main, _ = start(pair, troubles={0: work})
    hosts.wait_for(pair[0].disk / "troubled")
    pair[1].kill()
    assert_stops_in_time(main, pair[0], "process 1 on beta is gone")
    assert saved_step(pair[0]) == step


def test_a_host_that_never_joins_is_named(pair):
    shared = {"MASTER_ADDR": pair[0].address, "MASTER_PORT": hosts.PORT, "WORLD_SIZE": 2}
    shared |= {watch.LIMIT_VARIABLE: 1}
    main = pair[0].start(hosts.command, arguments(pair[0]), **shared, RANK=0)
    assert main.status() == 1
    assert "After 5 s, process 1 of this run has not joined it" in main.output()


def test_a_wrong_interface_is_an_error_that_names_the_right_one(pair):
    runs = start(pair, variables={"GLOO_SOCKET_IFNAME": "eth7"})
    assert [run.status() for run in runs] == [1, 1]
    assert all("set GLOO_SOCKET_IFNAME" in run.output() for run in runs)
    assert all("is cable." in run.output() for run in runs)


def test_hosts_that_differ_are_refused_with_the_reason_on_both(pair):
    def refusal(*more):
        runs = start(pair, *more)
        assert [run.status() for run in runs] == [1, 1]
        assert not checkpoints.stored_in(pair[0].disk / "out")
        return [run.output() for run in runs]

    beta = pair[1].disk
    tiny.build_model(seed=1).save_pretrained(beta / "beta-model")
    assert all("has other weights" in output for output in refusal())

    (beta / "out/checkpoints/step-000002").mkdir(parents=True)
    assert all("--node-rank 0" in output for output in refusal("--resume"))

    rows = (beta / "beta.jsonl").read_text()
    (beta / "beta.jsonl").write_text(rows.replace("yes", "no"))
    assert all("process 1 has another --data" in output for output in refusal())

    (beta / "beta-model/config.json").write_text("{")
    main, other = refusal()
    assert f"process 1 on beta failed with: {other.rpartition('error: ')[2].strip()}" in main
