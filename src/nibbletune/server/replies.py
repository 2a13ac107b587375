"""What a model wrote in a chat, as its reasoning, its text and its tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nibbletune.data.answers import Answers
from nibbletune.data.chat import QUESTION, any_of
from nibbletune.data.messages import Message, Tool
from nibbletune.server import markup
from nibbletune.server.calls import Call, CallFormat, forced_call
from nibbletune.server.thoughts import ThoughtFormat

_PART_OF_A_TAG = re.compile(r"(<[^<>\s]{0,40}|\[/?[A-Z_]{0,40})\Z")


class Reply(NamedTuple):
    thought: str = ""
    content: str = ""
    calls: Sequence[Call] = ()


class ReplyFormat:
    """What a chat template shows of the way its model writes."""

    def __init__(self, tokenizer: Any, answers: Answers) -> None:
        self._answers = answers
        added = tokenizer.added_tokens_decoder.values()
        self.special = re.compile(any_of(token.content for token in added if token.special))
        self.thoughts = ThoughtFormat.of(answers)

    @cached_property
    def calls(self) -> CallFormat | None:
        return CallFormat.of(self._after_thought)

    def _after_thought(self, answer: Message, tools: list[Tool]) -> str:
        text = markup.taught(self._answers, answer, tools)
        lead = self._answers.lead([QUESTION], tools)
        if lead.strip() and text.startswith(lead):
            return text.removeprefix(lead)
        if self.thoughts and self.thoughts.closing in text:
            return self.thoughts.split(text, is_whole=True)[1]
        return text


@dataclass(frozen=True)
class Reading:
    """How to read the answers to one request. By default, they are plain text."""

    form: ReplyFormat | None = None  # given if they may hold markup
    tools: Sequence[Tool] = ()
    is_forced: bool = False  # held to be one call
    most_calls: int | None = None

    def reply(self, text: str, *, after_lead: bool, is_whole: bool) -> Reply:
        """Of an unfinished text, what no later token can change."""
        if self.is_forced:
            return Reply(calls=forced_call(text) if is_whole else ())
        if not (form := self.form):
            return Reply(content=text)
        thought, calls = "", list[Call]()
        if form.thoughts and not after_lead:
            thought, text = form.thoughts.split(text, is_whole=is_whole)
        if self.tools and form.calls:
            text, calls = form.calls.split(text, self.tools, is_whole=is_whole)
        if not is_whole:
            thought, text = (_PART_OF_A_TAG.sub("", part) for part in (thought, text))
        thought, text = (form.special.sub("", part) for part in (thought, text))
        return Reply(thought, text, calls[: self.most_calls])
