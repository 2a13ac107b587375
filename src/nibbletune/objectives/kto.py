"""Kahneman-Tversky optimisation: answers that are rated good must gain, and bad ones must lose.

An answer's gain is its log-probability less the reference's. It is measured from a baseline: the
mean gain of the step's answers when each is put after another row's prompt, or 0 if that is more.
See arXiv 2402.01306.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, ClassVar

import torch

from nibbletune.data.bundles import BundleEncoder
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.feedback import RatedAnswers, begins_well, holds_bad_answers, rated_columns
from nibbletune.data.records import Records
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.prompting import Prompting
from nibbletune.objectives.objective import Objective, Score, Step
from nibbletune.objectives.passes import in_batches, measured, summed_log_odds
from nibbletune.processes import Processes
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Fit, Task
from nibbletune.tasks.token_loss import SummedLoss


class Kto(Objective):
    name, takes, own_columns = "kto", ("beta",), ("label_column",)
    defaults: ClassVar = {"beta": 0.1, "lr": 1e-4}
    judges_answers = needs_reference = True
    charts: ClassVar = {"Reward accuracy": "reward_accuracy", "Reward margin": "reward_margin"}

    @classmethod
    def suits(cls, data: DataSets) -> Fit:
        if any(map(holds_bad_answers, data.records(data.columns))):
            return Fit.SURE
        return Fit(begins_well(data.first(rated_columns(data.columns), RatedAnswers)))

    def require_possible(self, reader: Reader) -> None:
        if not self.settings.beta:
            raise NibbletuneError("With --beta 0, kto would learn nothing.")
        if self.settings.batch_size == 1:
            raise NibbletuneError("kto compares the rows of a step, so --batch-size is at least 2.")

    def records(self, data: Any, columns: Columns, **options: Any) -> Records:
        return RatedAnswers(data, rated_columns(columns, self.columns["label_column"]), **options)

    def encoder(self, reader: Reader, prompting: Prompting) -> RowEncoder:
        self._max_length = reader.max_length
        return BundleEncoder(super().encoder(reader, prompting))

    def look_over(self, examples: Examples) -> None:
        first = examples[0].extras["good"]
        if all(example.extras["good"] == first for example in examples):
            kind = "good" if first else "bad"
            log.warning(f"Every answer is rated {kind}, and kto works best with both kinds.")

    def plain(self, example: Example) -> Example:
        return example.parts()[0]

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

    def accumulate_gradients(
        self, runner: SummedLoss, examples: list[Example], processes: Processes, loss_scale: float
    ) -> float:
        rows = self._judged(runner, examples, processes, loss_scale / len(examples))
        loss, self.figures = _means(rows)
        return loss

    def score(
        self, task: Task, runner: Any, examples: Examples, processes: Processes, *, shown: bool
    ) -> Score:
        assert self.reference
        is_its_own = self.reference.is_yet_to_be_chosen()
        runner.model.eval()
        rows = []
        for batch in in_batches(examples, processes, shown=shown):
            rows += self._judged(runner, self.prepare(runner, batch, None, processes), processes)
        loss, figures = _means(rows)
        return Score(loss, len(rows), {} if is_its_own else figures)

    def _mismatched(self, asking: Example, answering: Example) -> Example:
        prompt, start = (int(each.supervised.byte().argmax()) for each in (asking, answering))
        tokens = torch.cat([asking.tokens[:prompt], answering.tokens[start:]])
        supervised = torch.cat([asking.supervised[:prompt], answering.supervised[start:]])
        return Example(tokens[: self._max_length], supervised[: self._max_length])

    def _judged(
        self, runner: SummedLoss, rows: list[Example], processes: Processes, gain: float = 0
    ) -> list[list[float]]:
        """Each row's loss, whether it is on its side of the baseline, its reward and its sign."""

        def measure(group: list[Example]) -> Sequence[torch.Tensor]:
            odds = torch.cat(list(summed_log_odds(runner, group)))
            given = [[e.extras[key] for key in ("reference", "baseline", "good")] for e in group]
            reference, baseline, good = odds.new_tensor(given).unbind(1)
            sign, beta = 2 * good - 1, self.settings.beta
            lead = sign * beta * (odds - reference - baseline)
            values = ((-lead).sigmoid(), (lead > 0).to(odds.dtype), beta * (odds - reference), sign)
            return torch.stack(values, 1).unbind()

        return measured(runner, rows, processes, measure, gain)


def _means(rows: list[list[float]]) -> tuple[float, dict[str, float]]:
    losses, right, rewards, signs = torch.tensor(rows, dtype=torch.float64).unbind(1)
    figures = {"reward_accuracy": float(right.mean())}
    if signs.min() < signs.max():
        figures["reward_margin"] = float(rewards[signs > 0].mean() - rewards[signs < 0].mean())
    return float(losses.mean()), figures


OBJECTIVE = Kto
