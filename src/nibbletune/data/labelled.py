"""Texts with a label each, for a classifier."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.examples import Dataset, Example
from nibbletune.data.records import Columns, Labelled, read_records
from nibbletune.errors import NibbletuneError, some_of


def read_labels(path: Path, columns: Columns) -> list[str]:
    """In order: by value if all are whole numbers, so that label 10 is class 10."""
    spellings = defaultdict(set)
    for _, row in _rows(path, columns):
        if row.label and row.text.strip():
            spellings[row.label.casefold()].add(row.label)
    labels = sorted(min(names) for names in spellings.values())
    if len(labels) < 2:
        raise NibbletuneError(f"A classifier needs two labels or more; {path} has {len(labels)}.")
    return sorted(labels, key=int) if all(map(str.isdecimal, labels)) else labels


def load_labelled(
    path: Path, tokenizer: Any, max_length: int, columns: Columns, labels: list[str]
) -> Dataset:
    """A label is one of `labels` in any letter case, or else its position there."""
    classes = {str(index): index for index in range(len(labels)) if not labels[0].isdecimal()}
    classes |= {label.casefold(): index for index, label in enumerate(labels)}
    dataset = Dataset(path)
    for place, row in _rows(path, columns):
        if not row.label or not row.text.strip():
            dataset.skipped["empty text" if row.label else "no label"] += 1
            continue
        if row.label.casefold() not in classes:
            raise NibbletuneError(f"{place}: '{row.label}' is not one of {some_of(labels, 10)}.")
        ids = tokenizer(row.text, verbose=False).input_ids
        if len(ids) > max_length:  # the tokenizer cuts it, so that its closing token stays
            ids = tokenizer(row.text, truncation=True, max_length=max_length).input_ids
            dataset.truncated += 1
        tokens, label = torch.tensor(ids, dtype=torch.int32), classes[row.label.casefold()]
        dataset.examples.append(Example(tokens, torch.zeros_like(tokens, dtype=torch.bool), label))
    if not dataset.examples:
        raise NibbletuneError(f"Nothing to learn from or to score. {dataset.summary()}.")
    return dataset


def _rows(path: Path, columns: Columns) -> list[tuple[str, Labelled]]:
    rows = [(place, row) for place, row in read_records(path, columns) if isinstance(row, Labelled)]
    if path.suffix.lower() == ".txt":
        raise NibbletuneError(f"{path} has no labels. A classifier needs JSONL of text and label.")
    return rows
