from typing import Annotated

from typer import Option

from nibbletune.cli import shared


def command(
    model: shared.Model,
    prompt: Annotated[str, Option(help="A user's turn, or the text to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, Option(help="For repeatable sampling.")] = None,
    quant: shared.Quant = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    as_json: shared.Json = False,
) -> None:
    """Answer a prompt."""
    from nibbletune.api.generate import generate

    result = generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        quant=quant,
        device=device,
        dtype=dtype,
    )
    shared.report(result, result.text, as_json=as_json)
