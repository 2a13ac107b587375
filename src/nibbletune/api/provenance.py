"""Which base a model in memory came from, and whether a stored adapter belongs on it."""

from pathlib import Path

from torch import nn

from nibbletune.adapters.lora import name_without_adapter
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.run import BaseRecord, QuantRecord, RunRecord
from nibbletune.quant import model as layers
from nibbletune.quant.spec import QuantSpec

_ATTRIBUTE = "_nibbletune_base"


def remember_base(model: nn.Module, base: BaseRecord) -> None:
    setattr(model, _ATTRIBUTE, base)


def base_of(model: nn.Module) -> BaseRecord:
    if hasattr(model, _ATTRIBUTE):
        return getattr(model, _ATTRIBUTE)
    name = str(getattr(model, "name_or_path", None) or "")  # transformers loaded it, or nobody did
    return BaseRecord(
        source=str(Path(name).resolve()) if name and Path(name).is_dir() else name or None
    )


def quantization_of(model: nn.Module) -> QuantRecord | None:
    packed = layers.packed_layers(model)
    if not packed:
        return None
    first = next(iter(packed.values()))
    float_names = [name_without_adapter(name) for name in layers.float_layers(model)]
    return QuantRecord(
        type=first.quant_type,
        block_size=QuantSpec.block_size if first.quant_type == "int8" else first.block_size,
        double_quant=first.double_quant,
        skip_modules=layers.skip_entries(float_names, list(map(name_without_adapter, packed))),
        packed_hash=layers.packed_hash(model),
    )


def check_base(model: nn.Module, record: RunRecord, folder: Path, *, exact: bool) -> None:
    """Refuses another model. Another quantization is refused if `exact`, and else reported."""
    base, trained, here = base_of(model), record.quantization, quantization_of(model)
    if trained and here and trained.packed_hash == here.packed_hash:
        return
    if base.fingerprint and record.base.fingerprint not in (None, base.fingerprint):
        raise NibbletuneError(
            f"{base.source} does not hold the weights that {folder} was trained on. Use the "
            "original, or PeftModel.from_pretrained(base, adapter, allow_different_base=True)."
        )
    if trained and exact:
        raise NibbletuneError(
            f"Quantizing {base.source} does not give the packed weights that {folder} was trained "
            "on. Were they changed or cast before quantizing? Build the base in the same way, and "
            "use PeftModel.from_pretrained(base, adapter)."
        )
    if trained or here:
        log.warning(
            f"{folder} was trained on {_describe(trained)} weights, and these are "
            f"{_describe(here)}: outputs will differ from the trained model's."
        )


def _describe(record: QuantRecord | None) -> str:
    return f"{record.type} ({record.packed_hash[:8]})" if record else "float"
