"""The folder in which nibbletune keeps things from one command to the next (docs/cache.md)."""

import os
import sys
from pathlib import Path

FOLDER_VARIABLE = "NIBBLETUNE_CACHE"


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111  (Path's raises without a home)
    usual = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(usual or os.path.expanduser("~/.cache"), "nibbletune")  # noqa: PTH111
