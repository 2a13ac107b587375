"""Records as tokens, with the ranges that a language model is trained on."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from nibbletune.data.answers import Answers
from nibbletune.data.chat import ChatFormat, Span
from nibbletune.data.fields import text_of
from nibbletune.data.messages import Message, Tool
from nibbletune.data.records import Conversation, Exchange, Record, Text
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder
from nibbletune.data.sources import Stream
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting

SEPARATOR = "\n"

_OVERLAP = 256  # tokens. Text further off than this does not change how a word is cut.
_TOKENS_AT_A_JOIN = 3
_RUNS_ON = "a prompt runs straight into its completion; end it with a space or a line break"
_USUAL_CHARACTERS_PER_TOKEN = 4


class NeedsTemplate(Exception):
    """The data holds a conversation, and the model has no chat template."""


class NeedsSeparator(Exception):
    """A question would run into its answer, and the model has no chat template."""


class Encoder(RowEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> None:
        if not tokenizer.is_fast or tokenizer.eos_token_id is None:
            raise NibbletuneError("The model needs a tokenizer.json, and an end-of-sequence token.")
        super().__init__(tokenizer, max_length, prompting)
        self._on_inputs = on_inputs
        self._answers = Answers(ChatFormat(tokenizer, prompting.today, legacy=prompting.legacy))
        self._lead, self._end = _leading_tokens(tokenizer), int(tokenizer.eos_token_id)
        self._ending = lru_cache(maxsize=256)(lambda text: self._tokenize([text])[0].ids[-1:])
        self._systems: set[str | None] = set()  # of the rows so far, until two differ
        self._joins_prompts = False  # whether one was laid out without a template

    def used(self) -> Prompting:
        separator = self._prompting.separator
        if self._tokenizer.chat_template:
            separator = None
        elif self._joins_prompts:
            separator = separator or ""
        shared = len(self._systems) == 1 and not self._prompting.legacy
        system = next(iter(self._systems)) if shared else None
        return self._prompting.model_copy(update={"separator": separator, "system": system or None})

    def draft(self, record: Record) -> list[Draft]:
        """A conversation can take several examples."""
        if isinstance(record, Exchange) and self._tokenizer.chat_template:
            turns = {"user": record.prompt, "assistant": record.completion}
            record = Conversation([{"role": role, "content": text} for role, text in turns.items()])
        if isinstance(record, Conversation):
            return self._conversation(record.messages, record.tools)
        self._systems.add(None)
        if isinstance(record, Text):
            return [Draft(record.text, prompt=record.text[: record.start])]
        assert isinstance(record, Exchange)
        if self._prompting.separator is None and self._runs_on(record) and not record.continues:
            raise NeedsSeparator
        self._joins_prompts = True
        prompt = self._prompting.with_separator(record.prompt)
        return [Draft(prompt + record.completion, prompt=prompt)]

    def note_about(self, record: Record) -> str | None:
        return _RUNS_ON if self._runs_on(record) else None

    def _runs_on(self, record: Record) -> bool:
        """Whether nothing at all stands between a prompt and its answer."""
        if not isinstance(record, Exchange) or self._tokenizer.chat_template:
            return False
        join = self._prompting.with_separator(record.prompt)[-1:] + record.completion[0]
        return len(join) == 2 and not any(map(str.isspace, join))

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        drafts = [draft for row in rows for draft in row]
        texts = iter(self._tokenize([draft.text for draft in drafts]))
        prompts = iter(self._tokenize([draft.prompt for draft in drafts if draft.prompt]))
        for row in rows:
            examples = []
            for draft in row:
                if draft.prompt is None:
                    whole = self._answered(draft, next(texts))
                else:
                    head = next(prompts).ids if draft.prompt else []
                    whole = [self._continuation(draft, next(texts), head)]
                examples += [self.finished(draft, each) for each in whole]
            yield examples

    def length_allowed(self, draft: Draft) -> int:
        return self._max_length

    def finished(self, draft: Draft, whole: Encoded) -> Encoded:
        tokens, length = whole.tokens, self.length_allowed(draft)
        trained = [(0, len(tokens))] if self._on_inputs else whole.trained
        return Encoded(tokens[:length], trained, truncated=len(tokens) > length)

    def _conversation(self, messages: list[Message], tools: list[Tool]) -> list[Draft]:
        if not self._tokenizer.chat_template:
            raise NeedsTemplate
        if self._prompting.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._prompting.system}, *messages]
        if len(self._systems) < 2:
            self._systems.add(messages[0]["content"] if messages[0]["role"] == "system" else None)
        drafts = [Draft(*example) for example in self._answers.examples(messages, tools)]
        if len(drafts) > 2:  # each holds the turns before it, so the last can be far too long
            del drafts[bisect_left(drafts, True, key=self._answers_too_late) + 1 :]
        return drafts

    def _answers_too_late(self, draft: Draft) -> bool:
        prompt = draft.text[: draft.answers[0][0]]
        is_long = len(prompt) > _USUAL_CHARACTERS_PER_TOKEN * self._max_length
        return is_long and len(self._tokenize([prompt])[0]) >= self._max_length

    def _answered(self, draft: Draft, encoding: Any) -> list[Encoded]:
        """An answer that would change its prompt's last token is an example of its own."""
        tokens, offsets = encoding.ids, encoding.offsets
        trained, apart = [], []
        for start, end in draft.answers:
            first, last = _tokens_of(offsets, (start, end))
            near = offsets[max(first - _TOKENS_AT_A_JOIN, 0)][0]
            is_clean = offsets[first][0] >= start and (
                not first or self._ending(draft.text[near:start]) == [tokens[first - 1]]
            )
            if not (is_clean or self._prompting.legacy or first >= self.length_allowed(draft)):
                head = self._tokenize([draft.text[:start]])[0].ids
                if tokens[: len(head)] == head:
                    first = len(head)
                elif own := self._apart(head, draft.text[start:end], tokens[:last]):
                    apart.append(Encoded(own, [(len(head), len(own))]))
                    continue
            trained.append((first, last))
        if apart and trained:
            tokens = tokens[: trained[-1][1]]
        return [Encoded(tokens, trained)] * bool(trained) + apart

    def _apart(self, head: list[int], answer: str, together: list[int]) -> list[int] | None:
        """Generation starts from the prompt's own tokens. None if that changes the text."""
        tokens = head + self._tokenize([answer])[0].ids
        decode = self._tokenizer.backend_tokenizer.decode
        return tokens if decode(tokens, False) == decode(together, False) else None

    def windows(self, stream: Stream) -> Iterator[list[Encoded]]:
        waiting, size = list(self._lead), self._max_length
        self._systems.add(None)
        for tokens in self._stream_tokens(stream):
            waiting += tokens
            whole = len(waiting) - len(waiting) % size
            yield [Encoded(waiting[at : at + size], [(0, size)]) for at in range(0, whole, size)]
            del waiting[:whole]
        yield [Encoded(waiting, [(0, size)])] if waiting else []

    def _stream_tokens(self, stream: Stream) -> Iterator[list[int]]:
        """The tokens of the whole file. Pieces overlap, so that no cut falls inside a word."""
        text, done = "", 0
        for piece in stream.pieces():
            text += piece
            (encoding,) = self._tokenize([text])
            starts = [start for start, _ in encoding.offsets]
            first = bisect_left(starts, done)
            if len(starts) - first > 2 * _OVERLAP:
                cut, kept = starts[-_OVERLAP], starts[-2 * _OVERLAP]
                yield encoding.ids[first : bisect_left(starts, cut)]
                text, done = text[kept:], cut - kept
        if text.strip():
            (encoding,) = self._tokenize([text])
            yield encoding.ids[bisect_left([start for start, _ in encoding.offsets], done) :]

    def _continuation(self, draft: Draft, encoding: Any, head: list[int]) -> Encoded:
        tokens, start, join = encoding.ids, len(head), len(draft.prompt or "")
        if tokens[:start] != head:  # a token spans the join
            if apart := self._apart(head, draft.text[join:], tokens):
                tokens = apart
            else:
                start = _tokens_of(encoding.offsets, (join, len(draft.text)))[0]
        lead = _missing(self._lead, tokens)
        tokens = lead + tokens + [self._end] * (tokens[-1:] != [self._end])
        return Encoded(tokens, [(len(lead) + start, len(tokens))])

    def _tokenize(self, texts: list[str]) -> list[Any]:
        # Quietly: it would warn about lengths that we cut anyway.
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options).encodings if texts else []


def encode_prompt(
    messages: list[Message],
    tools: Sequence[Tool],
    tokenizer: Any,
    prompting: Prompting | None = None,
    expand: Callable[[str], str] = str,
) -> list[int]:
    """As training lays out what comes before an answer. `expand` may change the text."""
    prompting = prompting or Prompting()
    messages = [turn | {"content": text_of(turn["content"], "the prompt")} for turn in messages]
    if tokenizer.chat_template:
        chat = ChatFormat(tokenizer, prompting.today, legacy=prompting.legacy)
        chat.require_nothing_dropped(messages, tools)
        text = expand(chat.prompt(messages, tools))
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if len(messages) > 1 or tools:
        raise NibbletuneError("The model has no chat template, so it takes no --system or --tools.")
    text = messages[0]["content"] and prompting.with_separator(messages[0]["content"])
    tokens = tokenizer(expand(text), add_special_tokens=False, verbose=False).input_ids
    return _missing(_leading_tokens(tokenizer), tokens) + tokens


def _leading_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return list(encoded.input_ids[: [*encoded.special_tokens_mask, 0].index(0)])


def _missing(lead: list[int], tokens: list[int]) -> list[int]:
    """A text that spells out its own BOS gets no second one."""
    return [] if tokens[: len(lead)] == lead else lead


def _tokens_of(offsets: list[Span], span: Span) -> tuple[int, int]:
    # Some tokenizers trim offsets, which leaves a token of spaces with none.
    return (
        bisect_right(offsets, span[0], key=lambda offset: offset[1]),
        bisect_left(offsets, span[1], key=lambda offset: min(offset[0], offset[1] - 1)),
    )
