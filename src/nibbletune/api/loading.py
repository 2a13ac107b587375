"""load_model: a base model, a packed checkpoint or a run, ready to use."""

from typing import Any

import torch

from nibbletune import devices
from nibbletune.api.adapter_files import BaseCheck
from nibbletune.api.peft_model import DEFAULT, attach_stored_adapter
from nibbletune.api.provenance import remember_base
from nibbletune.api.sources import Source, StrPath, resolve
from nibbletune.errors import NibbletuneError
from nibbletune.hf.loading import HUB_OPTIONS, Quant, load_base
from nibbletune.hf.quant_config import QuantConfig, as_quant_config, requested_compute_dtype


def load_model(
    source: StrPath,
    *,
    quant: Any = None,
    task: str | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    **from_pretrained_kwargs: Any,
) -> Any:
    """Loads a Hub model, a folder, a bitsandbytes checkpoint or a run, in eval mode.

    `quant` is a type's name, "none", a QuantConfig or a BitsAndBytesConfig. For `quant`
    and `task`, None means as stored. "auto" picks the machine's best device and dtype.
    """
    options = from_pretrained_kwargs
    for theirs, ours in (("quantization_config", "quant"), ("torch_dtype", "dtype")):
        if theirs in options:
            raise NibbletuneError(f"load_model takes {ours}=, not {theirs}=.")
    chosen_device = devices.choose_device(device)
    if dtype == "auto":
        dtype = requested_compute_dtype(quant) or dtype
    chosen_dtype, chosen_quant = devices.choose_dtype(dtype, chosen_device), parse_quant(quant)
    found = resolve(source, **{key: options[key] for key in HUB_OPTIONS if key in options})
    if found.adapter:
        options.pop("subfolder", None)  # it led to the adapter, not to the base
    options.pop("revision", None)
    return load_source(
        found, quant=chosen_quant, task=task, device=chosen_device, dtype=chosen_dtype, **options
    )


def parse_quant(quant: object) -> Quant:
    if quant is None:
        return None
    return "none" if str(quant).lower() == "none" else as_quant_config(quant)


def load_source(
    source: Source,
    *,
    quant: Quant,
    task: str | None,
    device: torch.device,
    dtype: torch.dtype | None,
    check_base: bool = True,
    **options: Any,
) -> Any:
    record = source.record
    as_trained = quant is None and record is not None
    if record and record.own_base:
        if quant is not None:
            raise NibbletuneError(
                f"{source.adapter} corrects its own packed base, and is right on no other."
            )
    elif record and as_trained and (trained := record.quantization):
        quant = QuantConfig(
            trained.type,
            trained.block_size,
            trained.double_quant,
            skip_modules=trained.skip_modules,
            layer_types=trained.layer_types,
        )
    model, base = load_base(
        source.base,
        quant=quant,
        task=task or source.task,
        device=device,
        dtype=dtype,
        revision=source.revision,
        architecture=record.base.architecture if record else None,
        **source.config_changes | options,
    )
    remember_base(model, base)
    if source.adapter:
        check = BaseCheck.SAME_BYTES if as_trained else BaseCheck.SAME_MODEL
        check = check if check_base else BaseCheck.NONE
        attach_stored_adapter(model, source.adapter, DEFAULT, check, trainable=False)
        if record and record.own_base:
            remember_base(model, record.base)  # not base/, which belongs to this run
    return model
