"""Images and speech beside peft + bitsandbytes in the same run: time and memory.

docs/performance.md has the method and the current figures. Run nothing else meanwhile.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import work
from objectives import Figures, compared, run

IMAGE_SIZE = 512


class Job(NamedTuple):
    model: str
    data: str
    flags: tuple[object, ...]


JOBS = {
    "vision": Job("HuggingFaceTB/SmolVLM-256M-Instruct", "shapes", ("--image-size", IMAGE_SIZE)),
    "speech": Job("openai/whisper-tiny", "digits", ("--language", "en")),
}


def first_rows(source: Path, folder: Path, count: int) -> Path:
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    (table,) = folder.glob("metadata.*")
    lines = table.read_text(encoding="utf-8").splitlines(keepends=True)
    table.write_text("".join(lines[: count + (table.suffix == ".csv")]), encoding="utf-8")
    return folder


def describe(figures: Figures) -> str:
    return "{seconds:.1f} s, {peak_memory_mb:,.0f} MB".format(**figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, required=True, help="holds shapes/ and digits/")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    tried = [f"{dtype}:{size}" for dtype in ("bfloat16", "float32") for size in (1, 2, 8)]
    parser.add_argument("--peer", nargs="+", default=tried, metavar="DTYPE:MICRO_BATCH")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        job = JOBS[args.job]
        data = first_rows(args.data / job.data / "train", Path(folder, "data"), args.rows)
        shared = ["--model", job.model, "--data", data, "--epochs", args.epochs]
        shared += ["--batch-size", work.BATCH_SIZE, "--lr", work.LEARNING_RATE]

        def peer(settings: str) -> Figures:
            dtype, size = settings.split(":")
            flags = ["--dtype", dtype, "--micro-batch", size, "--image-size", IMAGE_SIZE]
            return run(Path(__file__).with_name("media_peer.py"), args.job, *shared, *flags)

        def ours() -> Figures:
            flags = ["--out", Path(folder, "run"), "--overwrite", "--samples", 0, "--device", "cpu"]
            return run("-m", "nibbletune", "train", *shared, *job.flags, *flags, "--json")

        trials, best, pairs = compared(ours, peer, args.peer, args.repeats, describe)
    speeds = sorted(theirs["seconds"] / own["seconds"] for own, theirs in pairs)
    memory = median(own["peak_memory_mb"] for own, _ in pairs)
    shares = (f"{memory / trials[each]['peak_memory_mb']:.2f} of {each}" for each in trials)
    print(f"{median(speeds):.2f} times as fast ({speeds[0]:.2f} to {speeds[-1]:.2f}) as {best}")
    print(f"The memory is {', '.join(shares)}")


if __name__ == "__main__":
    main()
