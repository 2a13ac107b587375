from pathlib import Path
from typing import Annotated

from typer import Option

from nibbletune.cli import shared


def command(
    model: shared.Model,
    data: shared.Data,
    out: Annotated[Path, Option(help="The file to write: .jsonl, .csv, .tsv, .xlsx or .parquet.")],
    task: shared.Task = None,
    quant: shared.Quant = None,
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
    steps: shared.Steps = None,
    guidance: shared.Guidance = None,
    max_length: shared.MaxLength = None,
    encoding: shared.Encoding = None,
    template: shared.Template = None,
    prompt_column: shared.Column = None,
    text_column: shared.Column = None,
    pair_column: shared.PairColumn = None,
    messages_column: shared.Column = None,
    image_size: shared.ImageSize = None,
    language: shared.Language = None,
    prompt: shared.MediaPrompt = None,
    media_column: shared.MediaColumn = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    as_json: shared.Json = False,
) -> None:
    """Write your rows again, each with the model's prediction."""
    from nibbletune.jobs.predict import predict

    result = predict(
        model,
        data,
        out,
        task=task,
        quant=quant,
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
        steps=steps,
        guidance=guidance,
        template=template,
        max_length=max_length,
        encoding=encoding,
        overwrite=overwrite,
        device=device,
        dtype=dtype,
        prompt_column=prompt_column,
        text_column=text_column,
        pair_column=pair_column,
        messages_column=messages_column,
        image_size=image_size,
        language=language,
        prompt=prompt,
        media_column=media_column,
    )
    summary = (
        f"Wrote {result.out}: {result.rows:,} rows in {result.seconds:.0f} s, "
        f"{result.tokens_per_second:,.0f} tokens/s"
    )
    shared.report(result, summary, as_json=as_json)
