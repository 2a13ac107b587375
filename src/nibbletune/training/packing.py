"""Examples into optimizer steps, and a step into passes through the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from nibbletune.data.examples import Example
from nibbletune.training.config import DEFAULT_BATCH_SIZE, TrainConfig


@dataclass(frozen=True)
class Pack:
    """Examples end to end, with no padding."""

    tokens: torch.Tensor
    lengths: tuple[int, ...]
    predictors: torch.Tensor  # the positions whose next token is supervised

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> "Pack":
        tokens = torch.cat([example.tokens for example in examples]).long()
        supervised = torch.cat([example.supervised for example in examples])
        predictors = supervised.nonzero()[:, 0] - 1
        return cls(tokens.to(device), tuple(map(len, examples)), predictors.to(device))

    @property
    def targets(self) -> torch.Tensor:
        return self.tokens[self.predictors + 1]


def plan_steps(examples: list[Example], config: TrainConfig) -> list[list[Example]]:
    """The examples of every optimizer step of the run. No step spans two epochs."""
    epochs = _epochs(examples, config)
    if config.max_steps is not None:
        return list(islice((step for epoch in epochs for step in epoch), config.max_steps))
    steps = []
    for index, epoch in enumerate(islice(epochs, math.ceil(config.epochs))):
        steps += epoch[: math.ceil(len(epoch) * min(1, config.epochs - index) - 1e-9) or 1]
    return steps


def _epochs(examples: list[Example], config: TrainConfig) -> Iterator[list[list[Example]]]:
    generator = torch.Generator().manual_seed(config.seed)
    size = config.batch_size or DEFAULT_BATCH_SIZE
    while True:
        order = examples
        if config.shuffle:
            order = [
                examples[i] for i in torch.randperm(len(examples), generator=generator).tolist()
            ]
        if config.batch_tokens:
            yield fill_in_order(order, config.batch_tokens)
        else:
            yield [order[start : start + size] for start in range(0, len(order), size)]


def fill_in_order(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """Groups of at most `budget` tokens. A longer example is a group of its own."""
    groups: list[list[Example]] = []
    room = -1
    for example in examples:
        if len(example) > room:
            groups.append([])
            room = budget
        groups[-1].append(example)
        room -= len(example)
    return groups


def split_into_passes(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """As `fill_in_order`, but few and even: the longest first, each into the lightest pass."""
    fitting = sum(len(example) for example in examples if len(example) <= budget)
    passes: list[list[Example]] = [[] for _ in range(math.ceil(fitting / max(budget, 1)))]
    loads = [0] * len(passes)
    for example in sorted(examples, key=len, reverse=True):
        index = min(range(len(loads)), key=loads.__getitem__, default=None)
        if index is None or loads[index] + len(example) > budget:
            index = len(passes)
            passes.append([])
            loads.append(0)
        passes[index].append(example)
        loads[index] += len(example)
    return [group for group in passes if group]
