"""Loading a base model, with the adapter that its source names."""

from typing import Any

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import QuantRecord
from nibbletune.hf.loading import Quant, load_base
from nibbletune.hf.quant_config import QuantConfig, as_quant_config
from nibbletune.hf.saving import make_saving_atomic
from nibbletune.models.adapter_files import BaseCheck
from nibbletune.models.peft_model import DEFAULT, attach_stored_adapter
from nibbletune.models.provenance import remember_base
from nibbletune.models.sources import Source


def parse_quant(quant: object) -> Quant:
    if quant is None:
        return None
    return "none" if str(quant).lower() == "none" else as_quant_config(quant)


def packing_of(trained: QuantRecord) -> QuantConfig:
    return QuantConfig(
        trained.type,
        trained.block_size,
        trained.double_quant,
        skip_modules=trained.skip_modules,
        layer_types=trained.layer_types,
    )


def load_source(
    source: Source,
    *,
    quant: Quant,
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
                f"{source.adapter} corrects its own quantized base, and is right on no other."
            )
    elif record and as_trained and (trained := record.quantization) and not trained.is_in_blocks:
        quant = packing_of(trained)
    model, base = load_base(
        source.base,
        quant=quant,
        head=source.head,
        device=device,
        dtype=dtype,
        revision=source.revision,
        architecture=source.architecture,
        head_follows=bool(record and record.base.architecture),
        **source.config_changes | options,
    )
    remember_base(model, base)
    make_saving_atomic(model)
    if source.adapter:
        check = BaseCheck.SAME_BYTES if as_trained else BaseCheck.SAME_MODEL
        check = check if check_base else BaseCheck.NONE
        attach_stored_adapter(model, source.adapter, DEFAULT, check, trainable=False)
        if record and record.own_base:
            remember_base(model, record.base)  # not base/, which belongs to this run
    return model
