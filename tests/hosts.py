"""Two hosts on one machine: network namespaces with a cable between them, and no shared folder.

Each host's name resolves to loopback, as on Debian and Ubuntu.
"""

import ctypes
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import processes  # noqa: F401  (it has the fork server import the package)
import pytest
import torch

from nibbletune import cli
from nibbletune.team import folders, watch
from nibbletune.training.loop import Loop

PORT = 29500
PATIENCE = 240  # seconds, for a busy machine
_CONTEXT = multiprocessing.get_context("forkserver")
_NEW_NET, _NEW_MOUNTS, _NEW_NAME = 0x40000000, 0x20000, 0x4000000


@dataclass
class Host:
    name: str
    address: str
    namespace: str
    disk: Path  # as the test sees it
    view: Path  # where the host sees it: the same place for both
    runs: list = field(default_factory=list)

    def start(self, function, *args, **variables):
        log = self.disk / f"log{len(self.runs)}"
        place = (self.name, self.namespace, self.disk, self.view, log)
        process = _CONTEXT.Process(target=_enter, args=(place, variables, function, args))
        process.start()
        self.runs.append(run := Run(process, log))
        return run

    def pids(self):
        return list(map(int, _run("ip", "netns", "pids", self.namespace).split()))

    def kill(self):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def set_link(self, state):
        _run("ip", "-n", self.namespace, "link", "set", "cable", state)


@dataclass
class Run:
    process: multiprocessing.Process
    log: Path

    def status(self):
        """None if it hangs."""
        self.process.join(PATIENCE)
        return self.process.exitcode

    def output(self):
        return self.log.read_text()


@contextmanager
def pair(folder):
    if sys.platform != "linux" or not all(map(shutil.which, ("ip", "mount"))):
        pytest.skip("needs Linux with iproute2")
    (view := folder / "view").mkdir()
    hosts, tag = [], secrets.token_hex(4)
    with ExitStack() as stack:
        try:
            for number, name in enumerate(("alpha", "beta"), start=1):
                (disk := folder / "disks" / name).mkdir(parents=True)
                (disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
                host = Host(name, f"10.0.0.{number}", f"nibbletune-{tag}-{name}", disk, view)
                _run("ip", "netns", "add", host.namespace)
                stack.callback(_run, "ip", "netns", "delete", host.namespace)
                stack.callback(host.kill)
                hosts.append(host)
            far_end = ("peer", "name", "cable", "netns", hosts[1].namespace)
            _run("ip", "-n", hosts[0].namespace, "link", "add", "cable", "type", "veth", *far_end)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for host in hosts:
            _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "cable")
            _run("ip", "-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
        yield hosts


def wait_for(path):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.05)


def execute(words):
    os.execv(words[0], words)


def command(arguments, trouble=None):
    """`trouble` is called as the fourth step begins."""
    torch.set_num_threads(1)
    folders._BYTES_AT_ONCE = 10_000  # so that a tiny file also travels in pieces
    usual = Loop._prepared

    def prepared(loop, *args):
        if trouble and loop.progress.step == 3:
            Path("troubled").touch()
            trouble()
        return usual(loop, *args)

    Loop._prepared = prepared
    cli.main(arguments)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    """Its system still answers, so no connection breaks."""
    os.kill(os.getpid(), signal.SIGSTOP)


def unplug():
    _run("ip", "link", "set", "cable", "down")


def hold_the_interpreter(seconds):
    """As a long native call does: no other thread of the process runs."""
    ctypes.PyDLL(None).sleep(seconds)


def work_for_an_hour():
    time.sleep(3600)


def be_stuck():
    """As in a wait for a card, which no signal ends."""
    watch._SECONDS_TO_STOP = 0
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    work_for_an_hour()


def _enter(place, variables, function, args):
    name, namespace, disk, view, log = place
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/run/netns", namespace).open() as file:
        if libc.setns(file.fileno(), _NEW_NET) or libc.unshare(_NEW_MOUNTS | _NEW_NAME):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace}")
    _run("mount", "--make-rprivate", "/")
    _run("mount", "--bind", disk / "hosts", "/etc/hosts")
    _run("mount", "--bind", disk, view)
    _run("mount", "-t", "tmpfs", "none", disk.parent)
    socket.sethostname(name)
    os.chdir(view)
    own = {"NIBBLETUNE_CACHE": view / "cache", "HF_HOME": view / "hub", "OMP_NUM_THREADS": 1}
    os.environ.update({key: str(value) for key, value in (own | variables).items()})
    function(*args)


def _run(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout
