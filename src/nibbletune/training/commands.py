"""A run's settings as a command, for the user to paste."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nibbletune.objectives.rewards import is_code
from nibbletune.processes import launching_words
from nibbletune.settings import CHOSEN_BY_AUTO, TrainConfig, data_sets, flag_for
from nibbletune.shell import command_line


def how_to_continue(config: TrainConfig) -> str:
    if command := command_for(config, located):
        return f"To continue:\n  {command} --resume"
    return "To continue, call train again with resume=True."


def command_for(config: TrainConfig, path: Callable[[Any], str] = str) -> str | None:
    """None if a setting is an object that only Python can give. `path` spells each path."""
    words = [*launching_words(), "train"]
    for name, field in TrainConfig.model_fields.items():
        value, flag = getattr(config, name), flag_for(name)
        if name in ("data", "eval_data", "calibration"):
            if not all(isinstance(each, Path) for each in data_sets(value)):
                return None
            words += [word for each in data_sets(value) for word in (flag, path(each))]
        elif name == "reward":
            if not all(isinstance(each, str) for each in value or ()):
                return None
            words += [word for each in value or () for word in (flag, _reward(each, path))]
        elif name in ("overwrite", "resume") or (
            value == field.default and not _default_must_be_said(config, name)
        ):
            continue
        elif isinstance(value, bool):
            words.append(flag if value else flag_for(f"no_{name}"))
        elif isinstance(value, dict):
            words += [flag, json.dumps(value)]
        elif name == "max_memory":
            words += [flag, f"{int(value)}B"]
        elif name == "time":
            words += [flag, f"{value:.15g}s" if value % 60 else f"{value // 60:.0f}m"]
        elif name in ("model", "out", "template", "teacher"):
            words += [flag, path(value)]
        else:
            words += [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return command_line(words)


def located(name: str | Path) -> str:
    """An absolute path, or else the Hub name as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else str(name)


def _default_must_be_said(config: TrainConfig, name: str) -> bool:
    """Or --auto, or the objective, would put a value of its own there."""
    if name not in config.model_fields_set or getattr(config, name) is None:
        return False
    return name in CHOSEN_BY_AUTO if config.auto else name == "lr" and bool(config.objective)


def _reward(reward: str, path: Callable[[Any], str]) -> str:
    file, _, function = reward.rpartition(":")
    return f"{path(Path(file).expanduser())}:{function}" if is_code(reward) else reward
