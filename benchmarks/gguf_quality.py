"""Our GGUF files beside llama.cpp's own, and a fine-tune on one of its files as it scores there.

docs/gguf.md has the method and the current figures.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import work
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibbletune

MODELS = {"135m": work.SMALL, "360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
WINDOW, CALIBRATED, SCORED, PROBLEMS = 512, 32, 8, 48
PEER = Path(__file__).with_name("llama_cpp_peer.py")


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def in_float16(model: str, folder: Path) -> Path:
    """A new adapter changes nothing."""
    config = nibbletune.LoraConfig(target_modules=["v_proj"])
    adapted = nibbletune.get_peft_model(nibbletune.load_model(model), config)
    adapted.save_pretrained(folder / "identity")
    nibbletune.merge(folder / "identity", folder / "f16", format="gguf")
    return folder / "f16/model.gguf"


@torch.no_grad()
def rounding(args: argparse.Namespace, folder: Path) -> None:
    name, tools = MODELS[args.model], args.llama_cpp
    tokenizer = AutoTokenizer.from_pretrained(name)
    valid, test = (
        tokenizer.encode((args.data / f"wikitext-2/{part}.txt").read_text("utf-8")[:200_000])
        for part in ("valid", "test")
    )
    text, matrix = folder / "calibration.txt", folder / "imatrix.gguf"
    text.write_text(tokenizer.decode(valid[: WINDOW * CALIBRATED]), encoding="utf-8")
    floats = in_float16(name, folder)
    call(tools / "llama-imatrix", "-m", floats, "-f", text, "-c", WINDOW, "--no-ppl", "-o", matrix)
    windows = torch.tensor(test[: WINDOW * SCORED]).view(SCORED, 1, WINDOW)
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    aims = [exact(window).logits[0].log_softmax(1) for window in windows]

    def divergence(file: Path) -> float:
        model, total = nibbletune.load_model(file, device="cpu", dtype="float32"), 0.0
        for window, aim in zip(windows, aims, strict=True):
            total += float(((aim - model(window).logits[0].log_softmax(1)) * aim.exp()).sum())
        return total / windows.numel()

    for mix in args.quant:
        theirs, ours = folder / f"{mix}.gguf", folder / mix / "model.gguf"
        call(tools / "llama-quantize", "--imatrix", matrix, floats, theirs, mix)
        nibbletune.quantize_checkpoint(name, ours.parent, mix, calibration=text)
        found, other = divergence(ours), divergence(theirs)
        sizes = " / ".join(f"{file.stat().st_size:,}" for file in (ours, theirs))
        print(
            f"{mix}: KL {found:.4f} / {other:.4f} = {found / other:.2f}; {sizes} bytes", flush=True
        )


def fine_tune(args: argparse.Namespace, folder: Path) -> None:
    base, run = folder / "base.gguf", folder / "run"
    call(args.llama_cpp / "llama-quantize", in_float16(work.SMALL, folder), base, "q4_k_m")
    train, test = (
        work.write_rows(
            folder / f"{part}.jsonl", work.read_gsm8k(args.data / f"gsm8k/{part}.jsonl", count)
        )
        for part, count in (("train", args.rows), ("test", PROBLEMS))
    )
    ours = [sys.executable, "-m", "nibbletune"]
    call(*ours, "train", "--model", base, "--data", train, "--out", run, "--samples", 0)
    scores = json.loads(call(*ours, "eval", run, "--data", test, "--json"))
    print(
        f"Reported: {scores['base']['loss']:.4f} before, and {scores['loss']:.4f} after", flush=True
    )
    nibbletune.merge(run, folder / "lora", format="gguf-adapter")
    merged = nibbletune.merge(run, folder / "merged", format="gguf", quant="q4_k_m")
    files = [[base], [base, folder / "lora/adapter.gguf"], [folder / "merged/model.gguf"]]
    before, adapted, after = (float(call(args.python, PEER, "loss", test, *each)) for each in files)
    print(f"In llama.cpp: {before:.4f} before, {adapted:.4f} with the adapter, {after:.4f} merged")
    sizes = " / ".join(f"{each[0].stat().st_size:,}" for each in (files[2], files[0]))
    share = (before - after) / (before - adapted)
    print(f"The merge keeps {share:.1%} of the gain ({merged.kept:.1%} by KL), in {sizes} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["rounding", "fine-tune"])
    parser.add_argument("--data", type=Path, required=True, help="holds wikitext-2/ and gsm8k/")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--python", help="one that has llama-cpp-python, for fine-tune")
    parser.add_argument("--model", choices=MODELS, default="135m")
    parser.add_argument("--quant", nargs="+", default=["q4_k_m", "q4_0"])
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the files in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        (rounding if args.job == "rounding" else fine_tune)(args, folder)


if __name__ == "__main__":
    main()
