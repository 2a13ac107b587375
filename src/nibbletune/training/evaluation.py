"""The loss of a model on a data file."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from nibbletune.api.loading import load_model
from nibbletune.api.sources import resolve
from nibbletune.data.examples import Example
from nibbletune.data.records import Columns
from nibbletune.errors import NibbletuneError
from nibbletune.hf.loading import CAUSAL_LM
from nibbletune.progress import progress_bar
from nibbletune.training.inputs import choose_max_length, read_data
from nibbletune.training.loss import SummedLoss, summed_loss
from nibbletune.training.packing import Pack, fill_in_order

_LARGEST_EXPONENT = 700  # JSON has no infinity


@dataclass(frozen=True)
class Evaluation:
    loss: float
    perplexity: float
    tokens: int  # supervised ones, over which the loss is the mean
    examples: int


@torch.no_grad()
def score(loss_of: SummedLoss, examples: list[Example]) -> Evaluation:
    model = loss_of.model.eval()
    total, targets, tokens, start = 0.0, 0, 0, time.perf_counter()
    with progress_bar("eval", sum(map(len, examples))) as bar:
        for group in fill_in_order(examples, loss_of.tokens_per_pass):
            pack = Pack.of(group, model.device)
            total += float(loss_of(pack))
            targets, tokens = targets + len(pack.predictors), tokens + len(pack.tokens)
            speed = tokens / (time.perf_counter() - start)
            bar.advance(len(pack.tokens), f"loss {total / targets:.3f}  {speed:,.0f} tokens/s")
    loss = total / targets
    return Evaluation(loss, math.exp(min(loss, _LARGEST_EXPONENT)), targets, len(examples))


def evaluate(
    model_name: str,
    data: Path,
    *,
    columns: Columns,
    max_length: int | None,
    quant: str | None,
    device: str,
    dtype: str,
) -> Evaluation:
    source = resolve(model_name)
    config = source.config()
    length = choose_max_length(max_length, config)
    examples = read_data(data, source.tokenizer(), config, length, columns).examples
    model = load_model(model_name, quant=quant, task=CAUSAL_LM, device=device, dtype=dtype)
    with summed_loss(model.requires_grad_(False)) as loss_of:
        result = score(loss_of, examples)
    if not math.isfinite(result.loss):
        raise NibbletuneError(f"The loss is not finite in {model.dtype}. Try --dtype float32.")
    return result
