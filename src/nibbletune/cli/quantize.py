from typing import Annotated, Literal

from typer import Option

from nibbletune.cli import shared
from nibbletune.errors import NibbletuneError
from nibbletune.settings import GGUF_HELP, GGUF_TYPES


def command(
    model: shared.Model,
    out: shared.Out,
    quant: Annotated[
        str | None,
        Option(help=f"nf4, fp4, int8, nf3 or nf2. {GGUF_HELP}", show_default="nf4, or q4_k_m"),
    ] = None,
    file_format: Annotated[
        Literal["safetensors", "gguf"] | None,
        Option("--format", case_sensitive=False, show_default="what --quant is for"),
    ] = None,
    quant_block_size: shared.BlockSize = 64,
    double_quant: shared.DoubleQuant = True,
    calibration: shared.Calibration = None,
    encoding: shared.Encoding = None,
    device: shared.Device = "auto",
    dtype: Annotated[str, Option(help="To calibrate in: auto, float32 or bfloat16.")] = "auto",
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Make a model smaller, for transformers or as GGUF for llama.cpp and Ollama."""
    from nibbletune.hf.quant_config import QuantConfig
    from nibbletune.jobs.quantize import quantize_checkpoint

    for_gguf = file_format == "gguf" or str(quant).lower() in GGUF_TYPES
    if for_gguf and (quant_block_size, double_quant) != (64, True):
        raise NibbletuneError("GGUF's types have block sizes and scales of their own.")
    result = quantize_checkpoint(
        model,
        out,
        quant if for_gguf else QuantConfig(quant or "nf4", quant_block_size, double_quant),
        format=file_format,
        calibration=calibration,
        encoding=encoding,
        device=device,
        dtype=dtype,
        overwrite=overwrite,
    )
    summary = (
        f"Wrote {result.out}: {result.quantized:,} of {result.parameters:,} weights at "
        f"{result.bits_per_weight:.3f} bits each, {result.bytes / 2**20:,.1f} MB in all"
    )
    shared.report(result, summary, as_json=as_json)
