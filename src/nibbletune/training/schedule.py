"""Which examples each step sees, and at what learning rate. Both follow from the settings alone."""

import math
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import torch

from nibbletune.settings import DEFAULT_BATCH_SIZE, TrainConfig
from nibbletune.tasks.packing import fill_in_order

_WARMUP_SHARE = 0.03


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """For step 0 to steps - 1. No step is wasted on a rate of zero."""
    share = _WARMUP_SHARE if config.warmup_ratio is None else config.warmup_ratio
    warmup = int(steps * share) if config.warmup_steps is None else config.warmup_steps
    if step < warmup:
        return config.lr * (step + 1) / (warmup + 1)
    done = (step - warmup) / (steps - warmup)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return config.lr * shares[config.schedule]


def count_steps(lengths: np.ndarray, config: TrainConfig) -> int:
    if config.max_steps is not None:
        return config.max_steps
    epochs = islice(_epochs(lengths, config), math.ceil(config.epochs))
    return sum(
        math.ceil(sum(1 for _ in epoch) * min(1, config.epochs - index) - 1e-9) or 1
        for index, epoch in enumerate(epochs)
    )


def steps_between(per_epoch: float | None, lengths: np.ndarray, config: TrainConfig) -> int | None:
    if not per_epoch:
        return None
    return math.ceil(steps_in_an_epoch(lengths, config) / per_epoch)


def steps_in_an_epoch(lengths: np.ndarray, config: TrainConfig) -> int:
    return sum(1 for _ in next(_epochs(lengths, config)))


def endless_steps(lengths: np.ndarray, config: TrainConfig) -> Iterator[np.ndarray]:
    """The indices of each step's examples. No step spans two epochs."""
    return chain.from_iterable(_epochs(lengths, config))


def _epochs(lengths: np.ndarray, config: TrainConfig) -> Iterator[Iterator[np.ndarray]]:
    generator, count = torch.Generator().manual_seed(config.seed), len(lengths)
    while True:
        order = (
            torch.randperm(count, generator=generator) if config.shuffle else torch.arange(count)
        )
        yield _one_epoch(order.numpy(), lengths, config)


def _one_epoch(order: np.ndarray, lengths: np.ndarray, config: TrainConfig) -> Iterator[np.ndarray]:
    if config.batch_tokens:
        groups = fill_in_order(lengths[order], config.batch_tokens)
        return (order[group.start : group.stop] for group in groups)
    size = config.batch_size or DEFAULT_BATCH_SIZE
    return (order[start : start + size] for start in range(0, len(order), size))
