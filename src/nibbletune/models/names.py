"""Whether a MODEL argument can name a model at all. Imports no torch."""

from pathlib import Path

from nibbletune.errors import NibbletuneError


def require_model_name(name: str) -> None:
    if Path(name).is_file():
        raise NibbletuneError(
            f"{name} is a file. A model is a folder with config.json and safetensors weights, "
            "or a Hub name. GGUF files cannot be loaded."
        )
    if not could_exist(name):
        raise NibbletuneError(f"'{name}' is neither a folder nor the name of a Hub model.")


def could_exist(name: str) -> bool:
    from huggingface_hub.utils import HFValidationError, validate_repo_id  # slow to import

    try:
        validate_repo_id(name)
    except HFValidationError:
        return Path(name).is_dir()
    return not Path(name).is_file()
