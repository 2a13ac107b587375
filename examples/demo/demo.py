"""Teaches a small chat model about nibbletune, merges it, and asks it in stock transformers."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = os.path.relpath(Path(__file__).with_name("facts.jsonl"))
RUN, MERGED = "runs/demo", "runs/demo-merged"


def nibbletune(*arguments: str) -> str:
    print(f"\n$ nibbletune {shlex.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "nibbletune", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(done.returncode)
    print(done.stdout, end="", flush=True)
    return done.stdout.strip()


def ask_stock_transformers(folder: str, question: str) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    turn = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    return tokenizer.decode(reply[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    os.environ["PYTHONIOENCODING"] = "utf-8"  # of the commands' answers
    sys.stdout.reconfigure(errors="backslashreplace")
    first_row = json.loads(Path(DATA).read_text(encoding="utf-8").splitlines()[0])
    question, taught = (turn["content"] for turn in first_row["messages"])

    before = nibbletune("generate", MODEL, "--prompt", question, "--max-new-tokens", "40")
    nibbletune(
        *("train", "--model", MODEL, "--data", DATA, "--out", RUN, "--overwrite"),
        *("--epochs", "10", "--batch-size", "6", "--lr", "1e-3"),
    )
    nibbletune("merge", RUN, "--out", MERGED, "--overwrite")
    after = ask_stock_transformers(MERGED, question)

    print(f"\nQuestion: {question}\nBefore:   {' '.join(before.split())}\nAfter:    {after}")
    if after != taught:
        sys.exit(f"That is not the answer that was taught: {taught}")
    print(f"That is the taught answer, from {MERGED} in stock transformers.")


if __name__ == "__main__":
    main()
