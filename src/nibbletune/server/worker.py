"""The one thread that owns the model, and how the routes' event loop hands it work."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from nibbletune import devices
from nibbletune.decoding.answer import Answer, Images
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.sampling import Sampling
from nibbletune.decoding.schema import Constraint
from nibbletune.decoding.text import Text
from nibbletune.server import limits
from nibbletune.server.refusals import Refusal

_T = TypeVar("_T")
_Post = Callable[[Any], None]
_SECONDS_BETWEEN_RELEASES = 2
_SECONDS_TO_NOTICE_CTRL_C = 0.5


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    limit: int
    stops: list[int]
    text: Text
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint | None = None
    images: Callable[[], Images | None] = lambda: None


class Piece(NamedTuple):
    place: int  # of its question
    text: str
    answer: Answer
    is_last: bool


class Worker:
    def __init__(self) -> None:
        self._jobs = SimpleQueue[Callable[[], None]]()
        self._listeners = set[_Post]()
        self._stopped = False

    def run(self, engines: Sequence[Engine]) -> None:
        """Until `stop`, on the calling thread."""
        released = time.monotonic()
        while not self._stopped:
            if time.monotonic() > released + _SECONDS_BETWEEN_RELEASES:
                devices.release_freed_memory()  # requests of all sizes leave gaps in the heap
                released = time.monotonic()
            is_idle = not any(engine.busy for engine in engines)
            for _ in range(max(self._jobs.qsize(), is_idle)):
                self._next_job()()
            for engine in engines:
                if engine.busy:
                    engine.step()

    def _next_job(self) -> Callable[[], None]:
        try:  # on Windows, Ctrl-C is noticed only once the wait is over
            return self._jobs.get(timeout=_SECONDS_TO_NOTICE_CTRL_C)
        except Empty:
            return lambda: None

    def stop(self) -> None:
        """From any thread. Requests under way get an error."""
        self._stopped = True
        self._jobs.put(lambda: None)  # wakes `run`
        for post in self._listeners.copy():
            post(_stopping())

    async def call(self, function: Callable[[], _T]) -> _T:
        def job() -> None:
            if post in self._listeners:  # or its client has left
                try:
                    post(function())
                except Exception as error:
                    post(error)

        with self._mailbox() as (post, mail):
            self._jobs.put(job)
            result: _T = _unless_error(await mail.get())
            return result

    async def write(self, engine: Engine, questions: Sequence[Question]) -> AsyncGenerator[Piece]:
        """The answers' pieces as they come. Closing it gives up those that are unfinished."""
        waiting, live = iter(enumerate(questions)), dict[int, Answer]()

        def start_more() -> None:
            """A few at a time, so that a request of many rows lets others in."""
            for place, question in islice(waiting, limits.ANSWERS - len(live)):
                live[place] = answer = _answer(place, question, post)
                self._jobs.put(partial(_add, engine, answer, post))

        with self._mailbox() as (post, mail):
            try:
                start_more()
                while live:
                    piece: Piece = _unless_error(await mail.get())
                    if piece.is_last:
                        del live[piece.place]
                        start_more()
                    yield piece
            finally:
                for answer in live.values():
                    answer.cancel()

    @contextmanager
    def _mailbox(self) -> Iterator[tuple[_Post, asyncio.Queue[Any]]]:
        loop, mail = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def post(item: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(mail.put_nowait, item)

        self._listeners.add(post)
        try:
            if self._stopped:
                raise _stopping()
            yield post, mail
        finally:
            self._listeners.remove(post)


def _answer(place: int, question: Question, post: _Post) -> Answer:
    text = question.text

    def on_token(token: int) -> bool:
        if piece := text.push(token):
            post(Piece(place, piece, answer, False))
        return text.stopped

    def on_end(ended: Answer) -> None:
        post(ended.error or Piece(place, text.finish(), ended, True))

    answer = Answer(
        question.prompt,
        question.limit,
        question.stops,
        question.sampling,
        question.constraint,
        on_token,
        on_end,
        question.images(),
    )
    return answer


def _add(engine: Engine, answer: Answer, post: _Post) -> None:
    try:
        engine.add(answer)
    except Exception as error:
        post(error)


def _unless_error(item: Any) -> Any:
    if isinstance(item, Exception):
        raise item
    return item


def _stopping() -> Refusal:
    return Refusal("The server is stopping.", 503, code="server_stopping")
