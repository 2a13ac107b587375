"""Kahneman-Tversky optimisation: answers that are rated good must gain, and bad ones must lose.

An answer's gain is its log-probability less the reference's. It is measured from a baseline: the
mean gain of the step's answers when each is put after another row's prompt, or 0 if that is more.
See arXiv 2402.01306.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.feedback import (
    RatedAnswers,
    holds_bad_answers,
    holds_thumbs_down,
    rated_columns,
)
from nibbletune.data.identity import Sides
from nibbletune.data.records import Records
from nibbletune.errors import NibbletuneError, log
from nibbletune.objectives.objective import Step
from nibbletune.objectives.passes import measured, summed_log_odds
from nibbletune.objectives.preferences import Preferences
from nibbletune.processes import Processes
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Fit, Task
from nibbletune.tasks.token_loss import SummedLoss


class Kto(Preferences):
    name, takes, own_columns = "kto", ("beta",), ("label_column",)
    if_passed_over = "seems to rate some answers as bad. To learn from that, pass --objective kto."

    def suits(self, data: DataSets) -> Fit:
        if any(map(holds_bad_answers, data.records(data.columns))):
            return Fit.SURE
        return Fit(holds_thumbs_down(data.first(data.columns, self.records)))

    def require_possible(self, reader: Reader) -> None:
        super().require_possible(reader)
        if self.settings.batch_size == 1:
            raise NibbletuneError("kto compares the rows of a step, so --batch-size is at least 2.")

    def records(self, data: Any, columns: Columns, **options: Any) -> Records:
        names = self.named["label_column"], self.known["label_column"]
        return RatedAnswers(data, rated_columns(columns, *names), **options)

    def look_over(self, examples: Examples) -> None:
        first = examples[0].extras["good"]
        if all(example.extras["good"] == first for example in examples):
            kind = "good" if first else "bad"
            log.warning(f"Every answer is rated {kind}, and kto works best with both kinds.")

    def sides(self, task: Task, example: Example) -> Sides:
        asked, answer, _ = task.sides(example)
        return Sides(asked, example.extras["good"], about=answer)

    def captions(self, example: Example) -> list[str]:
        return ["good" if example.extras["good"] else "bad"]

    def prepare(
        self, runner: SummedLoss, examples: list[Example], step: Step | None, processes: Processes
    ) -> list[Example]:
        assert self.reference
        mixed = list(map(self._mismatched, examples, examples[-1:] + examples[:-1]))
        now = measured(runner, mixed, processes, partial(summed_log_odds, runner))
        at_first = partial(self.reference.log_odds, runner, processes=processes, held_out=not step)
        before = at_first(mixed, remember=not step)  # training mixes other rows in each epoch
        baseline = max(fmean(a - b for (a,), (b,) in zip(now, before, strict=True)), 0)
        known = zip(examples, at_first(examples), strict=True)
        return [
            replace(row, extras={**row.extras, "reference": odds, "baseline": baseline})
            for row, (odds,) in known
        ]

    def judged(self, runner: SummedLoss, examples: list[Example]) -> torch.Tensor:
        odds = torch.cat(list(summed_log_odds(runner, examples)))
        given = [[e.extras[key] for key in ("reference", "baseline", "good")] for e in examples]
        reference, baseline, good = odds.new_tensor(given).unbind(1)
        beta = self.settings.beta
        lead = (2 * good - 1) * beta * (odds - reference - baseline)
        values = ((-lead).sigmoid(), (lead > 0).to(odds.dtype), beta * (odds - reference), good)
        return torch.stack(values, 1)

    def figures_of(self, rows: torch.Tensor) -> dict[str, float]:
        _, is_right, rewards, good = rows.unbind(1)
        figures = {"reward_accuracy": float(is_right.mean())}
        if 0 < good.mean() < 1:
            figures["reward_margin"] = float(rewards[good == 1].mean() - rewards[good == 0].mean())
        return figures

    def _mismatched(self, asking: Example, answering: Example) -> Example:
        prompt, start = (int(each.supervised.byte().argmax()) for each in (asking, answering))
        tokens = torch.cat([asking.tokens[:prompt], answering.tokens[start:]])
        supervised = torch.cat([asking.supervised[:prompt], answering.supervised[start:]])
        return Example(tokens[: self._max_length], supervised[: self._max_length])


OBJECTIVE = Kto
