"""llama.cpp's side of the benchmarks. It runs in an environment of its own, and prints JSON."""

import ctypes
import json
import sys
import time
from pathlib import Path

import llama_cpp


def quantize(source: str, out: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(settings)):
        sys.exit("Quantizing failed.")


def rates(file: str, threads: int, short: int, new: int, long: int, flash: bool) -> list[float]:
    """It only evaluates: no token is chosen, and no text is made."""
    model = llama_cpp.Llama(
        file,
        n_ctx=1024,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )
    tokens = list(range(100, 100 + long))
    model.eval(tokens[:short])
    model.eval(tokens[:1])
    start = time.perf_counter()
    for token in tokens[:new]:
        model.eval([token])
    writing = new / (time.perf_counter() - start)
    model.reset()
    start = time.perf_counter()
    model.eval(tokens)
    return [writing, long / (time.perf_counter() - start)]


def loss(rows: str, file: str, adapter: str | None = None) -> float:
    """Of each token of the completions, and of the end token after them."""
    model = llama_cpp.Llama(file, n_ctx=1024, logits_all=True, lora_path=adapter, verbose=False)
    losses = []
    for row in map(json.loads, Path(rows).read_text(encoding="utf-8").splitlines()):
        first = len(model.tokenize(row["prompt"].encode()))
        tokens = [*model.tokenize((row["prompt"] + row["completion"]).encode()), model.token_eos()]
        model.reset()
        model.eval(tokens)
        odds = model.logits_to_logprobs(model.scores[first - 1 : len(tokens) - 1])
        losses += [-float(each[token]) for each, token in zip(odds, tokens[first:], strict=True)]
    return sum(losses) / len(losses)


if __name__ == "__main__":
    if sys.argv[1] == "quantize":
        quantize(*sys.argv[2:])
    elif sys.argv[1] == "loss":
        print(loss(*sys.argv[2:]))
    else:
        found = [rates(sys.argv[2], *map(int, sys.argv[3:]), flash) for flash in (False, True)]
        writing, reading = map(max, *found)
        built = llama_cpp.llama_print_system_info().decode()
        print(json.dumps({"writing": writing, "reading": reading, "built": built}))
