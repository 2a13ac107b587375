"""The user's cache of packed models: one file each, whose parts are mapped (docs/cache.md).

A file has its parts, then an index in JSON, the index's length, and a checksum of all that. It is
not synced to the disk: the checksum finds whatever a power cut leaves.
"""

import json
import mmap
import os
import shutil
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from nibbletune.errors import NibbletuneError, log
from nibbletune.settings import Size

FOLDER_VARIABLE, SIZE_VARIABLE = "NIBBLETUNE_CACHE", "NIBBLETUNE_CACHE_SIZE"
_DEFAULT_SIZE = "20GB"
_LEFT_FREE = 2 * 10**9  # on the disk, for the result of the job itself
_KEY_DIGITS, _SUFFIX, _PARTIAL, _LOCK = 32, ".packed", ".nibbletune-partial", ".nibbletune-lock"
_ALIGNMENT, _NUMBER_BYTES = 64, 8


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


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111  (Path's raises without a home)
    usual = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(usual or os.path.expanduser("~/.cache"), "nibbletune")  # noqa: PTH111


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
    for path in (*(entry.path for entry in entries()), folder() / _PARTIAL):
        path.unlink(missing_ok=True)


def fetch(key: str) -> tuple[dict[str, Any], list[memoryview]] | None:
    """What `store` was given. Writing to a part changes only this process's copy."""
    path = folder() / f"{key}{_SUFFIX}"
    try:
        mapping = _mapped(path)
        whole = memoryview(mapping)
        if xxhash.xxh3_64_digest(whole[:-_NUMBER_BYTES]) != whole[-_NUMBER_BYTES:]:
            raise ValueError("wrong checksum")
        if (index := _index_of(mapping))["key"] != key:
            raise ValueError("another entry's file")
    except OSError:
        return None
    except ValueError:
        log.warning(f"{path} is damaged, so the model is packed again.")
        return None
    with suppress(OSError):
        os.utime(path)
    parts = [whole[start:end] for start, end in index["parts"]]
    for part, place in zip(parts, index["parts"], strict=True):
        # A layer that is replaced must give its memory back, as one that is not mapped does.
        weakref.finalize(part, _release, mapping, *place).atexit = False
    return index["about"], parts


def store(key: str, about: dict[str, Any], parts: Sequence[memoryview]) -> None:
    """If it can. A job never fails or waits for the sake of the cache."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with FileLock(folder() / _LOCK, timeout=0):
            _store(key, about, parts)
    except Timeout:  # most likely, another process of this run is storing the same
        pass
    except (OSError, NotImplementedError) as error:  # some file systems have no locks
        log.warning(
            f"The packed model is not kept in {folder()} for next time: "
            f"{getattr(error, 'strerror', None) or error}. See `nibbletune cache --help`."
        )


def _store(key: str, about: dict[str, Any], parts: Sequence[memoryview]) -> None:
    places, end = [], 0
    for part in parts:
        start = end + -end % _ALIGNMENT
        places.append((start, end := start + part.nbytes))
    index = json.dumps({"key": key, "about": about, "parts": places}).encode()
    partial, path = folder() / _PARTIAL, folder() / f"{key}{_SUFFIX}"
    partial.unlink(missing_ok=True)  # a killed process left it
    path.unlink(missing_ok=True)
    _make_room(end + len(index) + 2 * _NUMBER_BYTES)
    try:
        # Only for its owner, since the model may be a private one.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            _write(file, parts, index)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _make_room(size: int) -> None:
    if size > limit():
        raise OSError(f"its {size / 1e9:.2g} GB are more than {SIZE_VARIABLE} allows")
    kept = entries()
    used = sum(entry.size for entry in kept)
    room = min(limit(), used + shutil.disk_usage(folder()).free - _LEFT_FREE) - size
    if room < 0:
        raise OSError("the disk is nearly full")
    while used > room:
        oldest = kept.pop()
        oldest.path.unlink(missing_ok=True)
        used -= oldest.size


def _write(file: IO[bytes], parts: Sequence[memoryview], index: bytes) -> None:
    checksum = xxhash.xxh3_64()

    def add(data: bytes | memoryview) -> None:
        checksum.update(data)
        file.write(data)

    for part in parts:
        add(bytes(-file.tell() % _ALIGNMENT))
        add(part)
    add(index + len(index).to_bytes(_NUMBER_BYTES))
    file.write(checksum.digest())


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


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
