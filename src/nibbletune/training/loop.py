"""The training loop: steps, and between them scores and checkpoints."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from nibbletune import devices
from nibbletune.adapters.layer import adapted_layers
from nibbletune.data.examples import Example
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats.atomic import DiskFull
from nibbletune.formats.run import Progress
from nibbletune.kernels import eight_bit
from nibbletune.objectives.objective import Halt, Score, Step
from nibbletune.progress import progress_bar, say
from nibbletune.settings import TrainConfig
from nibbletune.training import products
from nibbletune.training.optimizer import Optimizer
from nibbletune.training.saving import Bystander, Saver
from nibbletune.training.schedule import count_steps, endless_steps, learning_rate, steps_between
from nibbletune.training.stopping import Stopping
from nibbletune.training.trainer import Trainer, recorded

_MOST_SKIPS_IN_A_ROW = 3
_SCORES_BY_DEFAULT = 10
_LARGEST_LOSS_SCALE, _STEPS_BETWEEN_DOUBLINGS = 2.0**16, 200


class _NotFinite(Exception):
    pass


class Diverged(NibbletuneError):
    pass


@dataclass
class Loop:
    trainer: Trainer
    config: TrainConfig
    progress: Progress
    optimizer: Optimizer
    saver: Saver | Bystander
    stopping: Stopping

    def __post_init__(self) -> None:
        trainer = self.trainer
        self.examples, self.objective = trainer.examples, trainer.objective
        self.runner, self.signals, self.processes = (
            trainer.runner,
            trainer.signals,
            trainer.processes,
        )
        self._steps = count_steps(self.examples.lengths, self.config)
        by_default = math.ceil(self._steps / _SCORES_BY_DEFAULT) * self.config.ends_at_best
        config, lengths = self.config, self.examples.lengths
        asked = config.eval_every or steps_between(config.evals_per_epoch, lengths, config)
        self._score_every = asked or by_default
        self._save_every = config.save_every or steps_between(
            config.saves_per_epoch, lengths, config
        )
        head_lr = config.lr if config.head_lr is None else config.head_lr
        self._head_config = config.model_copy(update={"lr": head_lr})
        self._device = self.runner.model.device
        self._eight_bit = products.choice_of(
            self.progress.eight_bit, self.runner, sharded=config.shard
        )
        self._loss_unit = trainer.task.scales(self.runner.model).loss
        self.result_score: Score | None = None  # of the adapter that will be written, if known
        self._last_save = time.monotonic()
        self._between_updates = True

    def run(self, *, trial: str = "") -> None:
        """However it ends, the steps so far are kept if their weights are sound.

        A run that is only a `trial` has that title, and leaves no lines behind.
        """
        try:
            self._run(trial)
        except _NotFinite as cause:
            if self._between_updates and self.progress.witness is not None and self._is_sound():
                self._try_to_save()
            kept = self.saver.newest and f"The last good checkpoint is {self.saver.newest}."
            raise Diverged(
                f"{cause}. {kept or 'Nothing was saved.'} Lower --lr, or use --dtype float32."
            ) from None
        except BaseException as cause:
            asked = isinstance(cause, Halt) or not isinstance(cause, Exception)
            if self._between_updates and (asked or self.progress.step):
                self._try_to_save()
            self.saver.say_how_to_continue()
            raise

    def _run(self, trial: str) -> None:
        progress, lengths, stopping = self.progress, self.examples.lengths, self.stopping
        remaining = islice(endless_steps(lengths, self.config), progress.step, self._steps)
        with (
            _lasting_objects_frozen(),
            progress_bar(trial or "train", self._steps, done=progress.step, kept=not trial) as bar,
        ):
            self._score_if_due()  # the run may have stopped in the middle of it
            for indices in remaining:
                if stopping.can_stop and (reason := self.processes.from_main(stopping.reason())):
                    if not trial:
                        say(f"Stopping early at step {progress.step}: {reason}.")
                    self._score_if_due(is_stopped=True)
                    break
                loss, left = self._step(indices), stopping.seconds_left
                speed = f"{progress.tokens / progress.seconds:,.0f} tokens/s"
                step = f"step {progress.step}" + f"/{self._steps}" * (left is None)
                bar.advance(1, f"{step}  {self.objective.summary(loss)}  {speed}", at_most=left)
                self._score_if_due()
                self._save_if_due()
        if progress.skipped_steps == progress.step > 0:
            raise _NotFinite("The loss or its gradient was not finite in any step")
        self._require_sound()
        self.optimizer.exchange_with_average()

    def _step(self, indices: np.ndarray) -> float:
        progress, start = self.progress, time.perf_counter()
        with self.signals.at_once():
            examples = self._prepared([self.examples[index] for index in indices])
            loss, norm, loss_scale = self._find_gradients(examples)
        finite, lr = (
            math.isfinite(loss + norm),
            learning_rate(self.config, progress.step, self._steps),
        )
        advice = self.objective.if_no_loss
        if progress.step == 0 and advice and not loss:
            log.warning(f"The first step's loss is 0, so it teaches nothing. {advice}")
        elif progress.step == 0 and finite and (advice or norm):
            _check_gradients_arrive(self.runner.model)
        tokens, targets = sum(map(len, examples)), sum(example.targets for example in examples)

        self._between_updates = False
        if finite:
            self.optimizer.step(lr, learning_rate(self._head_config, progress.step, self._steps))
            if not self.optimizer.weights_are_finite():
                raise _NotFinite(f"The update of step {progress.step + 1} is not finite")
            progress.loss_scale = loss_scale
            progress.supervised_tokens += targets
            progress.summed_loss += loss * targets
            progress.witness = int(indices[self.examples.lengths[indices].argmin()])
        self.optimizer.clear_gradients()
        seconds = time.perf_counter() - start
        progress.step += 1
        progress.tokens += tokens
        progress.seconds += seconds
        progress.skipped_steps += not finite
        progress.skipped_in_a_row = 0 if finite else progress.skipped_in_a_row + 1
        self.saver.log(
            step=progress.step,
            loss=loss if finite else None,
            lr=lr,
            grad_norm=norm if finite else None,
            tokens=tokens,
            supervised_tokens=targets,
            seconds=seconds,
            peak_memory_mb=round(devices.peak_memory_mb(self._device)),
            **{k: v for k, v in self.objective.figures.items() if math.isfinite(v)},
            **({} if finite else {"skipped": True}),
        )
        self._between_updates = True

        if not finite:
            log.warning(f"Step {progress.step} is skipped: its loss or gradient is not finite.")
        if progress.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise _NotFinite(
                f"The loss or its gradient was not finite in {progress.skipped_in_a_row} steps in "
                f"a row, up to step {progress.step}"
            )
        return loss

    @torch.no_grad()
    def _prepared(self, examples: list[Example]) -> list[Example]:
        step = Step(self.progress.step, self._steps, self.config.seed)
        if self.runner.model.training == self.objective.judges_answers:
            self.runner.model.train(not self.objective.judges_answers)
        with eight_bit.chosen(self._eight_bit):
            return self.objective.prepare(self.runner, examples, step, self.processes)

    def _find_gradients(self, examples: list[Example]) -> tuple[float, float, float | None]:
        """Returns the loss, their norm and the loss scale. An overflow costs time, not a step."""
        step, scaled = self.progress.step, self.runner.model.dtype == torch.float16
        scale = self.progress.loss_scale or (_LARGEST_LOSS_SCALE if scaled else 1)
        if scaled and step % _STEPS_BETWEEN_DOUBLINGS == 0:
            scale = min(2 * scale, _LARGEST_LOSS_SCALE)
        # Dropout then depends on the step alone, and a checkpoint needs no generator's state.
        seeds = np.random.SeedSequence([self.config.seed, step]).generate_state(
            self.processes.world_size
        )
        while True:
            torch.manual_seed(int(seeds[self.processes.rank]))
            with eight_bit.chosen(self._eight_bit):
                loss = self.objective.accumulate_gradients(
                    self.runner, examples, self.processes, scale / self._loss_unit
                )
            norm = self.optimizer.collect_gradients(self.processes, scale)
            if math.isfinite(norm) or not math.isfinite(loss) or scale <= 1:
                return loss, norm, scale if scaled else None
            self.optimizer.clear_gradients()
            scale /= 4

    def _score_if_due(self, *, is_stopped: bool = False) -> None:
        progress, step, held_out = self.progress, self.progress.step, self.trainer.held_out
        last = is_stopped or step == self._steps
        periodic = step and self._score_every and step % self._score_every == 0
        scored = progress.latest and progress.latest.step == step
        if not held_out or scored or not (periodic or last):
            return
        with self.optimizer.averaged():
            result = self.trainer.score(held_out, shown=not self._score_every)
        progress.latest, figures = recorded(result, step), result.figures
        loss = progress.latest.loss
        self.saver.log(step=step, eval_loss=loss, **{f"eval_{k}": figures[k] for k in figures})
        if not self.config.ends_at_best:
            self.result_score = result
        if loss is None:
            log.warning(f"The held-out loss is not finite at step {step}.")
        if not self._score_every:
            return

        improved = self.stopping.is_best(progress.latest)
        headline = self.objective.headline(self.trainer.task, figures)
        shown = self.objective.summary(result.loss, figures, digits=4, also=headline)
        say(f"step {step}: held-out {shown}{f', {self.stopping.praise}' * improved}")
        progress.scores_since_best = 0 if improved else progress.scores_since_best + 1
        if improved:
            progress.best, self.result_score = progress.latest, result
            if not last:
                self._save(required=self.config.ends_at_best)

    def _save_if_due(self) -> None:
        every, minutes = self._save_every, self.config.save_minutes
        by_time = minutes and time.monotonic() - self._last_save >= 60 * minutes
        due = bool(by_time or (every and self.progress.step % every == 0))
        if self.processes.from_main(due and not self.saver.is_up_to_date):
            self._require_sound()
            self._save(required=False)

    def _save(self, *, required: bool) -> None:
        start = time.monotonic()
        try:
            self.saver.checkpoint(self.optimizer)
            self.saver.remove_old_checkpoints()
        except DiskFull as error:
            if required:
                raise
            log.warning(f"No checkpoint at step {self.progress.step}. {error.strerror}")
        self._last_save = time.monotonic()
        self.progress.seconds += self._last_save - start

    def _try_to_save(self) -> None:
        """On the way out. These weights are untried, so no older checkpoint makes way for them."""
        try:
            if not self.saver.is_up_to_date:
                self.saver.checkpoint(self.optimizer)
        except (OSError, MemoryError, RuntimeError) as error:
            log.warning(f"Step {self.progress.step} could not be saved: {error}")

    def _require_sound(self) -> None:
        with self.signals.at_once():
            sound = self._is_sound()
        if not sound:
            raise _NotFinite(f"After step {self.progress.step}, the model's output is not finite")

    @torch.no_grad()
    def _is_sound(self) -> bool:
        """Weights can be finite, and yet so large that the model overflows."""
        if self.progress.witness is None:
            return True
        self.runner.model.eval()
        witness = self.objective.plain(self.examples[self.progress.witness])
        return bool(self.runner([witness]).isfinite().all())


@contextmanager
def _lasting_objects_frozen() -> Iterator[None]:
    """Each pass sets off the garbage collector, which would scan all of torch and transformers."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _check_gradients_arrive(model: torch.nn.Module) -> None:
    layers = adapted_layers(model)
    unused = [
        name
        for name, layer in layers.items()
        if not any(p.grad is not None and p.grad.any() for p in layer.adapters.parameters())
    ]
    if len(unused) == len(layers):
        raise NibbletuneError(
            f"The loss does not depend on {some_of(unused)}. Choose other --targets."
        )
    if unused:
        log.warning(f"The first step gave no gradient to the adapters on {some_of(unused, 3)}.")
