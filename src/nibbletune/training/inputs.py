"""A job's data, checked against the model before any weight is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nibbletune.api.sources import Source
from nibbletune.data.examples import Dataset, load_dataset
from nibbletune.data.labelled import load_labelled
from nibbletune.data.records import Columns
from nibbletune.errors import NibbletuneError
from nibbletune.hf.loading import CLASSIFY, context_length
from nibbletune.progress import say
from nibbletune.training.config import DEFAULT_MAX_LENGTH


def stored_labels(source: Source) -> list[str] | None:
    """None unless the model is a classifier."""
    config = source.config()
    by_class = (config.architectures or [""])[0].endswith("ForSequenceClassification")
    if source.task == CLASSIFY or (by_class and not source.task):
        return [config.id2label[index] for index in range(config.num_labels)]
    return None


def with_label_column(columns: Columns) -> Columns:
    return replace(columns, label=columns.label or "label")


@dataclass(frozen=True)
class Reader:
    tokenizer: Any
    words: int | None  # that the model has embeddings for
    max_length: int
    columns: Columns
    labels: list[str] | None

    @classmethod
    def of(
        cls, source: Source, columns: Columns, max_length: int | None, labels: list[str] | None
    ) -> "Reader":
        config, tokenizer = source.config(), source.tokenizer()
        context = context_length(config)
        if labels and context:  # RoBERTa has two positions more than it can use
            context = min(context, tokenizer.model_max_length)
        if max_length and context and max_length > context:
            raise NibbletuneError(
                f"--max-length {max_length} is more than the model's {context} positions."
            )
        if columns.label and not labels:
            raise NibbletuneError("--label-column is for a classifier (train --task classify).")
        length = max_length or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)
        words = None if source.adapter else getattr(config.get_text_config(), "vocab_size", None)
        return cls(
            tokenizer, words, length, with_label_column(columns) if labels else columns, labels
        )

    def read(self, path: Path, *, may_add_tokens: bool = False) -> Dataset:
        inputs = (path, self.tokenizer, self.max_length, self.columns)
        dataset = load_labelled(*inputs, self.labels) if self.labels else load_dataset(*inputs)
        highest = dataset.highest_token()
        if self.words and highest >= self.words and not may_add_tokens:
            raise NibbletuneError(
                f"{path} uses the token {self.tokenizer.convert_ids_to_tokens(highest)!r} "
                f"(id {highest}), but the model has embeddings for only {self.words} tokens."
            )
        say(dataset.summary())
        return dataset
