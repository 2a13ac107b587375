"""The merge job with a GGUF model as its result."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nibbletune import devices
from nibbletune.errors import NibbletuneError
from nibbletune.jobs.calibrate import require_one_stack
from nibbletune.jobs.gguf_export import Rounding, export, require_exportable
from nibbletune.jobs.merge.floats import MergeResult, merge_to_floats
from nibbletune.jobs.merge.kept import own_rows, with_share_kept
from nibbletune.models.sources import Source, resolve
from nibbletune.quant.tensor import PackedTensor
from nibbletune.settings import known_gguf_type
from nibbletune.tasks.causal_lm import CausalLM

_FLOAT_MIXES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def merge_to_gguf(
    adapter: str,
    out: Path,
    quant: str,
    calibration: list[Any] | None = None,
    *,
    dtype: str,
    encoding: str | None = None,
    **options: Any,
) -> MergeResult:
    if quant != "none" and known_gguf_type(quant) and dtype != "auto":
        raise NibbletuneError(f"Give --dtype or --quant {quant}, not both.")
    # Of the 16-bit types, float16 rounds the least of a fine-tune away.
    dtype = devices.dtype_name(devices.parse_dtype("float16" if dtype == "auto" else dtype))
    source, task = resolve(adapter, base=options["base"]), CausalLM()
    require_exportable(source)
    rounding, held_out = Rounding(_FLOAT_MIXES[dtype] if quant == "none" else quant), None
    if quant != "none" and (calibration or quant != "q8_0") and source.adapter:
        require_one_stack(source)
        examples, held_out = own_rows(task, source, calibration, encoding)
        rounding = Rounding(quant, examples, devices.choose_dtype("auto", devices.CPU))

    def note(model: Any, trained_on: dict[str, PackedTensor], adapted: set[str]) -> None:
        nonlocal rounding
        rounding = replace(rounding, stored=trained_on, changed=adapted)

    def save(model: Any, _: Source, stage: Path) -> None:
        export(model, source, rounding, stage, out)

    pack = None if quant == "none" else note
    result = merge_to_floats(adapter, out, dtype=dtype, pack=pack, save=save, **options)
    result = result if quant == "none" else replace(result, dtype=quant)
    if not held_out:
        return result
    return with_share_kept(result, task, source, options["base_quant"], held_out)
