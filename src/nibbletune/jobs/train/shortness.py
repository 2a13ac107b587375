"""Whether a run is too short to learn, which its settings tell before it starts."""

from nibbletune.data.examples import Examples
from nibbletune.errors import log
from nibbletune.figures import counted
from nibbletune.settings import TrainConfig
from nibbletune.tasks.task import Task
from nibbletune.training.schedule import count_steps

# Adam moves a weight by about the learning rate in a step, so these are steps times the peak rate.
_LEAST_TRAVEL, _LEAST_FOR_A_NEW_HEAD = 0.005, 0.08


def is_too_short(config: TrainConfig, steps: int, task: Task) -> bool:
    if task.is_new:
        return 0 < steps * max(config.lr, config.head_lr or 0) < _LEAST_FOR_A_NEW_HEAD
    return 0 < steps * config.lr < _LEAST_TRAVEL


def warn_if_too_short(config: TrainConfig, examples: Examples, task: Task) -> None:
    if config.left_to_auto & {"lr", "max_steps"}:
        return
    if is_too_short(config, steps := count_steps(examples.lengths, config), task):
        auto = "leave both to --auto" if config.auto else "add --auto, which chooses both"
        log.warning(
            f"This run is too short to learn much: {counted(steps, 'step')} at --lr "
            f"{config.lr:g}. Give more --epochs or a higher --lr, or {auto}."
        )
