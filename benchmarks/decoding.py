"""Writing answers and reading prompts in NF4, as ratios to llama.cpp's Q4_0 in the same run.

docs/performance.md has the method and the current figures. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import work

import nibbletune
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.engine import Engine

SHORT, NEW, LONG, PROMPTS, PAIRS = 16, 128, 512, 32, 3
PEER = Path(__file__).with_name("llama_cpp_peer.py")


def prepare(model: str, python: str, folder: Path) -> None:
    """A rank-16 adapter on every layer, and llama.cpp's file."""
    config = nibbletune.LoraConfig(r=16, target_modules="all-linear")
    adapted = nibbletune.get_peft_model(nibbletune.load_model(model, quant="nf4"), config)
    with torch.no_grad():
        for weight in (each for each in adapted.parameters() if each.requires_grad):
            weight.normal_(0, 0.01)
    adapted.save_pretrained(folder / "run")
    nibbletune.merge(folder / "run", folder / "gguf", format="gguf")
    call(python, PEER, "quantize", folder / "gguf/model.gguf", folder / "q4_0.gguf")
    (folder / "gguf/model.gguf").unlink()


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def our_rates(model: str, quant: str | None = None) -> dict[str, float]:
    """The better of two tries, as the peer's are: with and without its flash attention."""
    engine = Engine(nibbletune.load_model(model, quant=quant).requires_grad_(False))
    writing, reading = map(max, *(_rates(engine, first) for first in (100, 1000)))
    return {"writing": writing, "reading": reading}


def _rates(engine: Engine, first: int) -> tuple[float, float]:
    """Each prompt has other tokens, so that none is in the cache."""
    times, tokens = [], list(range(first, first + LONG + 1))
    note = lambda _: times.append(time.perf_counter())  # noqa: E731
    list(engine.run([Answer(tokens[:SHORT], NEW + 2, [], on_token=note)]))
    start = time.perf_counter()
    list(engine.run([Answer(tokens[1:], 1, [])]))
    return NEW / (times[-1] - times[1]), LONG / (time.perf_counter() - start)


def predict_rate(run: Path, gsm8k: Path, folder: Path) -> float:
    """Generated tokens a second. The time includes reading the prompts."""
    lines = (gsm8k / "test.jsonl").read_text(encoding="utf-8").splitlines()[:PROMPTS]
    rows = [{"prompt": json.loads(line)["question"]} for line in lines]
    command = [sys.executable, "-m", "nibbletune", "predict", run, "--max-new-tokens", NEW]
    command += ["--data", work.write_rows(folder / "prompts.jsonl", rows)]
    return json.loads(call(*command, "--out", folder / "out.jsonl", "--overwrite", "--json"))[
        "tokens_per_second"
    ]


def report(name: str, pairs: list[tuple[float, float]]) -> None:
    ratios = [ours / other for ours, other in pairs]
    ours, other = map(median, zip(*pairs, strict=True))
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"{name}: {ours:.1f} / {other:.1f} tokens/s = {median(ratios):.2f} ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--model", choices=["135m", "1.1b"], default="135m")
    parser.add_argument("--gsm8k", type=Path, help="a folder with test.jsonl, to time `predict`")
    args = parser.parse_args()
    model, rounds = work.model_named(args.model), []
    work.MODELS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work.MODELS) as name:
        folder = Path(name)
        prepare(model, args.llama_cpp, folder)
        sizes = (torch.get_num_threads(), SHORT, NEW, LONG)
        for _ in range(PAIRS):
            base = json.loads(call(sys.executable, __file__, "ours", model, "nf4"))
            peer = json.loads(call(args.llama_cpp, PEER, "rates", folder / "q4_0.gguf", *sizes))
            tuned = json.loads(call(sys.executable, __file__, "ours", folder / "run"))
            batch = args.gsm8k and predict_rate(folder / "run", args.gsm8k, folder)
            rounds.append((base, peer, tuned, batch))
    print(peer["built"])
    for kind, title in {"writing": "One stream", "reading": f"{LONG} tokens read"}.items():
        report(title, [(base[kind], peer[kind]) for base, peer, *_ in rounds])
        report(f"{title}, adapter", [(tuned[kind], peer[kind]) for _, peer, tuned, _ in rounds])
    if args.gsm8k:
        report("predict / one stream", [(batch, tuned["writing"]) for *_, tuned, batch in rounds])


if __name__ == "__main__":
    print(json.dumps(our_rates(*sys.argv[2:]))) if sys.argv[1:2] == ["ours"] else main()
