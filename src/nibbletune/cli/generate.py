from typing import Annotated

from typer import Option

from nibbletune.cli import shared


def command(
    model: shared.Model,
    prompt: Annotated[str, Option(help="A user's turn, or the text to continue.")],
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
    """Answer a prompt."""
    from nibbletune.jobs.generate import generate

    result = generate(
        model,
        prompt,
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
    if as_json:
        shared.report(result, result.text, as_json=True)
