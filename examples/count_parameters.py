"""A 4-bit model has as many parameters as the float one, however its bytes are stored."""

import argparse
import json
import subprocess
import sys
import tempfile

import torch

import nibbletune as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="such as HuggingFaceTB/SmolLM2-135M")
args = parser.parse_args()

print(f"float: {nt.load_model(args.model).num_parameters()}")
for storage in (torch.uint8, torch.float16, torch.bfloat16, torch.float32):
    with tempfile.TemporaryDirectory() as folder:
        nt.load_model(args.model, quant=nt.QuantConfig(storage_dtype=storage)).save_pretrained(
            folder
        )
        model = nt.load_model(folder)
        command = [sys.executable, "-m", "nibbletune", "inspect", folder, "--json"]
        inspected = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    counts = (nt.count_parameters(model).total, model.num_parameters(), inspected["parameters"])
    print(f"{storage}:", *counts)
