"""The routes. Each checks its request on one thread, and has the worker's answer it."""

import asyncio
import time
from base64 import b64encode
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from nibbletune.data.examples import Example
from nibbletune.errors import some_of
from nibbletune.server import limits, page
from nibbletune.server.access import Access
from nibbletune.server.bodies import ChatBody, EmbeddingBody, PredictBody, TextBody, WritingBody
from nibbletune.server.completions import ChatCompletion, Completion, TextCompletion
from nibbletune.server.gate import Gate
from nibbletune.server.prompts import Asked
from nibbletune.server.refusals import Refusal
from nibbletune.server.served import Scorer, Served, Writer
from nibbletune.server.worker import Worker
from nibbletune.tasks.embed import Embed
from nibbletune.tasks.task import Prediction

_T = TypeVar("_T")


def application(served: list[Served], worker: Worker, checker: Executor, access: Access) -> ASGIApp:
    """`checker` has one thread, since a tokenizer cannot encode on two."""
    routes = _Routes(served, worker, checker)
    without_key = [*page.routes(), Route("/health", _health)]
    table = [
        *without_key,
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/v1/chat/completions", routes.chat, methods=["POST"]),
        Route("/v1/completions", routes.text, methods=["POST"]),
        Route("/v1/embeddings", routes.embeddings, methods=["POST"]),
        Route("/predict", routes.predict, methods=["POST"]),
    ]
    most_bytes = limits.BODY_BYTES_WITH_MEDIA if served[0].task.has_media else limits.BODY_BYTES
    gate = Middleware(Gate, access, {route.path for route in without_key}, most_bytes)
    return Starlette(routes=table, middleware=[gate], exception_handlers={HTTPException: _no_route})


class _Routes:
    def __init__(self, served: list[Served], worker: Worker, checker: Executor) -> None:
        self._served, self._worker, self._checker = served, worker, checker
        self._started = int(time.time())

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": list(map(self._described, self._served))})

    async def model(self, request: Request) -> Response:
        return _json(self._described(self._named(request.path_params["name"])))

    async def chat(self, request: Request) -> Response:
        body = ChatBody.read(request.state.body)
        writer = self._writer(body.model)
        asked = await self._checked(partial(writer.prompts.chat, body))
        return await self._completion(ChatCompletion, body, writer, asked)

    async def text(self, request: Request) -> Response:
        body = TextBody.read(request.state.body)
        writer = self._writer(body.model)
        asked = await self._checked(partial(writer.prompts.text, body))
        return await self._completion(TextCompletion, body, writer, asked)

    async def embeddings(self, request: Request) -> Response:
        body = EmbeddingBody.read(request.state.body)
        model = self._named(body.model)
        if not (isinstance(model, Scorer) and isinstance(model.task, Embed)):
            raise _other_task(model, "gives no vectors")
        rows = await self._checked(partial(model.rows.encode, [{"text": t} for t in body.input]))
        for place, (examples, fault) in enumerate(rows):
            if fault:
                code = "context_length_exceeded" if examples else "invalid_value"
                raise Refusal(f"'input.{place}': {fault}.", param="input", code=code)
        found = await self._scored(model, {place: row.examples for place, row in enumerate(rows)})
        data = []
        for place, values, *_ in sorted(found, key=lambda each: each.row):
            vector = values["prediction"]
            if body.encoding_format == "base64":
                vector = b64encode(np.array(vector, "<f4").tobytes()).decode()
            data.append({"object": "embedding", "index": place, "embedding": vector})
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(each.tokens for each in found))
        return _json({"object": "list", "model": model.name, "data": data, "usage": usage})

    async def predict(self, request: Request) -> Response:
        body = PredictBody.read(request.state.body)
        model = self._named(body.model)
        encoded = await self._checked(partial(model.rows.encode, body.rows))
        asked = {place: row.examples for place, row in enumerate(encoded) if row.examples}
        notes = [(place, row.fault) for place, row in enumerate(encoded) if row.fault]
        if isinstance(model, Writer):
            found = await self._written(model, asked, body.max_new_tokens)
        else:
            assert isinstance(model, Scorer)
            found = await self._scored(model, asked)
        rows = [row | model.rows.blank for row in body.rows]
        for each in found:
            rows[each.row] |= each.values
        notes += [(each.row, "the answer stopped at the limit") for each in found if each.is_cut]
        listed = [f"row {place + 1}: {note}" for place, note in sorted(notes)]
        return _json({"model": model.name, "rows": rows, "notes": listed})

    async def _checked(self, function: Callable[[], _T]) -> _T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._checker, function)
        except RecursionError:
            raise Refusal("The JSON is nested too deeply.") from None

    async def _completion(
        self, kind: type[Completion], body: WritingBody, writer: Writer, asked: Asked
    ) -> Response:
        completion = kind(writer.name, asked, self._worker.write(writer.engine, asked.questions))
        if not body.stream:
            return _json(await completion.whole())
        return _Events(completion.chunks(with_usage=bool(body.stream_options.include_usage)))

    async def _written(
        self, writer: Writer, rows: dict[int, list[Example]], wanted: int
    ) -> list[Prediction]:
        """In the batch of the other requests. The task's predictor would hold them all up."""
        places, found = list(rows), []
        questions = [
            writer.prompts.row(example.tokens.tolist(), dict(example.extras), wanted)
            for (example,) in rows.values()
        ]
        async with aclosing(self._worker.write(writer.engine, questions)) as pieces:
            async for place, _, answer, is_last in pieces:
                if is_last:
                    values, is_cut = (
                        {"prediction": questions[place].text.whole},
                        answer.end != "stop",
                    )
                    found.append(Prediction(places[place], values, len(answer.tokens), is_cut))
        return found

    async def _scored(self, scorer: Scorer, rows: dict[int, list[Example]]) -> list[Prediction]:
        """A few at a time, so that other requests get their turn."""
        places, found = sorted(rows, key=lambda place: len(rows[place][0])), []
        for start in range(0, len(places), limits.ANSWERS):
            some = places[start : start + limits.ANSWERS]
            scored = await self._worker.call(partial(scorer.predict, [rows[p] for p in some]))
            found += [each._replace(row=some[each.row]) for each in scored]
        return found

    def _named(self, name: str | None) -> Served:
        for model in self._served:
            if name in (None, model.name, model.given_name):
                return model
        known = some_of(model.name for model in self._served)
        message = f"There is no model '{name:.100}'. This server has: {known}."
        raise Refusal(message, 404, param="model", code="model_not_found")

    def _writer(self, name: str | None) -> Writer:
        if not isinstance(model := self._named(name), Writer):
            raise _other_task(model, "writes no text")
        return model

    def _described(self, model: Served) -> dict[str, Any]:
        fields = {"id": model.name, "object": "model", "created": self._started}
        fields |= {"owned_by": "nibbletune", "task": model.task.name}
        if isinstance(model, Writer):
            prompts = model.prompts
            fields |= {"max_model_len": prompts.context, "has_chat_template": prompts.has_turns}
            fields |= {"system_prompt": prompts.system}
        return fields


class _Events(StreamingResponse):
    def __init__(self, chunks: AsyncGenerator[dict[str, Any]]) -> None:
        self._chunks = chunks
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second for nginx
        super().__init__(self._lines(), headers=headers, media_type="text/event-stream")

    async def _lines(self) -> AsyncGenerator[bytes]:
        try:
            async for chunk in self._chunks:
                yield b"data: %s\n\n" % to_json(chunk)
        except Exception as error:
            yield b"data: %s\n\n" % to_json(Refusal.of(error).body())
        yield b"data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The gate watches for the client's leaving, and cancels this."""
        async with aclosing(self._chunks):
            await self.stream_response(send)


async def _health(request: Request) -> Response:
    return _json({"status": "ok"})


async def _no_route(request: Request, error: Any) -> Response:
    message = f"There is no {request.method} {request.scope['path']:.100}. OpenAI's API is at /v1."
    response = Refusal(message, error.status_code).response()
    response.headers.update(error.headers or {})
    return response


def _json(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")


def _other_task(model: Served, lack: str) -> Refusal:
    route = "/v1/chat/completions" if isinstance(model, Writer) else "/predict"
    message = f"{model.name} is {model.task.noun}, and {lack}. Ask it at {route}."
    return Refusal(message, param="model")
