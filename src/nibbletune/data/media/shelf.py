"""Keeping files, and what is computed from them, out of memory while a job needs them."""

import base64
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import xxhash

from nibbletune.data.media import Media
from nibbletune.errors import NibbletuneError

_INLINE = "inline:"
_wants_inline = ContextVar("inline", default=False)


class Shelf:
    """Bytes or text by key, in a temporary file that has no name, and so is never left behind."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._table.execute("PRAGMA journal_mode = OFF")
        self._table.execute("CREATE TABLE shelf (key TEXT PRIMARY KEY, value)")

    def put(self, key: str, value: bytes | str) -> None:
        try:
            self._table.execute("REPLACE INTO shelf VALUES (?, ?)", (key, value))
        except sqlite3.OperationalError as error:
            raise NibbletuneError(
                f"A temporary file could not be written ({error}). Set TMPDIR to a folder with "
                "more room."
            ) from None

    def get(self, key: str) -> bytes | str | None:
        found = self._table.execute("SELECT value FROM shelf WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None


@cache
def _files(process: int) -> Shelf:
    return Shelf()


def key_for(media: Media) -> str:
    """What an example holds in place of a file. It stays the same when the data is moved."""
    if _wants_inline.get() and isinstance(media.source, bytes):
        return _INLINE + base64.b64encode(media.source).decode()
    key, source = _digest(media), media.source
    _files(os.getpid()).put(key, source if isinstance(source, bytes) else os.fsencode(source).hex())
    return key


def media_at(key: str) -> Media:
    if key.startswith(_INLINE):
        return Media("(inline)", base64.b64decode(key.removeprefix(_INLINE)))
    stored = _files(os.getpid()).get(key)
    assert stored is not None
    if isinstance(stored, bytes):
        return Media("(in the data file)", stored)
    path = Path(os.fsdecode(bytes.fromhex(stored)))
    if not path.is_file() or _digest(media := Media(str(path), path)) != key:
        raise NibbletuneError(f"{path} has been changed or removed since the data was read.")
    return media


def is_inline(key: str) -> bool:
    return key.startswith(_INLINE)


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """A key then holds the bytes themselves, so that a server's disk does not fill."""
    previous = _wants_inline.set(True)
    try:
        yield
    finally:
        _wants_inline.reset(previous)


def _digest(media: Media) -> str:
    digest = xxhash.xxh3_128()
    with media.opened() as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
