"""The mean loss over the targets that the data gives: tokens, labels or numbers."""

import time

import torch

from nibbletune.data.examples import Example, Examples
from nibbletune.objectives.objective import Objective, Score
from nibbletune.objectives.passes import TOKENS_SORTED_AT_ONCE, own_passes
from nibbletune.processes import ONE_PROCESS, Processes
from nibbletune.progress import progress_bar
from nibbletune.tasks.packing import fill_in_order
from nibbletune.tasks.task import Outcome, Runner, Task


def accumulate_gradients(
    runner: Runner,
    examples: list[Example],
    processes: Processes = ONE_PROCESS,
    loss_scale: float = 1,
) -> float:
    targets = sum(example.targets for example in examples)
    shares = []
    for group, weight in own_passes(runner, examples, processes):
        with runner.pool.one_pass():
            share = runner(group) * weight / targets
            if share.requires_grad:
                (share * loss_scale).backward()
        shares.append(share.detach())
    return sum(processes.gathered(float(torch.stack(shares).sum())))


@torch.no_grad()
def score(
    task: Task,
    runner: Runner,
    examples: Examples,
    processes: Processes = ONE_PROCESS,
    *,
    shown: bool = True,
) -> Score:
    runner.model.eval()
    total, targets, tokens, start = 0.0, 0, 0, time.perf_counter()
    judged = list[tuple[int, Outcome]]()
    shown = shown and processes.world_size == 1
    with progress_bar("eval", int(examples.lengths.sum()), shown=shown) as bar:
        for indices in fill_in_order(examples.lengths, TOKENS_SORTED_AT_ONCE):
            share = [examples[index] for index in indices]
            index_of = dict(zip(map(id, share), indices, strict=True))
            for group, weight in own_passes(runner, share, processes):
                loss, outcomes = runner.judge(group)
                if not weight:
                    continue
                judged += zip((index_of[id(each)] for each in group), outcomes, strict=False)
                total, targets = total + loss, targets + sum(each.targets for each in group)
                tokens += (length := sum(map(len, group)))
                speed = tokens / (time.perf_counter() - start)
                bar.advance(length, f"loss {total / targets:.3f}  {speed:,.0f} tokens/s")
    totals, counts, parts = zip(*processes.gathered([total, targets, judged]), strict=True)
    by_index = {index: Outcome(*outcome) for part in parts for index, outcome in part}
    outcomes = [by_index[index] for index in sorted(by_index)]
    return Score(sum(totals) / sum(counts), sum(counts), task.metrics(outcomes, examples), outcomes)


class Supervised(Objective):
    name, task = "supervised", None
    accumulate_gradients, score = staticmethod(accumulate_gradients), staticmethod(score)


OBJECTIVE = Supervised
