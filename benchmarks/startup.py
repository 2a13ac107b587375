"""Whole commands, timed from the shell's side, beside what a user would otherwise wait for.

docs/performance.md has the method and the current figures. Run nothing else meanwhile.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import work

import nibbletune

OURS = (sys.executable, "-m", "nibbletune")
PROMPT = "The three most useful things to know are"
IMPORTS = {
    "importing torch and transformers": "import torch, transformers",
    "importing the model's and tokenizer's classes too": "import torch, transformers\n"
    "from transformers import AutoTokenizer, GPT2Tokenizer, LlamaForCausalLM",
}


def timed(*arguments: object, cache: Path | None = None) -> tuple[float, float, str]:
    """The seconds until the first byte on stdout and until the end, and what was printed there."""
    command, variables = list(map(str, arguments)), dict(os.environ)
    if cache:  # a folder of the benchmark's own, with the usual limit
        variables["NIBBLETUNE_CACHE"] = str(cache)
        del variables["NIBBLETUNE_CACHE_SIZE"]
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=variables) as run:
            printed = run.stdout.read(1)
            first = time.perf_counter() - start
            printed += run.stdout.read()
        whole = time.perf_counter() - start
        if run.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return first, whole, printed.decode()


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare_training(folder: Path, problems: Path, repeats: int, peer: list[str]) -> None:
    data = work.write_rows(folder / "train.jsonl", work.read_gsm8k(problems, work.TRAINING_ROWS))
    train = (*OURS, "train", "--model", work.SMALL, "--data", data, "--json")
    # This downloads the model for both sides, and draws the adapter that the peer starts from.
    timed(*train, "--out", folder / "start", "--max-steps", 0)
    script = (sys.executable, Path(__file__).with_name("peer.py"), "--model", work.SMALL)
    script += ("--start", folder / "start", "--data", data, "--out", folder / "peer")
    script += ("--dtype", peer[0], "--micro-batch", peer[1], "--device", "auto")
    ratios = []
    for pair in range(repeats):
        sides = {
            "nibbletune": timed(*train, "--out", folder / f"run-{pair}", cache=folder / f"{pair}"),
            "the peer": timed(*script),
        }
        figures = {name: json.loads(side[2].splitlines()[-1]) for name, side in sides.items()}
        if len(tokens := {each["tokens"] for each in figures.values()}) > 1:
            sys.exit(f"The work differs: the sides trained on {tokens} tokens.")
        shown = (
            f"{name} {side[1]:.1f} s, of which the loop {figures[name]['seconds']:.1f}"
            for name, side in sides.items()
        )
        print("train:", "; ".join(shown), flush=True)
        ratios.append(sides["the peer"][1] / sides["nibbletune"][1])
    print(f"The first `train` is {spread(ratios)} times as fast as the peer's whole script.")


def compare_generating(folder: Path, repeats: int) -> None:
    generate = (*OURS, "generate", work.model_named("1.1b"), "--quant", "nf4", "--prompt", PROMPT)
    generate += ("--max-new-tokens", 1)
    first, _, expected = timed(*generate, cache=folder / "cache")
    print(f"generate, first time: {first:.2f} s to the first token", flush=True)
    gaps: dict[str, list[float]] = {name: [] for name in IMPORTS}
    for _ in range(repeats):
        ours, _, answer = timed(*generate, cache=folder / "cache")
        if answer != expected:
            sys.exit(f"The second answer is {answer!r}, and the first was {expected!r}.")
        # Up to the line that is printed, since the time of Python's exit is not that of importing.
        imports = {
            name: timed(sys.executable, "-u", "-c", f"{code}\nprint()")[0]
            for name, code in IMPORTS.items()
        }
        shown = "; ".join(f"{name} {seconds:.2f} s" for name, seconds in imports.items())
        print(f"generate, second time: {ours:.2f} s; {shown}", flush=True)
        for name, seconds in imports.items():
            gaps[name].append(ours - seconds)
    for name in IMPORTS:
        print(f"The first token takes {spread(gaps[name])} s more than {name}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl")
    parser.add_argument("--only", choices=["train", "generate"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peer",
        nargs=2,
        default=["bfloat16", "1"],
        metavar=("DTYPE", "MICRO_BATCH"),
        help="its best on this machine, which training.py finds",
    )
    args = parser.parse_args()
    if args.only != "generate" and not (args.gsm8k and (args.gsm8k / "train.jsonl").is_file()):
        parser.error("--gsm8k takes a folder with train.jsonl")
    # As pip did for the other packages, and does for ours unless it is installed as editable.
    compileall.compile_dir(Path(nibbletune.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "generate":
            compare_training(Path(folder), args.gsm8k / "train.jsonl", args.repeats, args.peer)
        if args.only != "train":
            compare_generating(Path(folder), args.repeats)


if __name__ == "__main__":
    main()
