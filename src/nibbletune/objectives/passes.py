"""Running a step's examples in passes, shared out over the processes."""

from collections.abc import Callable, Iterator, Sequence

import torch

from nibbletune.data.examples import Example, Examples
from nibbletune.processes import Processes
from nibbletune.progress import progress_bar
from nibbletune.tasks.packing import deal, fill_in_order
from nibbletune.tasks.task import Runner
from nibbletune.tasks.token_loss import SummedLoss

TOKENS_SORTED_AT_ONCE = 1 << 15

Measure = Callable[[list[Example]], Sequence[torch.Tensor]]


def own_passes(
    runner: Runner, examples: Sequence[Example], processes: Processes
) -> list[tuple[list[Example], int]]:
    """This process's passes, each with its weight.

    Weight 0 marks a dummy pass that keeps sharded processes in step, or one that has no share.
    """
    shares = [examples] if processes.world_size == 1 else deal(examples, processes.world_size)
    planned = [runner.passes(share) for share in shares]
    own, count = planned[processes.rank], max(map(len, planned)) if processes.sharded else 1
    return [(group, 1) for group in own] + [([min(examples, key=len)], 0)] * (count - len(own))


def measured(
    runner: Runner,
    examples: Sequence[Example],
    processes: Processes,
    measure: Measure,
    gain: float = 0,
) -> list[list[float]]:
    """The vector that `measure` gives for each example, from whichever process ran it.

    With `gain`, its first value is a loss, whose gradient is accumulated at that scale.
    """
    index_of, found = {id(each): index for index, each in enumerate(examples)}, []
    for group, weight in own_passes(runner, examples, processes) if examples else ():
        with runner.pool.one_pass(), torch.set_grad_enabled(bool(gain)):
            vectors = measure(group)
            if (loss := torch.stack([each[0] for each in vectors]).sum()).requires_grad:
                loss.backward(torch.full_like(loss, gain * weight))
        if weight:
            found += [(index_of[id(e)], v.detach()) for e, v in zip(group, vectors, strict=True)]
    shares = processes.gathered([(index, vector.tolist()) for index, vector in found])
    return [vector for _, vector in sorted(tuple(pair) for share in shares for pair in share)]


def log_odds(
    runner: SummedLoss, examples: Sequence[Example], temperature: float = 1
) -> Sequence[torch.Tensor]:
    """For each part of each example, the log-probability of each supervised token."""
    counts = [int(part.supervised.sum()) for example in examples for part in example.parts()]
    return runner.token_losses(examples, temperature).neg().split(counts)


def summed_log_odds(runner: SummedLoss, examples: Sequence[Example]) -> Sequence[torch.Tensor]:
    """For each example, the log-probability of each part's answer."""
    sums = torch.stack([each.sum() for each in log_odds(runner, examples)])
    return sums.split([len(example.parts()) for example in examples])


def in_batches(examples: Examples, processes: Processes, *, shown: bool) -> Iterator[list[Example]]:
    """Held-out examples, as many as are worth sorting into passes together."""
    shown = shown and processes.world_size == 1
    with progress_bar("eval", len(examples), shown=shown) as bar:
        for indices in fill_in_order(examples.lengths, TOKENS_SORTED_AT_ONCE // 4):
            yield [examples[index] for index in indices]
            bar.advance(len(indices))
