"""Writing a result into a folder without losing what was there."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats import diffusers, peft, run

# Left beside a new result, any of these would be read as part of it.
_RESULT_FILES = (
    run.RECORD_FILE,
    run.METRICS_FILE,
    peft.CONFIG_FILE,
    "adapter_model.*",
    diffusers.WEIGHTS_FILE,
    "additional_chat_templates",
    "config.json",
    "generation_config.json",
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin*",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


def _result_files(folder: Path) -> list[Path]:
    patterns = (*_RESULT_FILES, *[run.BASE_FOLDER] * run.owns_its_base(folder))
    return [path for pattern in patterns for path in folder.glob(pattern)]


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write files, which move into `folder` once all of them are whole."""
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
            yield Path(stage)
            for path in list(Path(stage).iterdir()):
                target = folder / path.name
                if target.is_dir() or (path.is_dir() and target.exists()):
                    target.replace(path.with_name(f".old-{path.name}"))  # a rename would refuse
                path.replace(target)
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # only if nothing was written


@contextmanager
def new_result(folder: Path, *, overwrite: bool, inputs: Iterable[str | Path]) -> Iterator[Path]:
    """`staged`, for a whole run or model. Files that belong to no result are left alone."""
    if folder.exists() and not folder.is_dir():
        raise NibbletuneError(f"{folder} is a file. --out takes a folder.")
    if any(Path(source).resolve() == folder.resolve() for source in inputs):
        raise NibbletuneError(f"{folder} is an input of this command. Choose another --out.")
    old = _result_files(folder)
    if old and not overwrite:
        raise NibbletuneError(
            f"{folder} already holds a result ({some_of((path.name for path in old), shown=3)}). "
            "Choose another --out, or pass --overwrite."
        )
    with staged(folder) as stage:
        yield stage
        written = {path.name for path in stage.iterdir()}
    for path in old:
        if path.name not in written:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
