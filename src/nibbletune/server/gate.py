"""What every request passes through: its right to ask, the limits, and its client's leaving."""

import asyncio
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from nibbletune.server import limits
from nibbletune.server.access import Access
from nibbletune.server.refusals import Refusal


class Gate:
    """It reads the body, which the routes find in `request.state.body`."""

    def __init__(
        self, app: ASGIApp, access: Access, open_paths: Collection[str], most_bytes: int
    ) -> None:
        self._app, self._access, self._open_paths = app, access, open_paths
        self._most_bytes, self._under_way = most_bytes, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if scope["path"] not in self._open_paths:
                self._access.check(request.headers)
            if request.method == "POST":
                await self._admit(request, send)
            else:
                await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:  # a stream reports its own, so nothing has been sent
            await Refusal.of(error).response()(scope, receive, send)

    async def _admit(self, request: Request, send: Send) -> None:
        if self._under_way >= limits.REQUESTS:
            raise Refusal(
                f"The server is busy with {limits.REQUESTS} requests. Try again soon.",
                503,
                code="server_busy",
            )
        self._under_way += 1
        try:
            request.state.body = await _body_of(request, self._most_bytes)
            await self._answer_unless_left(request, send)
        finally:
            self._under_way -= 1

    async def _answer_unless_left(self, request: Request, send: Send) -> None:
        answering = asyncio.ensure_future(self._app(request.scope, request.receive, send))
        leaving = asyncio.ensure_future(request.receive())  # nothing else follows the body
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()


async def _body_of(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    _require_small(int(request.headers.get("content-length", 0)), most_bytes)
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                _require_small(len(body), most_bytes)
    except TimeoutError:
        raise Refusal(f"The body took over {limits.BODY_SECONDS} seconds to come.", 408) from None
    return bytes(body)


def _require_small(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise Refusal(f"The body is over the limit of {most_bytes:,} bytes.", 413)
