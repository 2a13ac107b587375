"""Whether a model in memory is the base that an adapter was trained on.

Everything here takes a model whose adapted layers are unwrapped.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel

from nibbletune.adapters import whole
from nibbletune.adapters.adapter import Adapter
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats.run import BaseRecord, QuantRecord, RunRecord
from nibbletune.models import provenance
from nibbletune.quant import storage

_VALUES_AT_ONCE = 1 << 22
_FLOAT16 = "h"  # marks the checksum of a tensor that float16 may have rounded
# A trained model's outputs do not depend on these, and Trainer sets several.
_INERT = re.compile(
    r".*(_token_id|drop(out)?(_\w+)?)|(output|return)_\w+|id2label|label2id|problem_type"
    r"|initializer_range|gradient_checkpointing|router_aux_loss_coef"
)
_ON_ANOTHER_BASE = "PeftModel.from_pretrained(base, adapter, allow_different_base=True)"


def with_checksums(base: BaseRecord, model: nn.Module, stored: Collection[str]) -> BaseRecord:
    """Of all that is neither packed nor among the tensors `stored` with the adapter."""
    names = [name for name in whole.own_tensors(model) if name not in stored]
    return base.model_copy(update={"checksums": _checksums(model, names), "config": _config(model)})


def check_base(
    model: nn.Module, record: RunRecord, folder: Path, adapter: Adapter, *, exact: bool
) -> None:
    """Refuses another model. Another quantization is refused if `exact`, and else reported."""
    source, trained = provenance.base_of(model).source, record.quantization
    here = provenance.quantization_of(model, adapter.kept_whole)
    packed_alike = bool(trained and here and trained.packed_hash == here.packed_hash)
    # The float original of another tool's blocks has other files, and can only be alike.
    by_files = not (trained and trained.is_in_blocks) or bool(here and here.is_in_blocks)
    if not packed_alike and _is_another_model(model, adapter, record.base, by_files):
        raise NibbletuneError(
            f"{source or 'This model'} does not hold the weights that {folder} was trained "
            f"on. Use the original, or {_ON_ANOTHER_BASE}."
        )
    _check_what_is_not_packed(model, record, folder, exact=exact)
    if packed_alike or record.own_base:  # whose packed layers are about to replace these
        return
    if trained and exact and trained.is_in_blocks:
        raise NibbletuneError(
            f"The weights of {source} have changed since {folder} was trained. Download or copy "
            "it again."
        )
    if trained and exact:
        raise NibbletuneError(
            f"Quantizing {source} does not give the weights that {folder} was trained "
            "on. Were they changed or cast before quantizing? Build the base in the same way, and "
            "use PeftModel.from_pretrained(base, adapter)."
        )
    if trained or here:
        log.warning(
            f"{folder} was trained on {_describe(trained)} weights, and these are "
            f"{_describe(here)}: outputs will differ from the trained model's."
        )


def _check_what_is_not_packed(
    model: nn.Module, record: RunRecord, folder: Path, *, exact: bool
) -> None:
    base, then = provenance.base_of(model), record.base
    name, now = base.source or "This model", _checksums(model, then.checksums)
    unequal = [
        key for key in now if now[key].lstrip(_FLOAT16) != then.checksums[key].lstrip(_FLOAT16)
    ]
    changed = [
        key for key in unequal if (_FLOAT16 in now[key]) == (_FLOAT16 in then.checksums[key])
    ]
    if changed:
        fault = f"{name} has other values in {some_of(changed, 3)} than {folder} was trained on"
        if exact and record.progress:  # a script may have changed them itself, before it saved
            raise NibbletuneError(f"{fault}. Use the original, or {_ON_ANOTHER_BASE}.")
        log.warning(f"{fault}: outputs will differ from the trained model's.")
    elif (unequal or not then.checksums) and _has_other_files(base, then, folder):
        log.warning(
            f"The weights files of {name} have changed since {folder} was trained, so outputs "
            "may differ from the trained model's."
        )
    config = _config(model)
    if settings := [
        f"{key} is {config[key]}, not {value}"
        for key, value in then.config.items()
        if config.get(key, value) != value
    ]:
        log.warning(
            f"The configuration of {name} is not the one that {folder} was trained with "
            f"({some_of(settings, 3)}): outputs may differ from the trained model's."
        )


def _has_other_files(now: BaseRecord, then: BaseRecord, folder: Path) -> bool:
    """In the same place. Elsewhere, a packed copy of the same model has other files too."""
    known = now.fingerprint and then.fingerprint and now.source == then.locate(folder)
    return bool(known and now.fingerprint != then.fingerprint)


def _is_another_model(
    model: nn.Module, adapter: Adapter, stored: BaseRecord, by_files: bool
) -> bool:
    fingerprint = provenance.base_of(model).fingerprint
    if by_files and fingerprint and stored.fingerprint:
        return fingerprint != stored.fingerprint
    here = provenance.sample_of(model, adapter)
    if not stored.sample or len(here) != len(stored.sample) or not any(here):
        return False
    # Two bits keep a correlation of about 0.9. Unrelated weights have none.
    return bool(torch.cosine_similarity(torch.tensor(here), torch.tensor(stored.sample), 0) < 0.6)


def _checksums(model: nn.Module, names: Collection[str]) -> dict[str, str]:
    """Of the values as bfloat16, so that the dtype which they are loaded in does not matter."""
    added, found, known = provenance.added_rows(model), {}, dict[int, str]()
    for name, tensor in whole.own_tensors(model).items():
        if name not in names or tensor.is_meta or not tensor.is_floating_point():
            continue
        if id(tensor) not in known:
            values, digest = (
                tensor[: added[name].start] if name in added else tensor,
                xxhash.xxh3_64(),
            )
            for part in values.detach().reshape(-1).split(_VALUES_AT_ONCE):
                digest.update(part.bfloat16().cpu().view(torch.uint8).numpy().data)
                storage.release_pages()
            known[id(tensor)] = _FLOAT16 * (tensor.dtype == torch.float16) + digest.hexdigest()
        found[name] = known[id(tensor)]
    return found


def _config(model: Any) -> dict[str, Any]:
    if not isinstance(model, PreTrainedModel):
        return {}
    settings = provenance.settings_of(model.config.get_text_config())
    return {key: value for key, value in settings.items() if not _INERT.fullmatch(key)}


def _describe(record: QuantRecord | None) -> str:
    return f"{record.type} ({record.packed_hash[:8]})" if record else "float"
