"""One run of peft + bitsandbytes on images or speech, under transformers' Trainer. Prints JSON."""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
import transformers
from peer import Stopwatch
from peft import LoraConfig, get_peft_model
from PIL import Image

from nibbletune.devices import CPU, peak_memory_mb

Collator = Callable[[list[dict[str, Any]]], Any]
_TOWERS = ["model.vision_model", "model.connector"]


def packed(kind: Any, model: str, dtype: torch.dtype, skipped: list[str]) -> Any:
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )
    options = {"quantization_config": quantization, "dtype": dtype, "device_map": {"": CPU}}
    return kind.from_pretrained(model, **options)


def vision(model: str, data: Path, dtype: torch.dtype, size: int) -> tuple[Any, list, Collator]:
    """The tower is frozen and in float, as ours is."""
    base = packed(transformers.AutoModelForImageTextToText, model, dtype, [*_TOWERS, "lm_head"])
    targets = r"model\.text_model\..*_proj"
    adapted = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules=targets))
    processor = transformers.AutoProcessor.from_pretrained(model, size={"longest_edge": size})

    def collate(rows: list[dict[str, Any]]) -> Any:
        parts = [[{"type": "image"}, {"type": "text", "text": row["question"]}] for row in rows]
        prompts = processor.apply_chat_template(
            [[{"role": "user", "content": each}] for each in parts], add_generation_prompt=True
        )
        answers = [f" {row['answer']}<end_of_utterance>" for row in rows]
        images = [[Image.open(data / row["file_name"]).convert("RGB")] for row in rows]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        batch = processor(
            text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"
        )
        batch["labels"] = torch.full_like(batch.input_ids, -100)
        for place, (end, answer) in enumerate(
            zip(batch.attention_mask.sum(1), answers, strict=True)
        ):
            start = end - len(processor.tokenizer.encode(answer, add_special_tokens=False))
            batch["labels"][place, start:end] = batch.input_ids[place, start:end]
        return batch

    lines = (data / "metadata.jsonl").read_text(encoding="utf-8").splitlines()
    return adapted, list(map(json.loads, lines)), collate


def speech(model: str, data: Path, dtype: torch.dtype, size: int) -> tuple[Any, list, Collator]:
    base = packed(transformers.AutoModelForSpeechSeq2Seq, model, dtype, ["proj_out"])
    adapted = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    processor = transformers.AutoProcessor.from_pretrained(model, language="en", task="transcribe")

    def collate(rows: list[dict[str, Any]]) -> Any:
        files = (soundfile.read(data / row["file_name"], dtype="float32") for row in rows)
        sounds = [soxr.resample(samples, rate, 16000) for samples, rate in files]
        features = processor.feature_extractor(sounds, sampling_rate=16000, return_tensors="pt")
        texts = [f" {row['transcription']}" for row in rows]
        words = processor.tokenizer(texts, padding=True, return_tensors="pt")
        labels = words.input_ids.masked_fill(words.attention_mask == 0, -100)[:, 1:]
        return {"input_features": features.input_features.to(dtype), "labels": labels}

    with (data / "metadata.csv").open(encoding="utf-8") as file:
        return adapted, list(csv.DictReader(file)), collate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["vision", "speech"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    for name in ("--micro-batch", "--batch-size", "--epochs", "--image-size"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()

    make = vision if args.job == "vision" else speech
    model, rows, collate = make(args.model, args.data, getattr(torch, args.dtype), args.image_size)
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            output_dir=scratch,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.batch_size // args.micro_batch,
            num_train_epochs=args.epochs,
            learning_rate=args.lr,
            bf16=args.dtype == "bfloat16",
            use_cpu=True,
            remove_unused_columns=False,
            label_names=["labels"],
            save_strategy="no",
            report_to="none",
        )
        parts = {"train_dataset": rows, "data_collator": collate, "callbacks": [stopwatch]}
        loss = transformers.Trainer(model, settings, **parts).train().training_loss
    trainable = model.get_nb_trainable_parameters()[0]
    figures = {"seconds": stopwatch.seconds, "peak_memory_mb": peak_memory_mb(CPU)}
    print(json.dumps(figures | {"train_loss": loss, "trainable": trainable}))


if __name__ == "__main__":
    main()
