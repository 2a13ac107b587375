"""The tasks by name, and which of them a model and its data call for."""

from functools import cache
from importlib import import_module

from nibbletune.data.data_sets import DataSets
from nibbletune.data.task_columns import suits_no_task
from nibbletune.errors import NibbletuneError
from nibbletune.hf.classes import LABEL_HEADS
from nibbletune.hf.media_models import classified_kind, is_pipeline, reads_text
from nibbletune.models.sources import Source
from nibbletune.settings import TASKS, known_task
from nibbletune.tasks.task import Task

# Modules whose TASKS are tasks of the table, for another kind of model.
_VARIANTS = ("classify_media", "vision_lm")
_KINDS = {"image": "an image", "sound": "a speech", None: "a text"}
_MODELS_FOR = {
    "transcribe": "To transcribe, use Whisper, as openai/whisper-small.",
    "text-to-image": "To draw, use a diffusers pipeline of Stable Diffusion or Flux.",
}


@cache
def task_named(name: str) -> type[Task]:
    """Each is the TASK of the module that bears its name."""
    module = known_task(name).replace("-", "_")
    task: type[Task] = import_module(f"nibbletune.tasks.{module}").TASK
    return task


def tasks_for(source: Source) -> dict[str, type[Task]]:
    """Those that can use the model, by name. A variant takes the place of its task."""
    variants = (task for name in _VARIANTS for task in import_module(f"{__package__}.{name}").TASKS)
    config = source.config()
    return {task.name: task for task in (*map(task_named, TASKS), *variants) if task.takes(config)}


def task_for(source: Source, name: str) -> type[Task]:
    if (name := known_task(name)) in (tasks := tasks_for(source)):
        return tasks[name]
    config, flags = source.config(), " or ".join(f"--task {other}" for other in tasks)
    kind = "a diffusion" if is_pipeline(config) else _KINDS[classified_kind(config)]
    use = _MODELS_FOR.get(name, "") if reads_text(config) else f"It is for {flags}."
    raise NibbletuneError(f"{source.base} is {kind} model, and cannot be used for {name}. {use}")


def own_task(source: Source) -> type[Task] | None:
    """The one that a run was trained for, or a model was made for. None for a bare encoder."""
    if trained := source.record and (source.record.settings or {}).get("task"):
        return task_for(source, trained)
    # The first task is the most general, so every other is asked before it.
    tasks = sorted(tasks_for(source).values(), key=lambda task: task.name == TASKS[0])
    return next((task for task in tasks if task.stored_in(source)), None)


def choose_task(source: Source, named: str | None, data: DataSets) -> type[Task]:
    """A model's own task gives way only if the data lacks its columns."""
    own = own_task(source)
    if source.adapter and own:
        if named and known_task(named) != own.name:
            raise NibbletuneError(
                f"{source.adapter} was trained for another task than {named}: it is {own.noun}."
            )
        return own
    if named:
        return task_for(source, named)
    if own and own.suits(source, data):
        return own
    tasks = tasks_for(source)
    fits = {task: task.suits(source, data) for task in tasks.values() if task is not own}
    best = [task for task, fit in fits.items() if fit and fit == max(fits.values())]
    if len(best) > 1:
        flags = " or ".join(f"--task {task.name}" for task in best)
        raise NibbletuneError(f"{data.name} could be meant for more than one task. Pass {flags}.")
    if best:
        return best[0]
    if own and not (own.has_turns and data.columns.label):
        return own  # whose reading of the data will say what is missing
    usual = tasks[TASKS[1]]
    try:
        usual.for_training(source, data)
    except NibbletuneError as error:
        if usual.has_media:
            raise NibbletuneError(
                f"{source.base} can only be trained to classify. {error}"
            ) from None
        if data.columns.label:
            raise
        raise suits_no_task(source.base, error) from None
    return usual


def require_trained(task: type[Task], source: Source) -> Task:
    """For a job that uses the model as it is: a new head would give random answers."""
    if task.head in LABEL_HEADS and not task.stored_in(source):
        raise NibbletuneError(
            f"{source.adapter or source.base} is not {task.noun}. Make one of it with "
            f"`nibbletune train --task {task.name}`."
        )
    return task.as_stored(source)
