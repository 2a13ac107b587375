"""Mistakes in a command's flags, and files that are missing."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibbletune import settings
from nibbletune.data.columns import Columns
from nibbletune.data.readers import json_values
from nibbletune.data.templates import require_template
from nibbletune.data.writers import Writer
from nibbletune.formats import checkpoints, file_names, output
from nibbletune.jobs.early.headers import Headers
from nibbletune.jobs.train.conflicts import check_adapter_settings, check_quant_settings
from nibbletune.models.names import require_model_name
from nibbletune.objectives.rewards import require_known
from nibbletune.settings import TrainConfig, data_sets


def check_flags(command: str, flags: Mapping[str, Any]) -> None:
    """Of any command but `train`. A flag means the same in each that has it, unless it is named."""
    _check_shared(command, flags)
    if command == "predict":
        Writer(flags["out"])
    if (data := flags.get("data")) and not _reads_other_columns(flags):
        columns = replace(Columns.named_in(flags), predicting=command == "predict")
        Headers(flags["model"], columns, flags["encoding"]).check(data, flags["task"])
    if data := flags.get("calibration"):
        Headers("", Columns(), flags["encoding"]).require_readable(data)


def check_training(config: TrainConfig) -> None:
    _check_shared("train", dict(config))
    data, has_adapter = (
        data_sets(config.data),
        Path(config.model, file_names.ADAPTER_CONFIG).exists(),
    )
    # Of a launcher's processes, only one may claim the folder.
    if not (has_adapter or "RANK" in os.environ):
        with output.output_folder(config.out, inputs=[config.model, *data]):
            if not (config.overwrite or config.resume or checkpoints.stored_in(config.out)):
                output.require_no_result(config.out)
    check_quant_settings(config, as_stored=False)
    check_adapter_settings(config, has_adapter=has_adapter)
    is_usual = not _reads_other_columns(dict(config))
    columns = Columns.named_in(dict(config)) if is_usual else Columns()
    headers = Headers(config.model, columns, config.encoding)
    held_out = data_sets(config.eval_data)
    headers.require_readable([*data, *held_out, *data_sets(config.calibration)])
    # An earlier release may have begun a run that resumes, and read its rows otherwise.
    if is_usual and not config.resume:
        headers.check(data, config.task, held_out, training=True)


def _reads_other_columns(flags: Mapping[str, Any]) -> bool:
    """Whether the flags ask for an objective with rows of its own."""
    named = (flags.get("objective") or "supervised").lower() != "supervised"
    return named or any(map(flags.get, ("reward", "chosen_column", "rejected_column")))


def _check_shared(command: str, flags: Mapping[str, Any]) -> None:
    for name in filter(None, map(flags.get, ("model", "adapter", "against", "teacher"))):
        require_model_name(name)
    quant = (flags.get("base_quant" if command == "merge" else "quant") or "").lower()
    if command == "quantize" and (flags["file_format"] == "gguf" or quant in settings.GGUF_TYPES):
        settings.known_gguf_type(quant or settings.GGUF_TYPES[0])
    elif quant and quant.lower() != "none":
        settings.known_quant_type(quant)
    if "quant_block_size" in flags:
        settings.known_block_size(flags["quant_block_size"])
    if flags.get("dtype", "auto") != "auto":
        settings.known_dtype(flags["dtype"])
    if flags.get("task"):
        settings.known_task(flags["task"])
    settings.ObjectiveSettings(objective=flags.get("objective"))
    for reward in flags.get("reward") or ():
        require_known(reward)
    if flags.get("template"):
        require_template(flags["template"])
    if flags.get("tools"):
        json_values.values(flags["tools"])
    if flags.get("json_schema"):
        flags["json_schema"].stat()
