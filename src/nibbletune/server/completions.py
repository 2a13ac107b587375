"""Answers in the shapes of OpenAI's chat completions and completions, whole or as a stream."""

import json
import random
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar
from uuid import uuid4

from nibbletune.decoding.answer import Answer
from nibbletune.server.calls import Call
from nibbletune.server.prompts import Asked
from nibbletune.server.replies import Reply
from nibbletune.server.worker import Piece

_Json = dict[str, Any]


class Completion(ABC):
    _PREFIX: ClassVar[str]
    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]
    _OPENING: ClassVar[_Json] = {}  # of each choice in a stream

    def __init__(self, model: str, asked: Asked, pieces: AsyncGenerator[Piece]) -> None:
        self._asked, self._pieces = asked, pieces
        self._texts = dict[int, str]()
        self._tokens = 0
        self._head = {"id": self._PREFIX + uuid4().hex, "created": int(time.time()), "model": model}

    async def whole(self) -> _Json:
        choices = {}
        async with aclosing(self._pieces):
            async for piece in self._pieces:
                self._take(piece)
                if piece.is_last:
                    reply = self._reply(piece)
                    ended = _choice(piece.place, _finish_reason(piece.answer, reply))
                    choices[piece.place] = ended | self._whole(reply)
        listed = [choices[place] for place in sorted(choices)]
        return self._head | {"object": self._WHOLE, "choices": listed, "usage": self._usage()}

    async def chunks(self, *, with_usage: bool) -> AsyncGenerator[_Json]:
        head = self._head | {"object": self._CHUNK} | ({"usage": None} if with_usage else {})
        sent = [Reply()] * len(self._asked.questions)
        async with aclosing(self._pieces):
            for place in range(len(sent)) if self._OPENING else ():  # clients need them in order
                yield head | {"choices": [_choice(place, None) | self._OPENING]}
            async for piece in self._pieces:
                self._take(piece)
                place, reply = piece.place, self._reply(piece)
                before = sent[place]
                thought = reply.thought[len(before.thought) :]
                new = Reply(thought, reply.content[len(before.content) :], reply.calls)
                if any(new):
                    sent[place] = reply
                    yield head | {"choices": [_choice(place, None) | self._change(new)]}
                if piece.is_last:
                    ended = _choice(place, _finish_reason(piece.answer, reply))
                    yield head | {"choices": [ended | self._change(Reply())]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _take(self, piece: Piece) -> None:
        if piece.place not in self._texts:
            self._texts[piece.place] = self._asked.before_text(piece.place, piece.answer.tokens)
        self._texts[piece.place] += piece.text
        self._tokens += len(piece.answer.tokens) * piece.is_last

    def _reply(self, piece: Piece) -> Reply:
        text, after_lead = self._texts[piece.place], self._asked.has_lead(piece.answer.tokens)
        return self._asked.reading.reply(text, after_lead=after_lead, is_whole=piece.is_last)

    def _usage(self) -> _Json:
        read, written = self._asked.prompt_tokens, self._tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    @abstractmethod
    def _whole(self, reply: Reply) -> _Json: ...

    @abstractmethod
    def _change(self, new: Reply) -> _Json: ...


class TextCompletion(Completion):
    _PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def _whole(self, reply: Reply) -> _Json:
        return {"text": reply.content}

    def _change(self, new: Reply) -> _Json:
        return {"text": new.content}


class ChatCompletion(Completion):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _OPENING: ClassVar[_Json] = {"delta": {"role": "assistant", "content": ""}}

    def _whole(self, reply: Reply) -> _Json:
        blank = {"role": "assistant", "content": None if reply.calls else "", "refusal": None}
        return {"message": blank | _fields(reply, list(map(_tool_call, reply.calls)))}

    def _change(self, new: Reply) -> _Json:
        calls = [{"index": index} | _tool_call(call) for index, call in enumerate(new.calls)]
        return {"delta": _fields(new, calls)}


def _choice(place: int, finish_reason: str | None) -> _Json:
    return {"index": place, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(answer: Answer, reply: Reply) -> str:
    return "length" if answer.end == "length" else "tool_calls" if reply.calls else "stop"


def _fields(reply: Reply, calls: list[_Json]) -> _Json:
    fields = {"reasoning_content": reply.thought, "content": reply.content, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _tool_call(call: Call) -> _Json:
    # Mistral's templates take an id back only if it is nine letters or digits.
    name = "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": name, "type": "function", "function": function}
