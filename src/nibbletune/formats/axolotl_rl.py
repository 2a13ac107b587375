"""axolotl's `rl:` recipes: the objective's settings, and their kinds of data set."""

import math
import re
from pathlib import Path
from typing import Any

from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.axolotl_keys import as_number, not_implemented
from nibbletune.settings import ObjectiveSettings

_OBJECTIVES = ("dpo", "kto", "grpo")
_RENAMED = {
    "beta": "beta",
    "max_completion_length": "max_new_tokens",
    "num_generations": "generations",
    "temperature": "temperature",
}
_ONLY: dict[str, Any] = {  # of `trl`: what is done here in any case
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "num_iterations": 1,
    "loss_type": "dapo",
    "scale_rewards": True,
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
    "use_bias_correction_kl": True,
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_cap": 3,
}
# Clipping (epsilon) has no effect, since each sample is used once.
_NOT_NEEDED = re.compile(
    "use_vllm|vllm_(?!guided)|log_|num_completions_to|use_liger|epsilon|async_|use_data_producer"
    "|prefetch_|streaming_|reward_num_workers|skip_zero"
)
_COLUMNS = {
    "field_prompt": "prompt_column",
    "field_messages": "prompt_column",
    "field_chosen": "chosen_column",
    "field_rejected": "rejected_column",
    "field_completion": "completion_column",
    "field_label": "label_column",
}
_FAMILIES = ("chatml", "llama3", "zephyr")
_AS_THEY_ARE = ("chat_template", "passthrough", "user_defined")


def objective_settings(given: dict[str, Any]) -> dict[str, Any]:
    if not given.get("rl"):
        if stray := given.keys() & {"trl", "rl_beta", "dpo_beta"}:
            raise NibbletuneError(f"{min(stray)} has no effect without rl. Set rl, or remove it.")
        return {}
    if (name := str(given["rl"]).lower()) not in _OBJECTIVES:
        fix = f"It can be {', '.join(_OBJECTIVES[:-1])} or {_OBJECTIVES[-1]}."
        raise NibbletuneError(not_implemented(f"rl: {given['rl']}", fix))
    options = {key: value for key, value in given.get("trl", {}).items() if value is not None}
    settings = {"objective": name, "beta": given.get("rl_beta", given.get("dpo_beta"))}
    renamed = _RENAMED if name == "grpo" else {"beta": "beta"}
    settings |= {ours: options.pop(theirs) for theirs, ours in renamed.items() if theirs in options}
    if functions := options.pop("reward_funcs", None):
        settings["reward"] = list(map(_reward, functions))
    if set(map(as_number, options.pop("reward_weights", ()))) - {1}:
        raise NibbletuneError(
            not_implemented("trl.reward_weights", "Scale what the functions return instead.")
        )
    _check_others(options)
    return settings


def prompts_in_a_step(rows: int, settings: dict[str, Any]) -> int:
    """axolotl's batch counts each sample."""
    each = settings.get("generations", ObjectiveSettings().generations)
    return math.ceil(rows / each) if settings.get("objective") == "grpo" else rows


def as_chat_sets(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The recipe with sets of the type chat_template, and the columns that they named."""
    columns, changed = dict[str, Any](), dict(given)
    for key in given.keys() & {"datasets", "test_datasets"}:
        changed[key] = [_as_chat_set(dict(each), columns) for each in given[key]]
    return changed, columns


def _as_chat_set(dataset: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    kind = dataset.pop("type", None) or "passthrough"
    if isinstance(kind, dict):
        dataset, kind = dataset | kind, "user_defined"
    family = str(kind).partition(".")[0]
    if family not in (*_FAMILIES, *_AS_THEY_ARE):
        fix = "Save the rows with a prompt column, and remove the type."
        raise NibbletuneError(not_implemented(f"a dataset's type {kind}", fix))
    for key in [key for key in dataset if key.endswith("_format")]:
        part = key.removesuffix("_format")
        if dataset.pop(key) not in (None, f"{{{part}}}", f"{{{dataset.get(f'field_{part}')}}}"):
            fix = "Remove it: the model's chat template lays out the prompt and the answers."
            raise NibbletuneError(not_implemented(f"a dataset's {key}", fix))
    for key, setting in _COLUMNS.items():
        if (name := dataset.pop(key, None)) and columns.setdefault(setting, name) != name:
            raise NibbletuneError(f"{key} must be the same for every dataset.")
    template = {"chat_template": family} if family in _FAMILIES else {}
    return dataset | template | {"type": "chat_template"}


def _reward(name: str) -> str:
    module, _, function = name.rpartition(".")
    if not (file := Path(f"{module.replace('.', '/')}.py")).is_file():
        raise NibbletuneError(
            f"trl.reward_funcs: {name} must be a function in a file under the current folder, as "
            "rewards.correct is in rewards.py. A reward model is not implemented."
        )
    return f"{file}:{function}"


def _check_others(options: dict[str, Any]) -> None:
    unneeded = []
    for key, value in options.items():
        if key in _ONLY:
            if as_number(value) != _ONLY[key] and (key, value) != ("scale_rewards", "group"):
                fix = "Remove it to train with that."
                raise NibbletuneError(f"trl.{key} can only be {_ONLY[key]}. {fix}")
        elif _NOT_NEEDED.match(key):
            unneeded.append(f"trl.{key}")
        elif value:
            raise NibbletuneError(not_implemented(f"trl.{key}", "Remove it to train without it."))
    if unneeded:
        log.warning(f"Not needed here: {', '.join(unneeded)}.")
