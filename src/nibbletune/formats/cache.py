"""The user's cache of packed models: one file each, whose parts are mapped (docs/cache.md).

A file has its parts, then an index in JSON, the index's length, and a checksum of all that. It is
not synced to the disk: the checksum finds whatever a power cut leaves.
"""

import json
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.settings import Size
from nibbletune.user_cache import folder

SIZE_VARIABLE = "NIBBLETUNE_CACHE_SIZE"
_DEFAULT_SIZE = "20GB"
_LEFT_FREE = 2 * 10**9  # on the disk, for the result of the job itself
_KEY_DIGITS, _SUFFIX, _PARTIAL, _LOCK = 32, ".packed", ".nibbletune-partial", ".nibbletune-lock"
_ALIGNMENT, _NUMBER_BYTES, _BYTES_AT_ONCE = 64, 8, 1 << 25


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float

    def about(self) -> dict[str, Any]:
        """What it was stored with, unchecked. Empty if that cannot be read."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(_index_of(_mapped(self.path))["about"])
        return {}


def limit() -> int:
    """In bytes. 0 means that the cache is neither read nor written."""
    given = os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE
    try:
        return int(TypeAdapter(Size).validate_python(given))
    except ValidationError:
        raise NibbletuneError(
            f"{SIZE_VARIABLE} is '{given}'. Give a size such as 20GB, or 0 for no cache."
        ) from None


def key_for(description: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(description, sort_keys=True, default=str).encode())


def entries() -> list[Entry]:
    """The most recently used first. The folder may hold the user's own files too."""
    found = []
    for path in folder().glob("[0-9a-f]" * _KEY_DIGITS + _SUFFIX):
        with suppress(FileNotFoundError):  # another process has just removed it
            status = path.stat()
            found.append(Entry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def clear() -> None:
    paths = (*(entry.path for entry in entries()), folder() / _PARTIAL)
    if left := [path.name for path in paths if not _removed(path)]:
        raise NibbletuneError(
            f"In {folder()}, {some_of(left)} cannot be removed. "
            "Stop any command that is using the model, and check that the folder is yours."
        )


def fetch(key: str) -> tuple[dict[str, Any], list[memoryview]] | None:
    """What a `Draft` was given. Writing to a part changes only this process's copy."""
    path = _path_of(key)
    try:
        mapping = _mapped(path)
        whole = memoryview(mapping)
        if _checksum(mapping) != whole[-_NUMBER_BYTES:]:
            raise ValueError("wrong checksum")
        if (index := _index_of(mapping))["key"] != key:
            raise ValueError("another entry's file")
    except OSError:
        return None
    except ValueError:
        log.warning(f"{path} is damaged, so the model is quantized again.")
        return None
    with suppress(OSError):
        os.utime(path)
    parts = [whole[start:end] for start, end in index["parts"]]
    for part, place in zip(parts, index["parts"], strict=True):
        # A layer that is replaced must give its memory back, as one that is not mapped does.
        weakref.finalize(part, _release, mapping, *place).atexit = False
    return index["about"], parts


class Draft:
    """An entry that is written by another thread, while the next parts are still being made.

    A job never fails for the sake of the cache, nor waits for another process that writes to it.
    """

    def __init__(self, key: str, least_size: int) -> None:
        self._key, self._checksum, self._places = key, xxhash.xxh3_64(), list[tuple[int, int]]()
        self._file: IO[bytes] | None = None
        self._writes: list[Future[None]] = []
        self._open = ExitStack()
        with self._giving_up():
            folder().mkdir(parents=True, exist_ok=True)
            self._open.enter_context(FileLock(folder() / _LOCK, timeout=0))
            for path in (folder() / _PARTIAL, _path_of(key)):  # of a killed process, or damaged
                path.unlink(missing_ok=True)
            _make_room(least_size, written=0)
            self._open.callback((folder() / _PARTIAL).unlink, missing_ok=True)
            # Only for its owner, since the model may be a private one.
            (folder() / _PARTIAL).touch(0o600, exist_ok=False)
            self._file = self._open.enter_context((folder() / _PARTIAL).open("r+b"))
            self._writer = ThreadPoolExecutor(1)
            self._open.callback(self._writer.shutdown, cancel_futures=True)

    def add(self, pieces: Iterable[bytes | memoryview]) -> int:
        """One part, which must not change until `finish` or `discard`. Returns its number."""
        if self._file:
            self._writes.append(self._writer.submit(self._write_part, self._file, pieces))
        return len(self._writes) - 1

    def finish(self, about: dict[str, Any], is_true: Callable[[], bool] = lambda: True) -> None:
        """`is_true` is asked once the last part is written."""
        if not (file := self._file):
            return
        with self._giving_up():
            for write in self._writes:
                write.result()
            index = json.dumps({"key": self._key, "about": about, "parts": self._places}).encode()
            self._write(file, index + len(index).to_bytes(_NUMBER_BYTES))
            file.write(self._checksum.digest())
            size = file.tell()
            file.close()
            if is_true():
                _make_room(size, written=size)
                (folder() / _PARTIAL).replace(_path_of(self._key))
        self.discard()

    def discard(self) -> None:
        self._file = None
        with suppress(OSError):
            self._open.close()

    def _write_part(self, file: IO[bytes], pieces: Iterable[bytes | memoryview]) -> None:
        self._write(file, bytes(-file.tell() % _ALIGNMENT))
        start = file.tell()
        for piece in pieces:
            self._write(file, piece)
        self._places.append((start, file.tell()))

    def _write(self, file: IO[bytes], data: bytes | memoryview) -> None:
        self._checksum.update(data)
        file.write(data)

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Timeout:  # most likely, another process of this run is writing the same
            self.discard()
        except (OSError, NotImplementedError) as error:  # some file systems have no locks
            self.discard()
            log.warning(
                f"The quantized model is not kept in {folder()} for next time: "
                f"{getattr(error, 'strerror', None) or error}. See `nibbletune cache --help`."
            )


def _make_room(size: int, *, written: int) -> None:
    if size > limit():
        raise OSError(f"it is larger than {SIZE_VARIABLE} allows")
    kept = entries()
    used = sum(entry.size for entry in kept)
    room = min(limit(), used + written + shutil.disk_usage(folder()).free - _LEFT_FREE) - size
    if room < 0:
        raise OSError("the disk is nearly full")
    while used > room:
        if not kept:
            raise OSError("the models that fill it are in use")
        oldest = kept.pop()
        used -= oldest.size * _removed(oldest.path)


def _removed(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:  # Windows keeps a file that any process has mapped
        return False
    return True


def _path_of(key: str) -> Path:
    return folder() / f"{key}{_SUFFIX}"


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _checksum(mapping: mmap.mmap) -> bytes:
    """Leaves nothing resident, so that only what the model uses takes memory."""
    checksum, data = xxhash.xxh3_64(), memoryview(mapping)[:-_NUMBER_BYTES]
    for start in range(0, len(data), _BYTES_AT_ONCE):
        checksum.update(piece := data[start : start + _BYTES_AT_ONCE])
        _release(mapping, start, start + len(piece))
    return checksum.digest()


def _index_of(data: mmap.mmap) -> Any:
    end = len(data) - 2 * _NUMBER_BYTES
    length = int.from_bytes(data[end : end + _NUMBER_BYTES])
    if not 0 < length <= end:
        raise ValueError("no index")
    return json.loads(data[end - length : end])


def _release(mapping: mmap.mmap, start: int, end: int) -> None:
    """Only whole pages, since the others are shared with its neighbours."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
