"""Which kind of merge the options ask for."""

from pathlib import Path
from typing import Any

from nibbletune.errors import NibbletuneError
from nibbletune.jobs.merge.floats import MergeResult, merge_to_floats
from nibbletune.jobs.merge.kept import own_rows
from nibbletune.jobs.merge.packed import merge_quantized
from nibbletune.models.sources import StrPath, resolve
from nibbletune.settings import GGUF_TYPES, given_data_sets
from nibbletune.tasks.causal_lm import CausalLM

_CHOICES = {"format": ("safetensors", "gguf", "gguf-adapter"), "onto": ("trained", "original")}


def merge(
    adapter: StrPath,
    out: StrPath,
    *,
    format: str = "safetensors",
    quant: str = "none",
    base: StrPath | None = None,
    base_quant: str | None = None,
    onto: str = "trained",
    dtype: str = "auto",
    calibration: Any = None,
    encoding: str | None = None,
    check: bool = False,
    overwrite: bool = False,
) -> MergeResult:
    """Folds a run or a peft adapter into its base. The arguments are the flags of `merge`."""
    format, onto, quant = format.lower(), onto.lower(), str(quant).lower()
    for name, value in {"format": format, "onto": onto}.items():
        if value not in _CHOICES[name]:
            raise NibbletuneError(f"{name} is {' or '.join(_CHOICES[name])}, not '{value}'.")
    if calibration and quant == "none" and not check:
        usual = "nf4" if format == "safetensors" else GGUF_TYPES[0]
        raise NibbletuneError(f"--calibration is for a quantized result. Add --quant {usual}.")
    if format == "safetensors" and (check or quant in GGUF_TYPES):
        what = "--check is for GGUF files" if check else f"{quant} is one of GGUF's types"
        raise NibbletuneError(f"{what}. Add --format gguf.")
    options: dict[str, Any] = {"base": base and str(base), "base_quant": base_quant, "dtype": dtype}
    options |= {"onto_original": onto == "original", "overwrite": overwrite}
    data = given_data_sets(calibration) if calibration else None
    if format != "safetensors":
        return _for_llama_cpp(
            str(adapter), Path(out), format, quant, data, encoding, check, options
        )
    if quant == "none":
        return merge_to_floats(str(adapter), Path(out), **options)
    return merge_quantized(str(adapter), Path(out), quant, data, encoding=encoding, **options)


def _for_llama_cpp(
    adapter: str,
    out: Path,
    format: str,
    quant: str,
    data: list[Any] | None,
    encoding: str | None,
    check: bool,
    options: dict[str, Any],
) -> MergeResult:
    # The gguf package is slow to import.
    from nibbletune.jobs.gguf_export import require_exportable
    from nibbletune.jobs.merge.check import checked
    from nibbletune.jobs.merge.gguf import merge_to_gguf
    from nibbletune.jobs.merge.gguf_adapter import merge_to_gguf_adapter

    source, rows = resolve(adapter, base=options["base"]), None
    if check:  # so that missing data is found before the work
        require_exportable(source)
        rows = own_rows(CausalLM(), source, data, encoding, "--check")[1]
    if format == "gguf":
        result = merge_to_gguf(adapter, out, quant, data, encoding=encoding, **options)
    elif (
        quant != "none"
        or options["dtype"] != "auto"
        or options["onto_original"]
        or options["base_quant"]
    ):
        raise NibbletuneError(
            "A GGUF adapter is in float32 and has no base in it. Leave out --quant, --dtype, "
            "--onto and --base-quant, or use --format gguf."
        )
    else:
        result = merge_to_gguf_adapter(
            adapter, out, base=options["base"], overwrite=options["overwrite"]
        )
    return checked(result, source, options["base_quant"], rows) if rows else result
