"""Learning rates: the adapter's from short trials, and a new head's from what it is given."""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch
from torch import nn

from nibbletune.errors import muted
from nibbletune.formats.run import Progress
from nibbletune.progress import say
from nibbletune.settings import TrainConfig
from nibbletune.training.auto.budget import Budget
from nibbletune.training.loop import Diverged, Loop
from nibbletune.training.saving import Bystander
from nibbletune.training.schedule import steps_in_an_epoch
from nibbletune.training.stopping import Stopping
from nibbletune.training.trainer import Trainer, optimizer_for

_FACTOR, _MOST_TRIALS, _HIGHEST_TRIED = 3, 5, 3e-3
# A long run does best below the rate that wins a short one, and can collapse above it. The rate
# is lowered by this, and by this power of the number of trials that would make an epoch.
_CAUTION, _POWER_OF_LENGTH = 0.6, 0.3
_TOKENS_IN_A_TRIAL, _FEWEST_STEPS, _MOST_STEPS, _FEWEST_THAT_TELL = 8000, 6, 50, 3
_TOKENS_SCORED, _FEWEST_SCORED = 4000, 16
_TIME_FOR_A_TRIAL, _TIME_FOR_ALL = 0.06, 0.3  # shares of --time
_STEP_OF_A_LOGIT, _HIGHEST_FOR_A_HEAD = 0.1, 1e-2
_EXAMPLES_FOR_THE_HEAD = 16


def head_rate(trainer: Trainer, head: nn.Linear) -> float:
    """One step moves a logit by the rate times the sum of the head's inputs' magnitudes.

    Some encoders give tiny inputs, and their head would crawl at any rate that the adapter bears.
    """
    sums = list[float]()

    def note(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        sums.append(float(inputs[0].float().abs().sum(-1).mean()))

    runner = trainer.runner
    runner.model.eval()
    with head.register_forward_pre_hook(note), torch.no_grad():
        runner(runner.passes(list(trainer.examples.spread(_EXAMPLES_FOR_THE_HEAD)))[0])
    rate = min(_STEP_OF_A_LOGIT / max(sums[0], 1e-9), _HIGHEST_FOR_A_HEAD)
    return rounded(trainer.processes.from_main(rate))


def rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def best_rate(first: float, loss_at: Callable[[float], float | None]) -> float | None:
    """Goes up from `first`, or else down, until the loss rises. `loss_at` gives None to stop.

    The result is None if the trials tell nothing.
    """
    losses: dict[int, float] = {}
    power: int | None = 0
    while power is not None and len(losses) < _MOST_TRIALS:
        if (loss := loss_at(rounded(first * _FACTOR**power))) is None:
            break
        losses[power] = loss if math.isfinite(loss) else math.inf
        best = min(
            losses, key=lambda each: (losses[each], math.isfinite(losses[each]) and abs(each), each)
        )
        can_rise = math.isfinite(losses[best]) and first * _FACTOR ** (best + 1) <= _HIGHEST_TRIED
        untried = [each for each in [best + 1] * can_rise + [best - 1] if each not in losses]
        power = next(iter(untried), None)
    if len(set(losses.values())) < 2 and math.inf not in losses.values():
        return None
    lower, middle, upper = (losses.get(best + side, math.inf) for side in (-1, 0, 1))
    # Between the trials, at the bottom of a parabola through three.
    bend = lower + upper - 2 * middle
    offset = (lower - upper) / (2 * bend) if 0 < bend < math.inf else 0
    return float(first * _FACTOR ** (best + offset))


class Trials:
    """Each takes the run's own first steps, and leaves the model as it was."""

    def __init__(
        self,
        trainer: Trainer,
        config_at: Callable[[float], TrainConfig],
        progress: Progress,
        budget: Budget,
        longest: float,
    ) -> None:
        """`longest` is the most steps that the run can take, as far as is known."""
        assert trainer.held_out
        self._trainer, self._config_at, self._progress = trainer, config_at, progress
        self._budget, self._began = budget, time.monotonic()
        fitting = int(_TOKENS_SCORED / trainer.held_out.lengths.mean())
        self._scored = trainer.held_out.spread(max(fitting, _FEWEST_SCORED))
        lengths = trainer.examples.lengths
        epoch = steps_in_an_epoch(lengths, config_at(0))
        filled = min(round(_TOKENS_IN_A_TRIAL * epoch / int(lengths.sum())), epoch)
        self._steps = min(max(filled, epoch // 10, _FEWEST_STEPS), _MOST_STEPS)
        self._warmup = self._steps // 4
        self._caution = (
            _CAUTION * min(self._steps / max(min(epoch, longest), 1), 1) ** _POWER_OF_LENGTH
        )
        self.results: list[tuple[float, float | None]] = []

    def rate_for_the_run(self) -> float:
        first = self._trainer.objective.first_trial_lr
        if (best := best_rate(first, self._loss_at)) is None:
            why = "--time leaves no room for trials" if len(self.results) < 2 else "The trials tie"
            say(f"{why}, so the learning rate is a usual one.")
            return first
        return rounded(best * self._caution)

    def _loss_at(self, rate: float) -> float | None:
        """None if there is no time for it."""
        trainer, done = self._trainer, len(self.results)
        after_next = (time.monotonic() - self._began) * (done + 1) / max(done, 1)
        allowed = min(self._budget.share(_TIME_FOR_ALL), self._budget.left)
        if trainer.processes.from_main(after_next > allowed):
            return None
        weights = [weight for weight in trainer.runner.model.parameters() if weight.requires_grad]
        values, state = [w.detach().clone() for w in weights], deepcopy(trainer.objective.state())
        try:
            loss = self._trained_and_scored(rate)
        except Diverged:
            loss = math.inf
        for weight, value in zip(weights, values, strict=True):
            weight.detach().copy_(value)
        trainer.runner.model.zero_grad(set_to_none=False)
        trainer.objective.restore(state)
        if loss is not None:
            self.results.append((rate, loss if math.isfinite(loss) else None))
            shown = trainer.objective.outcome(loss) if math.isfinite(loss) else "loss not finite"
            say(f"Trial of --lr {rate:g}: held-out {shown} after {self._steps} steps")
        return loss

    def _trained_and_scored(self, rate: float) -> float | None:
        trainer, progress = self._trainer, self._progress.model_copy(deep=True)
        steps = {"max_steps": self._steps, "warmup_steps": self._warmup, "schedule": "constant"}
        config = self._config_at(rate).model_copy(update=steps | {"patience": None})
        # The first trial settles how many steps fit.
        seconds = math.inf if self.results else self._budget.share(_TIME_FOR_A_TRIAL)
        stopping = _Deadline(config, progress, time.monotonic() + seconds)
        optimizer = optimizer_for(trainer.runner.model, trainer.task, config, averaged=False)
        loop = Loop(
            replace(trainer, held_out=None), config, progress, optimizer, Bystander(), stopping
        )
        with muted():  # the run itself will make the notes
            loop.run(trial=f"--lr {rate:g}")
        self._steps = progress.step
        if self._steps < _FEWEST_THAT_TELL:
            return None
        return trainer.score(self._scored).loss


class _Deadline(Stopping):
    def __init__(self, config: TrainConfig, progress: Progress, at: float) -> None:
        super().__init__(config, progress)
        self._at = at

    @property
    def can_stop(self) -> bool:
        return math.isfinite(self._at)

    def reason(self) -> str | None:
        return "its time is up" if time.monotonic() > self._at else None
