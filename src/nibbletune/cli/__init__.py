"""The command line. Each command imports its job when it runs, so that --help needs no torch."""

import errno
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from nibbletune.cli import (
    cache,
    chat,
    doctor,
    evaluate,
    generate,
    inspect,
    merge,
    predict,
    preview,
    quantize,
    serve,
    train,
    windows,
)
from nibbletune.cli.startup import prepare_process
from nibbletune.errors import NibbletuneError, log, require_torch
from nibbletune.progress import console, say
from nibbletune.settings import flag_for

# torch has no class for running out of memory but on a card, and each system words it differently.
_NO_MEMORY = re.compile(
    "allocate memory|out of memory|not enough memory|invalid buffer size|bad.alloc", re.IGNORECASE
)
_WINDOWS_NO_MEMORY = (8, 14, 1455)  # the last is "The paging file is too small"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _add(name: str, command: Callable[..., None]) -> None:
    @wraps(command)
    def checked(**flags: Any) -> None:
        from nibbletune.jobs.early.flags import check_flags

        check_flags(name, flags)
        command(**flags)

    app.command(name)(checked)


app.command("train")(train.command)
_add("preview", preview.command)
_add("eval", evaluate.command)
_add("predict", predict.command)
_add("generate", generate.command)
_add("chat", chat.command)
_add("serve", serve.command)
_add("merge", merge.command)
_add("quantize", quantize.command)
_add("inspect", inspect.command)
app.command("cache")(cache.command)
_add("doctor", doctor.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nibbletune {version('nibbletune')}")
        raise typer.Exit


@app.callback()
def _overview(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show it.")] = False,
) -> None:
    """Fine-tune a quantized model on the hardware you have."""
    # Importing torch takes seconds, in which nothing else can be said.
    if context.obj and "--help" not in sys.argv and os.environ.get("RANK", "0") == "0":
        say(f"nibbletune {version('nibbletune')}: {context.invoked_subcommand}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")


def _describe(error: Exception) -> str:
    refused = isinstance(error, OSError) and (
        error.errno == errno.ENOMEM or getattr(error, "winerror", None) in _WINDOWS_NO_MEMORY
    )
    if refused or isinstance(error, MemoryError | RuntimeError):
        return (
            "Out of memory. Try a lower --max-memory, --max-length or --rank, or a smaller model."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        "".join(f"{flag_for(str(name))}: " for name in fault["loc"][:1])
        + fault["msg"].removeprefix("Value error, ")
        for fault in error.errors()
    )


def main(arguments: list[str] | None = None) -> None:
    """Without `arguments`, the process is the command's own."""
    if arguments is None:
        prepare_process()
        if sys.platform == "win32":
            windows.prepare()
    if not console.is_terminal:  # transformers' own bars would fill a log with redraws
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    notes = _Notes()
    log.addHandler(notes)
    # As an exception, so that a command removes what it had half written.
    on_sigterm = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        require_torch(version("torch"))
        app(arguments, prog_name="nibbletune", obj=arguments is None, windows_expand_args=False)
    except (NibbletuneError, ValidationError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        say(f"error: {_describe(error)}")
        sys.exit(1)
    finally:
        log.removeHandler(notes)
        signal.signal(signal.SIGTERM, on_sigterm)
