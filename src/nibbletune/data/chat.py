"""A stock chat template, given each message in the form that it wants."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from nibbletune.data.image_turns import as_parts
from nibbletune.data.messages import Message, Tool
from nibbletune.data.templates import best_built_in
from nibbletune.errors import NibbletuneError

Span = tuple[int, int]  # of characters

MARKER = "\U0010fffd"  # private use, so no answer starts or ends with it
QUESTION = {"role": "user", "content": "a"}
BLANK_ANSWER = {"role": "assistant", "content": MARKER}

_WORD = "zqzq"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {_WORD: 1}}}
_CALLING: list[Message] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_THINKING = [QUESTION, {"role": "assistant", "content": "b", "reasoning_content": _WORD}]

_Form = Callable[[Message], Message]


class ChatFormat:
    """With `legacy`, messages go to the template as they are, as in the first layout."""

    def __init__(self, tokenizer: Any, today: date | None = None, *, legacy: bool = False) -> None:
        self.tokenizer, self._today, self.legacy = tokenizer, today or date.today(), legacy
        self._dated = lru_cache(maxsize=2)(self._with_fixed_date)

    def render(
        self, messages: list[Message], tools: Sequence[Tool] = (), *, for_generation: bool = False
    ) -> str:
        try:
            return self._render(messages, self._forms, tools, for_generation)
        except Exception as error:  # a template is a program, and can raise any kind
            raise self.unfit(f"refuses this: {str(error).rstrip('.')}") from None

    def prompt(self, history: list[Message], tools: Sequence[Tool] = ()) -> str:
        """What stands before an answer, in training and in use."""
        return self.render(history, tools, for_generation=True)

    def require_nothing_dropped(self, messages: list[Message], tools: Sequence[Tool]) -> None:
        """Puts a word of its own into each part, and looks for those in the rendering."""
        parts: dict[str, str] = {}

        def word(part: str) -> str:
            parts[made := f"zq{len(parts)}qz"] = part
            return made

        marked = [dict(message) for message in messages]
        for message in marked:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [with_argument(c, word("tool calls")) for c in calls]
            # Some templates leave the text beside an earlier call out, as they do its reasoning.
            if message["content"].strip() and (not calls or message is marked[-1]):
                whose = "text beside a tool call" if calls else f"the {message['role']} message"
                message["content"] = word(whose)
        renamed = [t | {"function": t["function"] | {"name": word("the tools")}} for t in tools]
        answered = marked[-1]["role"] == "assistant"
        text = self.render(marked, renamed, for_generation=not answered)
        if answered and marked[:-1] and not all(made in text for made in parts):
            text += self.prompt(marked[:-1], renamed)  # some write a part only while it is asked
        if dropped := dict.fromkeys(part for made, part in parts.items() if made not in text):
            raise self.unfit(f"drops {' and '.join(dropped)}")

    def unfit(self, fault: str) -> NibbletuneError:
        return NibbletuneError(
            f"the chat template {fault}. Train with --template {best_built_in(self.tokenizer)}, "
            "which renders tools and every turn, or with a Jinja file of your own."
        )

    @cached_property
    def closing_token(self) -> str | None:
        """The token that closes an answer."""
        text = self.render([QUESTION, {"role": "assistant", "content": "b"}])
        changed = self.render([QUESTION, BLANK_ANSWER])
        closing = self.added_token.match(text, difference(text, changed)[1])
        return closing[1] if closing else None

    @cached_property
    def call_closing_token(self) -> str | None:
        last = self.end_of_calls(self._tried(_CALLING, self._forms).partition(_WORD)[2])
        return last[1] if last else None

    def end_of_calls(self, after_arguments: str) -> re.Match[str] | None:
        """Some templates end a call with another token than a plain answer."""
        tokens = list(self.added_token.finditer(after_arguments))
        if not tokens or not self.closing_token:
            return None
        usual = (self.closing_token, self.tokenizer.eos_token)
        return next((token for token in tokens if token[1] in usual), tokens[-1])

    @cached_property
    def added_token(self) -> re.Pattern[str]:
        return re.compile(rf"\s*({any_of(self.tokenizer.get_added_vocab())})")

    @cached_property
    def _forms(self) -> list[_Form]:
        """Each is used only where the template fails without it, and works with it."""
        forms: list[_Form] = []
        trials: list[tuple[list[Message], list[_Form]]] = [
            ([QUESTION | {"content": _WORD}, BLANK_ANSWER], [_text_as_parts]),
            (_THINKING, [_reasoning_as("thinking"), _reasoning_as("reasoning")]),
            (_CALLING, [_arguments_as_text]),
        ]
        for messages, choices in () if self.legacy else trials:
            for tried in (forms, *([choice, *forms] for choice in choices)):
                text = self._tried(messages, tried)
                if _WORD in text and f"{{'{_WORD}'" not in text:  # that is Python's, not JSON
                    forms = tried
                    break
        return forms

    def _tried(self, messages: list[Message], forms: list[_Form]) -> str:
        try:
            return self._render(messages, forms, (), False)
        except Exception:  # any kind
            return ""

    def _render(
        self, messages: list[Message], forms: list[_Form], tools: Sequence[Tool], asked: bool
    ) -> str:
        for form in (as_parts, *forms):
            messages = list(map(form, messages))
        given = list(tools) or None
        template = self._dated(self.tokenizer.get_chat_template(tools=given))
        options = {"tokenize": False, "add_generation_prompt": asked}
        return self.tokenizer.apply_chat_template(
            messages, given, chat_template=template, **options
        )

    def _with_fixed_date(self, template: str) -> str:
        """Llama 3.2's reads the clock, so a run's data would change at midnight."""
        return re.sub(
            r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
            lambda call: call[1] + self._today.strftime(call[2]) + call[1],
            template,
        )


def stop_token_ids(tokenizer: Any) -> list[int]:
    """Those that training ends an answer with."""
    closings: list[str | None] = []
    if tokenizer.chat_template and (chat := ChatFormat(tokenizer)).closing_token:
        closings = [chat.call_closing_token, chat.closing_token]
    tokens = [tokenizer.eos_token_id, *map(tokenizer.get_added_vocab().get, closings)]
    return list(dict.fromkeys(token for token in tokens if token is not None))


def _text_as_parts(message: Message) -> Message:
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _reasoning_as(key: str) -> _Form:
    return lambda turn: {key if k == "reasoning_content" else k: v for k, v in turn.items()}


def _arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        written = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return function | {"arguments": written}

    calls = [c | {"function": as_text(c["function"])} for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def with_argument(call: dict[str, Any], word: str) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": function["arguments"] | {"zzq": word}}}


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that matches the longest of them."""
    longest_first = sorted(filter(str.strip, tokens), key=len)[::-1]
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def difference(text: str, other: str) -> Span:
    """The part of `text` that `other` does not share."""
    start = shared_start(text, other)
    return start, len(text) - shared_start(text[start:][::-1], other[start:][::-1])


def shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])
