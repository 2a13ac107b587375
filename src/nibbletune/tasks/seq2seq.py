"""An encoder-decoder, such as T5 or BART, reads a prompt and writes its answer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from nibbletune import devices
from nibbletune.adapters.config import TaskType
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example
from nibbletune.data.fields import text_of
from nibbletune.data.identity import Sides
from nibbletune.data.messages import Message, Tool
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.decoding.stock import greedy_settings
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting
from nibbletune.hf import probes
from nibbletune.hf.classes import can_have
from nibbletune.hf.loading import context_length
from nibbletune.hf.support import require_no_speech
from nibbletune.hf.swaps import dropout_in_frozen_attention, weights_left_packed
from nibbletune.kernels import LogitTransform, sent
from nibbletune.models.sources import Source
from nibbletune.tasks.padded import PaddedRunner, padded_inputs
from nibbletune.tasks.task import Fit
from nibbletune.tasks.token_loss import cross_entropies, head_losses
from nibbletune.tasks.writing import Answered, WritingTask

_PADDING = -100  # among labels
_NO_WORD = "the tokenizer lacks some characters of the answer, so the model cannot write them"


class Seq2Seq(WritingTask):
    name, noun = "seq2seq", "an encoder-decoder model"
    head, pipeline_tag = TaskType.SEQ_2_SEQ_LM, "text-generation"

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        config = source.config()
        is_whole = config.is_encoder_decoder and can_have(config, cls.head)
        return is_whole and source.head in (None, cls.head) and not source.label_head

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        return Fit.POSSIBLE if cls.stored_in(source) else Fit.NO

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.seq2seq(given)

    def tokenizer(self, source: Source) -> Any:
        require_no_speech(source.config(), source.base)
        if not source.config().is_encoder_decoder:
            raise NibbletuneError(f"{source.base} is not {self.noun}. Leave --task out.")
        return source.tokenizer()

    def longest_input(self, config: Any, tokenizer: Any) -> int | None:
        return context_length(config)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        if on_inputs:
            raise NibbletuneError(f"--train-on-inputs is for a decoder, not for {self.noun}.")
        return _Encoder(tokenizer, max_length, prompting)

    @contextmanager
    def runner(self, model: Any) -> Iterator["_Runner"]:
        budget = devices.tokens_per_pass(model.dtype, model.device)
        with dropout_in_frozen_attention(), weights_left_packed(model):
            yield _Runner(model.eval(), budget, _ends_with_its_head(model))

    def prompt_tokens(
        self, turns: list[Message], tools: Sequence[Tool], tokenizer: Any, prompting: Prompting
    ) -> list[int]:
        if len(turns) > 1 or tools:
            raise NibbletuneError(
                "An encoder-decoder takes one prompt, and no --system or --tools."
            )
        text = text_of(turns[0]["content"], "the prompt")
        return list(tokenizer(text, verbose=False).input_ids) if text.strip() else []

    def exchanges(self, example: Example) -> list[Answered]:
        prompt, answer = (part.tokens.tolist() for part in example.parts())
        return [Answered(prompt, answer, example.extras["answer"])]

    def sides(self, example: Example) -> Sides:
        return Sides(*(part.tokens for part in example.parts()))

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        return model(**_inputs(model, [example])[0]).logits[0]

    def export(self, model: Any, source: Source, tokenizer: Any, folder: Path) -> None:
        """The base's beams, lengths and penalties were chosen for another job than the new one."""
        if source.adapter:
            model.generation_config = greedy_settings(model.generation_config)
        super().export(model, source, tokenizer, folder)


@dataclass(frozen=True)
class _Runner(PaddedRunner):
    ends_with_its_head: bool

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        inputs, labels = _inputs(self.model, examples)
        places = (labels.flatten() != _PADDING).nonzero()[:, 0]
        places, targets = (sent(t, self.model.device) for t in (places, labels.flatten()[places]))
        run = partial(self.model, **inputs)
        if not self.ends_with_its_head:
            return cross_entropies(run().logits.flatten(0, 1)[places], targets).sum()
        hidden = probes.head_input(self.model, run).flatten(0, -2)[places]
        head = self.model.get_output_embeddings()
        return head_losses(head, hidden, targets, LogitTransform()).sum()

    def run_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        return self([_halves(tokens)])


def _halves(tokens: torch.Tensor) -> Example:
    half = len(tokens) // 2
    return Example(tokens, tokens < 0, extras={"parts": [half, len(tokens) - half]})


def _inputs(model: Any, examples: Sequence[Example]) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's arguments, and the labels, which stay on the CPU."""
    prompts, answers = zip(*(example.parts() for example in examples), strict=True)
    labels = pad_sequence([answer.tokens.long() for answer in answers], True, _PADDING)
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
    else:
        shifted = labels.clamp(min=0).roll(1, 1)
        shifted[:, 0] = model.generation_config.decoder_start_token_id
    decoder = {"decoder_input_ids": sent(shifted, model.device), "use_cache": False}
    return padded_inputs(model, prompts) | decoder, labels


@torch.no_grad()
def _ends_with_its_head(model: Any) -> bool:
    """Marian adds a bias to what its head gives."""
    seen: list[torch.Tensor] = []
    with model.get_output_embeddings().register_forward_hook(lambda *call: seen.append(call[2])):
        logits = model(**_inputs(model, [_halves(probes.probe_tokens(model).cpu())])[0]).logits
    return len(seen) == 1 and torch.equal(seen[0].to(logits.dtype), logits)


class _Encoder(RowEncoder):
    def draft(self, record: Record) -> list[Draft]:
        assert isinstance(record, Fields)
        texts = [text_of(value, name) for name, value in record.values.items()]
        prompt = "\n\n".join(filter(str.strip, texts[: len(record.inputs)]))
        if not prompt or (record.answered and not texts[-1].strip()):
            raise Skip("empty answer" if prompt else "empty prompt")
        return [Draft(prompt, pair=texts[-1] if record.answered else None)]

    def note_about(self, record: Record) -> str | None:
        assert isinstance(record, Fields)
        if not record.answered or self._tokenizer.unk_token_id is None:
            return None
        answer = str(next(reversed(record.values.values())))
        tokens = self._tokenizer(text_target=answer, verbose=False).input_ids
        return _NO_WORD if self._tokenizer.unk_token_id in tokens else None

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        for (draft,) in rows:
            prompt, too_long = self._tokens(text=draft.text)
            if draft.pair is None:
                yield [Encoded(prompt, [], None, too_long)]
                continue
            answer, is_cut = self._tokens(text_target=draft.pair)
            end = self._tokenizer.eos_token_id
            if end is not None and end not in answer[-2:]:  # mBART's language follows it
                answer = [*answer[: self._max_length - 1], end]
            extras = {
                "parts": [len(prompt), len(answer)],
                "targets": len(answer),
                "answer": draft.pair,
            }
            yield [Encoded(prompt and prompt + answer, [], None, too_long or is_cut, extras)]

    def _tokens(self, **text: str) -> tuple[list[int], bool]:
        """--max-length applies to the prompt and to the answer, each by itself."""
        tokens = self._tokenizer(**text, verbose=False).input_ids
        if len(tokens) <= self._max_length:
            return tokens, False
        return self._tokenizer(**text, truncation=True, max_length=self._max_length).input_ids, True


TASK = Seq2Seq
