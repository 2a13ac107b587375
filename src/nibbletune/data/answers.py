"""A conversation as texts in which each trained answer follows the prompt that asks for it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from nibbletune.data.chat import (
    BLANK_ANSWER,
    MARKER,
    ChatFormat,
    Span,
    difference,
    shared_start,
    with_argument,
)
from nibbletune.data.messages import Message, Tool, is_answer
from nibbletune.data.templates import THINKING, with_thinking_on
from nibbletune.errors import NibbletuneError

THOUGHT_TAG = re.compile(r"</?[\w:]*(?:think|thought|reasoning)\w*>|\[/?THINK\]", re.IGNORECASE)

_THOUGHT, _CONTENT = "\U0010fffc", "\U0010fffb"
_PART_OF_A_TAG = re.compile(r"(<[^<>]*|\[[^][]*)\Z")
_PLACEHOLDER = re.compile(r"zq(\d+)qz")


class Rendered(NamedTuple):
    text: str
    answers: list[Span]


class _Shown(NamedTuple):
    """A conversation up to an answer, as the template renders it."""

    messages: list[Message]
    tools: Sequence[Tool]
    text: str


class _NoRoomForThought(NibbletuneError):
    pass


class _Frame(NamedTuple):
    """What a template writes around the contents of turns with these roles, as format strings."""

    whole: str
    examples: list[list[str]]  # in each, every second part is an answer
    verbatim: bool  # the one example is the start of the whole


def is_in_a_thought(text: str, *, at_first: bool = False) -> bool:
    """Whether one is still open where the text ends."""
    tags = THOUGHT_TAG.findall(text)
    return tags[-1][1] != "/" if tags else at_first


def after_thoughts(text: str) -> str:
    """The answer itself, without the spaces around it."""
    return text[max((tag.end() for tag in THOUGHT_TAG.finditer(text)), default=0) :].strip()


class Answers:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._frame = lru_cache(maxsize=256)(self._find_frame)

    def examples(self, messages: list[Message], tools: Sequence[Tool] = ()) -> list[Rendered]:
        """One, unless the template rewrites earlier turns. `messages` ends with an answer."""
        framed = None if tools else self._by_frame(messages)
        try:
            return framed or self._by_rendering(messages, tools)
        except _NoRoomForThought as fault:
            raise self._with_a_fix(str(fault), messages, tools) from None

    def lead(self, history: list[Message], tools: Sequence[Tool]) -> str:
        """What the model is taught to write before a plain answer, such as an empty thought."""
        with suppress(NibbletuneError):
            return self._before_answer(BLANK_ANSWER, history, tools)
        return ""

    def split_thought(
        self, written: str, history: list[Message], tools: Sequence[Tool]
    ) -> tuple[str, str] | None:
        """The reasoning and the answer, if what a model wrote has the form of both."""
        with suppress(NibbletuneError):
            thinking = BLANK_ANSWER | {"reasoning_content": _THOUGHT}
            before, _, between = self._before_answer(thinking, history, tools).partition(_THOUGHT)
            thought, found, answer = written.lstrip().partition(between.strip() or MARKER)
            if found and thought.startswith(before.strip()):
                return thought.removeprefix(before.strip()).strip(), answer.lstrip("\n")
        return None

    def _before_answer(self, answer: Message, history: list[Message], tools: Sequence[Tool]) -> str:
        prompt = self._chat.prompt(history, tools)
        answer = answer | {"content": _CONTENT}  # it is found by how it differs from a blank one
        text = self._last_answer(self._shown([*history, answer], tools), prompt).text
        return text[len(prompt) : max(text.rfind(_CONTENT), 0)]

    def _by_rendering(self, messages: list[Message], tools: Sequence[Tool]) -> list[Rendered]:
        """From the last answer backwards. An earlier one joins an example if it stands right."""
        examples: list[Rendered] = []
        shown = None
        for index in reversed([i for i, message in enumerate(messages) if is_answer(message)]):
            prompt = self._chat.prompt(messages[:index], tools) if index else ""
            if shown and (span := self._place_in(examples[0].text, shown, index, prompt)):
                examples[0].answers.insert(0, span)
                continue
            shown = self._shown(messages[: index + 1], tools)
            self._chat.require_nothing_dropped(shown.messages, tools)
            examples.insert(0, self._last_answer(shown, prompt))
        return examples

    def _place_in(self, text: str, shown: _Shown, index: int, prompt: str) -> Span | None:
        """Of an earlier answer, if it follows its own prompt and is written as a last one is."""
        if self._chat.legacy:
            return self._span(shown, index, prompt)
        if not text.startswith(prompt):
            return None
        message, (start, end) = shown.messages[index], self._span(shown, index, prompt)
        written, parts = text[start:end], _thoughts(message)
        closing = self._chat.closing_token
        if "tool_calls" in message:
            parts.append(message["content"].rpartition("</think>")[2].strip())
            closing = self._chat.call_closing_token
        if not written.endswith(closing or ""):
            return None
        is_whole = text.startswith(shown.text[:end]) and all(part in written for part in parts)
        return (start, end) if is_whole else None

    def _last_answer(self, shown: _Shown, prompt: str) -> Rendered:
        answer = shown.messages[-1]
        if self._chat.legacy or not prompt:
            start, end = self._span(shown, len(shown.messages) - 1, prompt)
            prompt, written = shown.text[:start], shown.text[start:end]
        else:
            written, unshared = self._after(prompt, shown)
            if unshared:
                written = self._following(prompt, unshared, written, shown)
        if not all(thought in written for thought in _thoughts(answer)):
            raise _NoRoomForThought("drops the answer's reasoning")
        if not self._chat.closing_token:
            written += self._chat.tokenizer.eos_token or ""
        return Rendered(prompt + written, [(len(prompt), len(prompt + written))])

    def _after(self, prompt: str, shown: _Shown) -> tuple[str, str]:
        """The last answer, and the end of its prompt if the rendering parts from that."""
        (*earlier, asking, answer), tools, text = shown
        start, end = self._span(shown, len(earlier) + 1, prompt)
        if text.startswith(prompt):
            return text[start:end], ""
        # The two may differ early on too, so they are compared from the end of the turn before.
        changed = [*earlier, asking | {"content": MARKER}]
        ending = prompt[difference(prompt, self._chat.prompt(changed, tools))[1] :]
        at = difference(text, self._chat.render([*changed, answer], tools))[1]
        if at > start:
            raise self._chat.unfit("writes an answer before the turn that it follows")
        if text.startswith(ending, at):
            return text[at + len(ending) : end], ""
        shared = _PART_OF_A_TAG.sub("", ending[: shared_start(ending, text[at:start])])
        return text[at + len(shared) : end], ending

    def _following(self, prompt: str, ending: str, written: str, shown: _Shown) -> str:
        """An answer after a prompt that opens or closes a thought, as the rendering does not."""
        *history, answer = shown.messages
        thoughts = _thoughts(answer)
        if not thoughts:  # best is the template's own way to close one
            thinking = [*history, answer | {"reasoning_content": _THOUGHT}]
            with suppress(NibbletuneError):
                own, unshared = self._after(prompt, self._shown(thinking, shown.tools))
                if not unshared and own.lstrip().startswith(_THOUGHT):
                    return own.replace(_THOUGHT, "", 1)
        opening = next(iter(THOUGHT_TAG.findall(ending)[-1:]), "/")
        if "/" in opening or not ending.rstrip().endswith(opening):
            if thoughts and re.search("think|thought", ending, re.IGNORECASE):
                raise _NoRoomForThought("closes the thought in its prompt, and this row has one")
            return written
        closing = f"{opening[0]}/{opening[1:]}"
        if written.lstrip().startswith(opening):
            return written.lstrip().removeprefix(opening).lstrip("\n")
        if closing in written:
            return written
        return "\n\n".join(thoughts) + f"\n{closing}\n\n" + written.lstrip("\n")

    def _with_a_fix(
        self, fault: str, messages: list[Message], tools: Sequence[Tool]
    ) -> NibbletuneError:
        tokenizer = copy(self._chat.tokenizer)
        tokenizer.chat_template = with_thinking_on(tokenizer.get_chat_template())
        with suppress(NibbletuneError):
            Answers(ChatFormat(tokenizer))._by_rendering(messages, tools)
            return NibbletuneError(
                f"the chat template {fault}. Train with --template {THINKING}, which is the "
                "model's own with thinking switched on."
            )
        return self._chat.unfit(fault)

    def _span(self, shown: _Shown, index: int, prompt: str) -> Span:
        """Where an answer lies, from what changes when it is replaced.

        Templates trim content and rewrite earlier turns, so neither a search for the content
        nor a rendering of the first turns alone would find it.
        """
        messages, tools, text = shown

        def span_of(stand_in: Message) -> Span:
            changed = [*messages[:index], stand_in, *messages[index + 1 :]]
            return difference(text, self._chat.render(changed, tools))

        # Whatever the template puts between its prompt and the answer is the model's to write.
        prompted = len(prompt) if text.startswith(prompt) else 0
        if "tool_calls" in messages[index]:
            start = prompted or span_of(BLANK_ANSWER)[0]
            end = span_of(_with_another_argument(messages[index]))[1]
            end += shared_start(text[end:], self._after_calls(messages[: index + 1], tools))
        else:
            start, end = span_of(BLANK_ANSWER)
            if prompted and (prompted < start or not self._chat.legacy):
                start = prompted
        closing = self._chat.added_token.match(text, end)
        return start, closing.end() if closing else end

    def _after_calls(self, messages: list[Message], tools: Sequence[Tool]) -> str:
        """What follows the last turn's arguments, up to the token that closes it."""
        chat = self._chat
        text = chat.render(messages, tools)
        changed = chat.render([*messages[:-1], _with_another_argument(messages[-1])], tools)
        rest = text[difference(text, changed)[1] :].rstrip()
        last = chat.end_of_calls(rest)
        return rest[: last.start()] if last else rest

    def _shown(self, messages: list[Message], tools: Sequence[Tool]) -> _Shown:
        return _Shown(messages, tools, self._chat.render(messages, tools))

    def _by_frame(self, messages: list[Message]) -> list[Rendered] | None:
        """The usual case, in one rendering: the text is the contents inside a known frame."""
        if any(len(message) > 2 or not message["content"].strip() for message in messages):
            return None
        frame = self._frame(tuple(message["role"] for message in messages))
        contents = [message["content"] for message in messages]
        if frame is None or (not frame.verbatim and any(map(THOUGHT_TAG.search, contents))):
            return None
        text = self._chat.render(messages)
        for filling in (contents, [content.strip() for content in contents]):
            if frame.whole.format(*filling) == text:
                return [_filled(parts, filling) for parts in frame.examples]
        return None

    def _find_frame(self, roles: tuple[str, ...]) -> _Frame | None:
        messages = [{"role": role, "content": f"zq{i}qz"} for i, role in enumerate(roles)]
        text = self._chat.render(messages)
        if _PLACEHOLDER.findall(text) != list(map(str, range(len(roles)))):
            return None
        examples = self._by_rendering(messages, ())
        verbatim = len(examples) == 1 and text.startswith(examples[0].text.rpartition("qz")[0])
        return _Frame(_as_format(text), list(map(_parts, examples)), verbatim)


def _thoughts(answer: Message) -> list[str]:
    inline = answer["content"].rpartition("</think>")[0]
    parts = [*re.split("</?think>", inline), answer.get("reasoning_content", "")]
    return [part.strip() for part in parts if part.strip()]


def _with_another_argument(message: Message) -> Message:
    *earlier, last = message["tool_calls"]
    return message | {"tool_calls": [*earlier, with_argument(last, "zq")]}


def _as_format(text: str) -> str:
    return _PLACEHOLDER.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))


def _parts(example: Rendered) -> list[str]:
    edges = [0, *(edge for span in example.answers for edge in span)]
    return [_as_format(example.text[start:end]) for start, end in pairwise(edges)]


def _filled(parts: list[str], contents: list[str]) -> Rendered:
    texts = [part.format(*contents) for part in parts]
    edges = list(accumulate(map(len, texts)))
    return Rendered("".join(texts), list(zip(edges[::2], edges[1::2], strict=True)))
