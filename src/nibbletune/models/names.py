"""Whether a MODEL argument can name a model at all. Imports no torch."""

from pathlib import Path

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.hf.gguf_names import is_gguf


def require_model_name(name: str) -> None:
    if is_gguf(name):
        return
    if Path(name).is_file():
        raise NibbletuneError(
            f"{name} is a file, and not a GGUF file. Any other model is a folder with config.json "
            "and safetensors weights, or a Hub name."
        )
    if Path(name).is_dir() and not any(Path(name).glob("*config.json")):
        files = sorted(str(file) for file in Path(name).glob("*.[gG][gG][uU][fF]"))
        if files:
            raise NibbletuneError(f"Name a GGUF file itself, not its folder: {some_of(files, 3)}.")
    if name.lower().endswith(".gguf") and not Path(name).exists():
        raise NibbletuneError(
            f"There is no file {name}. On the Hub, one is named owner/repo:Q4_K_M."
        )
    if not could_exist(name):
        raise NibbletuneError(f"'{name}' is neither a folder nor the name of a Hub model.")


def could_exist(name: str) -> bool:
    if is_gguf(name):
        return True
    from huggingface_hub.utils import HFValidationError, validate_repo_id  # slow to import

    try:
        validate_repo_id(name)
    except HFValidationError:
        return Path(name).is_dir()
    return not Path(name).is_file()
