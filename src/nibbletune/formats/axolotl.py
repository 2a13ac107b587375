"""axolotl's LoRA and QLoRA recipes, as the settings of a run. docs/recipes.md has the table."""

import math
from dataclasses import dataclass
from typing import Any

from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.axolotl_datasets import data_settings, end_tokens
from nibbletune.formats.axolotl_keys import RENAMED, check_keys, not_implemented
from nibbletune.formats.axolotl_rl import as_chat_sets, objective_settings, prompts_in_a_step

_ADAPTER_SETTINGS = {"rank", "alpha", "dropout", "targets", "target_parameters", "modules_to_save"}
_ADAPTER_SETTINGS |= {"rslora", "method", "init", "loftq_iters"}
_DEFAULTS: dict[str, Any] = {
    "schedule": "cosine",
    "seed": 42,
    "out": "model-out",
    "max_length": 512,
}
_NONE = {"max_steps": -1, "evals_per_epoch": 0, "saves_per_epoch": 0}


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any]
    named_template: str | None  # one of axolotl's own, wanted unless the model has its own
    base: str | None  # of the adapter that is trained further
    end_tokens: list[str]  # one of them should close an answer


def is_recipe(keys: dict[str, Any]) -> bool:
    return "base_model" in keys or "datasets" in keys


def their_name(setting: str) -> str:
    return next((theirs for theirs, ours in RENAMED.items() if ours == setting), setting)


def translate(given: dict[str, Any], processes: int) -> Translation:
    """`given` has no empty keys."""
    check_keys(given)
    given = {key: value for key, value in given.items() if _NONE.get(key, ()) != value}
    settings = _DEFAULTS | {RENAMED[key]: value for key, value in given.items() if key in RENAMED}
    settings |= _quantization(given) | _adapter(given) | _steps(given, processes)
    settings |= objective_settings(given)
    given, columns = as_chat_sets(given) if given.get("rl") else (given, {})
    settings |= data_settings(given) | columns
    if "batch_size" in settings:
        settings["batch_size"] = prompts_in_a_step(settings["batch_size"], settings)
    if given.get("float32"):
        settings["dtype"] = "float32"
    settings["shard"] = bool(given.get("fsdp") or given.get("fsdp_config")) and processes > 1
    settings["report_to"] = _trackers(given) or None
    if folder := given.get("lora_model_dir"):
        settings = {k: v for k, v in settings.items() if k not in _ADAPTER_SETTINGS}
        settings["model"] = folder
    if isinstance(share := settings.get("warmup_steps"), float) and 0 < share < 1:
        settings["warmup_ratio"] = settings.pop("warmup_steps")
    if settings["schedule"] == "constant":  # transformers' has no warm-up
        settings["warmup_steps"] = 0
    elif settings["schedule"] == "constant_with_warmup":
        settings["schedule"] = "constant"
    if "warmup_steps" in settings:
        settings.pop("warmup_ratio", None)
    if not (settings.get("eval_split") or settings.get("eval_data")):
        settings = {k: v for k, v in settings.items() if k not in ("eval_every", "evals_per_epoch")}
    template, base = settings.pop("named_template"), folder and given.get("base_model")
    return Translation(settings, template, base, end_tokens(given))


def _trackers(given: dict[str, Any]) -> list[str]:
    names = [name for name in ("tensorboard", "mlflow", "trackio") if given.get(f"use_{name}")]
    services = (
        ("wandb", given.get("use_wandb", given.get("wandb_project")), "wandb_mode", "online"),
        ("comet_ml", given.get("use_comet"), "comet_online", True),
        ("swanlab", given.get("use_swanlab"), "swanlab_mode", "cloud"),
    )
    for name, wanted, mode, online in services:
        if wanted and given.get(mode, online) == online:
            names.append(name)
        elif wanted:  # ours would send what the recipe keeps on the machine
            log.warning(f"With {mode}: {given[mode]}, nothing is logged for {name}.")
    return names


def _quantization(given: dict[str, Any]) -> dict[str, Any]:
    if not (given.get("load_in_4bit") or given.get("adapter") == "qlora"):
        return {"quant": "int8" if given.get("load_in_8bit") else "none"}
    options = dict(given.get("bnb_config_kwargs", {}))
    settings: dict[str, Any] = {"quant": options.pop("bnb_4bit_quant_type", "nf4")}
    if not options.pop("bnb_4bit_use_double_quant", True):
        settings["double_quant"] = False
    if others := options.keys() - {"bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"}:
        fix = "Remove it to quantize the usual layers."
        raise NibbletuneError(not_implemented(f"bnb_config_kwargs.{min(others)}", fix))
    return settings


def _adapter(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("adapter") not in ("lora", "qlora"):
        raise NibbletuneError("adapter must be lora or qlora: nibbletune trains no whole model.")
    settings: dict[str, Any] = {}
    if given.get("lora_target_linear"):
        named = given.get("lora_target_modules", [])
        if extra := [name for name in named if name in ("embed_tokens", "lm_head")]:
            raise NibbletuneError(f"With {extra[0]} as a target, list every one of the targets.")
        settings["targets"] = "all-linear"
    elif not given.get("lora_target_modules"):
        if not (given.get("lora_target_parameters") or given.get("lora_model_dir")):
            raise NibbletuneError("Set lora_target_modules, or lora_target_linear: true.")
        settings["targets"] = []
    if given.get("peft_use_dora"):
        settings["method"] = "dora"
    if (start := given.get("peft_init_lora_weights", True)) == "gaussian":
        settings["init"] = start
    elif start is not True:
        raise NibbletuneError(
            "peft_init_lora_weights can only be true or gaussian. For other starts, remove it "
            "and pass --init."
        )
    options = dict(given.get("peft", {}))
    if loftq := options.pop("loftq_config", None):
        bits = loftq.get("loftq_bits", 4)
        settings |= {"init": "loftq", "loftq_iters": loftq.get("loftq_iter", 1)}
        settings["quant"] = "int8" if bits == 8 else f"nf{bits}"
    if options:
        fix = "Remove it, and set load_in_4bit or load_in_8bit to quantize."
        raise NibbletuneError(not_implemented(f"peft.{next(iter(options))}", fix))
    return settings


def _steps(given: dict[str, Any], processes: int) -> dict[str, Any]:
    sizes = [given.get(key, 1) for key in ("micro_batch_size", "gradient_accumulation_steps")]
    length = given.get("sequence_len", _DEFAULTS["max_length"])
    if not all(isinstance(size, int) and size > 0 for size in (*sizes, length)):
        raise NibbletuneError(
            "micro_batch_size, gradient_accumulation_steps and sequence_len are whole numbers."
        )
    rows = math.prod(sizes) * _batches_at_once(given, processes)
    packed = given.get("sample_packing")
    settings = {"batch_tokens": rows * length} if packed else {"batch_size": rows}
    given = {"eval_strategy": given.get("evaluation_strategy")} | given
    for kind in ("eval", "save"):
        strategy, steps = given.get(f"{kind}_strategy"), given.get(f"{kind}_steps")
        if strategy == "epoch":
            settings[f"{kind}s_per_epoch"] = 1
        elif steps and strategy not in ("no", False):
            if steps < 1:  # a share of the run
                settings[f"{kind}s_per_epoch"] = 1 / (steps * given.get("num_epochs", 1))
            else:
                settings[f"{kind}_every"] = steps
    return settings


def _batches_at_once(given: dict[str, Any], processes: int) -> int:
    """Processes that split a sequence or a layer between them share one batch."""
    if given.get("use_ray"):
        processes = given.get("ray_num_workers", 1)
    by_sequence = given.get("context_parallel_size") or given.get("sequence_parallel_degree") or 1
    by_layer = given.get("tensor_parallel_size") or 1
    return max(1, processes // int(by_sequence * by_layer))
