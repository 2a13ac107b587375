"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from nibbletune.errors import without_control_codes

_SECONDS_BETWEEN_LINES = 10

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    console.print(without_control_codes(message), soft_wrap=True)


@contextmanager
def silenced() -> Iterator[None]:
    before, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = before


class Bar:
    def __init__(
        self, progress: Progress, title: str, total: int, done: int, *, logged: bool, kept: bool
    ) -> None:
        self._progress, self._title, self._total, self._logged = progress, title, total, logged
        self._task = progress.add_task(title, total=total, completed=done, status="")
        self._done, self._done_before, self._start = done, done, time.monotonic()
        self._last_line, self._kept = self._start, kept

    def advance(self, amount: int = 1, status: str = "", *, at_most: float | None = None) -> None:
        """`at_most` is for work that may end early: the seconds that it is allowed."""
        self._done += amount
        now = time.monotonic()
        pace = (now - self._start) / (self._done - self._done_before)
        seconds = pace * (self._total - self._done)
        if at_most is None:
            parts = [f"{self._done / self._total:.0%}", status, f"{_clock(seconds)} left"]
        else:
            parts = [status, f"at most {_clock(min(seconds, at_most))} left"]
        status = "  ".join(filter(None, parts))
        self._progress.update(self._task, completed=self._done, status=status)
        is_last = self._kept and self._done == self._total
        if self._logged and (is_last or now - self._last_line > _SECONDS_BETWEEN_LINES):
            say(f"{self._title} {status}")
            self._last_line = now


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


@contextmanager
def progress_bar(
    title: str, total: int, *, done: int = 0, shown: bool = True, kept: bool = True
) -> Iterator[Bar]:
    """Unless it is `kept`, it leaves no line behind."""
    columns = (TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[status]}"))
    with Progress(
        *columns,
        console=console,
        disable=not (shown and console.is_terminal),
        transient=not kept,
        redirect_stdout=False,
        refresh_per_second=2,
    ) as progress:
        yield Bar(progress, title, total, done, logged=shown and not console.is_terminal, kept=kept)
