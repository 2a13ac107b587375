"""The merge job with a result in one of our own packed types."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from nibbletune import devices
from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.loaded_models import quantize_loaded_model
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.jobs.calibrate import require_calibrated_type, require_one_stack
from nibbletune.jobs.merge.floats import MergeResult, merge_to_floats
from nibbletune.jobs.merge.kept import own_rows, with_share_kept
from nibbletune.models.calibration import calibrate
from nibbletune.models.sources import resolve
from nibbletune.quant import layers
from nibbletune.quant.model import float_layers, packed_layers
from nibbletune.quant.tensor import PackedTensor
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.table import own_task


def merge_quantized(
    adapter: str,
    out: Path,
    quant: str,
    calibration: list[Any] | None,
    *,
    base: str | None,
    base_quant: str | None,
    onto_original: bool,
    dtype: str,
    overwrite: bool,
    encoding: str | None = None,
) -> MergeResult:
    config, source = QuantConfig(quant), resolve(adapter, base=base)
    require_calibrated_type(config)
    require_one_stack(source)
    task = (own_task(source) or CausalLM).as_stored(source)
    if task.has_media or ((source.record and source.record.prompting) or Prompting()).has_images:
        raise NibbletuneError(
            "--quant calibrates on text, and would not see what the model learnt of images or "
            "sound. Keep it as an adapter, or merge without --quant."
        )
    if not task.has_odds:
        raise NibbletuneError(
            f"--quant cannot tell how much of the fine-tune it keeps in {task.noun} of this kind. "
            "Keep it as an adapter, or merge without --quant."
        )
    if onto_original:
        raise NibbletuneError("--quant aims at the model that was trained. Leave --onto out.")
    trained = source.record.quantization if source.record else None
    if trained and trained.type == config.type:
        config = QuantConfig(quant, trained.block_size, trained.double_quant)
    examples, held_out = own_rows(task, source, calibration, encoding)
    compute = devices.choose_dtype("auto", devices.CPU)
    result = merge_to_floats(
        adapter,
        out,
        base=base,
        base_quant=base_quant,
        onto_original=False,
        dtype=dtype,
        overwrite=overwrite,
        pack=partial(_pack, config=config, examples=examples, dtype=compute),
    )
    return with_share_kept(result, task, source, base_quant, held_out)


def _pack(
    model: Any,
    trained_on: dict[str, PackedTensor],
    adapted: set[str],
    *,
    config: QuantConfig,
    examples: Examples,
    dtype: torch.dtype,
) -> None:
    merged = {name: layers.weight_of(layer) for name, layer in float_layers(model).items()}
    quantize_loaded_model(model, config)
    # On the base's own grid, a weight that the adapter hardly moves needs no new rounding.
    layout = (config.type, config.block_size, config.double_quant)
    on_grid, rounded = set(), packed_layers(model)
    for name, layer in rounded.items():
        old = None if name in adapted and layers.is_stack(layer) else trained_on.get(name)
        if old and (old.type, old.block_size, old.nested is not None) == layout:
            layers.replace_module(model, name, layers.with_packed_weight(layer, old))
            on_grid.add(name)
    left = calibrate(model, examples, dtype, floats=merged, keep_scales_of=on_grid)
    if plain := [name for name in left if name in adapted]:
        for name in plain:
            layers.replace_module(model, name, rounded[name])
        log.warning(f"Plain rounding loses much of the fine-tune in {some_of(plain, 3)}.")
