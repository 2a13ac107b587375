"""Real processes that start quickly, since they are forked with the package already imported."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import tiny
import torch

from nibbletune import cli
from nibbletune import processes as team
from nibbletune.quant.model import packed_layers
from nibbletune.training import sharding

# Windows cannot fork, and macOS's libraries may crash in a forked process.
_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_KILL = 9  # Windows has no such signal, and ends the process with that status
_CONTEXT.set_forkserver_preload(
    [
        "nibbletune.jobs.train.job",
        "nibbletune.cli",
        "torch.distributed.fsdp",
        "transformers.models.llama.modeling_llama",
    ]
)
_FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.link")


def run(arguments, log, **trouble):
    """Runs a command to its end, and returns its status. Its output goes to the file `log`."""
    return _statuses([(_main, ([str(a) for a in arguments], log), trouble)])[0]


def run_team(arguments, log, size=2, **trouble):
    """The same, as a launcher would. Logs end in the rank, and the trouble is the first's."""
    calls = [(_main, (arguments, f"{log}{r}"), {} if r else trouble) for r in range(size)]
    return _team_statuses(calls)


def call_in_team(function, *args):
    return _team_statuses([(function, args, {})] * 2)


def write_held_share(model, folder):
    """Of the packed layers' bytes, in this process after a sharded pass."""

    def held():
        parts = [p for layer in packed_layers(model).values() for p in layer.parameters()]
        return sum(getattr(p, "_local_tensor", p).untyped_storage().nbytes() for p in parts)

    model = tiny.adapt(tiny.load(model, quant="nf4"))
    with team.joined(model.device, shard=True) as members:
        whole = held()
        sharding.shard(model, model.device)
        model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
        (folder / str(members.rank)).write_text(str(held() / whole))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _team_statuses(calls):
    shared = {"WORLD_SIZE": len(calls), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return _statuses([(_member, (shared | {"RANK": r}, *call), {}) for r, call in enumerate(calls)])


def _member(variables, function, args, kwargs):
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    function(*args, **kwargs)


def _statuses(calls):
    """None for a process that hangs."""
    started = [_CONTEXT.Process(target=f, args=args, kwargs=kwargs) for f, args, kwargs in calls]
    for process in started:
        process.start()
    for process in started:
        process.join(120)
    statuses = [process.exitcode for process in started]
    for process in started:
        process.kill()
    return [-_KILL if status == _KILL else status for status in statuses]


def _main(
    arguments,
    log,
    *,
    events=_FILE_EVENTS,
    name="",
    at=None,
    delay=0,
    send=_KILL,
    file_limit=None,
):
    """The process gets the signal `delay` seconds after its `at`-th use of a file in --out."""
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if file_limit:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    out, seen = arguments[arguments.index("--out") + 1], 0

    def watch(event, details):
        nonlocal seen
        if event in events and str(details[0]).startswith(str(Path(out, name))):
            seen += 1
            if seen == at and delay:
                threading.Timer(delay, os.kill, (os.getpid(), send)).start()
            elif seen == at:
                os.kill(os.getpid(), send)

    sys.addaudithook(watch)
    try:
        cli.main(arguments)
    finally:
        print(f"file events: {seen}", flush=True)
