"""A run's task and data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Examples
from nibbletune.data.media import NO_COLUMN
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.prompting import Prompting
from nibbletune.formats.run import DataRecord, RunRecord
from nibbletune.hf.media_models import has_vision_tower
from nibbletune.jobs.calibrate import calibration_for_training
from nibbletune.jobs.data_checks import DataChecks
from nibbletune.models.sources import Source
from nibbletune.models.taught import keep_with_tokenizer, prompting_in
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.table import (
    SUPERVISED,
    Choosing,
    defaults_for,
    for_task,
    require_complete,
)
from nibbletune.progress import say
from nibbletune.settings import TrainConfig, data_sets
from nibbletune.tasks.reader import Data, Reader
from nibbletune.tasks.table import choose_task
from nibbletune.training.commands import located


@dataclass(frozen=True)
class Inputs:
    reader: Reader
    data: Data
    eval_data: Data | None
    calibration: Examples | None

    @classmethod
    def read(
        cls, config: TrainConfig, source: Source, reader: Reader, scratch: Path | None
    ) -> "Inputs":
        """`scratch` is best beside the run: the system's temporary folder may be in memory."""
        data = reader.read(data_sets(config.data), may_add_tokens=True, scratch=scratch)
        keep_with_tokenizer(data.prompting, reader.tokenizer)
        if data.prompting.system:
            say("Every row has the same system prompt, so the run uses it when it is given none.")
        held_out, template = None, reader.tokenizer.chat_template
        if config.eval_data is not None:
            held_out = replace(reader, asking=data.prompting).read(
                data_sets(config.eval_data), held_out=True, may_add_tokens=True, scratch=scratch
            )
        if reader.tokenizer.chat_template != template:
            raise NibbletuneError(
                "--eval-data holds conversations, and --data does not. Pass --template plain."
            )
        return cls(reader, data, held_out, calibration_for_training(config, source))

    @property
    def vocabulary(self) -> set[int]:
        return self.data.vocabulary | (self.eval_data.vocabulary if self.eval_data else set())

    def records(self) -> dict[str, Any]:
        return {
            name: [
                DataRecord(name=tally.name, examples=tally.examples, digest=tally.digest)
                for tally in (each.tallies if each else ())
            ]
            for name, each in (("data", self.data), ("eval_data", self.eval_data))
        }

    def faults(self, objective: Objective, held_out: Examples | None) -> list[str]:
        checks = DataChecks(self.data, self.reader.task, objective)
        if self.eval_data:
            return checks.of_training_data() + checks.of_held_out_data(self.eval_data)
        return checks.of_training_data() + (checks.of_split(held_out) if held_out else [])

    def split(
        self, share: float | None, draw: Callable[[Examples, int], tuple[Examples, Examples]]
    ) -> tuple[Examples, Examples | None]:
        """The examples to train on, and those to score. `share` is --eval-split."""
        examples = self.data.examples
        if not share:
            return examples, self.eval_data.examples if self.eval_data else None
        count = int(share) if share >= 1 else max(1, round(share * len(examples)))
        if count >= len(examples):
            raise NibbletuneError(
                f"--eval-split {share:g} leaves none of the {len(examples):,} examples to train on."
            )
        rest, held_out = draw(examples, count)
        say(f"{len(held_out):,} of the {len(examples):,} examples are held out")
        return rest, held_out


def objective_and_reader(
    config: TrainConfig, source: Source, resumed: RunRecord | None
) -> tuple[TrainConfig, Objective, Reader]:
    """The settings come back completed by the objective's defaults."""
    begun = prompting_in(resumed)
    legacy = bool(begun and begun.legacy)
    flags = dict(config)
    if resumed and "media_column" not in (resumed.settings or {}):  # its release read no images
        flags["media_column"] = NO_COLUMN if has_vision_tower(source.config()) else None
    choosing = Choosing(source, flags, data_sets(config.data), legacy=legacy)
    config = _completed(config, kind := choosing.kind_for(config))
    objective = choosing.make(kind, config)
    data = DataSets(choosing.data, choosing.columns_for(kind), config.encoding, legacy)
    reader = _reader(config, source, objective, data, begun)
    objective.require_possible(reader)
    if config.head_lr is not None and not reader.task.has_head:
        raise NibbletuneError(f"--head-lr is not for {reader.task.noun}.")
    return config, for_task(objective, reader.task), reader


def _completed(config: TrainConfig, kind: type[Objective]) -> TrainConfig:
    require_complete(kind, config)
    changes = defaults_for(kind, config)
    if config.dropout and kind.judges_answers:
        log.warning(f"{kind.name} compares two passes through the model, so it has no --dropout.")
        changes["dropout"] = 0.0
    if config.train_on_inputs and kind.judges_answers:
        raise NibbletuneError(f"--train-on-inputs is not for {kind.name}, which judges answers.")
    if kind.name != SUPERVISED:
        if not config.objective:
            say(f"The objective is {kind.name}; --objective chooses another.")
        teacher = config.teacher and located(config.teacher)
        config = config.model_copy(update=changes | {"teacher": teacher})
    return config


def _reader(
    config: TrainConfig,
    source: Source,
    objective: Objective,
    data: DataSets,
    begun: Prompting | None,
) -> Reader:
    columns = data.columns
    task = choose_task(source, objective.task or config.task, data).for_training(source, data)
    reader = Reader.of(
        source,
        columns,
        config.max_length,
        task,
        config.template,
        config.special_tokens,
        media=dict(config),
    )
    asking = reader.asking
    if begun and begun.legacy:
        log.warning(
            "An earlier release began this run, so its rows are laid out as they were then."
        )
        asking = begun.model_copy(update={"columns": columns.names()})
    asking = asking.model_copy(update={"today": (begun and begun.today) or date.today()})
    return replace(
        reader,
        asking=asking,
        on_inputs=config.train_on_inputs,
        encoding=config.encoding,
        layout=objective,
    )
