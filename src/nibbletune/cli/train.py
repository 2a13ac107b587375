"""The flags of this command are the fields of TrainConfig."""

import time
from collections.abc import Iterator
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic.fields import FieldInfo
from typer import Argument, Context, Option

from nibbletune.cli import shared
from nibbletune.progress import say
from nibbletune.settings import REWARD_HELP, TrainConfig

_WITHOUT_NO = ("overwrite", "resume", "shard")  # switches that have no --no-... twin


def command(
    context: Context,
    recipe: Annotated[
        Path | None,
        Argument(help="A YAML file of settings, ours or axolotl's. Flags override it."),
    ] = None,
    as_json: shared.Json = False,
    **flags: Any,
) -> None:
    """Fine-tune a model on your data. Start with --model, --data, --out and --auto."""
    began, config = time.monotonic(), _settings(context, recipe, flags)
    from nibbletune.jobs.early.flags import check_training

    check_training(config)
    from nibbletune.jobs.train.job import train_since
    from nibbletune.processes import launched_rank

    result = train_since(began, config)
    if launched_rank():
        return
    losses = {"training": result.train_loss, "held-out": result.eval_loss}
    if config.reward:  # the loss tells nothing there
        losses = {}
    summary = (
        f"Wrote {result.out}: {result.steps} steps in {result.seconds:.0f} s, "
        f"{result.tokens_per_second:,.0f} tokens/s, {result.peak_memory_mb:,.0f} MB of memory"
        + "".join(f", {name} loss {loss:.3f}" for name, loss in losses.items() if loss is not None)
    )
    if result.eval_metrics:
        summary += f", held-out {shared.figures(result.eval_metrics)}"
    if result.skipped_steps:
        summary += f"; {result.skipped_steps} steps were skipped as not finite"
    if as_json:
        say(result.verdict)
    shared.report(result, f"{summary}\n\n{result.verdict}", as_json=as_json)


def _settings(context: Context, recipe: Path | None, flags: dict[str, Any]) -> TrainConfig:
    sources = {name: context.get_parameter_source(name) for name in flags}
    given = {name: flags[name] for name, by in sources.items() if by and by.name != "DEFAULT"}
    if not recipe:
        return TrainConfig(**given)
    from nibbletune.jobs.recipes import read_recipe

    return read_recipe(recipe, given)


def _flags() -> Iterator[Parameter]:
    for group in reversed(TrainConfig.__bases__):
        for name in group.__annotations__:
            field = TrainConfig.model_fields[name]
            extra: Any = field.json_schema_extra or {}
            option = Option(
                *[f"--{name}"] * (name in _WITHOUT_NO),
                help=field.description,
                show_default=extra.get("shown") or True,
                rich_help_panel=group.__name__.lstrip("_"),
            )
            default = None if field.is_required() else field.default
            kind: Any = Annotated[_type_of(field) | None, option]
            yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _type_of(field: FieldInfo) -> Any:
    """What the command line parses. TrainConfig does the rest."""
    if field.annotation is Any:  # data, of which there can be several
        return list[Path]
    if field.description == REWARD_HELP:
        return list[str]
    if field is TrainConfig.model_fields["time"]:  # it has a unit
        return str
    kinds = (field.annotation, *get_args(field.annotation), type(field.default))
    return next((kind for kind in kinds if kind in (bool, int, float, Path)), str)


_own = [each for each in signature(command).parameters.values() if each.name != "flags"]
vars(command)["__signature__"] = signature(command).replace(parameters=[*_own, *_flags()])
