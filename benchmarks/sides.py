"""One job, done by one side. Prints its figures as JSON. Imports are not timed."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

from nibbletune.devices import CPU, peak_memory_mb

Job = Callable[[], object]


def our_job(job: str, model: str, run: Path, out: Path, option: str) -> Job:
    from nibbletune import load_model
    from nibbletune.jobs.merge.floats import merge_to_floats

    if job == "load":
        return lambda: load_model(model, quant="nf4", device="cpu")
    options = {"base": None, "base_quant": None, "dtype": "auto", "overwrite": True}
    return lambda: merge_to_floats(str(run), out, onto_original=option == "original", **options)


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
    return merge


def main() -> None:
    side, job, model, run, out, option = sys.argv[1:]
    work = (our_job if side == "ours" else peer_job)(job, model, Path(run), Path(out), option)
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "peak_memory_mb": peak_memory_mb(CPU)}))


if __name__ == "__main__":
    main()
