"""The objectives by name, and which of them a job's flags and data call for."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.errors import NibbletuneError, log
from nibbletune.models.sources import Source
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


def choose_objective(
    source: Source,
    settings: Any,
    flags: Mapping[str, Any],
    data: list[Any],
    *,
    held_out: bool = False,
    preferred: str | None = None,
) -> type[Objective]:
    """`flags` has the task, the encoding and the columns. `preferred` wins if the data allows."""
    task = flags["task"]
    writes = task.lower() == CausalLM.name if task else own_task(source) is CausalLM
    kinds = list(map(objective_named, OBJECTIVES))
    if settings.objective:
        chosen = objective_named(settings.objective)
    elif implied := [k for k in kinds if any(getattr(settings, name) for name in k.implied_by)]:
        chosen = implied[0]
    elif not writes or flags.get("label_column") or flags.get("pair_column"):
        chosen = kinds[0]
    else:
        sets = DataSets(data, Columns.named_in(flags), flags["encoding"], held_out=held_out)
        fits = {kind: kind.suits(sets) for kind in kinds}
        liked = [kind for kind in kinds if fits[kind] and kind.name == preferred]
        chosen = [*liked, *(kind for kind in kinds if fits[kind] == Fit.SURE), kinds[0]][0]
        for kind in kinds if chosen is kinds[0] else ():
            if fits[kind] and kind.if_passed_over:
                log.warning(f"{sets.name} {kind.if_passed_over}")
    if chosen.task and not writes:
        raise NibbletuneError(
            f"--objective {chosen.name} is for a decoder that writes text (--task {CausalLM.name})."
        )
    return chosen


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
        and (name not in settings.model_fields_set or getattr(settings, name) is None)
    }


def split_columns(
    kind: type[Objective], names: Mapping[str, Any]
) -> tuple[Columns, dict[str, str | None]]:
    """Those that the user named: the task's, and the objective's own."""
    own = {name: names.get(name) for name in kind.own_columns}
    return Columns.named_in({**names, **dict.fromkeys(own)}), own
