"""Records as tokens, with a mask of the ones that are trained on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.chat import DEFAULT_TEMPLATE, ChatFormat, Messages
from nibbletune.data.records import (
    Columns,
    Conversation,
    Exchange,
    Record,
    Stream,
    Text,
    read_records,
)
from nibbletune.errors import NibbletuneError, log


@dataclass(frozen=True)
class Example:
    tokens: torch.Tensor
    supervised: torch.Tensor  # never the first token: nothing precedes it
    label: int | None = None  # a classifier's one target, in place of tokens

    @classmethod
    def of(cls, tokens: list[int], supervised: list[bool]) -> "Example":
        mask = [False, *supervised[1:]] if tokens else []
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.tensor(mask, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> int:
        return int(self.supervised.sum()) if self.label is None else 1


@dataclass
class Dataset:
    path: Path
    examples: list[Example] = field(default_factory=list)
    truncated: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def highest_token(self) -> int:
        return max(int(example.tokens.max()) for example in self.examples)

    def summary(self) -> str:
        tokens = sum(len(example) for example in self.examples)
        targets = sum(example.targets for example in self.examples)
        notes = [f"{count:,} skipped ({reason})" for reason, count in self.skipped.items()]
        if self.truncated:
            notes.append(f"{self.truncated:,} cut short (raise --max-length to keep them whole)")
        counts = f"{len(self.examples):,} examples, {tokens:,} tokens, {targets:,} supervised"
        return "; ".join([f"{self.path}: {counts}", *notes])


def load_dataset(path: Path, tokenizer: Any, max_length: int, columns: Columns) -> Dataset:
    """Gives the tokenizer the default chat template, if the data needs one and it has none."""
    if not tokenizer.is_fast or tokenizer.eos_token_id is None:
        raise NibbletuneError("The model needs a tokenizer.json, and an end-of-sequence token.")
    records = list(read_records(path, columns))
    if not tokenizer.chat_template and any(isinstance(r, Conversation) for _, r in records):
        log.warning("The model has no chat template; using plain 'User:' and 'Assistant:' turns.")
        tokenizer.chat_template = DEFAULT_TEMPLATE

    dataset, encoder = Dataset(path), _Encoder(tokenizer, max_length)
    for place, record in records:
        if reason := _nothing_to_learn(record):
            dataset.skipped[reason] += 1
            continue
        try:
            pieces = list(encoder.encode(record))
        except NibbletuneError as error:
            raise NibbletuneError(f"{place}: {error}") from None
        for tokens, supervised in pieces:
            example = Example.of(tokens[:max_length], supervised[:max_length])
            too_long = len(tokens) > max_length
            if example.targets:
                dataset.examples.append(example)
                dataset.truncated += too_long
            else:
                reason = f"no answer within --max-length {max_length}" if too_long else "too short"
                dataset.skipped[reason] += 1
    if not dataset.examples:
        raise NibbletuneError(f"Nothing to learn from or to score. {dataset.summary()}.")
    return dataset


def encode_prompt(prompt: str, tokenizer: Any) -> list[int]:
    """As training lays out the prompt of an exchange."""
    if not tokenizer.chat_template:
        return _plain_tokens(tokenizer, prompt)[0]
    text = ChatFormat(tokenizer).render([{"role": "user", "content": prompt}], for_generation=True)
    return list(tokenizer(text, add_special_tokens=False).input_ids)


def _nothing_to_learn(record: Record) -> str | None:
    match record:
        case Conversation(messages):
            answers = [turn["content"] for turn in messages if turn["role"] == "assistant"]
            return None if "".join(answers).strip() else "no assistant answer"
        case Exchange(_, completion):
            return None if completion.strip() else "empty completion"
        case _:
            return None if record.text.strip() else "empty text"


def _tokens(tokenizer: Any, text: str, *, special: bool) -> Any:
    return tokenizer(
        text,
        add_special_tokens=special,
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        verbose=False,  # it would warn about lengths that we cut anyway
    )


def _plain_tokens(tokenizer: Any, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    """With whatever the tokenizer puts before a text, and nothing that it puts after."""
    encoded = _tokens(tokenizer, text, special=True)
    length = len(encoded.input_ids)
    while length > 1 and encoded.special_tokens_mask[length - 1]:
        length -= 1
    return encoded.input_ids[:length], encoded.offset_mapping[:length]


def _touches(offsets: list[tuple[int, int]], ranges: list[tuple[int, int]]) -> list[bool]:
    # Some tokenizers trim offsets, which leaves a token of spaces with none.
    return [
        any(last > start and min(first, last - 1) < end for start, end in ranges)
        for first, last in offsets
    ]


class _Encoder:
    def __init__(self, tokenizer: Any, window: int) -> None:
        self.tokenizer, self.window, self.chat = tokenizer, window, ChatFormat(tokenizer)

    def encode(self, record: Record) -> Iterator[tuple[list[int], list[bool]]]:
        match record:
            case Conversation(messages):
                yield self._conversation(messages)
            case Exchange(prompt, completion) if self.tokenizer.chat_template:
                turns = {"user": prompt, "assistant": completion}
                yield self._conversation([{"role": r, "content": c} for r, c in turns.items()])
            case Exchange(prompt, completion):
                yield self._continuation(prompt, completion)
            case Text(text):
                yield self._continuation("", text)
            case Stream(text):
                tokens, _ = _plain_tokens(self.tokenizer, text)
                for start in range(0, len(tokens), self.window):
                    window = tokens[start : start + self.window]
                    yield window, [True] * len(window)

    def _conversation(self, messages: Messages) -> tuple[list[int], list[bool]]:
        answered = [turn["role"] == "assistant" and turn["content"].strip() for turn in messages]
        last = max(index for index, answer in enumerate(answered) if answer)
        text, answers = self.chat.render_with_answers(messages[: last + 1])
        encoded = _tokens(self.tokenizer, text, special=False)
        return encoded.input_ids, _touches(encoded.offset_mapping, answers)

    def _continuation(self, prompt: str, answer: str) -> tuple[list[int], list[bool]]:
        text = prompt + answer
        tokens, offsets = _plain_tokens(self.tokenizer, text)
        supervised = _touches(offsets, [(len(prompt), len(text))])
        head = _plain_tokens(self.tokenizer, prompt)[0]
        if prompt and tokens[: len(head)] != head:
            # A token spans the join, and generation will start from the prompt's own tokens.
            apart = head + _tokens(self.tokenizer, answer, special=False).input_ids
            if self.tokenizer.decode(apart) == self.tokenizer.decode(tokens):
                tokens, supervised = apart, [index >= len(head) for index in range(len(apart))]
        if tokens[-1:] == [self.tokenizer.eos_token_id]:
            return tokens, supervised
        return [*tokens, self.tokenizer.eos_token_id], [*supervised, True]
