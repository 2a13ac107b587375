from typing import Annotated, Literal

from typer import Argument, Option

from nibbletune.cli import shared


def command(
    adapter: Annotated[str, Argument(help="A run, or a peft adapter.", metavar="ADAPTER")],
    out: shared.Out,
    base: Annotated[str | None, Option(help="The base model, if it has moved.")] = None,
    base_quant: Annotated[
        str | None, Option(help="What another tool's adapter was trained on: nf4, fp4, int8, none.")
    ] = None,
    onto: Annotated[
        Literal["trained", "original"],
        Option(help="The weights that training saw, or the float base.", case_sensitive=False),
    ] = "trained",
    dtype: Annotated[
        str, Option(help="To write: auto (the base's), float32, bfloat16 or float16.")
    ] = "auto",
    file_format: Annotated[Literal["safetensors"], Option("--format")] = "safetensors",
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Fold an adapter into a float model that stock transformers loads."""
    from nibbletune.api.merge import merge

    result = merge(
        adapter,
        out,
        base=base,
        base_quant=base_quant,
        onto_original=onto == "original",
        dtype=dtype,
        overwrite=overwrite,
    )
    summary = (
        f"Wrote {result.out} in {result.dtype}. Each of {result.layers} merged layers is within "
        f"{result.max_error:.1e} of the adapted one (relative error)."
    )
    shared.report(result, summary, as_json=as_json)
