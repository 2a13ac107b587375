"""The serve job: a model behind OpenAI's API."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from socket import socket
from threading import Thread
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from nibbletune.progress import say
from nibbletune.server.access import Access

_SECONDS_TO_CLOSE = 3  # for a client that has stopped reading
_SECONDS_KEPT_ALIVE = 75  # longer than clients keep theirs, so that none sends into a closing one


@dataclass(frozen=True)
class Serving:
    url: str
    models: list[str]
    stop: Callable[[], None]  # from any thread


def serve(
    model: str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    allow_no_key: bool = False,
    quant: Any = None,
    device: str = "auto",
    dtype: str = "auto",
    matmul: str = "auto",
    on_ready: Callable[[Serving], None] | None = None,
) -> None:
    """Answers requests until it is interrupted or stopped. The arguments are the command's flags.

    `on_ready` is given the address and a way to stop. It must return before anything is answered.
    """
    access = Access.of(host, api_key, allow_no_key=allow_no_key)
    with access.listen(port) as listener, ThreadPoolExecutor(1) as checker:
        # Only now, so that a taken port is found without waiting for torch.
        from nibbletune.server.routes import application
        from nibbletune.server.served import Writer, opened
        from nibbletune.server.worker import Worker

        worker, url = Worker(), access.url(listener.getsockname()[1])
        with (
            opened(str(model), quant, device, dtype, matmul) as served,
            _answering(application(served, worker, checker, access), listener, worker.stop),
            suppress(KeyboardInterrupt),
        ):
            names = [each.name for each in served]
            say(f"Serving {' and its base, '.join(names)}. Press Ctrl-C to stop.")
            say(f"  Try it in a browser: {url}\n  OpenAI's API:        {url}/v1")
            if on_ready:
                on_ready(Serving(url, names, worker.stop))
            worker.run([each.engine for each in served if isinstance(each, Writer)])


@contextmanager
def _answering(app: ASGIApp, listener: socket, stop_work: Callable[[], None]) -> Iterator[None]:
    """On a thread of its own. The model stays on the caller's, where Ctrl-C reaches it."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_SECONDS_KEPT_ALIVE,
        timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
    )
    server = uvicorn.Server(config)

    def run() -> None:
        try:
            server.run([listener])
        finally:
            stop_work()

    thread = Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_work()
        server.should_exit = True
        thread.join()
