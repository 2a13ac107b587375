"""Whisper writes down what is said in a sound."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from nibbletune import devices
from nibbletune.adapters.config import AdapterConfig, TaskType
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.fields import text_of
from nibbletune.data.identity import Sides
from nibbletune.data.media.shelf import key_for
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, RowEncoder, Skip
from nibbletune.data.texts import answer_of
from nibbletune.decoding.style import Style
from nibbletune.errors import log
from nibbletune.formats.prompting import Prompting
from nibbletune.hf import preprocessors, probes, whisper
from nibbletune.hf.activations import Activations, activations
from nibbletune.hf.cross_attention import short_cross_attention
from nibbletune.hf.loading import Quant
from nibbletune.hf.media_models import transcribes
from nibbletune.hf.media_tuning import tuned_for_media
from nibbletune.kernels import LogitTransform, sent
from nibbletune.kernels.eight_bit import Weight
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_of
from nibbletune.tasks.findings import Finding, Shown, worst_mistakes
from nibbletune.tasks.media import MediaEncoder, MediaRunner, media_in, media_of, on_device
from nibbletune.tasks.task import Fit, Outcome, Prediction, Predictor, Task
from nibbletune.tasks.token_loss import head_losses
from nibbletune.tasks.word_errors import error_rates, words_of

MOST_SECONDS_PREDICTED = 4 * 3600
_WINDOWS_AT_ONCE = 8
_HEARS = re.compile(r"\.encoder\.|encoder_attn\.[kv]_proj")
_PADDING = -100  # among labels


class Transcribe(Task):
    name, noun = "transcribe", "a speech model"
    headlines = ("wer",)
    head, pipeline_tag = TaskType.SEQ_2_SEQ_LM, "automatic-speech-recognition"
    options, has_media, has_words = ("language",), True, False  # its vocabulary stays as it is
    scores_by_writing = True

    extractor: Any
    tokens: whisper.Tokens
    language: str | None = None

    @classmethod
    def takes(cls, config: Any) -> bool:
        return transcribes(config)

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        return not source.label_head

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        fits = cls.stored_in(source) and data.sample(cls.columns(data.columns), 1) is not None
        return Fit.LIKELY if fits else Fit.NO

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.transcribe(given)

    def tokenizer(self, source: Source) -> Any:
        self.extractor = preprocessors.feature_extractor(source.original)
        self.tokens = whisper.Tokens(source.tokenizer(), source.config(), source.original)
        return self.tokens.tokenizer

    def longest_input(self, config: Any, tokenizer: Any) -> int | None:
        return int(config.max_target_positions)

    def completed(self, prompting: Prompting, tokenizer: Any) -> Prompting:
        self.language = self.tokens.code_of(prompting.language)
        return prompting.model_copy(update={"language": self.language})

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting, self)

    def planned(self, skeleton: Any, quant: Quant, adapter: AdapterConfig) -> Quant:
        adapter.task_type = None  # peft's wrapper for it would pass the model tokens
        if self.tokens.is_multilingual and not self.language:
            log.warning(
                "Without --language, the model guesses the language of each sound. If there is "
                "only one, naming it gives better results."
            )
        return quant

    def activations(self, skeleton: Any, example: Example) -> Activations:
        features = on_device(skeleton, self.features(self.sounds([example])))
        found, config = (
            activations(skeleton, partial(skeleton.get_encoder(), **features)),
            skeleton.config,
        )
        keys_and_values = [2 * self.tokens.positions * config.d_model] * config.decoder_layers
        return found._replace(blocks=found.blocks + keys_and_values)

    @contextmanager
    def runner(self, model: Any) -> Iterator["_Runner"]:
        with tuned_for_media(model), short_cross_attention(model):
            yield _Runner(model, devices.tokens_per_pass(model.dtype, model.device), self)

    def sounds(self, examples: Sequence[Example]) -> list[Any]:
        return [self.sound(media_of(example)) for example in examples]

    def sound(self, media: Any) -> Any:
        from nibbletune.data.media.sounds import read_sound

        advice = "Whisper learns from one window at a time, so cut the sound and its text."
        return read_sound(media, self.extractor.sampling_rate, self.extractor.chunk_length, advice)

    def windows(self, media: Any) -> Iterator[Any]:
        from nibbletune.data.media.sounds import windows_of

        rate, size = self.extractor.sampling_rate, self.extractor.n_samples
        return windows_of(media, rate, size, MOST_SECONDS_PREDICTED)

    def features(self, sounds: Sequence[Any]) -> dict[str, torch.Tensor]:
        rate = self.extractor.sampling_rate
        found = self.extractor(list(sounds), sampling_rate=rate, return_tensors="pt")
        return {"input_features": found["input_features"]}

    @contextmanager
    def predictor(self, model: Any, tokenizer: Any, style: Style) -> Iterator[Predictor]:
        def written(rows: Sequence[Sequence[Example]]) -> Iterator[tuple[int, whisper.Written]]:
            windows = (
                (place, window)
                for place, (example,) in enumerate(rows)
                for window in self.windows(media_of(example))
            )
            while batch := list(islice(windows, _WINDOWS_AT_ONCE)):
                places, sounds = zip(*batch, strict=True)
                states = torch.cat([runner.heard([sound]) for sound in sounds])
                texts = self.tokens.written(model, states, self.language, style.max_new_tokens)
                yield from zip(places, texts, strict=True)

        def predict(rows: Sequence[Sequence[Example]]) -> Iterator[Prediction]:
            for place, group in groupby(written(rows), key=lambda pair: pair[0]):
                texts, counts, cuts = zip(*(each for _, each in group), strict=True)
                text = " ".join(filter(None, texts))
                yield Prediction(place, {"prediction": text}, sum(counts), any(cuts))

        with self.runner(model) as runner:
            yield predict

    @property
    def typical_prediction(self) -> dict[str, Any]:
        return {"prediction": ""}

    def shown_input(self, example: Example, tokenizer: Any) -> Shown:
        return Shown.of(media_of(example), "sound")

    def shown_answer(self, example: Example, tokenizer: Any) -> str:
        return tokenizer.decode(
            example.tokens[self.tokens.positions + 1 :], clean_up_tokenization_spaces=False
        )

    def sides(self, example: Example) -> Sides:
        return Sides(example.extras["media"], example.extras["text"])

    def metrics(self, outcomes: Sequence[Outcome], examples: Examples) -> dict[str, Any]:
        return error_rates([outcome[:2] for outcome in outcomes])

    def samples(
        self, model: Any, tokenizer: Any, examples: Sequence[Example]
    ) -> list[tuple[str, str, str]]:
        with self.runner(model) as runner:
            outcomes = [runner.judge([example])[1][0] for example in examples]
        pairs = zip(examples, outcomes, strict=True)
        return [(self.shown_input(example, tokenizer), *outcome[:2]) for example, outcome in pairs]

    def findings(
        self, outcomes: Sequence[Outcome], examples: Examples, tokenizer: Any
    ) -> Iterator[Finding]:
        yield from worst_mistakes(
            [Outcome(words_of(right), words_of(found), loss) for right, found, loss in outcomes],
            lambda index: (self.shown_input(examples[index], tokenizer), *outcomes[index][:2]),
        )

    def export(self, model: Any, source: Source, tokenizer: Any, folder: Path) -> None:
        if source.adapter and tokenizer and (language := prompting_of(source, tokenizer).language):
            whisper.always_transcribe(model.generation_config, language)


@dataclass(frozen=True)
class _Runner(MediaRunner):
    task: Transcribe

    def for_integers(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """Those that the sound passes through. A few tokens would not repay rounding a weight."""
        return {name: each for name, each in weights.items() if _HEARS.search(name)}

    def heard(self, sounds: Sequence[Any]) -> torch.Tensor:
        return self.model.get_encoder()(**self.on_device(self.task.features(sounds)))[0]

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        return self._losses(self.heard(self.task.sounds(examples)), examples).sum()

    def judge(self, examples: Sequence[Example]) -> tuple[float, list[Outcome]]:
        states, task = self.heard(self.task.sounds(examples)), self.task
        counts = [example.targets for example in examples]
        losses = [float(each.sum()) for each in self._losses(states, examples).split(counts)]
        # An answer that has twice the length of the right one is wrong enough.
        written = task.tokens.written(self.model, states, task.language, 2 * max(counts) + 16)
        return sum(losses), [
            Outcome(example.extras["text"], each.text, loss)
            for example, each, loss in zip(examples, written, losses, strict=True)
        ]

    def _losses(self, states: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        model, tokens = self.model, self.task.tokens
        rows = [example.tokens[tokens.positions :].long() for example in examples]
        row = sent(pad_sequence(rows, True, _PADDING), model.device)
        if tokens.is_multilingual and not self.task.language:
            row[:, 1] = tokens.languages(model, states)
        inputs = {"encoder_outputs": (states,), "decoder_input_ids": row[:, :-1].clamp(min=0)}
        hidden = probes.head_input(model, partial(model, **inputs, use_cache=False))
        labels = row[:, 1:].flatten()
        places = (labels != _PADDING).nonzero()[:, 0]
        head, hidden = model.get_output_embeddings(), hidden.flatten(0, -2)[places]
        return head_losses(head, hidden, labels[places], LogitTransform())


class _Encoder(MediaEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, task: Transcribe
    ) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._task, self._seconds = task, 0.0

    def draft(self, record: Record) -> list[Draft]:
        assert isinstance(record, Fields)
        task, media = self._task, media_in(record, "sound")
        extras: dict[str, Any] = {"positions": task.tokens.positions}
        if record.answered:
            name, value = answer_of(record)
            if not (text := " ".join(text_of(value, name).split())):
                raise Skip(f"empty {name}")
            if len(tokens := task.tokens.of(text, task.language)) > self._max_length:
                raise Skip(f"the text has more than {self._max_length:,} tokens")
            extras |= {"tokens": tokens, "targets": len(tokens) - 1, "text": text}
        sounds = [task.sound(media)] if record.answered else task.windows(media)
        self._seconds += sum(map(len, sounds)) / task.extractor.sampling_rate
        return [Draft("", extras=extras | {"media": key_for(media)})]

    def describe(self, rest: Iterable[Record]) -> list[str]:
        length, self._seconds = timedelta(seconds=math.ceil(self._seconds)), 0.0
        return [f"length of the sounds: {length}"]


TASK = Transcribe
