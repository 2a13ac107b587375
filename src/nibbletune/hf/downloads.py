"""Asking the Hub once whether a model's download is current, instead of once for every file."""

import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    HfApi,
    constants,
    hf_hub_download,
    try_to_load_from_cache,
)

from nibbletune.errors import NibbletuneError
from nibbletune.hf.hub import why_not_served

_SECONDS_TO_ANSWER = 10


class _Listing(NamedTuple):
    commit: str
    files: list[str]


_listings: dict[tuple[str, str | None], _Listing | None] = {}


def ask_again() -> None:
    """For the start of a job: a model may have changed since the last one."""
    _listings.clear()


def if_downloaded(source: str, revision: str | None, files: str) -> dict[str, bool]:
    """The option that keeps a load off the network, if nothing is lost by it.

    That is so if the cache has every one of the Hub's files that matches the regex `files`.
    """
    if Path(source).exists() or not (listing := _listing(source, revision)):
        return {}
    wanted = [name for name in listing.files if re.fullmatch(files, name)]
    paths = (try_to_load_from_cache(source, name, revision=revision) for name in wanted)
    # Any file shows which commit the cache takes `revision` for.
    anchors = (try_to_load_from_cache(source, name, revision=revision) for name in listing.files)
    current = any(isinstance(path, str) and listing.commit in Path(path).parts for path in anchors)
    whole = current and all(isinstance(path, str) for path in paths)
    return {"local_files_only": True} if whole else {}


def file_of(source: str, name: str) -> Path | None:
    """Downloaded if need be. None if the model has no such file; an error if that is not known."""
    if (listing := _listing(source, None)) and name not in listing.files:
        return None
    return Path(hf_hub_download(source, name, revision=listing and listing.commit))


def names_in(source: str, revision: str | None, pattern: str = "*.gguf") -> list[str]:
    """A model's files on the Hub or, if that does not answer, the downloaded ones that match."""
    if listing := _listing(source, revision):
        return listing.files
    stored = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
    branch = stored / "refs" / (revision := revision or "main")
    folder = stored / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)
    if names := [
        path.relative_to(folder).as_posix() for path in folder.rglob(pattern) if path.is_file()
    ]:
        return names
    try:
        return HfApi().list_repo_files(source, revision=revision)
    except Exception as error:  # the network can raise any kind
        raise NibbletuneError(f"Cannot download {source}: {why_not_served(error)}") from error


def fetched(source: str, name: str, revision: str | None) -> Path:
    offline = not _listing(source, revision) or bool(
        if_downloaded(source, revision, re.escape(name))
    )
    try:
        return Path(hf_hub_download(source, name, revision=revision, local_files_only=offline))
    except Exception as error:  # as above
        raise NibbletuneError(f"Cannot download {name}: {why_not_served(error)}") from error


def _listing(source: str, revision: str | None) -> _Listing | None:
    if (source, revision) not in _listings:
        try:
            info = HfApi().model_info(source, revision=revision, timeout=_SECONDS_TO_ANSWER)
        except Exception:  # the load itself will meet it again, and explain it or do without
            _listings[source, revision] = None
        else:
            found = _Listing(str(info.sha), [file.rfilename for file in info.siblings or ()])
            _listings[source, revision] = _listings[source, found.commit] = found
    return _listings[source, revision]
