"""The command line. Each command imports its job when it runs, so that --help needs no torch."""

import logging
import os
import re
import signal
import sys
from importlib.metadata import version
from typing import Annotated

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
)
from nibbletune.errors import NibbletuneError, log, require_torch
from nibbletune.progress import console, say

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("train")(train.command)
app.command("preview")(preview.command)
app.command("eval")(evaluate.command)
app.command("predict")(predict.command)
app.command("generate")(generate.command)
app.command("chat")(chat.command)
app.command("serve")(serve.command)
app.command("merge")(merge.command)
app.command("quantize")(quantize.command)
app.command("inspect")(inspect.command)
app.command("cache")(cache.command)
app.command("doctor")(doctor.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nibbletune {version('nibbletune')}")
        raise typer.Exit


@app.callback()
def _overview(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show it.")] = False,
) -> None:
    """Fine-tune a quantized model on the hardware you have."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError | RuntimeError):
        return (
            "Out of memory. Try a lower --max-memory, --max-length or --rank, or a smaller model."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        "".join(f"--{str(name).replace('_', '-')}: " for name in fault["loc"][:1])
        + fault["msg"].removeprefix("Value error, ")
        for fault in error.errors()
    )


def main(arguments: list[str] | None = None) -> None:
    if not console.is_terminal:  # transformers' own bars would fill a log with redraws
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    notes = _Notes()
    log.addHandler(notes)
    # As an exception, so that a command removes what it had half written.
    on_sigterm = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        require_torch(version("torch"))
        app(arguments, prog_name="nibbletune")
    except (NibbletuneError, ValidationError, OSError, MemoryError, RuntimeError) as error:
        # torch has no class of its own for running out of the CPU's memory.
        if isinstance(error, RuntimeError) and not re.search(
            "allocate memory|out of memory", str(error)
        ):
            raise
        say(f"error: {_describe(error)}")
        sys.exit(1)
    finally:
        log.removeHandler(notes)
        signal.signal(signal.SIGTERM, on_sigterm)
