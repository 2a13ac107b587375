"""A run's checkpoints/ folder. Each checkpoint is a run itself, with the optimizer's state."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nibbletune.errors import log
from nibbletune.formats import atomic, run

OPTIMIZER_FILE = "optimizer.safetensors"
OBJECTIVE_FILE = "objective.json"
NEXT_METRICS_FILE = "step-metrics.jsonl"  # of a run that is to replace another
_CHECKSUMS_FILE = "checksums.json"
_NAME = re.compile(r"step-(?P<step>\d{6,})(?:-attempt-(?P<attempt>\d+))?")


@dataclass(frozen=True, order=True)
class Checkpoint:
    attempt: int  # a run that replaces another keeps its checkpoints apart until it is whole
    step: int
    folder: Path

    @classmethod
    def at(cls, run_folder: Path, attempt: int, step: int) -> "Checkpoint":
        name = f"step-{step:06}" + f"-attempt-{attempt}" * (attempt > 1)
        return cls(attempt, step, run_folder / run.CHECKPOINTS_FOLDER / name)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with atomic.new_folder(self.folder) as stage:
            yield stage
            # base/ is large and is checked against the record's hash when it is loaded.
            sums = {
                path.name: _checksum(path) for path in sorted(stage.iterdir()) if path.is_file()
            }
            (stage / _CHECKSUMS_FILE).write_text(json.dumps(sums, indent=2) + "\n")

    def is_whole(self, only: str | None = None) -> bool:
        """No kill leaves a damaged one, but a copy that was cut short does."""
        return _has_its_checksums(self.folder, only)

    def remove(self) -> None:
        try:
            atomic.remove_folder(self.folder)
        except PermissionError:  # as on Windows, while a program has one of its files open
            log.warning(f"{self.folder} is in use or is read-only, so it is not removed.")


def stored_in(run_folder: Path) -> list[Checkpoint]:
    """The newest first."""
    found = [
        Checkpoint(int(name["attempt"] or 1), int(name["step"]), path)
        for path in (run_folder / run.CHECKPOINTS_FOLDER).glob("step-*")
        if (name := _NAME.fullmatch(path.name)) and path.is_dir()
    ]
    return sorted(found, reverse=True)


def remove_attempts(run_folder: Path, *, before: float = math.inf) -> None:
    """Once a later result has replaced theirs."""
    folder = run_folder / run.CHECKPOINTS_FOLDER
    atomic.sweep(folder)
    for checkpoint in stored_in(run_folder):
        if checkpoint.attempt < before:
            checkpoint.remove()
    with suppress(OSError):
        (folder / NEXT_METRICS_FILE).unlink(missing_ok=True)
        folder.rmdir()


def is_damaged(file: Path) -> bool:
    """As far as a checkpoint's checksums tell. Other folders have none."""
    listed = (file.parent / _CHECKSUMS_FILE).exists()
    return listed and not _has_its_checksums(file.parent, file.name)


def _has_its_checksums(folder: Path, only: str | None) -> bool:
    try:
        sums = json.loads((folder / _CHECKSUMS_FILE).read_bytes())
        return all(
            _checksum(folder / name) == value
            for name, value in sums.items()
            if only in (None, name)
        )
    except (OSError, ValueError, AttributeError):
        return False


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
