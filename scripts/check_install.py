"""Trains, merges and asks a tiny model with the installed package. It needs no network.

With --kernels it fails unless the C++ kernels did the work, and without, unless the reference did.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

os.environ["NIBBLETUNE_CACHE_SIZE"] = "0"  # it is the user's


def call(*arguments: object) -> dict:
    command = [sys.executable, "-m", "nibbletune", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    data = tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": "ready?", "completion": "yes"}])
    inputs = ["--model", tiny.save_model(folder / "base"), "--data", data, "--device", "cpu"]
    trained = call("train", *inputs, "--out", folder / "run", "--max-steps", 40, "--lr", 0.02)
    call("merge", folder / "run", "--out", folder / "merged")
    assert call("generate", folder / "merged", "--prompt", "ready?")["text"] == "yes"
    assert (folder / "run/report.html").exists()
    assert (trained["backend"] != "reference") == ("--kernels" in sys.argv), trained["backend"]
    print(f"It works, on the {trained['backend']} backend.")
