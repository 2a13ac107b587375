"""A model that is ready to take steps, and all that a run and its trials have in common."""

import math
from dataclasses import dataclass
from typing import Any

from nibbletune.data.examples import Examples
from nibbletune.formats.run import ScoreRecord
from nibbletune.objectives.objective import Halt, Objective, Score
from nibbletune.processes import Processes
from nibbletune.settings import TrainConfig
from nibbletune.tasks.task import Runner, Task
from nibbletune.training.optimizer import Optimizer
from nibbletune.training.signals import StopSignals

_TOKENS_OF_A_WAIT = 10_000


@dataclass(frozen=True)
class Trainer:
    examples: Examples
    held_out: Examples | None
    task: Task
    objective: Objective
    runner: Runner
    signals: StopSignals
    processes: Processes

    def score(self, examples: Examples, *, shown: bool = False) -> Score:
        with self.signals.at_once():
            return self.objective.score(
                self.task, self.runner, examples, self.processes, shown=shown
            )

    def score_untrained(self) -> ScoreRecord | None:
        if not self.held_out:
            return None
        try:
            score = self.score(self.held_out, shown=self.held_out.lengths.sum() > _TOKENS_OF_A_WAIT)
        except Halt:  # a reward may pass over all of an untrained model's answers
            return None
        undefined = self.objective.undefined_at_first
        metrics = {name: value for name, value in score.figures.items() if name not in undefined}
        return recorded(Score(score.loss, score.targets, metrics), 0)


def optimizer_for(model: Any, task: Task, config: TrainConfig, *, averaged: bool) -> Optimizer:
    units, head = task.scales(model).weights, task.head_layer(model)
    return Optimizer(model, config, units, head, averaged=averaged)


def recorded(score: Score, step: int) -> ScoreRecord:
    figures, loss = score.figures, score.loss if math.isfinite(score.loss) else None
    return ScoreRecord(
        step=step, loss=loss, accuracy=figures.pop("accuracy", None), metrics=figures
    )
