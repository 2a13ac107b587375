"""Refusing, before the first step, a run that `merge` could not write as --export-format."""

from typing import Any

from nibbletune.models.sources import Source
from nibbletune.settings import TrainConfig
from nibbletune.tasks.reader import Reader


def require_exportable_plan(config: TrainConfig, source: Source, reader: Reader) -> None:
    if config.export_format:
        from nibbletune.jobs.gguf_export import require_exportable  # slow to import

        require_exportable(source, reader.task, reader.tokenizer)


def require_exportable_adapter(config: TrainConfig, source: Source, model: Any) -> None:
    if config.export_format == "gguf-adapter":
        from nibbletune.jobs.merge.gguf_adapter import expressed  # slow to import

        dict(expressed(model, source))
