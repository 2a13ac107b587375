"""OFT or BOFT through TRL's own SFTTrainer, then merged and saved in three ways."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import save_model
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import nibbletune as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="such as HuggingFaceTB/SmolLM2-135M")
parser.add_argument("data", help="JSONL in a form that TRL reads")
parser.add_argument("out", type=Path)
parser.add_argument("--method", choices=["oft", "boft"], default="boft")
parser.add_argument("--butterfly-factor", type=int, default=2)
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

if args.method == "oft":
    config = nt.OFTConfig(oft_block_size=32, target_modules="all-linear")
else:
    config = nt.BOFTConfig(
        boft_block_size=32,
        boft_n_butterfly_factor=args.butterfly_factor,
        boft_dropout=0.1,
        target_modules="all-linear",
    )
model = nt.get_peft_model(nt.load_model(args.model, quant="nf4"), config)
settings = SFTConfig(
    output_dir=str(args.out / "merged"),
    max_steps=args.steps,
    learning_rate=1e-3,
    bf16=model.dtype == torch.bfloat16,
    use_cpu=model.device.type == "cpu",
    save_strategy="no",
    report_to="none",
)
trainer = SFTTrainer(
    model=model,  # already adapted: this stands in for peft_config=
    args=settings,
    train_dataset=Dataset.from_json(args.data, cache_dir=str(args.out / "cache")),
    processing_class=AutoTokenizer.from_pretrained(args.model),
)
trainer.train()
trainer.save_model(args.out / "adapter")

trainer.model = trainer.model.merge_and_unload()
trainer.save_model()
save_model(trainer.model, str(args.out / "merged.safetensors"))
torch.save(trainer.model.state_dict(), args.out / "merged.pt")
