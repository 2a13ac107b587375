"""The optimizer loop."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nibbletune.adapters.layer import adapted_layers
from nibbletune.data.examples import Example
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.progress import progress_bar
from nibbletune.training.config import TrainConfig
from nibbletune.training.loss import Loss

_WARMUP_SHARE = 0.03


@dataclass(frozen=True)
class StepMetrics:
    """One line of metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    supervised_tokens: int
    seconds: float


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """For step 0 to steps - 1. No step is wasted on a rate of zero."""
    warmup = int(steps * _WARMUP_SHARE) if config.warmup_steps is None else config.warmup_steps
    if step < warmup:
        return config.lr * (step + 1) / (warmup + 1)
    done = (step - warmup) / (steps - warmup)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return config.lr * shares[config.schedule]


def accumulate_gradients(loss_of: Loss, examples: list[Example]) -> float:
    """Of the mean loss over all the step's supervised tokens, however the step is cut."""
    targets = sum(example.targets for example in examples)
    shares = []
    for group in loss_of.passes(examples):
        with loss_of.pool.one_pass():
            share = loss_of(group) / targets
            if share.requires_grad:
                share.backward()
        shares.append(share.detach())
    return float(torch.stack(shares).sum())


def run_steps(
    loss_of: Loss, steps: list[list[Example]], config: TrainConfig
) -> Iterator[StepMetrics]:
    model = loss_of.model.train()
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    # A head in 16 bits would round small steps away, so the optimizer keeps it in float32.
    copies = {weight: weight.detach().float() for weight in trainable if weight.dtype.itemsize < 4}
    weights = [copies.get(weight, weight) for weight in trainable]
    for weight in (*trainable, *copies.values()):
        weight.grad = torch.zeros_like(weight)  # or it would adopt, and pin, a pass's memory
    optimizer = torch.optim.AdamW(weights, weight_decay=config.weight_decay, fused=True)
    total_tokens = sum(len(example) for step in steps for example in step)
    first_start, tokens_done = time.perf_counter(), 0

    with _lasting_objects_frozen(), progress_bar("train", total_tokens) as bar:
        for index, examples in enumerate(steps):
            start = time.perf_counter()
            loss = accumulate_gradients(loss_of, examples)
            if index == 0:
                _check_gradients_arrive(model)
            for weight, exact in copies.items():
                exact.grad = weight.grad.float() if weight.grad is not None else None
                weight.grad = torch.zeros_like(weight)
            limit = config.max_grad_norm or math.inf
            norm = float(torch.nn.utils.clip_grad_norm_(weights, limit))
            _require_finite(loss + norm, index)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(config, index, len(steps))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            for weight, exact in copies.items():
                weight.detach().copy_(exact)
            if index == len(steps) - 1:  # no later loss would show it
                _require_finite(float(torch.nn.utils.get_total_norm(weights)), index)

            now, tokens = time.perf_counter(), sum(map(len, examples))
            tokens_done += tokens
            speed = tokens_done / (now - first_start)
            bar.advance(
                tokens, f"step {index + 1}/{len(steps)}  loss {loss:.3f}  {speed:,.0f} tokens/s"
            )
            targets = sum(example.targets for example in examples)
            yield StepMetrics(index + 1, loss, lr, norm, tokens, targets, now - start)


@contextmanager
def _lasting_objects_frozen() -> Iterator[None]:
    """Each pass sets off the garbage collector, which would scan all of torch and transformers."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _require_finite(value: float, index: int) -> None:
    if not math.isfinite(value):
        raise NibbletuneError(
            f"The loss or its update is not finite at step {index + 1}, so nothing was saved. "
            "Lower --lr, or use --dtype float32."
        )


def _check_gradients_arrive(model: torch.nn.Module) -> None:
    layers = adapted_layers(model)
    unused = [
        name
        for name, layer in layers.items()
        if not any(p.grad is not None and p.grad.any() for p in layer.adapters.parameters())
    ]
    if len(unused) == len(layers):
        raise NibbletuneError(
            f"The loss does not depend on {some_of(unused)}. Choose other --targets."
        )
    if unused:
        log.warning(f"The first step gave no gradient to the adapters on {some_of(unused, 3)}.")
