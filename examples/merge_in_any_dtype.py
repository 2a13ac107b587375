"""A rank-256 adapter on an OPT model's default targets, cast and then merged in each dtype."""

import argparse

import torch
from transformers import AutoModelForCausalLM

import nibbletune as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an OPT model, such as facebook/opt-125m")
args = parser.parse_args()

tokens = torch.arange(10, 42)[None]
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = nt.get_peft_model(model, nt.LoraConfig(r=256))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_()  # in place of training
        adapted = model.to(dtype)(tokens).logits.float()
        merged = model.merge_and_unload()(tokens).logits.float()
    error = (merged - adapted).norm() / adapted.norm()
    print(f"{dtype}: merged logits are within {error:.1e} of the adapted ones")
