"""Writing a result into a folder without losing what was there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats import atomic, checkpoints, descriptions, file_names, run

# How a model's images and sound are prepared.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# Left beside a new result, any of these would be read as part of it.
_RESULT_FILES = (
    run.RECORD_FILE,
    run.METRICS_FILE,
    run.REFERENCE_FILE,
    file_names.ADAPTER_CONFIG,
    "adapter_model.*",
    file_names.DIFFUSERS_WEIGHTS,
    "additional_chat_templates",
    "config.json",
    file_names.PIPELINE_INDEX,
    file_names.GGUF_MODEL,
    file_names.GGUF_ADAPTER,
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
    "chat_template.json",
    *PROCESSOR_FILES,
    file_names.SENTENCE_MODULES,
    file_names.SENTENCE_TEXT,
    file_names.SENTENCE_MODEL,
    "?_Pooling",
    "?_Dense",
    "?_Normalize",
)
_PIPELINE_PARTS: tuple[str, ...] = (
    "unet",
    "transformer",
    "vae",
    "scheduler",
    "safety_checker",
    "feature_extractor",
)
_PIPELINE_PARTS += ("text_encoder", "text_encoder_?", "tokenizer", "tokenizer_?", "image_encoder")


def result_files(folder: Path) -> list[Path]:
    patterns = (*_RESULT_FILES, *[run.BASE_FOLDER] * run.owns_its_base(folder))
    patterns += _PIPELINE_PARTS * (folder / file_names.PIPELINE_INDEX).exists()
    return [path for pattern in patterns for path in folder.glob(pattern)]


def replaced_files(folder: Path) -> list[Path]:
    """The result, and what describes it."""
    return [*result_files(folder), *descriptions.stored_in(folder)]


def is_under_way(folder: Path) -> bool:
    """Whether `train` has begun to write here, and has not finished."""
    saved = folder / run.CHECKPOINTS_FOLDER
    ours = saved.is_dir() and all(path.name.startswith(("step-", ".")) for path in saved.iterdir())
    return ours and result_files(folder) == [folder / run.METRICS_FILE]


def holds_result(folder: Path) -> bool:
    return bool(result_files(folder)) and not is_under_way(folder)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write files, which join `folder` once all of them are whole."""
    with atomic.claimed(folder), atomic.replacing_files(folder) as stage:
        yield stage


@contextmanager
def output_folder(folder: Path, inputs: Iterable[str | Path]) -> Iterator[None]:
    """Claims a command's --out."""
    if folder.exists() and not folder.is_dir():
        raise NibbletuneError(f"{folder} is a file. --out takes a folder.")
    own, saved = folder.resolve(), folder.resolve() / run.CHECKPOINTS_FOLDER
    read = [Path(source).resolve() for source in inputs]
    results = [path.resolve() for path in result_files(folder)]
    if any(path == own or path.parent == saved or path in results for path in read):
        raise NibbletuneError(f"{folder} is an input of this command. Choose another --out.")
    with atomic.claimed(folder):
        yield


def require_no_result(folder: Path) -> None:
    if holds_result(folder):
        old = result_files(folder)
        raise NibbletuneError(
            f"{folder} already holds a result ({some_of((path.name for path in old), shown=3)}). "
            "Choose another --out, or pass --overwrite."
        )


def require_no_checkpoint(folder: Path) -> None:
    if checkpoints.stored_in(folder):
        raise NibbletuneError(
            f"{folder} holds an unfinished run. Continue it with `train --resume`, "
            "choose another --out, or pass --overwrite."
        )


@contextmanager
def new_result(folder: Path, *, overwrite: bool, inputs: Iterable[str | Path]) -> Iterator[Path]:
    """`staged`, for a whole model. Files that belong to no result are left alone."""
    with output_folder(folder, inputs):
        if not overwrite:
            require_no_result(folder)
            require_no_checkpoint(folder)
        with atomic.replacing_files(folder, replaced := replaced_files(folder)) as stage:
            yield stage
            for taken in (folder / path.name for path in stage.iterdir() if path.is_dir()):
                if taken.exists() and taken not in replaced:
                    raise NibbletuneError(f"{taken} is in the way. Choose another --out.")
        checkpoints.remove_attempts(folder)
