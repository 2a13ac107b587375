"""One run of TRL's DPO or GRPO on peft + bitsandbytes. Prints figures as JSON."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peer import Stopwatch, load_packed
from peft import LoraConfig, get_peft_model
from reward import scattered
from transformers import AutoTokenizer
from work import LEARNING_RATE

from nibbletune.devices import choose_device, peak_memory_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=["dpo", "grpo"])
    parser.add_argument("--data", type=Path, required=True)
    for name in ("--model", "--device", "--dtype"):
        parser.add_argument(name, required=True)
    for name in ("--batch-size", "--micro-batch", "--max-new-tokens"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    device, samples = choose_device(args.device), 8 if args.objective == "grpo" else 1
    rows = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()]
    base = load_packed(args.model, getattr(torch, args.dtype), device)
    # A new adapter, so that TRL's reference is the base and needs no copy.
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    stopwatch, parts = Stopwatch(), {}
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output_dir": scratch,
            "per_device_train_batch_size": args.micro_batch,
            "gradient_accumulation_steps": args.batch_size * samples // args.micro_batch,
            "max_steps": len(rows) // args.batch_size,
            "learning_rate": LEARNING_RATE,
            "bf16": args.dtype == "bfloat16",
            "gradient_checkpointing": False,
            "use_cpu": device.type == "cpu",
            "save_strategy": "no",
            "report_to": "none",
        }
        if args.objective == "grpo":
            settings |= {"max_completion_length": args.max_new_tokens, "shuffle_dataset": False}
            parts["reward_funcs"] = scattered
        else:
            settings["train_sampling_strategy"] = "sequential"
        name = args.objective.upper()
        trainer = getattr(trl, f"{name}Trainer")(
            get_peft_model(base, adapter),
            args=getattr(trl, f"{name}Config")(**settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(args.model),
            callbacks=[stopwatch],
            **parts,
        )
        trainer.train()
    tokens = trainer.state.log_history[-1]["num_tokens"]
    figures = {"tokens": tokens, "seconds": stopwatch.seconds}
    print(json.dumps(figures | {"peak_memory_mb": peak_memory_mb(device)}))


if __name__ == "__main__":
    main()
