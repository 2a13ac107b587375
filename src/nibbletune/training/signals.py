"""Ctrl-C and SIGTERM, let through only where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# SIGHUP is a terminal or a connection closing, and SIGBREAK is Windows' Ctrl-Break.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


class StopSignals:
    def __init__(self) -> None:
        self._received: int | None = None
        self._at_once = False

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that changes nothing, and may take longer than a scheduler waits."""
        self._at_once = True
        try:
            self.raise_if_received()
            yield
        finally:
            self._at_once = False

    def raise_if_received(self) -> None:
        if self._received:
            self._at_once = False  # so that a second one does not break into the save
            if self._received == signal.SIGINT:
                raise KeyboardInterrupt
            raise SystemExit(128 + self._received)

    def receive(self, number: int, frame: object) -> None:
        self._received = self._received or number
        if self._at_once:
            self.raise_if_received()


@contextmanager
def held_back() -> Iterator[StopSignals]:
    """A signal that is still waiting at the end takes effect then."""
    signals = StopSignals()
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in filter(None, (getattr(signal, name, None) for name in _STOP_SIGNALS)):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                    handlers.callback(signal.signal, number, signal.signal(number, signals.receive))
        yield signals
    signals.raise_if_received()
