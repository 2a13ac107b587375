"""Bringing a launcher's processes together for one run."""

import atexit
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from nibbletune import devices
from nibbletune.errors import NibbletuneError, muted
from nibbletune.progress import silenced
from nibbletune.team.exchanges import ONE_PROCESS, Processes
from nibbletune.team.launcher import launched_rank, launched_size
from nibbletune.team.links import Meeting, meet
from nibbletune.team.network import Connections, listening_at
from nibbletune.team.watch import LIMIT_VARIABLE, Watch, silence_limit

_OTHER_ENGINES = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_DEEPSPEED": "DeepSpeed"}
_LIMITS_TO_START = 5  # a process has no heartbeat until it has imported torch
# The watch finds the dead, so an exchange can wait for one that is downloading or loading.
_LONGEST_WAIT = timedelta(days=1)


@contextmanager
def joined(device: torch.device, *, shard: bool) -> Iterator[Processes]:
    for variable, engine in _OTHER_ENGINES.items():
        if os.environ.get(variable, "").lower() == "true":
            raise NibbletuneError(f"Leave {engine} out of accelerate's settings, and pass --shard.")
    if launched_size() == 1:
        if shard:
            raise NibbletuneError(
                "--shard needs several processes: torchrun --nproc-per-node 2 -m nibbletune train"
            )
        yield ONE_PROCESS
        return
    limit, rank, size = silence_limit(), launched_rank(), launched_size()
    if distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
    store, meeting = _meet(rank, size, _LIMITS_TO_START * limit)
    watch = Watch(rank, meeting.links, limit)
    with ExitStack() as stack, watch.kept():
        with listening_at(meeting.address):
            if not distributed.is_initialized():
                _start_backend(device, distributed.PrefixStore(meeting.name, store), rank, size)
            group = weakref.ref(distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT))
        processes = Processes(rank, size, shard, group, stack)
        links = {link.socket.fileno() for link in meeting.links.values()}
        watch.cut = Connections(processes, spared=links).cut
        if not processes.is_main:
            stack.enter_context(silenced())
            stack.enter_context(muted())
        yield processes
    # This waits for its threads. One that still held a tensor would abort Python's exit.
    distributed.destroy_process_group(group())


def _meet(rank: int, size: int, seconds: float) -> tuple[Any, Meeting]:
    deadline = time.monotonic() + seconds
    try:
        store = _store(rank, timedelta(seconds=seconds))
        return store, meet(store, rank, size, deadline)
    except TimeoutError as absent:
        fault = f"After {seconds:g} s, {absent} of this run has not joined it."
    except RuntimeError as error:
        place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        fault = f"The processes could not meet at {place} ({str(error).splitlines()[0]})."
    raise NibbletuneError(
        f"{fault} See each machine's output. If none has failed, give torchrun a --master-addr "
        "that all can reach, and let them reach each other on every port. If one is slow to "
        f"start, raise {LIMIT_VARIABLE}."
    )


def _store(rank: int, timeout: timedelta) -> Any:
    if distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    unset = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if unset:
        raise NibbletuneError(f"WORLD_SIZE is set and {unset[0]} is not. Start with torchrun.")
    is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return distributed.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=rank == 0 and not is_launchers,
        timeout=timeout,
        wait_for_workers=False,  # the meeting does, and can say who is missing
        multi_tenant=True,
        use_libuv=os.environ.get("USE_LIBUV", "0" if os.name == "nt" else "1") == "1",
    )


def _start_backend(device: torch.device, store: Any, rank: int, size: int) -> None:
    native = distributed.Backend.default_device_backend_map[device.type]
    backend = native if device == devices.CPU else f"cpu:gloo,{device.type}:{native}"
    store.set_timeout(_LONGEST_WAIT)  # cards find each other through it at their first exchange
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_LONGEST_WAIT
    )
    atexit.register(_leave)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
