"""Finding the answers in a conversation rendered by a stock chat template."""

import re
from bisect import bisect_left
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from nibbletune.errors import NibbletuneError

Messages = list[dict[str, str]]

# For conversations, when the model has no template of its own.
DEFAULT_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)

_MARKER = "\U0010fffd"  # private use, so no answer starts or ends with it


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # ranges of characters


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: Messages, *, for_generation: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=for_generation
                )
            )
        except TemplateError as error:
            raise NibbletuneError(f"the model's chat template refuses this: {error}") from None

    def render_with_answers(self, messages: Messages) -> Rendered:
        """The text up to the end of the last answer. `messages` ends with the assistant's turn."""
        text, answers = self.render(messages), []
        for index, message in enumerate(messages):
            start, end = self._content_range(messages, index, text)
            if message["role"] != "assistant":
                continue
            # Whatever the template puts between its prompt and the answer is the model's to write.
            prompt = self.render(messages[:index], for_generation=True) if index else text
            if text.startswith(prompt):
                start = min(start, len(prompt))
            if closing := self._end_token.match(text, end):
                end = closing.end()
            elif index == len(messages) - 1:
                text = text[:end] + (self.tokenizer.eos_token or "")
                end = len(text)
            answers.append((start, end))
        return Rendered(text[: answers[-1][1]], answers)

    def end_token_id(self) -> int | None:
        """The token that closes an answer."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        text = self.render_with_answers(exchange).text
        last = self.tokenizer(text, add_special_tokens=False).input_ids[-1]
        return last if last in self.tokenizer.added_tokens_decoder else None

    def _content_range(self, messages: Messages, index: int, text: str) -> tuple[int, int]:
        """Where one turn's content lies, from what changes when it is replaced.

        Templates trim content and rewrite earlier turns, so neither a search for the content
        nor a rendering of the first turns alone would find it.
        """
        role = messages[index]["role"]
        marked = self.render(
            [*messages[:index], {"role": role, "content": _MARKER}, *messages[index + 1 :]]
        )
        if _MARKER not in marked:
            raise NibbletuneError(f"the model's chat template drops the {role} message.")
        start = _shared_start(text, marked)
        return start, len(text) - _shared_start(text[start:][::-1], marked[start:][::-1])

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        longest_first = sorted((token for token in added if token.strip()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _shared_start(a: str, b: str) -> int:
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])


def stop_token_ids(tokenizer: Any) -> list[int]:
    closing = ChatFormat(tokenizer).end_token_id() if tokenizer.chat_template else None
    return [token for token in (tokenizer.eos_token_id, closing) if token is not None]
