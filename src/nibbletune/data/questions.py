"""Rows that await a language model's answer, laid out as in training."""

from collections.abc import Iterator, Sequence
from typing import Any

from nibbletune.data.answers import Answers
from nibbletune.data.chat import ChatFormat
from nibbletune.data.encoding import encode_prompt
from nibbletune.data.messages import Message, Tool
from nibbletune.data.records import Conversation, Exchange, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.formats.prompting import Prompting


class QuestionEncoder(RowEncoder):
    def __init__(self, tokenizer: Any, max_length: int, prompting: Prompting) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._answers = Answers(ChatFormat(tokenizer, prompting.today, legacy=prompting.legacy))

    def draft(self, record: Record) -> list[Draft]:
        if isinstance(record, Exchange):
            record = Conversation([{"role": "user", "content": record.prompt}])
        assert isinstance(record, Conversation)
        turns, tools, system = record.messages, record.tools, self._prompting.system
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        tokens = self.tokens_of(turns, tools)
        if len(tokens) >= self._max_length:  # a cut prompt would ask something else
            raise Skip(f"the prompt fills all {self._max_length:,} tokens")
        lead = self._answers.lead(turns, tools) if self._tokenizer.chat_template else ""
        return [Draft("", extras={"tokens": tokens, "lead": lead, "has_tools": bool(tools)})]

    def tokens_of(self, turns: list[Message], tools: Sequence[Tool]) -> list[int]:
        return encode_prompt(turns, tools, self._tokenizer, self._prompting)

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        for (draft,) in rows:
            extras = dict(draft.extras or {})
            yield [Encoded(extras.pop("tokens"), [], extras=extras)]


def after_lead(tokens: list[int], lead: str, tokenizer: Any) -> list[int]:
    """An answer without the text that the template opens every answer with."""
    counts = range(1, min(len(tokens), len(lead.encode())) + 1) if lead.strip() else ()
    return tokens[next((n for n in counts if tokenizer.decode(tokens[:n]) == lead), 0) :]
