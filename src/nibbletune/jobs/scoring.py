"""The objective by which `eval` scores: the one that is asked for, or the run's, or the data's."""

from collections.abc import Mapping
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.errors import NibbletuneError, log
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_in
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.rewards import is_code
from nibbletune.objectives.table import Choosing, defaults_for, objective_named, require_complete
from nibbletune.settings import ObjectiveSettings

DEFAULT_NEW_TOKENS = 256


def objective_for_scoring(
    source: Source,
    settings: ObjectiveSettings,
    flags: Mapping[str, Any],
    data: list[Any],
    max_new_tokens: int | None,
) -> tuple[Columns, Objective]:
    """With the columns that the user named for the task."""
    legacy = bool((taught := prompting_in(source.record)) and taught.legacy)
    choosing = Choosing(source, {**flags, **dict(settings)}, data, held_out=True, legacy=legacy)
    trained, own = choosing.trained, choosing.trained.get("objective")
    if settings.objective in (None, own) and not settings.reward and trained.get("reward"):
        rewarded = settings.model_copy(update={"reward": _rewards_of(trained)})
        if settings.objective or choosing.can_read(objective_named(str(own)), rewarded):
            settings = rewarded
    kind = choosing.kind_for(settings)
    if "teacher" in kind.takes:
        raise NibbletuneError("To compare a model with its teacher, pass --against TEACHER.")
    require_complete(kind, settings)
    changes, as_trained = defaults_for(kind, settings), trained if kind.name == own else {}
    if not kind.requires:  # a reward does not depend on beta
        changes["beta"] = as_trained.get("beta", changes.get("beta"))
    limit = max_new_tokens or as_trained.get("max_new_tokens") or DEFAULT_NEW_TOKENS
    settings = settings.model_copy(update=changes | {"max_new_tokens": limit})
    return choosing.columns_for(kind), choosing.make(kind, settings)


def _rewards_of(trained: Mapping[str, Any]) -> list[str] | None:
    """A run's code is never run: only the user can name that."""
    rewards = trained.get("reward") or []
    if any(map(is_code, rewards)):
        log.warning("The run's rewards are code. To score by them, name them with --reward.")
        return None
    return rewards or None
