"""Direct preference optimisation: the chosen answer must gain on the rejected one.

An answer's reward is beta times its log-probability less the reference's. The loss of a pair is
-log sigmoid(the chosen reward - the rejected one). See arXiv 2305.18290.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example
from nibbletune.data.feedback import Pairs, begins_well, pair_columns
from nibbletune.data.identity import Sides
from nibbletune.data.records import Records
from nibbletune.errors import NibbletuneError
from nibbletune.objectives.objective import Step
from nibbletune.objectives.passes import summed_log_odds
from nibbletune.objectives.preferences import Preferences
from nibbletune.processes import Processes
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Fit, Task
from nibbletune.tasks.token_loss import SummedLoss

_FIGURES = ("reward_accuracy", "reward_margin", "chosen_reward", "likelihood_accuracy")


class Dpo(Preferences):
    name, takes = "dpo", ("beta", "chosen_column", "rejected_column")
    implied_by = own_columns = ("chosen_column", "rejected_column")
    if_passed_over = "also has chosen and rejected answers. To use those, pass --objective dpo."

    def suits(self, data: DataSets) -> Fit:
        given = data.columns
        if given.completion or given.text or not begins_well(data.first(given, self.records)):
            return Fit.NO
        return Fit.POSSIBLE if begins_well(data.first(given)) else Fit.SURE

    def require_possible(self, reader: Reader) -> None:
        super().require_possible(reader)
        if reader.columns.completion or reader.columns.text:
            raise NibbletuneError(
                "Name a pair's answers with --chosen-column and --rejected-column."
            )

    def records(self, data: Any, columns: Columns, **options: Any) -> Records:
        named, known = list(self.named.values()), list(self.known.values())
        return Pairs(data, pair_columns(columns, named, known), **options)

    def sides(self, task: Task, example: Example) -> Sides:
        """Two rows contradict each other if they rank the same answers the other way round."""
        answers = [part.tokens.tolist() for part in example.parts()]
        return Sides(task.sides(self.plain(example)).asked, answers, about=sorted(answers))

    def captions(self, example: Example) -> list[str]:
        return ["chosen", "rejected"]

    def prepare(
        self, runner: SummedLoss, examples: list[Example], step: Step | None, processes: Processes
    ) -> list[Example]:
        assert self.reference
        before = self.reference.log_odds(runner, examples, processes, held_out=not step)
        known = zip(examples, before, strict=True)
        return [replace(pair, extras={**pair.extras, "reference": odds}) for pair, odds in known]

    def judged(self, runner: SummedLoss, examples: list[Example]) -> torch.Tensor:
        odds = torch.stack(list(summed_log_odds(runner, examples)))
        reference = odds.new_tensor([pair.extras["reference"] for pair in examples])
        chosen, rejected = (self.settings.beta * (odds - reference)).unbind(1)
        margin, is_likelier = chosen - rejected, odds[:, 0] > odds[:, 1]
        values = (-functional.logsigmoid(margin), margin > 0, margin, chosen, is_likelier)
        return torch.stack([each.to(odds.dtype) for each in values], 1)

    def figures_of(self, rows: torch.Tensor) -> dict[str, float]:
        return dict(zip(_FIGURES, rows[:, 1:].mean(0).tolist(), strict=True))


OBJECTIVE = Dpo
