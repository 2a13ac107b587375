"""The checkpoint that a run resumes from, on machines that do not share the main one's folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nibbletune.errors import NibbletuneError
from nibbletune.formats import atomic, run
from nibbletune.formats.checkpoints import Checkpoint
from nibbletune.models.sources import resolve
from nibbletune.processes import Processes
from nibbletune.progress import say
from nibbletune.settings import TrainConfig
from nibbletune.team.folders import copy_folder
from nibbletune.team.launcher import rank_on_this_machine
from nibbletune.training.commands import located

_RECEIVED = ".received-"


def at_hand(checkpoint: Path, config: TrainConfig, processes: Processes) -> Path:
    """Every process calls it, with where the main one's would be in its own --out."""
    base = resolve(config.model).original
    base.source = located(base.source or "")
    record = _record_in(checkpoint)
    described = record and record.model_dump_json()
    is_same = described == processes.from_main(described)
    usable = processes.is_main or (is_same and _opens(checkpoint, base))
    # One process receives it for all on its machine, since an own base is large.
    is_beside_main = processes.rank == rank_on_this_machine()
    receives = not usable and (rank_on_this_machine() == 0 or is_beside_main)
    for stale in config.out.glob(f"{_RECEIVED}*"):  # a killed process leaves its copy
        shutil.rmtree(stale, ignore_errors=True)
    receivers = [rank for rank, each in enumerate(processes.gathered(receives)) if each]
    if not receivers:
        return checkpoint

    say(f"Sending {checkpoint} to the machines that lack it.")
    folder = checkpoint
    if receives:
        scratch = _scratch(config.out / f"{_RECEIVED}{processes.rank}")
        folder = processes.until_parting.enter_context(scratch)
    with atomic.full_disk_explained(config.out):
        copy_folder(processes, folder, receivers)
        if receives:
            _point_at(base, folder)
    folders = processes.gathered(str(folder.resolve()))
    return folder if usable or receives else Path(folders[processes.rank - rank_on_this_machine()])


def _record_in(checkpoint: Path) -> run.RunRecord | None:
    with suppress(NibbletuneError, OSError):
        return run.read_record(checkpoint)
    return None


def _opens(checkpoint: Path, base: run.BaseRecord) -> bool:
    with suppress(NibbletuneError, OSError):
        is_on_base = resolve(checkpoint).original.source == base.source
        return is_on_base and Checkpoint(0, 0, checkpoint).is_whole()
    return False


def _point_at(base: run.BaseRecord, folder: Path) -> None:
    """The record names the main machine's path. Loading checks that this is the same model."""
    record = run.read_record(folder)
    if record and record.base.source != base.source:
        here = {"source": base.source, "revision": base.revision, "relative_source": None}
        record.base = record.base.model_copy(update=here)
        run.write_record(folder, record)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """In --out, since the system's temporary folder may be in memory."""
    created = [path for path in folder.parents if not path.exists()]
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for path in created:
                path.rmdir()
