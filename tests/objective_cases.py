"""A small job for each objective."""

import json

import tiny

import nibbletune as nt

ADAPTER = "adapter_model.safetensors"
PROMPTS = [f"Say a word, number {n}{'!' * n}\n" for n in range(6)]
PAIRS = [
    {"prompt": p, "chosen": "yes" + "." * n, "rejected": "yet no" + "?" * (n % 2)}
    for n, p in enumerate(PROMPTS)
]
RATED = [
    {"prompt": p, "completion": ("yes", "no way")[n % 2] + "." * n, "label": n % 2 == 0}
    for n, p in enumerate(PROMPTS)
]
QUESTIONS = [{"prompt": p, "answer": str(n)} for n, p in enumerate(PROMPTS)]
ROWS = {"dpo": PAIRS, "kto": RATED, "grpo": QUESTIONS}
ROWS["distill"] = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]


def low_tokens(completion_ids, **_):
    return [sum(token < 130 for token in tokens) / len(tokens) for tokens in completion_ids]


def settings_for(name, folder, teacher):
    """The objective is left to be inferred."""
    data = tiny.write_jsonl(folder / f"{name}.jsonl", ROWS[name])
    own = {
        "grpo": {"reward": f"{__file__}:low_tokens", "generations": 3, "max_new_tokens": 5},
        "distill": {"teacher": teacher},
    }
    return {"data": data, "batch_size": 4, "lr": 0.01} | own.get(name, {})


def train(out, **settings):
    usual = {"device": "cpu", "dtype": "float32", "samples": 0, "rank": 4}
    if (settings["model"] / "adapter_config.json").exists():
        del usual["rank"]
    return nt.train(nt.TrainConfig(out=out, **usual | settings))


def metrics(run, key):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def flags(settings):
    return [str(p) for name, v in settings.items() for p in (f"--{name.replace('_', '-')}", v)]
