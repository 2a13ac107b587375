"""The merge job with a LoRA file for llama.cpp and Ollama as its result."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nibbletune import devices
from nibbletune.adapters.adapter import Adapter
from nibbletune.adapters.expert_lora import ExpertLora
from nibbletune.adapters.layer import unwrapped
from nibbletune.adapters.lora import Lora
from nibbletune.adapters.tokens import TokenRows
from nibbletune.data.chat import stop_token_ids
from nibbletune.decoding.limits import stop_tokens
from nibbletune.errors import NibbletuneError, log, some_of
from nibbletune.formats import file_names
from nibbletune.formats.gguf.header import Header, parts_of
from nibbletune.formats.gguf.layout import Place
from nibbletune.formats.gguf.vocabulary import Words
from nibbletune.formats.gguf.writing import Contents, write_adapter
from nibbletune.formats.output import new_result
from nibbletune.jobs.gguf_export import base_header, require_exportable, write_modelfile
from nibbletune.jobs.merge.floats import MergeResult, require_adapter
from nibbletune.models.adapter_files import stored_tensors
from nibbletune.models.loading import load_source
from nibbletune.models.plan import skeleton_of
from nibbletune.models.sources import Source, resolve
from nibbletune.quant import experts
from nibbletune.quant.layers import is_in_blocks
from nibbletune.quant.model import packed_layers
from nibbletune.quant.storage import on_disk
from nibbletune.settings import GGUF_UNADAPTED

Factors = tuple[torch.Tensor, torch.Tensor]

_TEMPLATE_FILE = "chat_template.jinja"


def merge_to_gguf_adapter(
    adapter: str, out: Path, *, base: str | None, overwrite: bool
) -> MergeResult:
    source = resolve(adapter, base=base)
    require_adapter(source, adapter)
    require_exportable(source)
    file, tokenizer = base_header(source), source.tokenizer()
    with new_result(out, overwrite=overwrite, inputs=source.folders()) as stage, on_disk(out):
        model = load_source(source, quant=None, device=devices.CPU, dtype=None)
        updates = dict(expressed(model, source))
        family = Contents.of(skeleton_of(source)).family
        write_adapter(stage / file_names.GGUF_ADAPTER, family, updates)
        original = source.original_tokenizer()
        if tokenizer.chat_template != original.chat_template:
            (stage / _TEMPLATE_FILE).write_bytes(tokenizer.get_chat_template().encode())
            log.warning(
                f"The run has a chat template of its own. Give llama.cpp --chat-template-file "
                f"{out / _TEMPLATE_FILE}; the Modelfile has it already."
            )
        if tokenizer.eos_token_id not in stop_token_ids(original):
            log.warning(
                "The run ends its answers with another token than its base, and llama.cpp goes by "
                "the base. Use --format gguf, which records it."
            )
        words = Words(tokenizer, stop_tokens(model, tokenizer))
        write_modelfile(source, words, stage, out, _file_for_ollama(file))
        with unwrapped(model):
            is_exact = file and all(map(is_in_blocks, packed_layers(model).values()))
    if not is_exact:
        where = " Train with --quant none." if file else " Name it in the Modelfile's FROM line."
        log.warning(
            "The run was not trained on a GGUF file's own weights, so on one it is near the "
            f"trained model, and not the same.{where}"
        )
    layers = list(model._active.methods)
    return MergeResult(str(out), 0.0, layers[0], len(layers), "float32")


def expressed(model: Any, source: Source) -> Iterator[tuple[str, Factors]]:
    """The update of each of the base's tensors. Refuses an adapter that is more than that."""
    if faults := list(_beyond_lora(model, source)):
        raise _cannot_hold(faults[0])
    places, file = Contents.of(skeleton_of(source)).places, base_header(source)
    stored = {name: tensor.shape for name, tensor in file.tensors.items()} if file else None
    for layer, method in model._active.methods.items():
        of_experts = isinstance(method, ExpertLora)
        place = places.get(experts.parameter_name(layer) if of_experts else f"{layer}.weight")
        if (
            not place
            or getattr(method, "on_embedding", False)
            or re.fullmatch(GGUF_UNADAPTED, layer)
        ):
            raise _cannot_hold(f"an update of {layer}")
        place = place.within(stored) if stored else place
        if stored and not stored.keys() >= set(place.names):
            raise _cannot_hold(f"an update of {layer}, which this file has joined to another")
        yield from _in_their_order(place, method)


def _beyond_lora(model: Any, source: Source) -> Iterator[str]:
    adapter: Adapter = model._active
    kinds = {type(method) for method in adapter.methods.values()} - {Lora, ExpertLora}
    if others := kinds - {TokenRows}:
        yield {"Dora": "DoRA"}.get(name := others.pop().__name__, name.upper())
    if kinds:
        yield "the rows of tokens that were trained"
    if whole := sorted(stored_tensors(model, adapter).keys() - adapter.parameters().keys()):
        yield f"weights that were trained whole ({some_of(whole, 3)})"
    if adapter.own_base:
        yield "a run with a base of its own, as LoftQ and calibration make"
    if source.config_changes:
        yield f"changed settings ({some_of(source.config_changes, 3)})"


def _cannot_hold(what: str) -> NibbletuneError:
    return NibbletuneError(
        f"A GGUF adapter is a plain LoRA, and cannot hold {what}. Use --format gguf, which writes "
        "the whole model."
    )


def _in_their_order(place: Place, method: Any) -> Iterator[tuple[str, Factors]]:
    down, up = method.factors() if isinstance(method, ExpertLora) else method.update[:2]
    down = down if (columns := place.columns) is None else down[..., columns]
    for name, part in place.split(up.detach() * method.scale).items():
        yield name, (down.detach(), part)


def _file_for_ollama(file: Header | None) -> str:
    """Never one of Ollama's names, which would bring that model's system prompt and settings."""
    if file and len(parts_of(file.path)) > 1:
        log.warning(
            "Ollama cannot run a split file. Join the parts with `llama-gguf-split --merge` and "
            "name the result in the Modelfile's FROM line, or use --format gguf."
        )
    return str(file.path.absolute()) if file else "./base.gguf"
