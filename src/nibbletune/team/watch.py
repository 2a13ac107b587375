"""Noticing that another process has died or gone silent, and stopping this one.

Heartbeats tell a slow process from a dead one, which no limit on an exchange could.
"""

import atexit
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nibbletune.errors import NibbletuneError, without_control_codes
from nibbletune.team.exchanges import STOPPED, ProcessLost
from nibbletune.team.launcher import processes_on_this_machine
from nibbletune.team.links import Link, name_of

LIMIT_VARIABLE = "NIBBLETUNE_HEARTBEAT_TIMEOUT"
_DEFAULT_LIMIT, _LONGEST_LIMIT = 60, 86_400
_SECONDS_BETWEEN_BEATS = 0.2
_SECONDS_TO_HEAR = 3  # for news that is already on its way
_SECONDS_TO_STOP = 120  # in which to save, before the process is ended by force
_LONGEST_REASON = 1000
_HOW_TO_GO_ON = "To go on, run each machine's command again with --resume."


def silence_limit() -> float:
    """In seconds."""
    given = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    with suppress(ValueError):
        if 1 <= float(given) <= _LONGEST_LIMIT:
            return float(given)
    raise NibbletuneError(
        f"{LIMIT_VARIABLE} must be a number of seconds from 1 to {_LONGEST_LIMIT}, not '{given}'."
    )


class Watch:
    """The main process watches every other and passes the news on. They watch only it."""

    def __init__(self, rank: int, links: dict[int, Link], limit: float) -> None:
        self.cut: Callable[[], None] = lambda: None  # makes every exchange fail
        self._rank, self._links, self._limit = rank, links, limit
        self._needed = dict.fromkeys(links, 0.0)  # with the seconds for which each has been silent
        self._loss: str | None = None
        self._cut_at = self._interrupt_at = self._force_at = math.inf
        self._can_interrupt = self._has_interrupted = self._is_leaving = False
        self._ended = threading.Event()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """It ends well only once the main process has, which is when the result is written."""
        with self._stoppable(), self._running():
            try:
                yield
                self._part()
            except BaseException as error:
                self._is_leaving = True
                if loss := self._give_up(error):
                    raise ProcessLost(loss) from error
                raise

    def _part(self) -> None:
        if self._rank:
            self._tell(done=True)
        self._wait_for(lambda: bool(self._loss or not self._needed), math.inf)
        self._is_leaving = True
        if self._loss:
            raise ProcessLost(self._loss)
        self._tell(done=True)

    def _give_up(self, error: BaseException) -> str | None:
        """Returns the loss, if that is what caused the error."""
        # A sharded pass fails with torch's own error.
        broken = isinstance(error, ProcessLost | RuntimeError) and "memory" not in str(error)
        if broken:
            self._wait_for(lambda: bool(self._loss), _SECONDS_TO_HEAR)
        loss = self._loss
        if not loss:
            self._tell(loss=f"{STOPPED}: {name_of(self._rank)} {_reason(error)}", orderly=True)
        self.cut()
        if loss and 0 < self._rank < processes_on_this_machine():
            # Once one process ends, a launcher soon kills the rest, and the main one is saving.
            self._wait_for(lambda: not self._links[0].is_open, _SECONDS_TO_STOP)
        if loss:
            atexit.register(_bound_the_exit)
        stopped = self._has_interrupted and isinstance(error, SystemExit)
        return loss if broken or stopped else None

    def _tell(self, **news: object) -> None:
        for link in self._links.values():
            link.send(**news)

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        """By SIGTERM, since the training loop already lets that through only where it can save."""
        before = signal.getsignal(signal.SIGTERM)

        def stop(number: int, frame: object) -> None:
            if self._has_interrupted:
                if not self._is_leaving:
                    raise SystemExit(128 + number)
            elif callable(before):
                before(number, None)
            elif before != signal.SIG_IGN:
                raise SystemExit(128 + number)

        in_main_thread = threading.current_thread() is threading.main_thread()
        self._can_interrupt = in_main_thread and before is not None
        with ExitStack() as stack:
            if self._can_interrupt:
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="nibbletune-watch", daemon=True)
        links = self._links.values()
        with _pulse([link.socket.fileno() for link in links]):
            thread.start()
            try:
                yield
            finally:
                # Closing a socket with unread heartbeats resets it, and the last news is lost.
                for link in links:
                    with suppress(OSError):
                        link.socket.shutdown(socket.SHUT_WR)
                self._wait_for(lambda: not any(link.is_open for link in links), 1)
                self._ended.set()
                thread.join()
                for link in links:
                    link.socket.close()

    def _run(self) -> None:
        before = time.monotonic()
        while not self._ended.wait(_SECONDS_BETWEEN_BEATS):
            now = time.monotonic()
            self._tell()
            for rank, link in self._links.items():
                # Time in which this process was itself paused does not count against another.
                self._listen(rank, link, now, min(now - before, 5 * _SECONDS_BETWEEN_BEATS))
            before = now
            self._stop_if_due(now)

    def _listen(self, rank: int, link: Link, now: float, elapsed: float) -> None:
        while news := link.next_message():
            if "loss" in news:
                self._note(news["loss"], orderly=news["orderly"])
            else:
                self._needed.pop(rank, None)
        if rank not in self._needed:
            return
        self._needed[rank] = 0.0 if link.last_heard >= now else self._needed[rank] + elapsed
        if not link.is_open:
            self._note(f"{STOPPED}: {link.name} is gone. {_HOW_TO_GO_ON}")
        elif self._needed[rank] >= self._limit:
            link.is_open = False
            self._note(
                f"{STOPPED}: {link.name} has been silent for {self._limit:g} s, so its machine or "
                f"the network is down. {_HOW_TO_GO_ON} {LIMIT_VARIABLE} sets the seconds to wait."
            )

    def _note(self, loss: str, *, orderly: bool = False) -> None:
        """After an orderly stop this process is given time, as it may be near the same error."""
        if self._loss:
            return
        if not self._rank:
            self._tell(loss=loss, orderly=orderly)
        self._cut_at = time.monotonic() + self._limit * orderly
        self._interrupt_at = self._cut_at + 1  # unless an exchange fails first
        self._force_at = self._cut_at + max(_SECONDS_TO_STOP, 2 * self._limit)
        self._loss = loss

    def _stop_if_due(self, now: float) -> None:
        if self._is_leaving:
            return
        if now >= self._cut_at:
            self._cut_at = math.inf
            self.cut()
        if sys.platform != "win32" and now >= self._interrupt_at and self._can_interrupt:
            self._interrupt_at, self._has_interrupted = math.inf, True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        if now >= self._force_at:  # as when it waits for a card that waits for the lost one
            with suppress(OSError):
                os.write(2, without_control_codes(f"error: {self._loss}\n").encode())
            os._exit(1)


def _reason(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return f"was told to stop. {_HOW_TO_GO_ON}"
    return f"failed with: {(str(error) or type(error).__name__)[:_LONGEST_REASON]}"


def _bound_the_exit() -> None:
    """A card's library may wait for the lost process as it shuts down."""
    timer = threading.Timer(_SECONDS_TO_STOP, os._exit, [1])
    timer.daemon = True
    with suppress(RuntimeError):  # some releases of Python start no thread this late
        timer.start()


@contextmanager
def _pulse(sockets: list[int]) -> Iterator[None]:
    """Where it cannot start, the watch's own heartbeats must do."""
    program = [sys.executable, "-P", Path(__file__).with_name("pulse.py")]
    arguments = list(map(str, [*program, os.getpid(), _SECONDS_BETWEEN_BEATS, *sockets]))
    with ExitStack() as stack:
        if os.name == "posix":
            with suppress(OSError):
                unseen, pipe = subprocess.DEVNULL, subprocess.PIPE
                child = subprocess.Popen(
                    arguments, stdin=pipe, stdout=unseen, stderr=unseen, pass_fds=sockets
                )
                stack.callback(stack.enter_context(child).kill)
        yield
