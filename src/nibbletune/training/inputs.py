"""A job's data, checked against the model before any weight is loaded."""

from pathlib import Path
from typing import Any

from nibbletune.data.examples import Dataset, load_dataset
from nibbletune.data.records import Columns
from nibbletune.errors import NibbletuneError
from nibbletune.hf.loading import context_length
from nibbletune.progress import say
from nibbletune.training.config import DEFAULT_MAX_LENGTH


def choose_max_length(requested: int | None, model_config: Any) -> int:
    context = context_length(model_config)
    if requested and context and requested > context:
        raise NibbletuneError(
            f"--max-length {requested} is more than the model's {context} positions."
        )
    return requested or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)


def read_data(
    path: Path, tokenizer: Any, model_config: Any, max_length: int, columns: Columns
) -> Dataset:
    dataset = load_dataset(path, tokenizer, max_length, columns)
    words = getattr(model_config.get_text_config(), "vocab_size", None)
    highest = max(int(example.tokens.max()) for example in dataset.examples)
    if words and highest >= words:
        raise NibbletuneError(
            f"{path} uses the token {tokenizer.convert_ids_to_tokens(highest)!r} (id {highest}), "
            f"but the model has embeddings for only {words} tokens."
        )
    say(dataset.summary())
    return dataset
