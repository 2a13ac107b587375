import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from nibbletune.cli import shared
from nibbletune.figures import number
from nibbletune.settings import REWARD_HELP

_ENTRIES_SHOWN, _LONGEST = 5, 120
_UNNOTICED, _SERIOUS = 0.02, 0.2  # rises of the perplexity


def command(
    model: shared.Model,
    data: shared.Data,
    task: shared.Task = None,
    objective: shared.Objective = None,
    reward: Annotated[
        list[str] | None, Option(help=REWARD_HELP, show_default="the run's own built-in ones")
    ] = None,
    quant: shared.Quant = None,
    generate: Annotated[
        bool, Option("--generate", help="Also write the answers, and compare them with the data's.")
    ] = False,
    max_new_tokens: Annotated[
        int | None,
        Option(min=1, help="The longest answer.", show_default="256, or as a grpo run had"),
    ] = None,
    base: Annotated[bool, Option(help="For a run, also score the base without it.")] = True,
    against: Annotated[
        str | None,
        Option(
            help="A model to compare with. On general text, it shows what was forgotten.",
            metavar="MODEL",
        ),
    ] = None,
    max_length: shared.MaxLength = None,
    encoding: shared.Encoding = None,
    template: shared.Template = None,
    prompt_column: shared.Column = None,
    completion_column: shared.Column = None,
    text_column: shared.Column = None,
    pair_column: shared.PairColumn = None,
    label_column: shared.Column = None,
    messages_column: shared.Column = None,
    image_size: shared.ImageSize = None,
    language: shared.Language = None,
    prompt: shared.MediaPrompt = None,
    media_column: shared.MediaColumn = None,
    chosen_column: shared.Column = None,
    rejected_column: shared.Column = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    as_json: shared.Json = False,
) -> None:
    """Measure a model's loss on some data, and its task's metrics."""
    from nibbletune.jobs.evaluate import evaluate

    result = evaluate(
        model,
        data,
        template=template,
        max_length=max_length,
        task=task,
        objective=objective,
        reward=reward,
        quant=quant,
        generate=generate,
        max_new_tokens=max_new_tokens,
        base=base,
        against=against,
        device=device,
        dtype=dtype,
        encoding=encoding,
        prompt_column=prompt_column,
        completion_column=completion_column,
        text_column=text_column,
        pair_column=pair_column,
        label_column=label_column,
        messages_column=messages_column,
        image_size=image_size,
        language=language,
        prompt=prompt,
        media_column=media_column,
        chosen_column=chosen_column,
        rejected_column=rejected_column,
    )
    lines = _lines(result, against)
    print(json.dumps(result.to_dict()) if as_json else shared.printable("\n".join(lines)))


def _lines(result: Any, against: str | None) -> Iterator[str]:
    def summary(loss: float | None, metrics: dict[str, Any]) -> str:
        shown = (
            "not finite" if loss is None else f"{loss:.4f}" if 0.01 < loss < 100 else number(loss)
        )
        loss_part = f"loss {shown}" * ("reward" not in metrics)  # it is minus the reward
        return ", ".join(filter(None, [shared.figures(metrics), loss_part]))

    own = summary(result.loss, result.metrics)
    if result.metrics or result.perplexity is None:
        yield f"{own}, over {result.examples:,} examples"
    else:
        yield f"{own}, perplexity {result.perplexity:.2f}, over {result.tokens:,} supervised tokens"
    if result.base:
        metrics = dict(result.base)
        name = (
            "the reference"
            if "reward_accuracy" in result.metrics
            else "the base, without the adapter"
        )
        yield f"{name}: {summary(metrics.pop('loss'), metrics)}"
    if against:
        yield (
            f"against {against}: KL divergence {result.kl_divergence:.4g}, "
            f"top-1 agreement {result.top1_agreement:.1%}"
        )
    if result.against:
        metrics = dict(result.against)
        yield f"{against} itself: {summary(metrics.pop('loss'), metrics)}"
    if (forgotten := result.forgotten) is not None:
        yield _forgetting(forgotten)
    for name, entries in result.metrics.items():
        if entries and isinstance(entries, list):
            yield f"{name.replace('_', ' ')}:"
            yield from (f"  {_entry(entry)}" for entry in entries[:_ENTRIES_SHOWN])
            if len(entries) > _ENTRIES_SHOWN:
                yield "  (--json has more)"


def _forgetting(rise: float) -> str:
    change = f"Training has {'raised' if rise > 0 else 'lowered'} the perplexity by {abs(rise):.1%}"
    if rise < _UNNOTICED:
        return f"{change}: the model has forgotten next to nothing about text like this."
    if rise < _SERIOUS:
        return f"{change}: the model has forgotten a little about text like this."
    return (
        f"{change}: the model has forgotten much about text like this. To keep more, train with "
        "a lower --lr or fewer --epochs, or add such text as a second --data."
    )


def _entry(entry: dict[str, Any]) -> str:
    def cut(value: object) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return (
            text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}…{text[-_LONGEST // 2 :]}"
        )

    return ", ".join(f"{key} {cut(value)}" for key, value in entry.items())
