"""How far decoding in integers is from decoding in float, beside NF4's own distance from float.

Each is the KL divergence of the next token's odds, as a mean over the tokens of some GSM8K rows.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers

import nibbletune
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.stepper import Reading

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
ROWS, TOKENS = 16, 96


def decoded(engine: Engine, rows: torch.Tensor) -> torch.Tensor:
    caches = [engine.stepper.new_cache() for _ in rows]
    steps = [
        engine.stepper.read([Reading(c, [t], True) for c, t in zip(caches, column, strict=True)])
        for column in rows.T.tolist()
    ]
    return torch.from_numpy(np.stack(steps, 1))


def divergence(logits: torch.Tensor, exact: torch.Tensor) -> float:
    found, wanted = logits.log_softmax(-1), exact.log_softmax(-1)
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="a folder with test.jsonl")
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    lines = (args.gsm8k / "test.jsonl").read_text(encoding="utf-8").splitlines()[:200]
    texts = ["{question}\n{answer}".format(**json.loads(line)) for line in lines]
    for name in args.models:
        encoded = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
        rows = torch.tensor([row[:TOKENS] for row in encoded if len(row) >= TOKENS][:ROWS])
        exact = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = nibbletune.load_model(name, quant="nf4", device="cpu", dtype="float32")
        engine, in_float = Engine(model.requires_grad_(False), "int8"), model(rows).logits
        if not engine.in_integers:
            raise SystemExit(f"{name} is not decoded in integers here.")
        ours, nf4 = (
            divergence(decoded(engine, rows), in_float),
            divergence(in_float, exact(rows).logits),
        )
        print(
            f"{name}: integers {ours:.4f}, NF4 {nf4:.4f}, a share of {ours / nf4:.3f}", flush=True
        )


if __name__ == "__main__":
    main()
