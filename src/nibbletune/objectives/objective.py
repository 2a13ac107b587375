"""What the jobs and the loop know of an objective. docs/architecture.md says how to add one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.identity import Sides
from nibbletune.errors import NibbletuneError
from nibbletune.figures import named_figures, number
from nibbletune.models.plan import ModelPlan
from nibbletune.objectives.reference import Reference
from nibbletune.processes import Processes
from nibbletune.tasks.findings import Finding
from nibbletune.tasks.packing import common_start
from nibbletune.tasks.reader import Layout, Reader
from nibbletune.tasks.task import Fit, Outcome, Task

_EXAMPLES_COMPARED = 64

Names = Mapping[str, Any]


@dataclass(frozen=True)
class Score:
    loss: float
    targets: int  # over which the loss is the mean
    metrics: dict[str, Any] = field(default_factory=dict)
    outcomes: Sequence[Outcome] = ()  # one for each example, if the task has metrics

    @property
    def figures(self) -> dict[str, float]:
        """The metrics that are single finite numbers."""
        floats = {name: value for name, value in self.metrics.items() if isinstance(value, float)}
        return {name: value for name, value in floats.items() if math.isfinite(value)}


@dataclass(frozen=True)
class Demands:
    """On memory, beyond running each example of a step once."""

    shared: int = 0  # tokens with which the sequences of a pass all begin
    samples: int = 0  # that are drawn for each example
    new_tokens: int = 0  # of each of those
    rows_at_once: int = 0  # in the decoder that draws them
    second_model: ModelPlan | None = None


@dataclass(frozen=True)
class Step:
    number: int  # from 0
    count: int  # in the run
    seed: int  # the run's


class Halt(NibbletuneError):
    """The step cannot be taken, and the run so far is sound. It is saved, even at step 0."""


class Objective(Layout, ABC):
    """An instance serves one job. `settings` is a TrainConfig, or just its ObjectiveSettings."""

    name: ClassVar[str]
    takes: ClassVar[tuple[str, ...]] = ()  # of ObjectiveSettings; the others are refused
    implied_by: ClassVar[tuple[str, ...]] = ()  # those of them that ask for it
    requires: ClassVar[str | None] = None  # one that it cannot do without
    defaults: ClassVar[dict[str, Any]] = {}  # for any settings that the user left out
    own_columns: ClassVar[tuple[str, ...]] = ()  # settings that it reads in place of the task
    task: ClassVar[str | None] = "causal-lm"  # the only one that it is for
    # Whether it compares an answer's odds with those from another pass. Dropout is then off.
    judges_answers: ClassVar[bool] = False
    exact_forward: ClassVar[bool] = False  # whether --matmul auto keeps the forward pass in float
    loss_tells: ClassVar[bool] = True  # whether a falling loss means that it learns
    charts: ClassVar[dict[str, str]] = {}  # for the report: each one's title, and its figure
    headlines: ClassVar[tuple[str, ...]] = ()  # in place of the task's
    undefined_at_first: ClassVar[tuple[str, ...]] = ()  # figures that only training gives a sense
    losses_compare: ClassVar[bool] = True  # whether the training loss is on the held-out scale
    first_trial_lr: ClassVar[float] = 3e-4  # these two are for --auto
    most_held_out: ClassVar[int] = 500
    if_passed_over: ClassVar[str] = ""  # to say of data that it only could be asked for
    # What to try if the first step's loss is 0. None if that is no fault.
    if_no_loss: ClassVar[str | None] = "Try more --batch-size."

    def __init__(
        self, settings: Any, flags: Names | None = None, trained: Names | None = None
    ) -> None:
        """`trained` are the settings of the run that the model is, if it is one."""
        self.settings = settings
        self.named, self.known = (
            {name: (given or {}).get(name) for name in self.own_columns}
            for given in (flags, trained)
        )
        self.figures: dict[str, float] = {}  # of the latest step, for its line of metrics
        self.reference: Reference | None = None

    @property
    def takes_media(self) -> bool:
        return not self.task

    def suits(self, data: DataSets) -> Fit:
        """SURE if the rows imply it, and POSSIBLE if it could be asked for."""
        return Fit.NO

    @property
    def needs_reference(self) -> bool:
        """Whether it compares the model with the one that the run began as."""
        return False

    def require_possible(self, reader: Reader) -> None:
        """For training, before any data is read."""

    def look_over(self, examples: Examples) -> None:
        """The training data, once it is read."""

    def demands(self, examples: Examples) -> Demands:
        return Demands(shared=common_start(list(examples.spread(_EXAMPLES_COMPARED))))

    def plain(self, example: Example) -> Example:
        """As the supervised objective would have it, for trials and for sample answers."""
        return example

    def sides(self, task: Task, example: Example) -> Sides:
        return task.sides(example)

    def captions(self, example: Example) -> list[str]:
        """What `preview` calls each part, if it is to show them one by one."""
        return []

    @contextmanager
    def attached(self, task: Task, model: Any, spare_memory: float | None) -> Iterator[None]:
        """Around all its work with `model`, and before the task's runner tunes that."""
        yield

    def prepare(
        self, runner: Any, examples: list[Example], step: Step, processes: Processes
    ) -> list[Example]:
        """Once a step, without gradients. Every process gets the same examples to train on."""
        return examples

    @abstractmethod
    def accumulate_gradients(
        self, runner: Any, examples: list[Example], processes: Processes, loss_scale: float
    ) -> float:
        """Adds this process's share of the step's gradients, and returns the step's mean loss."""

    @abstractmethod
    def score(
        self, task: Task, runner: Any, examples: Examples, processes: Processes, *, shown: bool
    ) -> Score: ...

    def summary(
        self,
        loss: float,
        figures: dict[str, float] | None = None,
        digits: int = 3,
        also: str | None = None,
    ) -> str:
        """For a line of progress. Without `figures`, it is of the latest step."""
        figures = self.figures if figures is None else figures
        names = [*self.charts.values(), also or ""]
        charted = {name: figures[name] for name in names if name in figures}
        shown = [f"{name} {value}" for name, value in named_figures(charted).items()]
        return ", ".join([f"loss {loss:.{digits}f}"] * self.loss_tells + shown)

    def outcome(self, loss: float) -> str:
        """A held-out loss, as a person should read it."""
        return f"loss {number(loss)}"

    def headline(self, task: Task, figures: Names) -> str | None:
        """The name of the metric that says how good the model is, if the loss does not."""
        known = {*figures, *self.undefined_at_first}
        return next((name for name in self.headlines or task.headlines if name in known), None)

    def findings(self) -> Iterator[Finding]:
        """What the report shows of the run's course."""
        yield from ()

    def state(self) -> Any:
        """What a checkpoint must hold for it, as JSON."""
        return self.reference and self.reference.known

    def restore(self, state: Any) -> None:
        if self.reference:
            self.reference.known = state
