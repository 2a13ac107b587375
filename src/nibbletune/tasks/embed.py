"""Each text gets a vector, which lies close to those of the texts that belong with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch

from nibbletune import devices
from nibbletune.adapters.config import TaskType
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.fields import text_of
from nibbletune.data.identity import Sides
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.data.task_columns import text_columns
from nibbletune.decoding.style import Style
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting
from nibbletune.formats.sentence_model import MODULES_FILE, SentenceModel
from nibbletune.hf.support import require_no_speech
from nibbletune.hf.weight_files import stored_file
from nibbletune.models.sources import Source
from nibbletune.tasks.findings import Finding, worst_mistakes
from nibbletune.tasks.padded import PaddedRunner, choose_padding, padded_inputs, shortest, tuned
from nibbletune.tasks.task import Fit, Outcome, Prediction, Predictor, Task

_LABELS = ("label", "labels", "score")


@dataclass
class Embed(Task):
    name, noun = "embed", "an embedding model"
    headlines = ("recall_at_1",)
    head, pipeline_tag = TaskType.FEATURE_EXTRACTION, "sentence-similarity"
    objective, untargeted = "contrastive", r"pooler(\..*)?"

    sentence: SentenceModel

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        if source.record and source.record.settings:
            return source.record.settings.get("task") == cls.name
        is_plain = source.head in (None, cls.head) and not source.label_head
        return is_plain and bool(stored_file(source.original, MODULES_FILE))

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        stored = cls.stored_in(source)
        if data.columns.label or (not stored and source.config().is_encoder_decoder):
            return Fit.NO
        if not (rows := data.sample(cls.columns(data.columns), 1)):
            return Fit.NO
        if data.columns.predicting:
            return Fit.POSSIBLE if stored or not source.label_head else Fit.NO
        if "positive" in rows[0].values:
            return Fit.SURE
        # Two named texts with a label beside them are a pair to classify.
        has_label = data.columns.pair and data.sample(text_columns(data.columns, _LABELS, ()), 1)
        return Fit.POSSIBLE if not has_label and (stored or data.columns.pair) else Fit.NO

    @classmethod
    def as_stored(cls, source: Source) -> Self:
        """A model that has no pooling gets sentence-transformers' default for its kind."""
        fetch, config = partial(stored_file, source.original), source.config()
        if fetch(MODULES_FILE):
            return cls(SentenceModel.read(fetch, source.base))
        is_decoder = (config.architectures or [""])[0].endswith("ForCausalLM")
        return cls(SentenceModel(["lasttoken" if is_decoder else "mean"]))

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.embed(given)

    def tokenizer(self, source: Source) -> Any:
        config = source.config()
        require_no_speech(config, source.base)
        if config.is_encoder_decoder and not (config.architectures or [""])[0].endswith(
            "EncoderModel"
        ):
            raise NibbletuneError(
                f"{source.base} is an encoder-decoder. To embed, take an encoder or a decoder."
            )
        return source.tokenizer()

    def usual_length(self, *, predicting: bool) -> int:
        return self.sentence.max_length or super().usual_length(predicting=predicting)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting, self.sentence)

    def before_adapter(self, model: Any, tokenizer: Any, *, new_pad: bool) -> None:
        choose_padding(model, tokenizer, is_new=new_pad)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # other programs need one

    @contextmanager
    def runner(self, model: Any) -> Iterator["VectorRunner"]:
        budget = devices.tokens_per_pass(model.dtype, model.device)
        with tuned(model) as skips_padding:
            yield VectorRunner(model, budget, self.sentence, skips_padding=skips_padding)

    @contextmanager
    def predictor(self, model: Any, tokenizer: Any, style: Style) -> Iterator[Predictor]:
        def predict(rows: Sequence[Sequence[Example]]) -> Iterator[Prediction]:
            for place, (vector,) in runner.by_row(runner, rows):
                yield Prediction(place, {"prediction": shortest(vector)}, len(rows[place][0]))

        with self.runner(model) as runner:
            yield predict

    @property
    def typical_prediction(self) -> dict[str, Any]:
        return {"prediction": [0.5]}

    def shown_answer(self, example: Example, tokenizer: Any) -> str:
        _, positive, *negatives = (tokenizer.decode(part.tokens) for part in example.parts())
        return "\nand not: ".join([positive, *negatives])

    def sides(self, example: Example) -> Sides:
        return Sides(example.parts()[0].tokens, None, about=example.tokens)

    def metrics(self, outcomes: Sequence[Outcome], examples: Examples) -> dict[str, Any]:
        """Each anchor chooses among all the positives and negatives of the data."""
        return {"recall_at_1": fmean(each.expected == each.predicted for each in outcomes)}

    def findings(
        self, outcomes: Sequence[Outcome], examples: Examples, tokenizer: Any
    ) -> Iterator[Finding]:
        def shown(index: int) -> list[str]:
            places = ((index, 0), outcomes[index].expected, outcomes[index].predicted)
            parts = (examples[row].parts()[part] for row, part in places)
            return [tokenizer.decode(part.tokens, skip_special_tokens=True) for part in parts]

        yield from worst_mistakes(outcomes, shown)

    def export(self, model: Any, source: Source, tokenizer: Any, folder: Path) -> None:
        self.sentence.write(folder, model.config.get_text_config().hidden_size)


@dataclass(frozen=True)
class VectorRunner(PaddedRunner):
    sentence: SentenceModel

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        """A vector for each part of each example."""
        inputs = padded_inputs(self.model, [part for each in examples for part in each.parts()])
        return self.sentence.vectors(self.model(**inputs)[0], inputs["attention_mask"])


class _Encoder(RowEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, sentence: SentenceModel
    ) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._sentence = sentence

    def draft(self, record: Record) -> list[Draft]:
        """The anchor, the positive, and then any negatives."""
        assert isinstance(record, Fields)
        texts = []
        for place, (name, value) in enumerate(record.values.items()):
            several = value if place == 2 and isinstance(value, list) else [value]
            found = [text for each in several if (text := text_of(each, name)).strip()]
            if not found and place < 2:
                raise Skip(f"empty {name}")
            texts += [self._sentence.prompt + text for text in found]
        return [Draft(text.lower() if self._sentence.lower_case else text) for text in texts]

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        texts, limit = [draft.text for row in rows for draft in row], self._max_length
        whole = self._tokenizer(texts, verbose=False).input_ids if texts else []
        tokenized = zip(texts, whole, strict=True)
        for row in rows:
            parts, too_long = [], False
            for text, tokens in islice(tokenized, len(row)):
                if len(tokens) > limit:  # the tokenizer cuts it, so that its closing token stays
                    tokens, too_long = (
                        self._tokenizer(text, truncation=True, max_length=limit).input_ids,
                        True,
                    )
                parts.append(tokens)
            joined = [token for part in parts for token in part] if all(parts) else []
            yield [Encoded(joined, [], None, too_long, {"parts": list(map(len, parts))})]


TASK = Embed
