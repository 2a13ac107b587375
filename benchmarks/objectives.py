"""DPO and GRPO beside TRL + peft + bitsandbytes in the same run: time and memory.

docs/performance.md has the method and the current figures. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import work

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Figures = dict[str, Any]


def turns(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def rows_for(objective: str, data: Path, count: int) -> list[dict[str, Any]]:
    """As turns, so that both sides apply the chat template."""
    if objective == "grpo":
        problems = work.read_gsm8k(data / "gsm8k/train.jsonl", count)
        return [{"prompt": turns("user", row["prompt"].strip())} for row in problems]
    pairs = json.loads((data / "preferences/pairs.json").read_text(encoding="utf-8"))[:count]
    return [
        {"prompt": turns("user", f"{row['instruction']}\n\n{row['input']}".strip())}
        | {key: turns("assistant", row[key]) for key in ("chosen", "rejected")}
        for row in pairs
    ]


def run(*arguments: object) -> Figures:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def describe(figures: Figures) -> str:
    return "{seconds:.1f} s, {tokens:,.0f} tokens, {peak_memory_mb:,.0f} MB".format(**figures)


def compared(
    ours: Callable[[], Figures],
    peer: Callable[[str], Figures],
    tried: list[str],
    repeats: int,
    describe: Callable[[Figures], str],
) -> tuple[dict[str, Figures], str, list[tuple[Figures, Figures]]]:
    """The peer's figures with each setting, the fastest of those, and pairs of runs with that."""
    trials, pairs = {}, []
    for settings in tried:
        trials[settings] = peer(settings)
        print(f"peer, {settings}: {describe(trials[settings])}", flush=True)
    best = min(trials, key=lambda settings: trials[settings]["seconds"])
    for index in range(repeats):
        pairs.append((ours(), peer(best) if index else trials[best]))
        print("nibbletune: {}; peer: {}".format(*map(describe, pairs[-1])), flush=True)
    return trials, best, pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=["dpo", "grpo"])
    parser.add_argument("--data", type=Path, required=True, help="holds preferences/ and gsm8k/")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=work.BATCH_SIZE)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    tried = [f"{dtype}:{size}" for dtype in ("bfloat16", "float32") for size in (2, 4, 8)]
    parser.add_argument("--peer", nargs="+", default=tried, metavar="DTYPE:MICRO_BATCH")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        rows = rows_for(args.objective, args.data, args.rows)
        data = work.write_rows(Path(folder, "rows.jsonl"), rows)
        shared = ["--model", MODEL, "--data", data, "--device", args.device]
        shared += ["--batch-size", args.batch_size]
        limit = ["--max-new-tokens", args.max_new_tokens]

        def peer(settings: str) -> Figures:
            dtype, size = settings.split(":")
            script = Path(__file__).with_name("objective_peer.py")
            return run(
                script, args.objective, *shared, *limit, "--dtype", dtype, "--micro-batch", size
            )

        def ours() -> Figures:
            flags = ["--out", Path(folder, "run"), "--overwrite", "--no-shuffle", "--samples", 0]
            if args.objective == "grpo":
                flags += [*limit, "--reward", f"{Path(__file__).with_name('reward.py')}:scattered"]
            return run(
                "-m", "nibbletune", "train", *shared, *flags, "--lr", work.LEARNING_RATE, "--json"
            )

        _, best, pairs = compared(ours, peer, args.peer, args.repeats, describe)
    speeds = sorted(theirs["seconds"] / own["seconds"] for own, theirs in pairs)
    memory = median(own["peak_memory_mb"] / theirs["peak_memory_mb"] for own, theirs in pairs)
    print(
        f"{median(speeds):.2f} times as fast ({speeds[0]:.2f} to {speeds[-1]:.2f}), in "
        f"{memory:.2f} of the memory, beside the peer with {best}"
    )


if __name__ == "__main__":
    main()
