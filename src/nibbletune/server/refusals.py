"""Errors in the shape that OpenAI's clients expect."""

from typing import Any

from starlette.responses import JSONResponse

from nibbletune.errors import NibbletuneError, log

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Refusal(NibbletuneError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """A fault of our own goes to the log, since its text may tell of this machine."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, NibbletuneError):
            return cls(str(error))
        log.error(f"A request failed: {error!r}", exc_info=error)
        return cls("The server failed to answer. Its log says why.", 500)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
