import json
from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from typer import Option

from nibbletune.cli import shared


def command(
    model: shared.ModelOption,
    data: shared.Data,
    rows: Annotated[int, Option(min=1, help="How many to show of each data set.")] = 3,
    task: shared.Task = None,
    objective: shared.Objective = None,
    encoding: shared.Encoding = None,
    template: shared.Template = None,
    max_length: shared.MaxLength = None,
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
    as_json: shared.Json = False,
) -> None:
    """Show rows as the model sees them, with the trained part marked."""
    from nibbletune.jobs.preview import preview

    shown = preview(
        model,
        data,
        rows=rows,
        task=task,
        objective=objective,
        template=template,
        max_length=max_length,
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
    if as_json:
        print(json.dumps(list(map(asdict, shown))))
        return
    console = Console(highlight=False)
    coloured = console.color_system and not console.no_color

    def show(text: str, *, trained: bool) -> None:
        marked = f"[[{text}]]" if trained and not coloured else text
        console.out(shared.printable(marked), style="bold green" if trained else None, end="")

    for number, row in enumerate(shown, start=1):
        legend = "green" if coloured else "[[marked]]"
        about = [f"{row.tokens:,} tokens", shared.printable(row.caption)]
        about.append(f"trained on the {legend} part" * bool(row.supervised))
        console.out(f"--- example {number}: {', '.join(filter(None, about))}")
        done = 0
        for start, end in row.trained:
            show(row.text[done:start], trained=False)
            show(row.text[start:end], trained=True)
            done = end
        show(row.text[done:] + "\n", trained=False)
        if not row.trained:
            show(row.supervised, trained=True)
            console.out()
