"""llama.cpp's server, started on this machine for as long as it is asked."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from nibbletune.errors import NibbletuneError, without_control_codes

PROGRAM = "llama-server"
Ask = Callable[..., Any]  # a route, and the fields of its request

_HOST = "127.0.0.1"
_SECONDS_TO_WAIT = 900


@contextmanager
def llama_server(program: str, flags: Sequence[object]) -> Iterator[Ask]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    key, direct = (
        secrets.token_hex(16),
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )

    def ask(route: str, **fields: Any) -> Any:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        address, body = f"http://{_HOST}:{port}/{route}", json.dumps(fields).encode()
        with direct.open(
            urllib.request.Request(address, body, headers), timeout=_SECONDS_TO_WAIT
        ) as reply:
            return json.loads(reply.read().decode(errors="replace"))

    own = ["--host", _HOST, "--port", port, "--threads", torch.get_num_threads(), "--jinja"]
    command = [program, *map(str, (*flags, *own))]
    # The user's own settings for a server might name another model.
    variables = {name: os.environ[name] for name in os.environ if not name.startswith("LLAMA_ARG_")}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env=variables | {"LLAMA_API_KEY": key}
        ) as server,
    ):
        try:
            _wait_for(server, ask)
            yield ask
        except (OSError, ValueError) as error:
            log.seek(0)
            last = log.read().decode(errors="replace").splitlines()[-6:]
            said = without_control_codes("\n".join(last))
            raise NibbletuneError(f"{PROGRAM} failed ({error}). It said:\n{said}") from None
        finally:
            server.kill()


def _wait_for(server: subprocess.Popen[bytes], ask: Ask) -> None:
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            ask("tokenize", content="a")
            return
        time.sleep(0.05)
    raise ChildProcessError("it could not load the file")
