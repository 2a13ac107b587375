"""How far transcripts are from the right ones. Letter case and punctuation do not count."""

import unicodedata
from collections.abc import Sequence
from statistics import fmean

import numpy as np


def words_of(text: str) -> list[str]:
    """An apostrophe joins, so that "don't" is one word."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(c)[0] == "P" else c for c in plain).split()


def error_rates(pairs: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each pair is the right text and the model's. `cer` is for scripts that have no spaces."""
    words = [(words_of(right), words_of(written)) for right, written in pairs]
    letters = [(list(" ".join(right)), list(" ".join(written))) for right, written in words]
    return {
        "wer": _rate(words),
        "cer": _rate(letters),
        "exact_match": fmean(right == written for right, written in words),
    }


def _rate(pairs: Sequence[tuple[list[str], list[str]]]) -> float:
    return sum(_edits(*pair) for pair in pairs) / max(sum(len(right) for right, _ in pairs), 1)


def _edits(right: list[str], written: list[str]) -> int:
    """Levenshtein's distance, a row at a time."""
    places, others = np.arange(len(written) + 1), np.array(written, dtype=object)
    row = places
    for item in right:
        best = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != item))])
        row = np.minimum.accumulate(best - places) + places  # with insertions
    return int(row[-1])
