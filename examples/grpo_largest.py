"""GRPO: a model learns to name the largest of four numbers, from being marked right or wrong."""

import argparse
import json
import random
from pathlib import Path

import nibbletune as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the data and the run")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=80)
parser.add_argument("--held-out", type=int, default=200)
args = parser.parse_args()

draw, rows = random.Random(0), {}
while len(rows) < args.held_out + 8 * args.steps:
    numbers = draw.sample(range(10, 100), 4)
    question = f"Which is the largest of {', '.join(map(str, numbers))}? Give only the number."
    rows[frozenset(numbers)] = json.dumps({"question": question, "answer": max(numbers)}) + "\n"
lines = list(rows.values())
train, test, run = (args.out / name for name in ("train.jsonl", "test.jsonl", "run"))
args.out.mkdir(parents=True, exist_ok=True)
test.write_text("".join(lines[: args.held_out]))
train.write_text("".join(lines[args.held_out :]))

# "number" compares the last number in a sample with the row's answer.
settings = {"reward": "number", "max_new_tokens": 24, "overwrite": True}
result = nt.train(nt.TrainConfig(model=args.model, data=train, out=run, **settings))
score = nt.evaluate(run, test, max_new_tokens=64)
print(
    f"Held-out reward: {score.base['reward']:.2f} before, and {score.reward:.2f} after "
    f"{result.seconds:.0f} s of training. See {run / 'report.html'}"
)
