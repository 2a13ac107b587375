"""The rows that a quantized merge is calibrated on, and how much of the fine-tune it keeps."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nibbletune import devices
from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError, log
from nibbletune.jobs.calibrate import read_as_taught, read_calibration
from nibbletune.jobs.divergence import divergence
from nibbletune.jobs.load import load_model
from nibbletune.jobs.merge.floats import MergeResult
from nibbletune.models.loading import load_source, parse_quant
from nibbletune.models.sources import Source
from nibbletune.settings import data_sets
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.task import Task

_MOST_HELD_OUT_TOKENS = 6000
# In 16 bits, rounding alone would be a good part of a small fine-tune.
_PLACE: dict[str, Any] = {"device": devices.CPU, "dtype": torch.float32}


def own_rows(
    task: Task,
    source: Source,
    calibration: list[Any] | None,
    encoding: str | None,
    flag: str = "--quant",
) -> tuple[Examples, Examples]:
    """Some to calibrate on, and others to judge by."""
    examples = _examples(task, source, calibration, encoding, flag)
    count = min(len(examples) // 5, int(_MOST_HELD_OUT_TOKENS / examples.lengths.mean()) + 1)
    return examples.split(count, seed=0) if count else (examples, examples)


def trained_model(source: Source, base_quant: str | None) -> Any:
    return load_source(source, quant=parse_quant(base_quant), **_PLACE)


def with_share_kept(
    result: MergeResult, task: Task, source: Source, base_quant: str | None, held_out: Examples
) -> MergeResult:
    load = partial(trained_model, source, base_quant)
    tuned = load()
    whole = divergence(task, load().unload(), tuned, held_out).kl
    lost = divergence(task, load_model(result.out, **_PLACE), tuned, held_out).kl
    kept = max(1 - lost / whole, 0) if whole > 0 else None
    if kept is not None and kept < 0.5:
        log.warning(
            "Most of the fine-tune is lost. Keep it as an adapter, or merge without --quant."
        )
    return replace(result, kl_divergence=lost, kept=kept)


def _examples(
    task: Task, source: Source, calibration: list[Any] | None, encoding: str | None, flag: str
) -> Examples:
    if calibration and isinstance(task, CausalLM):
        return read_calibration(source, calibration, encoding)
    settings = (source.record and source.record.settings) or {}
    data = calibration or [Path(name) for name in data_sets(settings.get("data"))]
    if not data or not (calibration or all(path.exists() for path in data)):
        raise NibbletuneError(
            f"{flag} needs examples of what the adapter learnt, and its training data is not to "
            "be found from here. Give that data as --calibration."
        )
    encoding = encoding or (None if calibration else settings.get("encoding"))
    return read_as_taught(source, task, data, settings.get("max_length"), encoding)
