"""The objective by which `eval` scores: the one that is asked for, or the run's, or the data's."""

from collections.abc import Mapping
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.errors import NibbletuneError, log
from nibbletune.models.sources import Source
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.rewards import is_code
from nibbletune.objectives.table import choose_objective, defaults_for, split_columns
from nibbletune.settings import ObjectiveSettings


def objective_for_scoring(
    source: Source,
    settings: ObjectiveSettings,
    flags: Mapping[str, Any],
    data: list[Any],
    max_new_tokens: int,
) -> tuple[Columns, Objective]:
    """With the columns that the user named for the task."""
    trained = (source.record and source.record.settings) or {}
    own = trained.get("objective")
    if settings.objective in (None, own) and not settings.reward:
        settings = settings.model_copy(update={"reward": _rewards_of(trained)})
    kind = choose_objective(source, settings, flags, data, held_out=True, preferred=own)
    changes = defaults_for(kind, settings) | {"max_new_tokens": max_new_tokens}
    if "teacher" in kind.takes:
        raise NibbletuneError("To compare a model with its teacher, pass --against TEACHER.")
    if "reward" in kind.takes:
        if not settings.reward:
            raise NibbletuneError(f"{kind.name} needs a --reward.")
    elif kind.name == own:
        changes["beta"] = trained.get("beta")
    named, columns = split_columns(kind, flags)
    if kind.name == own:
        columns = {name: given or trained.get(name) for name, given in columns.items()}
    return named, kind(settings.model_copy(update=changes), columns)


def _rewards_of(trained: Mapping[str, Any]) -> list[str] | None:
    """A run's code is never run: only the user can name that."""
    rewards = trained.get("reward") or []
    if any(map(is_code, rewards)):
        log.warning("The run's rewards are code. To score by them, name them with --reward.")
        return None
    return rewards or None
