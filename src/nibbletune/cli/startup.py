"""What makes a command start and end sooner. It changes the process, so no library call does it."""

import atexit
import builtins
import gc
import os
import sys
from typing import Any

from nibbletune.cli.deferred_imports import defer_imports

_PLAIN_VARIABLE = "NIBBLETUNE_PLAIN_IMPORTS"


def prepare_process() -> None:
    if "torch" in sys.modules or os.environ.get(_PLAIN_VARIABLE):
        return
    if "RANK" not in os.environ:  # a launcher's processes use much of what would be put off
        defer_imports()
    _import_jobs_uncollected()
    atexit.register(_skip_last_collections)


def _skip_last_collections() -> None:
    """On its way out, Python searches every object for cycles, several times."""
    # A library that is bound by nanobind, as Triton is, would list what was left as leaks.
    if any(kind.__module__ == "nanobind" for kind in object.__subclasses__()):
        gc.unfreeze()
    else:
        gc.freeze()


def _import_jobs_uncollected() -> None:
    """Importing torch makes half a million lasting objects, which each collection would visit."""
    usual = builtins.__import__

    def uncollected(name: str, *rest: Any, **named: Any) -> Any:
        # Only before torch, since a model that was frozen with them could never be freed.
        is_job = name.startswith("nibbletune.") and "torch" not in sys.modules and gc.isenabled()
        if not is_job:
            return usual(name, *rest, **named)
        gc.disable()
        try:
            return usual(name, *rest, **named)
        finally:
            gc.freeze()
            gc.enable()

    builtins.__import__ = uncollected
