"""Direct preference optimisation: the chosen answer must gain on the rejected one.

An answer's reward is beta times its log-probability less the reference's. The loss of a pair is
-log sigmoid(the chosen reward - the rejected one). See arXiv 2305.18290.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch.nn import functional

from nibbletune.data.bundles import BundleEncoder
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.feedback import Pairs, begins_well, pair_columns
from nibbletune.data.records import Records
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting
from nibbletune.objectives.objective import Objective, Score, Step
from nibbletune.objectives.passes import in_batches, measured, summed_log_odds
from nibbletune.processes import Processes
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Fit, Task
from nibbletune.tasks.token_loss import SummedLoss

_FIGURES = ("reward_accuracy", "reward_margin", "chosen_reward", "likelihood_accuracy")


class Dpo(Objective):
    name, takes = "dpo", ("beta", "chosen_column", "rejected_column")
    implied_by = ("chosen_column", "rejected_column")
    defaults: ClassVar = {"beta": 0.1, "lr": 1e-4}
    judges_answers = needs_reference = True
    if_passed_over = "also has chosen and rejected answers. To use those, pass --objective dpo."
    charts: ClassVar = {"Reward accuracy": "reward_accuracy", "Reward margin": "reward_margin"}

    @classmethod
    def suits(cls, data: DataSets) -> Fit:
        given = data.columns
        if (
            given.completion
            or given.text
            or not begins_well(data.first(pair_columns(given), Pairs))
        ):
            return Fit.NO
        return Fit.POSSIBLE if begins_well(data.first(given)) else Fit.SURE

    def require_possible(self, reader: Reader) -> None:
        if not self.settings.beta:
            raise NibbletuneError("With --beta 0, dpo would learn nothing.")

    def records(self, data: Any, columns: Columns, **options: Any) -> Records:
        named = self.settings.chosen_column, self.settings.rejected_column
        return Pairs(data, pair_columns(columns, *named), **options)

    def encoder(self, reader: Reader, prompting: Prompting) -> RowEncoder:
        return BundleEncoder(super().encoder(reader, prompting))

    def plain(self, example: Example) -> Example:
        return example.parts()[0]

    def captions(self, example: Example) -> list[str]:
        return ["chosen", "rejected"]

    def prepare(
        self, runner: SummedLoss, examples: list[Example], step: Step | None, processes: Processes
    ) -> list[Example]:
        assert self.reference
        before = self.reference.log_odds(runner, examples, processes, held_out=not step)
        known = zip(examples, before, strict=True)
        return [replace(pair, extras={**pair.extras, "reference": odds}) for pair, odds in known]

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
        return Score(loss, len(rows), dict([figures.popitem()]) if is_its_own else figures)

    def _judged(
        self, runner: SummedLoss, pairs: list[Example], processes: Processes, gain: float = 0
    ) -> list[list[float]]:
        """Each pair's loss, and then its `_FIGURES`."""

        def measure(group: list[Example]) -> Sequence[torch.Tensor]:
            odds = torch.stack(list(summed_log_odds(runner, group)))
            reference = odds.new_tensor([pair.extras["reference"] for pair in group])
            chosen, rejected = (self.settings.beta * (odds - reference)).unbind(1)
            margin, is_likelier = chosen - rejected, odds[:, 0] > odds[:, 1]
            values = (-functional.logsigmoid(margin), margin > 0, margin, chosen, is_likelier)
            return torch.stack([each.to(odds.dtype) for each in values], 1).unbind()

        return measured(runner, pairs, processes, measure, gain)


def _means(rows: list[list[float]]) -> tuple[float, dict[str, float]]:
    loss, *others = torch.tensor(rows, dtype=torch.float64).mean(0).tolist()
    return loss, dict(zip(_FIGURES, others, strict=True))


OBJECTIVE = Dpo
