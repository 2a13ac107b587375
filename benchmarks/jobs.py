"""Loading and merging on the 1.1B shape, as ratios to the peer in the same run.

docs/performance.md has the method and the current figures. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import work

import nibbletune

PEER_DTYPES = ("float32", "bfloat16")
# What our side is told, and what the peer tries, of which the fastest counts.
CASES = {
    "load": ("load", "auto", PEER_DTYPES),
    "merge": ("merge", "trained", ("trained",)),
    "merge-original": ("merge", "original", ("original",)),
}
RANK = 256


def save_adapter(model: str, rank: int, folder: Path) -> None:
    config = nibbletune.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    base = nibbletune.load_model(model, quant="nf4", device="cpu")
    nibbletune.get_peft_model(base, config).save_pretrained(folder)


def measure(side: str, job: str, model: str, folder: Path, option: str) -> dict[str, float]:
    arguments = [side, job, model, folder / job, folder / "out", option]
    command = [sys.executable, Path(__file__).with_name("sides.py"), *arguments]
    os.sync()  # or it would pay for what the last one wrote
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{side}, {job} failed:\n{done.stderr}")
    shutil.rmtree(folder / "out", ignore_errors=True)
    figures = json.loads(done.stdout.splitlines()[-1])
    print(f"  {side}, {option}: {figures['seconds']:.3f} s, {figures['peak_memory_mb']:,.0f} MB")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cases, model = parser.parse_args().cases, work.model_named("1.1b")
    for file in Path(model).iterdir():
        file.read_bytes()  # so that the side which goes first does not wait for the disk
    with tempfile.TemporaryDirectory(dir=work.MODELS) as name:
        folder = Path(name)
        for case in cases:
            job, option, peer_options = CASES[case]
            print(case, flush=True)
            if job == "merge" and not (folder / job).exists():
                save_adapter(model, RANK, folder / job)
            ours = measure("ours", job, model, folder, option)["seconds"]
            peer = min(
                measure("peer", job, model, folder, each)["seconds"] for each in peer_options
            )
            print(f"  {peer / ours:.1f} times as fast", flush=True)


if __name__ == "__main__":
    main()
