"""The work that both sides do."""

import csv
import json
import os
import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

# Every load is measured as a first one, here and in the processes that a benchmark starts.
os.environ["NIBBLETUNE_CACHE_SIZE"] = "0"

SMALL = "HuggingFaceTB/SmolLM2-135M"
SHAPES = {  # hidden, MLP, layers, heads, key and value heads, vocabulary
    "tiny": (128, 384, 2, 4, 2, 1024),
    "1.1b": (2048, 5632, 22, 32, 4, 49152),
    "7b": (4096, 11008, 32, 32, 32, 32000),
}
ENCODER = "google-bert/bert-base-uncased"
_SHARED = {"hidden_size": 1024, "vocab_size": 49152, "tie_word_embeddings": True}
OTHER_SHAPES = {  # the blocks of Granite 3.1 1B-A400M and of Qwen3.5 0.8B, a third as many
    "moe": _SHARED
    | {"model_type": "qwen3_moe", "num_hidden_layers": 8, "moe_intermediate_size": 512}
    | {"num_experts": 32, "num_experts_per_tok": 8, "head_dim": 64}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "qwen3.5": _SHARED
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 8, "intermediate_size": 3584}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "head_dim": 256}
    | {"num_attention_heads": 8, "num_key_value_heads": 2},
}
MODELS = Path(__file__).parents[1] / "build" / "benchmark-models"
TRAINING_ROWS = 48
HELD_OUT_ROWS = 64
BATCH_SIZE = 8
LEARNING_RATE = 2e-4
_TENSORS_IN_A_SHARD = 45


def model_named(name: str) -> str:
    """A model of the Hub, or a random one with SmolLM2's tokenizer, written on first use."""
    folder = MODELS / name
    if name in SHAPES:
        return random_model(name, folder, save_tokenizer)
    if name not in OTHER_SHAPES:
        return SMALL
    if not (folder / "config.json").exists():
        config = AutoConfig.for_model(**OTHER_SHAPES[name], bos_token_id=0, eos_token_id=0)
        torch.manual_seed(0)
        save_tokenizer(folder, config.vocab_size)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def random_model(name: str, folder: Path, add_tokenizer: Callable[[Path, int], None]) -> str:
    hidden, mlp, layers, heads, groups, words = SHAPES[name]
    if (folder / "config.json").exists():
        return str(folder)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=0,
        dtype="bfloat16",
        architectures=["LlamaForCausalLM"],
    )
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    keys, homes = list(shapes), {}
    for start in range(0, len(keys), _TENSORS_IN_A_SHARD):
        shard = {key: _drawn(shapes[key]) for key in keys[start : start + _TENSORS_IN_A_SHARD]}
        save_file(shard, folder / (file := f"model-{start:05}.safetensors"), {"format": "pt"})
        homes |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    add_tokenizer(folder, words)
    config.save_pretrained(folder)
    return str(folder)


def _drawn(shape: torch.Size) -> torch.Tensor:
    return (torch.randn(shape).mul_(0.02) if len(shape) > 1 else torch.ones(shape)).bfloat16()


def save_tokenizer(folder: Path, words: int) -> None:
    """SmolLM2's, with its first `words` only."""
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    bpe = stored["model"]
    bpe["vocab"] = {word: index for word, index in bpe["vocab"].items() if index < words}
    bpe["merges"] = [
        pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()
    ]
    (folder / "tokenizer.json").write_text(json.dumps(stored), encoding="utf-8")


def rows_of_length(path: Path, count: int, length: int, model: str = SMALL) -> list[dict[str, str]]:
    """Solved problems, joined until each row has `length` tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=10**9)
    problems = read_gsm8k(path, count * length // 50)
    tokens = tokenizer.encode("\n".join(row["prompt"] + row["completion"] for row in problems))
    rows, prompt = [], "Problems:\n"
    for start in range(0, count * length, length):
        parts = (tokenizer.decode(tokens[start : start + n]).strip() for n in range(length, 0, -1))
        # The end token is still to come.
        part = next(part for part in parts if len(tokenizer.encode(prompt + part)) < length)
        rows.append({"prompt": prompt, "completion": part})
    return rows


def read_gsm8k(path: Path, count: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in islice(lines, count)]
    return [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows]


def read_banking77(path: Path, count: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:  # they are sorted by class
        rows = random.Random(0).sample(list(csv.DictReader(lines)), count)
    return [{"text": row["text"], "label": row["category"].lower()} for row in rows]


def write_rows(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
