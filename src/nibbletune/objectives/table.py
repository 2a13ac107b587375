"""The objectives by name, and which of them a job's flags and data call for."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.feedback import begins_well
from nibbletune.errors import NibbletuneError, log
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_in
from nibbletune.objectives.objective import Objective
from nibbletune.settings import OBJECTIVES, ObjectiveSettings
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.table import own_task
from nibbletune.tasks.task import Fit, Task

SUPERVISED = OBJECTIVES[0]


def objective_named(name: str) -> type[Objective]:
    """Each is the OBJECTIVE of the module that bears its name."""
    objective: type[Objective] = import_module(f"nibbletune.objectives.{name}").OBJECTIVE
    return objective


def own_objective(task: Task) -> Objective:
    """What "supervised" means for that task."""
    return objective_named(task.objective)(ObjectiveSettings())


def for_task(objective: Objective, task: Task) -> Objective:
    return own_objective(task) if objective.name == SUPERVISED else objective


@dataclass(frozen=True)
class Choosing:
    """`flags` has the task, the encoding and the names of columns."""

    source: Source
    flags: Mapping[str, Any]
    data: list[Any]
    held_out: bool = False
    legacy: bool = False

    @property
    def trained(self) -> dict[str, Any]:
        return (self.source.record and self.source.record.settings) or {}

    def kind_for(self, settings: Any) -> type[Objective]:
        """The one that the flags ask for, or the run's if the data allows, or the data's."""
        task, kinds = self.flags["task"], list(map(objective_named, OBJECTIVES))
        writes = (
            task.lower() if task else getattr(own_task(self.source), "name", "")
        ) == CausalLM.name
        own = objective_named(self.trained.get("objective") or SUPERVISED)
        if settings.objective:
            chosen = objective_named(settings.objective)
        elif asked := [k for k in kinds if any(getattr(settings, name) for name in k.implied_by)]:
            chosen = asked[0]
        elif own.task and not own.requires and self.can_read(own, settings):
            chosen = own
        elif not writes or self.flags.get("label_column") or self.flags.get("pair_column"):
            chosen = kinds[0]
        else:
            chosen = self._implied(kinds, settings)
        if chosen.task and not writes:
            raise NibbletuneError(
                f"--objective {chosen.name} is for a decoder that writes (--task {chosen.task})."
            )
        return chosen

    def can_read(self, kind: type[Objective], settings: Any) -> bool:
        """By the columns that the user named or, failing those, that the run remembers."""
        named, taught = self.columns_for(kind), prompting_in(self.source.record)
        tried = [named, named.renamed(taught.columns)] if taught and not named.named else [named]
        records = self.make(kind, settings).records
        return any(begins_well(self._sets(named).first(each, records)) for each in tried)

    def make(self, kind: type[Objective], settings: Any) -> Objective:
        return kind(settings, self.flags, self.trained)

    def columns_for(self, kind: type[Objective]) -> Columns:
        """Those of the user's names that are left for the task."""
        return Columns.named_in({**self.flags, **dict.fromkeys(kind.own_columns)})

    def _implied(self, kinds: list[type[Objective]], settings: Any) -> type[Objective]:
        sets = self._sets(self.columns_for(kinds[0]))
        fits = {kind: self.make(kind, settings).suits(sets) for kind in kinds}
        if sure := [kind for kind in kinds if fits[kind] == Fit.SURE]:
            return sure[0]
        for kind in filter(fits.__getitem__, kinds):
            log.warning(f"{sets.name} {kind.if_passed_over}")
        return kinds[0]

    def _sets(self, columns: Columns) -> DataSets:
        return DataSets(self.data, columns, self.flags["encoding"], self.legacy, self.held_out)


def defaults_for(kind: type[Objective], settings: Any) -> dict[str, Any]:
    """Of those settings that the user left out. Refuses any that would have no effect."""
    usual = ObjectiveSettings()
    others = ObjectiveSettings.model_fields.keys() - {"objective", *kind.takes}
    if given := sorted(name for name in others if getattr(settings, name) != getattr(usual, name)):
        raise NibbletuneError(
            f"{', '.join(given)} cannot be set here: the objective is {kind.name}."
        )
    return {"objective": kind.name} | {
        name: value
        for name, value in kind.defaults.items()
        if hasattr(settings, name)
        and name not in getattr(settings, "left_to_auto", ())
        and (name not in settings.model_fields_set or getattr(settings, name) is None)
    }


def require_complete(kind: type[Objective], settings: Any) -> None:
    if kind.requires and not getattr(settings, kind.requires):
        raise NibbletuneError(f"--objective {kind.name} needs a --{kind.requires}.")
