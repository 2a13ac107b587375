"""An adapter in a model, to and from its folder."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nibbletune.adapters import whole
from nibbletune.adapters.adapter import Adapter
from nibbletune.adapters.config import AdapterConfig
from nibbletune.adapters.layer import unwrapped
from nibbletune.adapters.tokens import TokenRows
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats import checkpoints, diffusers, peft, run
from nibbletune.formats.prompting import Prompting
from nibbletune.hf import vocabulary
from nibbletune.models import own_base, provenance
from nibbletune.models.base_check import check_base, with_checksums
from nibbletune.models.new_adapter import unpack_changed_tables, unpack_what_is_kept_whole
from nibbletune.quant import layers
from nibbletune.quant.model import packed_layers
from nibbletune.quant.tensor import require_finite

Tensors = dict[str, torch.Tensor]


class BaseCheck(Enum):
    NONE = auto()
    SAME_MODEL = auto()  # another quantization of it is only reported
    SAME_BYTES = auto()


def write(
    model: nn.Module,
    adapter: Adapter,
    stage: Path,
    destination: Path,
    *,
    settings: dict[str, Any] | None = None,
    progress: run.Progress | None = None,
    prompting: Prompting | None = None,
    same_base_in: Path | None = None,
    described: run.RunRecord | None = None,
) -> None:
    """Writes into `stage` the files that will live in `destination`. The adapter is active.

    `same_base_in` is an earlier save of this adapter, whose own base need not be written again.
    With that save's record as `described`, the model's frozen weights are not read at all.
    """
    stored = stored_tensors(model, adapter, like=same_base_in if described else None)
    with unwrapped(model):
        if described:
            base, quantization = described.base, described.quantization
        else:
            base = provenance.describe_base(model, adapter)
            base = with_checksums(base, model, set(map(peft.unwrapped_key, stored)))
            quantization = provenance.quantization_of(model)
        on_conv1d = any(layers.is_conv1d(model.get_submodule(name)) for name in adapter.methods)
        if adapter.own_base:
            run.require_room_for_base(destination)
            if not (same_base_in and own_base.share(same_base_in, stage)):
                if described and same_base_in:
                    shutil.copytree(same_base_in / run.BASE_FOLDER, stage / run.BASE_FOLDER)
                else:
                    own_base.write(model, adapter, stage / run.BASE_FOLDER)

    named = str(destination.resolve() / run.BASE_FOLDER) if adapter.own_base else base.source
    config = replace(
        adapter.config,
        base_model_name_or_path=named,
        revision=None if adapter.own_base else base.revision,
        fan_in_fan_out=on_conv1d,
    )
    checksum = peft.write_adapter(stage, config, stored)
    diffusers.write_lora_if_it_applies(stage, model, config, stored, adapter.start)
    record = run.RunRecord(
        base=base.seen_from(destination),
        own_base=adapter.own_base,
        quantization=quantization,
        settings=settings,
        progress=progress,
        prompting=prompting,
        adapter_checksum=checksum,
        end_tokens=adapter.end_tokens or None,
    )
    run.write_record(stage, record)


def stored_tensors(model: nn.Module, adapter: Adapter, like: Path | None = None) -> Tensors:
    """By their keys in a file. Once the model is sharded, an earlier save must say what is new."""
    tensors, stored = whole.own_tensors(model), dict[str, torch.Tensor](adapter.parameters())
    with unwrapped(model):
        # The rows that are trained are all that a per-layer table gains, and it is huge.
        new = [name for name in provenance.not_in_base(model) if not vocabulary.is_per_layer(name)]
    if like:
        earlier = set(map(peft.unwrapped_key, peft.read_tensors(like)))
        new = [name for name in new if name in earlier]
    trainable = [name for name, tensor in tensors.items() if tensor.requires_grad]
    replaced = [
        name
        for name, own in adapter.set_aside.items()
        if isinstance(tensors[name], nn.Parameter)
        or whole.is_inside(name, adapter.kept_whole)
        or not _same_values(own.cpu(), tensors[name])
    ]
    for name in whole.with_aliases([*replaced, *trainable, *new], tensors):
        method = adapter.methods.get(name.rpartition(".")[0])
        key = peft.wrapped_key(name, token_rows=isinstance(method, TokenRows)) if method else name
        stored[key] = tensors[name]
    return stored


def read(
    model: nn.Module, folder: Path, name: str, check: BaseCheck, others: list[Adapter]
) -> Adapter:
    """Installs the adapter, inactive. Unless everything fits, only the vocabulary may grow."""
    config, record = peft.read_config(folder), run.read_record(folder)
    stored = _read_checked(folder, record)
    for key, tensor in stored.items():
        if tensor.is_floating_point():
            require_finite(tensor, f"{key} in {folder}")
    with unwrapped(model):
        config = peft.as_its_tensors_say(config, stored)
        adapter, values = fitted(model, name, config, stored, f"The adapter in {folder}")
        if record and check is not BaseCheck.NONE:
            check_base(model, record, folder, adapter, exact=check is BaseCheck.SAME_BYTES)
        if record and record.own_base:
            own_base.install(model, record, folder, allowed=not others)
            adapter.own_base, adapter.start = True, own_base.start_in(folder)
        unpack_what_is_kept_whole(model, adapter)
    adapter.install(model, _separating_what_differs(model, adapter, values))
    return adapter


def fitted(
    model: nn.Module, name: str, config: AdapterConfig, stored: Tensors, subject: str
) -> tuple[Adapter, Tensors]:
    """The adapter for an unwrapped model, and the tensors that replace the base's own."""
    unpack_changed_tables(model, config, stored)
    _grow_vocabulary(model, stored)
    adapter = Adapter.new(model, name, config, stored)
    return adapter, _check_fit(model, adapter, stored, subject)


def _read_checked(folder: Path, record: run.RunRecord | None) -> Tensors:
    stored, checksum = peft.read_with_checksum(folder)
    recorded = record.adapter_checksum if record else None
    if recorded and recorded != (checksum or peft.checksum_of(stored)):
        log.warning(
            f"{folder / peft.WEIGHTS_FILE} has been replaced or edited since it was saved, so this "
            "is not the adapter that was trained."
        )
    elif not recorded and checkpoints.is_damaged(folder / peft.WEIGHTS_FILE):
        raise peft.damaged(folder, "its checksum does not match")
    return stored


@torch.no_grad()
def restore(model: nn.Module, adapter: Adapter, stored: Tensors) -> None:
    """Puts a checkpoint's values into the active adapter."""
    with unwrapped(model):
        values = _check_fit(model, adapter, stored, "The checkpoint's adapter")
    for key, parameter in adapter.parameters().items():
        parameter.copy_(stored[key])
    tensors = whole.own_tensors(model)
    for name, value in values.items():
        tensors[name].copy_(value)


def _check_fit(model: nn.Module, adapter: Adapter, stored: Tensors, subject: str) -> Tensors:
    """Returns the stored tensors that replace the base's own, by the base's names."""
    parameters, own = adapter.parameters(), whole.own_tensors(model)
    values = {peft.unwrapped_key(key): t for key, t in stored.items() if key not in parameters}
    shapes = {name: tensor.shape for name, tensor in own.items()}
    for name, layer in packed_layers(model).items():
        key = f"{name}.weight"
        if whole.is_inside(name, adapter.kept_whole):
            shapes[key] = layer.weight_shape
        elif key in values and layers.is_packing_of(layer, values[key]):
            del values[key]  # peft stores a targeted embedding or head whole, changed or not
    for name in vocabulary.tensors(model).keys() & values.keys():
        if len(values[name]) < len(own[name]) and values[name].shape[1:] == shapes[name][1:]:
            rest = own[name].detach()[len(values[name]) :]  # an embedding is never shrunk
            values[name] = torch.cat([values[name].to(rest), rest])

    # peft does not store the buffers of a module that it keeps whole.
    needed = [
        name
        for name in shapes
        if whole.is_inside(name, adapter.kept_whole)
        and isinstance(own.get(name, nn.Parameter()), nn.Parameter)
    ]
    expected = {key: parameter.shape for key, parameter in parameters.items()} | shapes
    found = {key: stored[key] for key in parameters if key in stored} | values
    faults = {
        "Missing": [key for key in (*parameters, *needed) if key not in found],
        "Unused": [key for key in found if key not in expected],
        "Misshapen": [
            f"{key} ({list(tensor.shape)}, not {list(expected[key])})"
            for key, tensor in found.items()
            if key in expected and tensor.shape != expected[key]
        ],
    }
    if listed := [f"{kind}: {some_of(keys, shown=3)}." for kind, keys in faults.items() if keys]:
        raise NibbletuneError(
            f"{subject} does not fit this model. {' '.join(listed)} {_likely_fix(faults, adapter)}"
        )
    return values


def _likely_fix(faults: Mapping[str, list[str]], adapter: Adapter) -> str:
    if faults["Misshapen"] and all(
        whole.is_inside(fault.split()[0], adapter.kept_whole) for fault in faults["Misshapen"]
    ):
        return "Load the base with the num_labels it was trained with, or let load_model open it."
    if faults["Misshapen"]:
        return "It was trained on a model of another size, or its config's ranks were edited."
    if faults["Missing"] and faults["Unused"]:
        return "Load the base with the model class that it was trained with."
    return "Its config names other layers or options than its tensors do, or the base is another."


def _grow_vocabulary(model: Any, stored: Tensors) -> None:
    tables = vocabulary.tensors(model)
    for key, tensor in stored.items():
        own = tables.get(peft.unwrapped_key(key))
        if own is not None and tensor.shape[1:] == own.shape[1:] and len(tensor) > len(own):
            vocabulary.grow(model, len(tensor))
            return


def _separating_what_differs(model: nn.Module, adapter: Adapter, values: Tensors) -> Tensors:
    """Unties what the file treats as two tensors, and drops copies of the base's own."""
    tensors = whole.own_tensors(model)
    for group in whole.tied_groups(tensors):
        given = [name for name in group if name in values]
        first = values[given[0]] if given else None
        # peft trains a copy of a module that it keeps whole, and leaves its twin as it was.
        alone = len(given) < len(group) and any(
            whole.is_inside(n, adapter.kept_whole) for n in given
        )
        if first is not None and (alone or not all(torch.equal(values[n], first) for n in given)):
            for name in group[1:]:
                whole.untie(model, name)
    new = whole.newly_initialised(model)
    return {
        name: value
        for name, value in values.items()
        if name in new or not _same_values(value, tensors[name])
    }


def _same_values(stored: torch.Tensor, own: torch.Tensor) -> bool:
    return torch.equal(stored.to(own.dtype), own.detach().cpu())
