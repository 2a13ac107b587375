"""What "supervised" means for a diffusion model: each step gives its examples new noise."""

from dataclasses import replace
from typing import Any

from nibbletune.data.examples import Example
from nibbletune.objectives.objective import Step
from nibbletune.objectives.supervised import Supervised
from nibbletune.processes import Processes


class Denoising(Supervised):
    def prepare(
        self, runner: Any, examples: list[Example], step: Step, processes: Processes
    ) -> list[Example]:
        """The noise does not depend on which pass or process an example falls to."""
        return [
            replace(example, extras={**example.extras, "seed": [step.seed, step.number, place]})
            for place, example in enumerate(examples)
        ]


OBJECTIVE = Denoising
