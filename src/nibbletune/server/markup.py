"""Finding a template's markup in what a model writes, which may differ from it in its spaces."""

import re

from nibbletune.data.answers import Answers
from nibbletune.data.chat import QUESTION
from nibbletune.data.messages import Message, Tool

TAG = r"<[^<>]*>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{TAG}|[\w=]+|\S")


def taught(answers: Answers, answer: Message, tools: list[Tool]) -> str:
    """What training would have the model write for this answer."""
    text, spans = answers.examples([QUESTION, {"role": "assistant"} | answer], tools)[-1]
    return text[slice(*spans[-1])]


def pieces(markup: str) -> list[str]:
    return _PIECE.findall(markup)


def loosely(markup: str) -> str:
    """A pattern."""
    return "".join(rf"\s*{re.escape(piece)}" for piece in pieces(markup))


def without_start(text: str, markup: str) -> str:
    """Without as much of the markup as it starts with."""
    for piece in pieces(markup):
        if not text.lstrip().startswith(piece):
            break
        text = text.lstrip().removeprefix(piece)
    return text


def surely_before(marker: str, text: str) -> str:
    """The start of an unfinished text that no later token can make part of the marker."""
    if marker in text:
        return text.partition(marker)[0]
    begun = (marker[:length] for length in range(len(marker) - 1, 0, -1))
    return text.removesuffix(next(filter(text.endswith, begun), ""))
