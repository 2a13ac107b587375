from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from nibbletune.cli import shared
from nibbletune.formats.file_names import GGUF_ADAPTER, GGUF_MODEL
from nibbletune.settings import GGUF_HELP


def command(
    adapter: Annotated[str, Argument(help="A run, or a peft adapter.", metavar="ADAPTER")],
    out: shared.Out,
    base: Annotated[str | None, Option(help="The base model, if it has moved.")] = None,
    base_quant: Annotated[
        str | None, Option(help="What another tool's adapter was trained on: nf4, fp4, int8, none.")
    ] = None,
    onto: Annotated[
        Literal["trained", "original"],
        Option(
            help="The weights that training saw, or the unquantized model.", case_sensitive=False
        ),
    ] = "trained",
    dtype: Annotated[
        str, Option(help="To write: auto (the base's), float32, bfloat16 or float16.")
    ] = "auto",
    file_format: Annotated[
        Literal["safetensors", "gguf", "gguf-adapter"], Option("--format", case_sensitive=False)
    ] = "safetensors",
    quant: Annotated[
        str, Option(help=f"Of the result: none, nf4, fp4, nf3 or nf2. {GGUF_HELP}")
    ] = "none",
    calibration: Annotated[
        list[Path] | None,
        Option(help="For --quant and --check.", show_default="the run's training data"),
    ] = None,
    encoding: shared.Encoding = None,
    check: Annotated[
        bool, Option("--check", help="Run a GGUF result in llama.cpp, and compare.")
    ] = False,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Add an adapter into its model, for transformers, llama.cpp or Ollama."""
    from nibbletune.jobs.merge.job import merge

    result = merge(
        adapter,
        out,
        format=file_format,
        quant=quant,
        base=base,
        base_quant=base_quant,
        onto=onto,
        dtype=dtype,
        calibration=calibration,
        encoding=encoding,
        check=check,
        overwrite=overwrite,
    )
    if file_format == "gguf-adapter":
        summary = f"Wrote {out / GGUF_ADAPTER} for llama.cpp's --lora, and a Modelfile for Ollama."
    elif file_format == "gguf":
        summary = f"Wrote {out / GGUF_MODEL} in {result.dtype}, with a Modelfile for Ollama."
    elif quant.lower() != "none":
        summary = f"Wrote {result.out} in {quant}."
    else:
        summary = (
            f"Wrote {result.out} in {result.dtype}. Each of {result.layers} merged layers is "
            f"within {result.max_error:.1e} of the adapted one (relative error)."
        )
    if result.kept is not None:
        summary += f" It keeps {result.kept:.0%} of the fine-tune."
    if result.kl_divergence is not None:
        summary += f" Its KL divergence from the adapted model is {result.kl_divergence:.3g}."
    shared.report(result, "\n".join([summary, *_findings(result.check)]), as_json=as_json)
    if result.check and not result.check.passed:
        raise Exit(1)


def _findings(check: Any) -> list[str]:
    if not check:
        return []
    same = {True: "the same", False: "DIFFERENT", None: "not compared: there is no chat template"}
    return [
        "In llama.cpp, beside the trained model:",
        f"  tokens       {same[check.same_tokens]}",
        f"  chat prompt  {same[check.same_prompt]}",
        f"  stopping     {same[check.stops]}",
        f"  next token   KL divergence {check.kl_divergence:.3g}, with the same first choice at "
        f"{check.agreement:.0%} of {check.places} places",
        "The check passed." if check.passed else "The check FAILED: expect other answers there.",
    ]
