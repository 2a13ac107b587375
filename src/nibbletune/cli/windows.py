"""What a command's own process needs on Windows, to take and give text as it does elsewhere."""

import io
import os
import sys


def prepare() -> None:
    # Python gives a pipe or a file the system's old code page, which lacks most characters.
    for stream in () if os.environ.get("PYTHONIOENCODING") else (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    # Its shells leave `~` as it is. typer would expand that, but also `*` and `$$` in a prompt.
    sys.argv[1:] = [
        os.path.expanduser(word) if word.startswith(("~/", "~\\")) else word  # noqa: PTH111
        for word in sys.argv[1:]
    ]
