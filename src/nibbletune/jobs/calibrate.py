"""What calibration needs of a job: a model that it suits, and some text."""

from dataclasses import replace
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError
from nibbletune.hf.loading import Quant, context_length
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.models.sources import Source
from nibbletune.objectives.table import SUPERVISED, Choosing, objective_named
from nibbletune.settings import ObjectiveSettings, TrainConfig, data_sets
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Task

_WINDOW = 512


def require_calibratable(source: Source, quant: Quant) -> None:
    if source.adapter or getattr(source.config(), "quantization_config", None):
        raise NibbletuneError(
            "Calibration aims at the float model, and this one is a run or is already quantized. "
            "Give the float original."
        )
    require_calibrated_type(quant)
    require_one_stack(source)


def require_one_stack(source: Source) -> None:
    if source.config().is_encoder_decoder:
        raise NibbletuneError(
            "Calibration follows text through one stack of blocks, and an encoder-decoder has two."
        )


def require_calibrated_type(quant: Quant) -> None:
    if not isinstance(quant, QuantConfig) or quant.type == "int8":
        raise NibbletuneError("Calibration is for --quant nf4, fp4, nf3 and nf2.")


def read_calibration(source: Source, data: list[Any], encoding: str | None = None) -> Examples:
    length = min(_WINDOW, context_length(source.config()) or _WINDOW)
    return read_as_taught(source, CausalLM(), data, length, encoding)


def read_as_taught(
    source: Source, task: Task, data: list[Any], length: int | None, encoding: str | None
) -> Examples:
    """The rows of any objective, as supervised examples."""
    reader = Reader.of(source, Columns(), length, task, None, encoding=encoding, as_taught=True)
    if not isinstance(task, CausalLM):
        return reader.read(data).examples
    flags, usual = {"task": task.name, "encoding": encoding}, ObjectiveSettings()
    choosing = Choosing(source, flags, data, legacy=reader.asking.legacy)
    kind = objective_named(choosing.trained.get("objective") or SUPERVISED)
    kind = kind if choosing.can_read(kind, usual) else choosing.kind_for(usual)
    objective = choosing.make(kind, usual)
    examples = replace(reader, layout=objective).read(data).examples
    return examples.changed(objective.plain) if kind.task else examples


def calibration_for_training(config: TrainConfig, source: Source) -> Examples | None:
    if not config.calibration:
        return None
    return read_calibration(source, data_sets(config.calibration), config.encoding)
