"""Changing a folder so that a kill, a power cut or a full disk leaves the old files or the new."""

import errno
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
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
_NO_ROOM = re.compile(
    "No space left|quota exceeded|File too large|not enough space"
    + r"|(os error|WinError) 112\b" * (sys.platform == "win32"),  # its text is translated
    re.IGNORECASE,
)
# Windows renames nothing that is open, and its virus scanner opens each new file for a moment.
_SECONDS_FOR_A_RENAME = 3 if sys.platform == "win32" else 0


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
    # Not tempfile's. On Windows, what is made in that is only its owner's, even once it has left.
    folder = parent / f"{_PARTIAL}{secrets.token_hex(4)}"
    with full_disk_explained(parent):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write, which becomes `folder` once everything in it is on the disk."""
    with scratch_folder(folder.parent) as private:
        stage = private / "files"
        stage.mkdir()
        yield stage
        usual = stage.stat().st_mode & 0o666
        for path in (*stage.rglob("*"), stage):
            if path.is_file():
                with suppress(OSError):  # some mounted stores have no modes
                    path.chmod(usual)  # safetensors would let only the owner read
            _sync(path)
        if folder.exists():
            _move(folder, private / "old")
        _move(stage, folder)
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
            _move(private / path.name, path)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that half of it is never taken for the whole."""
    _move(folder, leaving := folder.with_name(_PARTIAL + folder.name))
    shutil.rmtree(leaving)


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
            _move(folder / name, whole / "old" / name)
    for name in sorted(arriving, key=lambda name: name in _ENTRY_FILES):
        _move(whole / "new" / name, folder / name)
    _sync(folder)
    shutil.rmtree(whole)


def _move(source: Path, target: Path) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_A_RENAME
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if not _SECONDS_FOR_A_RENAME:
                raise
            if time.monotonic() > deadline:
                held = target if target.exists() else source
                message = f"{held} is open in another program, or is not yours to change."
                raise PermissionError(errno.EACCES, message) from error
            time.sleep(0.05)


def _sync(path: Path) -> None:
    # Windows syncs only what is open for writing, and no folder.
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # some stores cannot
            raise
    finally:
        os.close(descriptor)
