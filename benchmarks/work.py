"""The work that both sides do."""

import json
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
TRAINING_ROWS = 48
HELD_OUT_ROWS = 64
BATCH_SIZE = 8
LEARNING_RATE = 2e-4


def read_gsm8k(path: Path, count: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in islice(lines, count)]
    return [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows]


def write_rows(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
