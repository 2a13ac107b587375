"""Filling in the report, the model card and the recipe."""

import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from nibbletune.errors import log, without_control_codes
from nibbletune.figures import named_figures
from nibbletune.formats import atomic, descriptions, run
from nibbletune.hf.gguf_names import is_gguf
from nibbletune.jobs.report import charts
from nibbletune.jobs.report.samples import Showing, inline_pictures
from nibbletune.jobs.train.inputs import Inputs
from nibbletune.objectives.objective import Objective
from nibbletune.settings import TrainConfig


def describe(
    config: TrainConfig,
    settings: dict[str, Any],
    inputs: Inputs,
    objective: Objective,
    model: Any,
    shown: Showing,
    result: Any,
    verdict: list[str],
    faults: list[str],
) -> None:
    """The result is already written, and nothing here may fail the run."""
    record = run.read_record(config.out)
    assert record
    metrics = run.read_metrics(config.out)
    if result.eval_before:
        metrics.insert(0, {"step": 0} | {f"eval_{k}": v for k, v in result.eval_before.items()})
    base = record.base.source or config.model
    values = {
        "mark": descriptions.MARK,
        "name": config.out.resolve().name,
        "base": Path(base).name if Path(base).is_absolute() else base,
        "on_hub": not (Path(base).is_absolute() or is_gguf(base)),
        "record": record,
        "result": result,
        "prompting": inputs.data.prompting,
        "method": model.peft_config[model.active_adapter].peft_type,
        "settings": {key: value for key, value in settings.items() if value is not None},
        "data": inputs.data.tallies,
        "eval_data": inputs.eval_data.tallies if inputs.eval_data else [],
        "charts": charts.charts_of(metrics, objective),
        "objective": objective,
        "course": list(objective.findings()) if config.samples else [],
        "box": charts,
        "samples": shown.samples,
        "findings": shown.findings,
        "judged": shown.judged,
        "verdict": verdict,
        "faults": faults,
        "pipeline_tag": "image-text-to-text"
        if inputs.data.prompting.has_images
        else inputs.reader.task.pipeline_tag,
        "figures": named_figures(result.eval_metrics),
        "held_out": bool(inputs.eval_data or config.eval_split),
    }
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters |= {"code": _code_span, "block": _code_block, "pictures": inline_pictures}
    pages.filters["basename"] = lambda name: Path(name).name
    recipe = settings | {"out": str(config.out), "device": config.device, "push_to_hub": None}
    recipe["time"] = None  # its steps are known, and it is to take them all on any machine
    listed = yaml.safe_dump(recipe, sort_keys=False)
    texts = {
        descriptions.REPORT_FILE: pages.get_template("report.html").render(values),
        descriptions.CARD_FILE: pages.get_template("card.md").render(values),
        descriptions.RECIPE_FILE: f"# {descriptions.MARK}\n{listed}",
    }
    try:
        with atomic.replacing_files(config.out) as stage:
            descriptions.write(stage, config.out, texts)
    except OSError as error:
        log.warning(f"The run is whole, but has no report. {error.strerror}")


def _code_span(text: object) -> str:
    """Markdown shows what is in one as it is."""
    line = without_control_codes(" ".join(str(text).split()))
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _code_block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{without_control_codes(text)}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
