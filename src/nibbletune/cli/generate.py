from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from nibbletune.cli import shared


def command(
    model: shared.Model,
    prompt: Annotated[
        str | None,
        Option(
            help="A user's turn, the text to continue, or what to draw.",
            show_default="with --image, the one it was trained with",
        ),
    ] = None,
    image: shared.Images = None,
    image_size: shared.ImageSize = None,
    out: Annotated[Path | None, Option(help="For text-to-image: the picture to write.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    steps: shared.Steps = None,
    guidance: shared.Guidance = None,
    system: shared.System = None,
    tools: shared.Tools = None,
    max_new_tokens: shared.MaxNewTokens = 256,
    temperature: shared.Temperature = 0.0,
    seed: shared.Seed = None,
    top_p: shared.TopP = None,
    top_k: shared.TopK = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    stop: shared.Stop = None,
    json_schema: shared.JsonSchema = None,
    matmul: shared.Matmul = "auto",
    quant: shared.Quant = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    as_json: shared.Json = False,
) -> None:
    """Answer a prompt, or draw it."""
    if prompt is None and not image:
        raise BadParameter("it is required, unless you give an --image.", param_hint="--prompt")
    from nibbletune.jobs.generate import generate

    result = generate(
        model,
        prompt or "",
        images=image or (),
        image_size=image_size,
        out=out,
        overwrite=overwrite,
        steps=steps,
        guidance=guidance,
        system=system,
        tools=tools,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        json_schema=json_schema,
        matmul=matmul,
        quant=quant,
        device=device,
        dtype=dtype,
        on_text=None if as_json else shared.show,
    )
    if as_json or out:
        shared.report(result, f"Wrote {result.text}", as_json=as_json)
