"""What DPO and KTO share: each judges given answers by how much likelier they have become."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch

from nibbletune.data.bundles import BundleEncoder
from nibbletune.data.examples import Example, Examples
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting
from nibbletune.objectives.objective import Objective, Score, Step
from nibbletune.objectives.passes import in_batches, measured
from nibbletune.processes import Processes
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Task
from nibbletune.tasks.token_loss import SummedLoss


class Preferences(Objective):
    defaults: ClassVar = {"beta": 0.1, "lr": 1e-4}
    judges_answers = needs_reference = True
    headlines, first_trial_lr = ("reward_accuracy",), 1e-4
    undefined_at_first = ("reward_accuracy", "reward_margin", "chosen_reward")
    charts: ClassVar = {"Reward accuracy": "reward_accuracy", "Reward margin": "reward_margin"}

    @abstractmethod
    def prepare(
        self, runner: SummedLoss, examples: list[Example], step: Step | None, processes: Processes
    ) -> list[Example]:
        """Held-out examples have no `step`."""

    @abstractmethod
    def judged(self, runner: SummedLoss, examples: list[Example]) -> torch.Tensor:
        """One pass, and a row for each example: its loss, and then what `figures_of` needs."""

    @abstractmethod
    def figures_of(self, rows: torch.Tensor) -> dict[str, float]: ...

    def require_possible(self, reader: Reader) -> None:
        if not self.settings.beta:
            raise NibbletuneError(f"With --beta 0, {self.name} would learn nothing.")

    def encoder(self, reader: Reader, prompting: Prompting) -> RowEncoder:
        self._max_length = reader.max_length
        return BundleEncoder(super().encoder(reader, prompting))

    def plain(self, example: Example) -> Example:
        return example.parts()[0]

    def accumulate_gradients(
        self, runner: SummedLoss, examples: list[Example], processes: Processes, loss_scale: float
    ) -> float:
        rows = self._rows(runner, examples, processes, loss_scale / len(examples))
        self.figures = self.figures_of(rows)
        return float(rows[:, 0].mean())

    def score(
        self, task: Task, runner: Any, examples: Examples, processes: Processes, *, shown: bool
    ) -> Score:
        assert self.reference
        is_its_own, parts = self.reference.is_yet_to_be_chosen(), []
        runner.model.eval()
        for batch in in_batches(examples, processes, shown=shown):
            prepared = self.prepare(runner, batch, None, processes)
            parts.append(self._rows(runner, prepared, processes))
        figures = self.figures_of(rows := torch.cat(parts))
        kept = {name: v for name, v in figures.items() if not (is_its_own and "reward" in name)}
        return Score(float(rows[:, 0].mean()), len(rows), kept)

    def _rows(
        self, runner: SummedLoss, examples: list[Example], processes: Processes, gain: float = 0
    ) -> torch.Tensor:
        rows = measured(
            runner, examples, processes, lambda g: self.judged(runner, g).unbind(), gain
        )
        return torch.tensor(rows, dtype=torch.float64)
