"""Writing a float model as GGUF, in one of llama.cpp's mixes of types."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.chat import ChatFormat
from nibbletune.data.examples import Examples
from nibbletune.decoding.limits import stop_tokens
from nibbletune.errors import log, some_of
from nibbletune.formats import descriptions, file_names, ollama
from nibbletune.formats.gguf import header, mixes, reading, settings, vocabulary
from nibbletune.formats.gguf.writing import Contents, write_model
from nibbletune.hf.classes import has_towers
from nibbletune.hf.gguf_names import gguf_file, is_gguf
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.models.calibration import calibrated_weights
from nibbletune.models.plan import skeleton_of
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_of
from nibbletune.quant import experts, layers
from nibbletune.quant.rounding import Grid, NewBlocks
from nibbletune.quant.tensor import PackedTensor
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.table import own_task
from nibbletune.tasks.task import Task

_WRITTEN = {
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    *reading.FLOATS,
}


def require_exportable(source: Source, task: Task | None = None, tokenizer: Any = None) -> None:
    """Before any weight is read."""
    kind = type(task) if task else own_task(source) or CausalLM
    if not issubclass(kind, CausalLM):
        raise settings.not_for(kind.noun)
    if not settings.family_of(config := source.config().get_text_config()):
        raise settings.not_for(config.model_type)
    Contents.of(skeleton_of(source))
    if fault := vocabulary.unknown_in(tokenizer or source.tokenizer()):
        raise settings.not_for(fault)


@dataclass(frozen=True)
class Rounding:
    mix: str
    examples: Examples | None = None  # to calibrate on
    dtype: torch.dtype = torch.float32  # to calibrate in
    stored: Mapping[str, PackedTensor] = field(default_factory=dict)  # what the floats came from
    changed: Collection[str] = ()  # those layers that have changed since


def export(model: Any, source: Source, rounding: Rounding, stage: Path, out: Path) -> None:
    """`stage` will join `out`."""
    contents, tokenizer, state = Contents.of(model), source.tokenizer(), model.state_dict()
    if has_towers(model.config):
        log.warning("The GGUF file has the language model alone, and reads no images or sound.")
    types = _types(contents, source, rounding)
    packed = _packed(model, contents, types, rounding)
    words = vocabulary.Words(tokenizer, stop_tokens(model, tokenizer))
    path = stage / file_names.GGUF_MODEL
    write_model(path, contents, lambda key: packed.get(key, state[key]), types, rounding.mix, words)
    write_modelfile(source, words, stage, out)


def write_modelfile(
    source: Source, words: vocabulary.Words, stage: Path, out: Path, base: str = ""
) -> None:
    taught = prompting_of(source, words.tokenizer)
    prompt_for = ChatFormat(words.tokenizer, taught.today, legacy=taught.legacy).prompt
    text = ollama.modelfile(*words, taught, prompt_for, base)
    descriptions.write(stage, out, {descriptions.MODELFILE: text})


def base_header(source: Source) -> header.Header | None:
    if not is_gguf(source.base):
        return None
    return header.read_header(gguf_file(source.base, source.revision))


def _types(contents: Contents, source: Source, rounding: Rounding) -> dict[str, str]:
    mix, shapes = rounding.mix, contents.shapes
    types = mixes.types_in(mix, shapes, contents.config, calibrated=bool(rounding.examples))
    if mix in reading.FLOATS:
        return types
    # A file of the base's own mix gets the base's own types, and so its size.
    if (base := base_header(source)) and reading.mix_of(base) == mix:
        for place in contents.places.values():
            own = {base.tensors[name].type for name in place.names if name in base.tensors}
            types |= dict.fromkeys(place.names, *own) if len(own) == 1 and own <= _WRITTEN else {}
    for key, place in contents.places.items():
        old = rounding.stored.get(name := experts.layer_name(key))
        if old and old.type == "mxfp4" and name not in rounding.changed:
            types |= dict.fromkeys(place.names, old.type)
    if any(kind == "f16" and shapes[name][-1] % 32 for name, kind in types.items()):
        log.warning("Weights whose rows are not whole blocks of 32 are in F16.")
    return types


def _packed(
    model: Any, contents: Contents, types: Mapping[str, str], rounding: Rounding
) -> dict[str, PackedTensor]:
    """By parameter. Whatever is left gets plain rounding as it is written."""
    packed, grids, plain = dict[str, PackedTensor](), dict[str, Grid](), list[str]()
    for key, place in contents.places.items():
        name, kind = experts.layer_name(key), types[place.names[0]]
        if kind not in BLOCK_TYPES:
            continue
        old = rounding.stored.get(name)
        old = old if old and old.type == kind else None
        if old and name not in rounding.changed:
            packed[key] = old
        elif key.endswith(".weight") and layers.is_linear(model.get_submodule(name)):
            # On the base's own grid, a weight that the adapter hardly moves needs no new rounding.
            grids[name] = old or NewBlocks(kind, place.columns)
        elif name in rounding.changed:
            plain.append(name)
    if rounding.examples:
        found = calibrated_weights(model, rounding.examples, rounding.dtype, grids)
        packed |= {f"{name}.weight": weight for name, weight in found.items()}
        plain += [name for name in grids if name not in found and name in rounding.changed]
        if coarse := [name for name in plain if ".layers." in name]:
            log.warning(f"Plain rounding loses much of the fine-tune in {some_of(coarse, 3)}.")
    return packed
