"""A decoder that learns to continue texts, and to answer prompts and conversations."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from nibbletune.adapters.config import TaskType
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.encoding import Encoder, encode_prompt
from nibbletune.data.examples import Example
from nibbletune.data.identity import Sides
from nibbletune.data.messages import Message, Tool
from nibbletune.data.questions import QuestionEncoder
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.formats.prompting import Prompting
from nibbletune.hf import probes
from nibbletune.hf.classes import whole_architecture
from nibbletune.hf.loading import context_length, sees_later_tokens
from nibbletune.hf.support import require_text_decoder
from nibbletune.models.sources import Source
from nibbletune.tasks.task import Fit, Runner
from nibbletune.tasks.token_loss import summed_loss
from nibbletune.tasks.writing import Answered, WritingTask


class CausalLM(WritingTask):
    name, noun = "causal-lm", "a language model"
    head, pipeline_tag = TaskType.CAUSAL_LM, "text-generation"
    has_turns = True

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        config = source.config()
        is_encoder = sees_later_tokens(config) and not config.is_encoder_decoder
        return source.head == cls.head or not (source.label_head or is_encoder)

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        given = data.columns
        if given.label or given.pair or not cls.stored_in(source):
            return Fit.NO
        return (
            Fit.NO
            if data.sample(cls.columns(given, legacy=data.legacy), 1) is None
            else Fit.POSSIBLE
        )

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.causal_lm(given)

    def tokenizer(self, source: Source) -> Any:
        if not source.record:
            require_text_decoder(source.config(), source.base)
        return source.tokenizer()

    def longest_input(self, config: Any, tokenizer: Any) -> int | None:
        return context_length(config)

    def applied_to(self, source: Source, *, training: bool = False) -> Source:
        if training and not source.adapter:  # with any towers, so that a merge is the whole model
            source = replace(source, architecture=whole_architecture(source.config()))
        return super().applied_to(source)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return Encoder(tokenizer, max_length, prompting, on_inputs=on_inputs)

    def question_encoder(self, tokenizer: Any, max_length: int, prompting: Prompting) -> RowEncoder:
        return QuestionEncoder(tokenizer, max_length, prompting)

    def usual_length(self, *, predicting: bool) -> int:
        return sys.maxsize if predicting else super().usual_length(predicting=False)

    def runner(self, model: Any) -> AbstractContextManager[Runner]:
        return summed_loss(model)

    def require_usable(self, model: Any) -> None:
        probes.require_causal(model)

    def prompt_tokens(
        self, turns: list[Message], tools: Sequence[Tool], tokenizer: Any, prompting: Prompting
    ) -> list[int]:
        return encode_prompt(turns, tools, tokenizer, prompting)

    def exchanges(self, example: Example) -> list[Answered]:
        tokens, found, done = example.tokens.tolist(), [], 0
        for is_trained, run in groupby(example.supervised.tolist()):
            start, done = done, done + len(list(run))
            if is_trained and start > 1:
                found.append(Answered(tokens[:start], tokens[start:done], None, example.extras))
        return found

    def sides(self, example: Example) -> Sides:
        """Of a conversation, the last answer and all that comes before it."""
        trained, tokens = example.supervised.numpy(), example.tokens
        starts = (trained[1:] > trained[:-1]).nonzero()[0] + 1
        cut = int(starts[-1]) if len(starts) and starts[-1] > 1 else len(tokens)
        return Sides((tokens[:cut], example.extras.get("images")), tokens[cut:])

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        logits = probes.run_alone(model, example.tokens.to(model.device, torch.long)).logits
        return logits[0, :-1][example.supervised[1:].to(model.device)]


TASK = CausalLM
