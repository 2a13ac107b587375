"""Changing a folder so that a kill, a power cut or a full disk leaves the old files or the new."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from nibbletune.errors import NibbletuneError
from nibbletune.formats import file_names

_LOCK, _PARTIAL, _WHOLE = ".nibbletune-lock", ".partial-", ".nibbletune-whole"
# No tool loads a folder without one of these, so they leave first and arrive last.
_ENTRY_FILES = (file_names.ADAPTER_CONFIG, "config.json")
_SECONDS_FOR_A_SWAP = 10
# safetensors and tokenizers pass the system's error on as text only.
_NO_ROOM = re.compile("No space left|quota exceeded|File too large|not enough space", re.IGNORECASE)


@contextmanager
def claimed(folder: Path, *, wait: float = 0) -> Iterator[None]:
    """The only right to write in `folder`. The system takes it back from a process that dies."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK)
    try:
        with full_disk_explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=wait)
            except Timeout:
                raise NibbletuneError(
                    f"Another process is writing to {folder}. Wait for it, or choose another --out."
                ) from None
            _swap(folder)
            sweep(folder)
            yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                (folder / _LOCK).unlink()
            lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()  # only if nothing was written


def complete_interrupted_write(folder: Path) -> None:
    """For readers: a writer may have died with its files whole, and only some of them in place."""
    if (folder / _WHOLE).is_dir():
        with claimed(folder, wait=_SECONDS_FOR_A_SWAP):
            pass


@contextmanager
def replacing_files(folder: Path, obsolete: Iterable[Path] = ()) -> Iterator[Path]:
    """A place to write files, which then join a claimed folder as `obsolete` ones leave it.

    The folder itself stays, since it may be a mount point or hold the user's own files. One rename
    decides: after it, whoever opens the folder next completes the swap.
    """
    with new_folder(folder / _WHOLE) as stage:
        for part in ("new", "gone", "old"):
            (stage / part).mkdir()
        yield stage / "new"
        for path in obsolete:
            if not (stage / "new" / path.name).exists():
                (stage / "gone" / path.name).touch()
    _swap(folder)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """If this process is killed, the next one sweeps it away."""
    with full_disk_explained(parent), tempfile.TemporaryDirectory("", _PARTIAL, parent) as name:
        yield Path(name)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write, which becomes `folder` once everything in it is on the disk."""
    with (
        full_disk_explained(folder.parent),
        tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder.parent) as private,
    ):
        stage = Path(private, "files")  # with the usual permissions
        stage.mkdir()
        yield stage
        usual = stage.stat().st_mode & 0o666
        for path in (*stage.rglob("*"), stage):
            if path.is_file():
                with suppress(OSError):  # some mounted stores have no modes
                    path.chmod(usual)  # safetensors would let only the owner read
            _sync(path)
        if folder.exists():
            folder.rename(Path(private, "old"))
        stage.rename(folder)
        _sync(folder.parent)


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which has no name until it is whole. So not even a kill leaves a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with full_disk_explained(path), tempfile.TemporaryFile(dir=path.parent) as file:
        yield file
        file.seek(0)
        with scratch_folder(path.parent) as private:
            with (private / path.name).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            _sync(private / path.name)
            (private / path.name).replace(path)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that half of it is never taken for the whole."""
    shutil.rmtree(folder.rename(folder.with_name(_PARTIAL + folder.name)))


def sweep(folder: Path) -> None:
    """Removes what killed writers left unfinished."""
    for path in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)


class DiskFull(OSError):
    pass


@contextmanager
def full_disk_explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        # Our own messages quote users' text, so there only the cause counts.
        cause = error.__cause__ if isinstance(error, NibbletuneError) else error
        if not _NO_ROOM.search(str(cause)):
            raise
        message = f"There is no space left for {folder}. What it held is intact; free some space."
        raise DiskFull(errno.ENOSPC, message) from error


def _swap(folder: Path) -> None:
    """Safe to repeat from any point."""
    whole = folder / _WHOLE
    if not whole.is_dir():
        return
    arriving = [path.name for path in whole.glob("new/*")]
    leaving = [*(path.name for path in whole.glob("gone/*")), *arriving]
    for name in sorted(leaving, key=lambda name: name not in _ENTRY_FILES):
        with suppress(FileNotFoundError):
            (folder / name).replace(whole / "old" / name)
    for name in sorted(arriving, key=lambda name: name in _ENTRY_FILES):
        (whole / "new" / name).replace(folder / name)
    _sync(folder)
    shutil.rmtree(whole)


def _sync(path: Path) -> None:
    # Windows syncs only what is open for writing, and no folder.
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounted stores cannot
            raise
    finally:
        os.close(descriptor)
