"""What a run writes: its metrics as it goes, checkpoints now and then, and its result."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from nibbletune.errors import NibbletuneError, log
from nibbletune.formats import atomic, checkpoints, output, peft, reference, run
from nibbletune.formats.checkpoints import Checkpoint
from nibbletune.formats.prompting import Prompting
from nibbletune.models import adapter_files
from nibbletune.objectives.objective import Objective
from nibbletune.progress import say
from nibbletune.quant.model import count_parameters
from nibbletune.settings import TrainConfig
from nibbletune.training.commands import how_to_continue
from nibbletune.training.optimizer import Optimizer
from nibbletune.training.publishing import Trackers
from nibbletune.training.resuming import LEFT_TO_AUTO, Start

_MOMENTS = 2  # AdamW's
_BYTES_PER_WORD = 150  # in tokenizer.json


class Saver:
    def __init__(
        self,
        config: TrainConfig,
        settings: dict[str, Any],
        start: Start,
        model: Any,
        tokenizer: Any,
        prompting: Prompting,
        trackers: Trackers,
        objective: Objective,
    ) -> None:
        self._trackers, self._objective = trackers, objective
        self._config, self._settings, self._progress = config, settings, start.progress
        self._model, self._tokenizer, self._prompting = model, tokenizer, prompting
        self.newest = start.checkpoint
        self._before_sharding: Path | None = None
        self._metrics = bytearray(
            (self.newest / run.METRICS_FILE).read_bytes() if self.newest else b""
        )
        self._checkpoints = config.out / run.CHECKPOINTS_FOLDER
        # The metrics of a result that is being replaced are part of that result.
        self._live_metrics = config.out / run.METRICS_FILE
        if self._progress.attempt > 1:
            self._live_metrics = self._checkpoints / checkpoints.NEXT_METRICS_FILE

    @property
    def is_up_to_date(self) -> bool:
        return self.newest == self._checkpoint_at(self._progress.step).folder

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A run that fails before its first checkpoint leaves nothing."""
        self._best_is_at_hand()  # now, while later steps can still take its place
        self._checkpoints.mkdir(exist_ok=True)
        try:
            atomic.sweep(self._checkpoints)
            self._live_metrics.write_bytes(self._metrics)
            with tempfile.TemporaryFile(dir=self._config.out) as self._room, ExitStack() as stack:
                if self._config.shard:  # later, no one process can describe or write the base
                    stage = stack.enter_context(atomic.scratch_folder(self._checkpoints))
                    self._write_run(stage, self._config.out, self._progress)
                    self._before_sharding = stage
                self._set_room_aside()
                known = {k: v for k, v in self._settings.items() if v != LEFT_TO_AUTO}
                stack.enter_context(self._trackers.started(self._config.out, known))
                yield
        finally:
            if not (self.newest or self._progress.finished):
                self._live_metrics.unlink(missing_ok=True)
            with suppress(OSError):
                self._checkpoints.rmdir()

    def log(self, **metrics: Any) -> None:
        self._trackers.log(**metrics)
        self._metrics += (line := json.dumps(metrics).encode() + b"\n")
        # Only for watching, so a full disk need not stop the run: each save has its own copy.
        with suppress(OSError), self._live_metrics.open("ab") as file:
            file.write(line)

    def checkpoint(self, optimizer: Optimizer) -> None:
        checkpoint = self._checkpoint_at(self._progress.step)
        with checkpoint.writing() as stage:
            with optimizer.averaged():
                self._write_run(stage, checkpoint.folder, self._progress)
            save_file(optimizer.state(), stage / checkpoints.OPTIMIZER_FILE)
            if (state := self._objective.state()) is not None:
                (stage / checkpoints.OBJECTIVE_FILE).write_text(json.dumps(state))
        self.newest = checkpoint.folder

    def remove_old_checkpoints(self) -> None:
        """Keeps the newest few, and the best one that each of those knows."""
        attempt, step = self._progress.attempt, self._progress.step
        own = [each for each in checkpoints.stored_in(self._config.out) if each.attempt == attempt]
        kept = [each for each in own if each.step <= step][: self._config.keep_checkpoints]
        steps = {each.step for each in kept}
        for each in kept:
            with suppress(NibbletuneError):
                record = run.read_record(each.folder)
                if record and record.progress and record.progress.best:
                    steps.add(record.progress.best.step)
        for each in own:
            if each.step not in steps:
                each.remove()

    def result(self) -> None:
        out, best = self._config.out, self._progress.best
        if best and self._best_is_at_hand():
            tensors = peft.read_tensors(self._checkpoint_at(best.step).folder)
            adapter_files.restore(self._model, self._model._active, tensors)
            say(f"The result is the adapter of step {best.step}. No other scored clearly better.")
        self._room.close()
        try:
            with atomic.replacing_files(out, output.replaced_files(out)) as stage:
                self._write_run(stage, out, self._progress.model_copy(update={"finished": True}))
        except OSError:
            say("The result could not be written.")
            self.say_how_to_continue()
            raise
        self._progress.finished = True
        checkpoints.remove_attempts(out, before=self._progress.attempt)

    def say_how_to_continue(self) -> None:
        if self.newest:
            say(f"The run is saved in {self.newest}. {how_to_continue(self._config)}")
        elif self._progress.step:
            say("The run has no checkpoint, so it must start again.")

    def _checkpoint_at(self, step: int) -> Checkpoint:
        return Checkpoint.at(self._config.out, self._progress.attempt, step)

    def _write_run(self, stage: Path, destination: Path, progress: run.Progress) -> None:
        if (start := self._objective.reference) and start.tensors:
            checksum = reference.write(stage, start.tensors)
            progress = progress.model_copy(update={"reference_checksum": checksum})
        adapter_files.write(
            self._model,
            self._model._active,
            stage,
            destination,
            settings=self._settings,
            progress=progress,
            prompting=self._prompting,
            same_base_in=self._before_sharding or self.newest,
            described=run.read_record(self._before_sharding) if self._before_sharding else None,
        )
        self._tokenizer.save_pretrained(stage)
        (stage / run.METRICS_FILE).write_bytes(self._metrics)

    def _best_is_at_hand(self) -> bool:
        best = self._progress.best
        if not (self._config.ends_at_best and best and best.step != self._progress.step):
            return False
        checkpoint = self._checkpoint_at(best.step)
        if not checkpoint.is_whole(only=peft.WEIGHTS_FILE):
            log.warning(f"The best checkpoint, {checkpoint.folder}, is lost. A later one will do.")
            self._progress.best, self._progress.scores_since_best = None, 0
        return self._progress.best is not None

    def _set_room_aside(self) -> None:
        """So that a disk which fills meanwhile does not cost the result."""
        size = sum(p.nbytes for p in self._model.parameters() if p.requires_grad)
        size *= 1 + self._objective.needs_reference
        if self._model._active.own_base and not self.newest:
            size = count_parameters(self._model).bytes
        if hasattr(os, "posix_fallocate"):
            tokenizer = _BYTES_PER_WORD * len(self._tokenizer) + (1 << 16)
            with suppress(OSError):  # the result may still fit later
                os.posix_fallocate(self._room.fileno(), 0, int(1.05 * size) + tokenizer)


class Bystander:
    """In place of a Saver, in the processes that write nothing."""

    newest, is_up_to_date = None, True

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield

    def _nothing(self, *args: object, **kwargs: object) -> None:
        pass

    log = checkpoint = remove_old_checkpoints = result = say_how_to_continue = _nothing


def require_room(config: TrainConfig, trainable: int, *, with_reference: bool = False) -> None:
    adapter, usage = 4 * trainable * (1 + with_reference), shutil.disk_usage(config.out)
    state = _MOMENTS + 2 * config.auto  # and the weights with their average
    most = adapter + (adapter + 4 * trainable * state) * (config.keep_checkpoints + 1)
    room = f"{config.out} has {usage.free / 2**20:,.1f} MB of space left"
    if usage.total and usage.free < adapter:  # some mounted stores report nothing
        raise NibbletuneError(f"{room}, and the result needs {adapter / 2**20:,.1f} MB.")
    if usage.total and usage.free < most:
        log.warning(f"{room}, and with its checkpoints the run may need {most / 2**20:,.1f} MB.")
