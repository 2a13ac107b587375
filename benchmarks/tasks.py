"""Each task on public data in NF4, beside the same job in peft on a float base.

docs/performance.md has the method. --data is a folder with banking77/, nlupp/ and wnut17/.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import task_peer
import work

import nibbletune as nt

ENCODER, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"


class Job(NamedTuple):
    model: str
    metric: str
    lr: float
    batch_size: int
    epochs: int


JOBS = {
    "banking77": Job(ENCODER, "accuracy", 2e-3, 32, 2),
    "nlupp": Job(ENCODER, "micro_f1", 2e-3, 16, 8),
    "wnut17": Job(ENCODER, "entity_f1", 7e-4, 16, 2),
    "regress": Job(ENCODER, "spearman", 1e-3, 16, 2),
    "embed": Job(ENCODER, "recall_at_1", 1e-3, 32, 1),
    "seq2seq": Job(T5, "exact_match", 3e-3, 16, 1),
}


def file_of(job: str, data: Path, *, held_out: bool) -> Path:
    if job == "wnut17":
        return data / job / ("dev.conll" if held_out else "train.conll")
    name = "nlupp/{}.jsonl" if job in ("nlupp", "regress") else "banking77/{}.csv"
    return data / name.format("test" if held_out else "train")


def rows_of(job: str, path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        if job == "wnut17":
            sentences: list[list[list[str]]] = [[]]
            for line in file:
                sentences[-1].append(line.split()) if line.strip() else sentences.append([])
            columns = (zip(*lines, strict=True) for lines in sentences if lines)
            return [{"tokens": list(words), "tags": list(tags)} for words, tags in columns]
        rows = list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))
    if job == "regress":  # how many intents a message has
        return [{"text": row["text"], "score": len(row["labels"])} for row in rows]
    if job in ("embed", "seq2seq"):  # a message, and the name of its intent
        first, second = ("anchor", "positive") if job == "embed" else ("prompt", "completion")
        return [
            {first: r["text"], second: r["category"].replace("_", " ").lower()} for r in rows[::3]
        ]
    return rows


def ours(name: str, files: list[Path], seed: int, out: Path) -> str:
    job = JOBS[name]
    settings = {"lr": job.lr, "batch_size": job.batch_size, "epochs": job.epochs, "seed": seed}
    run = nt.train(nt.TrainConfig(model=job.model, data=files[0], out=out, samples=0, **settings))
    scored = nt.evaluate(out, files[1], generate=name == "seq2seq", max_new_tokens=24)
    before = scored.base.get(job.metric, 0)
    return (
        f"{scored.metrics[job.metric]:.3f} (base {before:.3f}) in {run.seconds:.0f} s, {run.dtype}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sides", nargs="+", choices=["ours", "peer"], default=["ours", "peer"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    for name, seed in ((name, seed) for name in args.jobs for seed in args.seeds):
        job, title = JOBS[name], f"{name}, seed {seed}, {JOBS[name].metric}"
        files = [file_of(name, args.data, held_out=held_out) for held_out in (False, True)]
        rows = [rows_of(name, file) for file in files]
        if "ours" in args.sides:
            with tempfile.TemporaryDirectory() as folder:
                if name in ("regress", "embed", "seq2seq"):
                    files = [work.write_rows(Path(folder, f"{n}.jsonl"), rows[n]) for n in (0, 1)]
                print(
                    f"{title}: nibbletune {ours(name, files, seed, Path(folder, 'run'))}",
                    flush=True,
                )
        if "peer" in args.sides:
            metric, seconds = task_peer.train_and_score(
                name, job.model, *rows, lr=job.lr, size=job.batch_size, epochs=job.epochs, seed=seed
            )
            print(f"{title}: peft {metric:.3f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
