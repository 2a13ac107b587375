"""The merge job with a GGUF file as its result."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nibbletune import devices
from nibbletune.data.chat import ChatFormat
from nibbletune.decoding.limits import stop_tokens
from nibbletune.errors import NibbletuneError
from nibbletune.formats import descriptions, gguf_model, ollama
from nibbletune.jobs.merge.floats import MergeResult, merge_to_floats
from nibbletune.models.sources import Source, resolve
from nibbletune.models.taught import prompting_of
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.table import own_task

_KINDS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def merge_to_gguf(
    adapter: str, out: Path, quant: str, *, dtype: str, **options: Any
) -> MergeResult:
    if quant not in ("none", "q8_0"):
        raise NibbletuneError(
            "For GGUF, --quant is none or q8_0. For other types, run llama-quantize on the result."
        )
    if quant == "q8_0" and dtype != "auto":
        raise NibbletuneError("Give --dtype or --quant q8_0, not both.")
    # Of the 16-bit types, float16 rounds the least of a fine-tune away.
    dtype = devices.dtype_name(devices.parse_dtype("float16" if dtype == "auto" else dtype))
    kind = "Q8_0" if quant == "q8_0" else _KINDS[dtype]
    source = resolve(adapter, base=options["base"])
    tokenizer = source.tokenizer()
    task = own_task(source) or CausalLM
    gguf_model.require_writable(source.config(), tokenizer, None if task is CausalLM else task.noun)

    def save(model: Any, _: Source, stage: Path) -> None:
        stops = stop_tokens(model, tokenizer)
        gguf_model.write(model, tokenizer, stops, stage, kind)
        taught = prompting_of(source, tokenizer)
        prompt_for = ChatFormat(tokenizer, taught.today, legacy=taught.legacy).prompt
        text = ollama.modelfile(tokenizer, stops, taught, prompt_for)
        descriptions.write(stage, out, {descriptions.MODELFILE: text})

    result = merge_to_floats(adapter, out, dtype=dtype, save=save, **options)
    return replace(result, dtype="q8_0") if quant == "q8_0" else result
