"""Text that spells a special token. A tokenizer reads it as the token, and not as text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nibbletune.data.answers import THOUGHT_TAG
from nibbletune.data.chat import BLANK_ANSWER, QUESTION, ChatFormat, any_of
from nibbletune.data.records import Bundle, Conversation, Fields, Record
from nibbletune.data.sources import Stream
from nibbletune.errors import NibbletuneError


class SpeltTokens:
    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added if token.special}
        if tokenizer.chat_template:  # some tokens that mark turns are not declared as special
            with suppress(NibbletuneError):
                chat = ChatFormat(tokenizer)
                tokens.update(chat.added_token.findall(chat.render([QUESTION, BLANK_ANSWER])))
        self._pattern = re.compile(any_of(t for t in tokens if not THOUGHT_TAG.fullmatch(t)))

    def note_about(self, record: Record) -> str | None:
        return next(filter(None, map(self.note_about_text, _texts(record))), None)

    def note_about_text(self, text: str) -> str | None:
        found = self._pattern.search(text)
        return f"{found[0]} is read as the special token, not as text" if found else None


def _texts(record: Record) -> Iterable[str]:
    if isinstance(record, Stream):
        return record.pieces()
    if isinstance(record, Bundle):
        return (text for each in record.records for text in _texts(each))
    parts = list(vars(record).values())
    if isinstance(record, Conversation):
        parts = [*record.tools, *(part for turn in record.messages for part in turn.values())]
    if isinstance(record, Fields):
        parts = list(record.values.values())
    return map(str, parts)
