"""A run's settings from a YAML file, ours or axolotl's, and from flags that override it."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from nibbletune.data.readers import text_file
from nibbletune.errors import NibbletuneError, suggestion
from nibbletune.formats import axolotl, descriptions, file_names
from nibbletune.objectives.rewards import is_code
from nibbletune.settings import ALTERNATIVES, TrainConfig


def read_recipe(path: Path, flags: dict[str, Any]) -> TrainConfig:
    given = _keys_in(path)
    try:
        theirs = _translated(given) if axolotl.is_recipe(given) else None
    except NibbletuneError as error:
        raise NibbletuneError(f"{path}: {error}") from None
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise NibbletuneError(
            f"{path} is not laid out as axolotl's recipes are: {error!r}"
        ) from None
    settings = theirs.settings if theirs else given
    if unknown := next((key for key in settings if key not in TrainConfig.model_fields), None):
        hint = suggestion(unknown, TrainConfig.model_fields)
        raise NibbletuneError(f"{path}: there is no setting {unknown}.{hint}")
    pairs = (*ALTERNATIVES, ("epochs", "max_steps"))
    replaced = {name for pair in pairs if flags.keys() & pair for name in pair}
    replaced |= {"auto"} if "time" in flags else set()
    try:
        config = TrainConfig(**{k: v for k, v in settings.items() if k not in replaced} | flags)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"] or (key := str(fault["loc"][0])) in flags:
            raise
        name, message = axolotl.their_name(key) if theirs else key, fault["msg"]
        raise NibbletuneError(f"{path}: {name}: {message.removeprefix('Value error, ')}") from None
    code = [] if "reward" in flags else list(filter(is_code, config.reward or ()))
    if code and _came_with_a_run(path):
        raise NibbletuneError(
            f"{path} came with a run, and its reward {code[0]} is code. That runs only if you name "
            "it yourself, with --reward FILE.py:FUNCTION."
        )
    if theirs:
        from nibbletune.jobs.recipe_fitting import fit_to_model  # which imports torch

        fit_to_model(config, theirs, flags)
    return config


def _came_with_a_run(path: Path) -> bool:
    """In the Hub's cache, a run's files are links."""
    folders = (path.absolute().parent, path.resolve().parent)
    in_a_run = any((folder / file_names.ADAPTER_CONFIG).exists() for folder in folders)
    return in_a_run or descriptions.MARK.encode() in path.read_bytes()


def _translated(given: dict[str, Any]) -> axolotl.Translation:
    from nibbletune.processes import launched_size  # which imports torch

    return axolotl.translate(given, launched_size())


def _keys_in(path: Path) -> dict[str, Any]:
    try:
        with text_file(path) as file:
            keys = yaml.safe_load(file)
    except yaml.YAMLError as error:
        raise NibbletuneError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(keys, dict):
        raise NibbletuneError(f"{path} is no recipe: it should have lines of `key: value`.")
    return {
        str(key).lower().replace("-", "_"): value
        for key, value in keys.items()
        if value not in (None, "", [], {})
    }
