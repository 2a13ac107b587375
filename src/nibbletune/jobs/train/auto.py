"""train --auto: choosing the settings that the user left out, each as soon as it can be known."""

import time
from contextlib import suppress
from typing import Any

from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError, muted
from nibbletune.figures import duration
from nibbletune.formats.run import AutoRecord, Progress
from nibbletune.jobs.train.inputs import Inputs
from nibbletune.jobs.train.model import plan_model
from nibbletune.models.plan import ModelPlan
from nibbletune.objectives.objective import Objective
from nibbletune.progress import say
from nibbletune.settings import TrainConfig, flag_for
from nibbletune.shell import command_line
from nibbletune.training.auto import rates, sizing
from nibbletune.training.auto.budget import Budget
from nibbletune.training.auto.holdout import ONE_INPUT, hold_out
from nibbletune.training.auto.plateau import Plateau
from nibbletune.training.placement import Placement
from nibbletune.training.schedule import count_steps, steps_in_an_epoch
from nibbletune.training.stopping import Stopping
from nibbletune.training.trainer import Trainer

_MOST_EPOCHS, _MOST_STEPS_OF_LITTLE_DATA = 20, 300
_EPOCHS_OF_A_FALLING_RATE, _TIME_FOR_STEPS = 3, 0.5
_TIME_FOR_CLOSING, _SECONDS_FOR_CLOSING = 0.1, 1.5  # the share is of --time
_TOKENS_LIKE_THE_REPORT, _STEPS_LIKE_A_PICTURE = 2000, 20


class ByHand:
    """A run without --auto, whose settings are all given."""

    def __init__(self, config: TrainConfig, progress: Progress, began: float) -> None:
        self.config, self._progress = config, progress

    @property
    def is_averaged(self) -> bool:
        return False

    @property
    def for_the_loop(self) -> TrainConfig:
        return self.config

    def before_loading(
        self, plan: ModelPlan, inputs: Inputs, objective: Objective, place: Placement
    ) -> tuple[Examples, Examples | None]:
        """With the examples to train on, and those to score."""
        return inputs.split(self.config.eval_split, lambda e, n: e.split(n, self.config.seed))

    def before_the_first_step(self, trainer: Trainer) -> None:
        if self.config.max_steps != 0:
            self._progress.before = trainer.score_untrained()

    def stopping(self, trainer: Trainer) -> Stopping:
        return Stopping(self.config, self._progress)

    def after_the_last_step(self) -> None:
        pass


class Auto(ByHand):
    """What it chooses goes into the run's progress, where a resumed run finds it."""

    def __init__(self, config: TrainConfig, progress: Progress, began: float) -> None:
        progress.auto = self._record = progress.auto or AutoRecord()
        super().__init__(config.model_copy(update=self._record.chosen), progress, began)
        self._open = config.left_to_auto - self._record.chosen.keys()
        self._budget = Budget(config.time, began, self._record.seconds)

    @property
    def is_averaged(self) -> bool:
        """An average does for a constant rate what a falling rate does, and can end anywhere."""
        return self.config.schedule == "constant"

    @property
    def for_the_loop(self) -> TrainConfig:
        if "max_steps" not in self._open:
            return self.config
        most = max(_MOST_EPOCHS * self._epoch, _MOST_STEPS_OF_LITTLE_DATA)
        return self.config.model_copy(update={"max_steps": most})

    def before_loading(
        self, plan: ModelPlan, inputs: Inputs, objective: Objective, place: Placement
    ) -> tuple[Examples, Examples | None]:
        task, lengths, budget = inputs.reader.task, inputs.data.examples.lengths, self._budget
        if len(lengths) == 1 and "eval_split" in self._open:
            raise NibbletuneError(ONE_INPUT)
        if budget.seconds:
            say(f"Planning for {duration(max(budget.left, 0))}, which is what is left of --time.")
        pace = place.processes.from_main(sizing.estimate_pace(plan, place) if budget.seconds else 1)
        self._choose(eval_split=sizing.held_out_count(lengths, objective, budget, pace))
        examples, held_out = inputs.split(
            self.config.eval_split, lambda e, n: hold_out(e, n, self.config.seed, task, objective)
        )
        assert held_out
        self._choose(batch_size=sizing.batch_size(examples.lengths, objective))
        self._choose(schedule="constant", keep_best=True)
        self._epoch = steps_in_an_epoch(examples.lengths, self.config)
        tokens = int(examples.lengths.sum())
        in_time = self._epoch * pace * budget.share(_TIME_FOR_STEPS) / tokens
        if not self.is_averaged or self.config.warmup_ratio is not None:  # they need the length
            self._choose(max_steps=int(min(_EPOCHS_OF_A_FALLING_RATE * self._epoch, in_time)) or 1)
        self._longest = min(in_time, count_steps(examples.lengths, self.for_the_loop))
        self._choose(
            **sizing.cadence(self.config, examples.lengths, held_out.lengths, self._longest)
        )
        pays = "init" in self._open and sizing.calibration_pays(
            self.config, plan, tokens, budget, pace, place
        )
        self._choose(init="calibrated" if pays and self._can_calibrate(plan, inputs) else "default")
        return examples, held_out

    def before_the_first_step(self, trainer: Trainer) -> None:
        start = time.monotonic()
        super().before_the_first_step(trainer)
        self._record.score_seconds = time.monotonic() - start
        head = trainer.task.head_layer(trainer.runner.model) if trainer.task.is_new else None
        least = rates.head_rate(trainer, head) if head and "head_lr" in self._open else None

        def both(rate: float) -> dict[str, float]:
            return {"lr": rate} | ({"head_lr": max(least, rate)} if least else {})

        rate = self.config.lr
        if "lr" in self._open and self.config.max_steps != 0:
            trials = rates.Trials(
                trainer,
                lambda rate: self.config.model_copy(update=both(rate)),
                self._progress,
                self._budget,
                self._longest,
            )
            rate, self._record.trials = trials.rate_for_the_run(), trials.results
        self._choose(**both(rate))
        if flags := self._flags():
            say(f"--auto chose: {flags}")
        if "max_steps" in self._open:
            say("It trains until the held-out score stops improving, and keeps the best adapter.")

    def stopping(self, trainer: Trainer) -> Stopping:
        before = self._progress.before
        score = self._record.score_seconds
        for_samples = self._seconds_for_samples(trainer)
        if for_samples > self._budget.share(_TIME_FOR_CLOSING):
            self.config, for_samples = self.config.model_copy(update={"samples": 0}), 0
        return Plateau(
            self.config,
            self._progress,
            self._budget,
            headline=trainer.objective.headline(trainer.task, before.figures if before else {}),
            is_open_ended="max_steps" in self._open,
            closing_seconds=_SECONDS_FOR_CLOSING + 1.5 * score + for_samples,
        )

    def after_the_last_step(self) -> None:
        is_steady = self.is_averaged and self.config.warmup_ratio is None  # whatever its length
        if "max_steps" in self._open or (self._record.ended == "time" and is_steady):
            self._record.ended = self._record.ended or "limit"
            self._open.add("max_steps")
            self._choose(max_steps=self._progress.step)

    def _choose(self, **values: Any) -> None:
        """Each counts only if the user left it out."""
        new = {name: value for name, value in values.items() if name in self._open}
        self._open -= new.keys()
        self._record.chosen |= new
        self.config = self.config.model_copy(update=new)

    def _can_calibrate(self, plan: ModelPlan, inputs: Inputs) -> bool:
        config, task = self.config, inputs.reader.task
        is_plain = task.has_turns and config.method == "lora" and not config.shard
        # A GGUF adapter is for the base as it was.
        if is_plain and config.export_format != "gguf-adapter" and not config.target_parameters:
            with suppress(NibbletuneError), muted():
                plan_model(config.model_copy(update={"init": "calibrated"}), plan.source, task)
                return True
        return False

    def _seconds_for_samples(self, trainer: Trainer) -> float:
        assert trainer.held_out
        lengths, count = trainer.held_out.lengths, self.config.samples
        tokens = 2 * _TOKENS_LIKE_THE_REPORT * trainer.task.has_turns + 2 * count * lengths.mean()
        tokens *= _STEPS_LIKE_A_PICTURE if trainer.task.draws else bool(count)
        return float(self._record.score_seconds * tokens / lengths.sum())

    def _flags(self) -> str:
        usual = {"keep_best": True, "init": "default", "schedule": "constant"}
        order = [name for name in TrainConfig.model_fields if name in self._record.chosen]
        shown = {
            name: self._record.chosen[name]
            for name in order
            if usual.get(name) != self._record.chosen[name]
        }
        return command_line(
            word for name, value in shown.items() for word in (flag_for(name), value)
        )
