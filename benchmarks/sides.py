"""One job, done by one side. Prints its figures as JSON. Imports are not timed."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from nibbletune.devices import CPU, peak_memory_mb

PROMPT, NEW_TOKENS = "The three most useful things to know are", 32

Job = Callable[[], object]


def our_job(job: str, model: str, run: Path, out: Path, option: str) -> Job:
    from nibbletune import load_model
    from nibbletune.decoding.style import Style
    from nibbletune.jobs.generate import Dialogue
    from nibbletune.jobs.merge.floats import merge_to_floats

    if job == "load":
        return lambda: load_model(model, quant="nf4", device="cpu")
    if job == "merge":
        options = {"base": None, "base_quant": None, "dtype": "auto", "overwrite": True}
        return lambda: merge_to_floats(str(run), out, onto_original=option == "original", **options)
    dialogue = Dialogue(str(run), None, None, Style(NEW_TOKENS), None, "cpu")
    dialogue.answer(PROMPT)
    return lambda: dialogue.answer(PROMPT).tokens


def peer_job(job: str, model: str, run: Path, out: Path, option: str) -> Job:
    import bitsandbytes  # noqa: F401
    from peer import load_packed
    from peft import PeftModel

    def merge() -> None:
        if option == "original":
            base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        else:  # merging into the packed layers would quantize the fine-tune away
            base = load_packed(model, torch.bfloat16, CPU).dequantize()
        PeftModel.from_pretrained(base, run).merge_and_unload().save_pretrained(out)

    if job == "load":
        return lambda: load_packed(model, getattr(torch, option), CPU)
    if job == "merge":
        return merge
    adapted = PeftModel.from_pretrained(load_packed(model, getattr(torch, option), CPU), run)
    prompt = AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt")

    def generate(count: int = NEW_TOKENS) -> int:
        tokens = adapted.generate(**prompt, max_new_tokens=count, do_sample=False)
        return tokens.shape[1] - prompt.input_ids.shape[1]

    generate(2)  # the first call may repack its weights
    return generate


def main() -> None:
    side, job, model, run, out, option = sys.argv[1:]
    work = (our_job if side == "ours" else peer_job)(job, model, Path(run), Path(out), option)
    start = time.perf_counter()
    result = work()
    seconds = (time.perf_counter() - start) / (result if job == "generate" else 1)
    print(json.dumps({"seconds": seconds, "peak_memory_mb": peak_memory_mb(CPU)}))


if __name__ == "__main__":
    main()
