"""The peak memory of `train` beside its own estimate: by row length, on 7B, and calibrating."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import work

LENGTHS = (1024, 2048, 4096, 8192)


def train(model: str, rows: list[dict[str, str]], length: int, *options: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        data = work.write_rows(Path(name, "rows.jsonl"), rows)
        command = [sys.executable, "-m", "nibbletune", "train", "--model", model, "--data", data]
        command += ["--out", Path(name, "run"), "--max-length", str(length), "--batch-size", "1"]
        command += ["--samples", "0", *options, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    figures, plans = json.loads(done.stdout), [s for s in done.stderr.split("\n") if "Memory" in s]
    print(
        f"{len(rows)} rows of {length:,} tokens: {figures['peak_memory_mb'] * 2**20 / 1e9:.2f} GB, "
        f"{figures['tokens_per_second']:,.1f} tokens/s",
        *plans,
        sep="\n  ",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["lengths", "7b", "calibration"])
    parser.add_argument("--gsm8k", type=Path, required=True, help="a folder with train.jsonl")
    args = parser.parse_args()
    problems = args.gsm8k / "train.jsonl"
    if args.case == "7b":  # the second step is the first to hold the optimizer's moments
        model = work.model_named("7b")
        train(model, work.rows_of_length(problems, 2, 512, model), 512, "--max-memory", "5.5GB")
        return
    if args.case == "calibration":
        model = work.model_named("1.1b")
        rows = work.rows_of_length(problems, 64, 512, model)
        train(model, rows, 512, "--init", "calibrated", "--max-steps", "0")
        return
    for length in LENGTHS:
        train(work.SMALL, work.rows_of_length(problems, 1, length), length)


if __name__ == "__main__":
    main()
