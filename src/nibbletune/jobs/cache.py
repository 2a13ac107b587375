"""The cache job: which packed models are kept for the next load, and removing them."""

from dataclasses import dataclass
from datetime import datetime

from nibbletune.formats import cache as stored


@dataclass(frozen=True)
class CachedModel:
    model: str | None  # these two are None if its file is damaged
    quant: str | None
    bytes: int
    last_used: str
    file: str


@dataclass(frozen=True)
class CacheContents:
    folder: str
    limit: int  # in bytes; 0 if the cache is switched off
    models: list[CachedModel]  # the most recently used first


def cache(*, clear: bool = False) -> CacheContents:
    """What the cache holds. With `clear`, what it held, and it is then empty."""
    contents = CacheContents(str(stored.folder()), stored.limit(), [*map(_shown, stored.entries())])
    if clear:
        stored.clear()
    return contents


def _shown(entry: stored.Entry) -> CachedModel:
    about, used = entry.about(), datetime.fromtimestamp(entry.last_used).isoformat(" ", "minutes")
    return CachedModel(about.get("model"), about.get("quant"), entry.size, used, str(entry.path))
