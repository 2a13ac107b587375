"""Loading, training and generating on a Q4_K_M file, as ratios to NF4 in the same run.

docs/gguf.md has the method and the current figures. Run nothing else meanwhile.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import decoding
import work

import nibbletune


def measured(model: str, quant: str | None, rows: Path) -> dict[str, float]:
    train = ["train", "--model", model, "--data", rows, "--out", rows.with_name("run")]
    flags = [*(["--quant", quant] if quant else []), "--samples", 0, "--overwrite", "--json"]
    trained = json.loads(decoding.call(sys.executable, "-m", "nibbletune", *train, *flags))
    answering = decoding.call(sys.executable, __file__, "rates", model, *filter(None, [quant]))
    return json.loads(answering) | {
        "training": trained["tokens_per_second"],
        "training, MB": trained["peak_memory_mb"],
    }


def rates(model: str, quant: str | None = None) -> dict[str, float]:
    from transformers import LlamaForCausalLM  # noqa: F401  (imports are not timed)

    import nibbletune.formats.gguf.reading

    load, start = nibbletune.load_model, time.perf_counter()
    load(model, quant=quant)
    return {"loading, s": time.perf_counter() - start} | decoding.our_rates(model, quant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="a folder with train.jsonl")
    parser.add_argument("--model", choices=["135m", "1.1b"], default="1.1b")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model, folder = work.model_named(args.model), work.MODELS / f"{args.model}-q4_k_m"
    if not (folder / "model.gguf").exists():
        nibbletune.quantize_checkpoint(model, folder, "q4_k_m")
    with tempfile.TemporaryDirectory() as scratch:
        problems = work.read_gsm8k(args.gsm8k / "train.jsonl", args.rows)
        rows = work.write_rows(Path(scratch, "rows.jsonl"), problems)
        pairs = [
            (measured(str(folder), None, rows), measured(model, "nf4", rows))
            for _ in range(args.repeats)
        ]
    print(f"The file has {(folder / 'model.gguf').stat().st_size / 2**20:,.0f} MB")
    for name in pairs[0][0]:
        ratios = sorted(ours[name] / nf4[name] for ours, nf4 in pairs)
        ours, nf4 = (median(side[name] for side in sides) for sides in zip(*pairs, strict=True))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {ours:,.2f} / {nf4:,.2f} = {median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    print(json.dumps(rates(*sys.argv[2:]))) if sys.argv[1:2] == ["rates"] else main()
