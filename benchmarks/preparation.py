"""How the time and the peak memory of `train` grow with the data set, up to its first step.

The model is tiny, so that its memory hides nothing. Its tokenizer and template are a real one's.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow
from pyarrow import parquet
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (100, 100_000, 1_000_000)  # the first measures what a run costs with no data to speak of
THINGS = ("apples", "tickets", "marbles", "stamps", "books", "pencils", "oranges", "coins")


def rows(count: int) -> Iterator[dict[str, str]]:
    draw = random.Random(0)
    for _ in range(count):
        a, b, thing = draw.randrange(1000), draw.randrange(1000), draw.choice(THINGS)
        yield {
            "question": f"A shop has {a} {thing} and gets {b} more. How many does it have now?",
            "answer": f"It has {a} + {b} = {a + b} {thing}.",
        }


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["question", "answer"])
            table.writeheader()
            table.writerows(rows(count))
        elif path.suffix == ".json":
            json.dump(list(rows(count)), file)
        elif path.suffix == ".txt":
            file.writelines("{question} {answer}\n".format(**row) for row in rows(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def save_tiny_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(model: Path, data: Path, out: Path) -> tuple[float, float]:
    """Seconds and peak MB of a whole process."""
    options = ["--model", model, "--data", data, "--out", out, "--max-steps", "1", "--overwrite"]
    options += ["--samples", "0"]
    start = time.perf_counter()
    os.environ["NIBBLETUNE_CACHE_SIZE"] = "0"  # it is the user's
    command = [sys.executable, "-m", "nibbletune", "train", *options, "--json", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, json.loads(done.stdout)["peak_memory_mb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ("jsonl", "json", "csv", "parquet", "txt")
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=["jsonl"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kinds = parser.parse_args().kinds
        save_tiny_model(folder / "model")
        for kind in kinds:
            figures = []
            for size in SIZES:
                write(data := folder / f"rows.{kind}", size)
                figures.append(measure(folder / "model", data, folder / "run"))
                print(f"{kind}, {size:,} rows: {figures[-1][0]:.1f} s, {figures[-1][1]:,.0f} MB")
            (fixed, _), (small, low), (large, high) = figures
            print(
                f"{kind}: ten times the rows take {(large - fixed) / (small - fixed):.1f} times as "
                f"long ({SIZES[-1] / (large - fixed):,.0f} rows/s), and {high - low:+.0f} MB"
            )


if __name__ == "__main__":
    main()
