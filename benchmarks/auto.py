"""`train --auto` beside a grid of nine hand-set runs, on public data.

docs/performance.md has the method and the current figures. Run nothing else meanwhile.
--data is a folder with banking77/, wnut17/, chat/ and gsm8k/.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import nibbletune as nt
from nibbletune.errors import muted
from nibbletune.progress import silenced

ENCODER, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = (2e-4, 6e-4, 2e-3)

Files = tuple[Path, Path]  # to train on, and to judge by. No run sees the second.


def written(rows: list[Any], path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def banking(data: Path, folder: Path, classes: int, count: int) -> Files:
    train, test = (
        list(csv.DictReader((data / f"banking77/{name}.csv").open(encoding="utf-8", newline="")))
        for name in ("train", "test")
    )
    draw = random.Random(0)
    kept = draw.sample(sorted({row["category"] for row in train}), classes)
    train, test = ([row for row in rows if row["category"] in kept] for rows in (train, test))
    return (
        written(draw.sample(train, count), folder / "train.jsonl"),
        written(test, folder / "test.jsonl"),
    )


def conversations(data: Path, folder: Path) -> Files:
    rows = json.loads((data / "chat/sharegpt.json").read_bytes())
    random.Random(0).shuffle(rows)
    return written(rows[:60], folder / "train.jsonl"), written(rows[60:160], folder / "test.jsonl")


def sums(data: Path, folder: Path) -> Files:
    train, test = (
        list(map(json.loads, (data / f"gsm8k/{name}.jsonl").read_bytes().splitlines()))
        for name in ("train", "test")
    )
    return written(train[:160], folder / "train.jsonl"), written(test[:100], folder / "test.jsonl")


class Job(NamedTuple):
    model: str
    metric: str
    files: Callable[[Path, Path], Files]
    epochs: tuple[int, ...] = (1, 3, 5)


JOBS = {
    "small-classifier": Job(ENCODER, "accuracy", lambda *at: banking(*at, 20, 600)),
    "large-classifier": Job(ENCODER, "accuracy", lambda *at: banking(*at, 77, 4000)),
    "tagging": Job(
        ENCODER,
        "entity_f1",
        lambda data, _: (data / "wnut17/train.conll", data / "wnut17/dev.conll"),
    ),
    "chat": Job(CHAT, "loss", conversations),
    "gsm8k": Job(CHAT, "loss", sums, (1, 2, 3)),
}


def tried(job: Job, files: Files, out: Path, *flags: object) -> tuple[float, float]:
    """The score on the test rows, and the seconds of the whole `train` command."""
    arguments = ["--model", job.model, "--data", files[0], "--out", out, "--overwrite", *flags]
    command = [sys.executable, "-m", "nibbletune", "train", *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    with silenced(), muted():
        score = getattr(nt.evaluate(out, files[1], base=False), job.metric)
    print(f"  {' '.join(map(str, flags))}: {job.metric} {score:.4f}, {seconds:.0f} s", flush=True)
    return score, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=1, help="for --auto")
    options = parser.parse_args()
    for name in options.jobs:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            job, out = JOBS[name], Path(folder, "run")
            files = job.files(options.data, Path(folder))
            with silenced(), muted():  # so that no run pays for the download or the cache
                nt.train(nt.TrainConfig(model=job.model, data=files[0], out=out, max_steps=0))
            autos = [tried(job, files, out, "--auto", "--seed", s) for s in range(options.seeds)]
            grid = [
                tried(job, files, out, "--lr", rate, "--epochs", epochs)
                for rate, epochs in product(RATES, job.epochs)
            ]
        sign = -1 if job.metric == "loss" else 1
        best, total = max(sign * score for score, _ in grid), sum(seconds for _, seconds in grid)
        for score, seconds in autos:
            print(
                f"  --auto is {sign * score - best:+.4f} from the grid's best, {sign * best:.4f}, "
                f"in {seconds / total:.2f} of its {total:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
