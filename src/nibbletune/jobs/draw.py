"""`generate`, for a model that draws."""

import time
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.columns import Columns
from nibbletune.data.records import Fields
from nibbletune.data.row_encoder import Skip
from nibbletune.decoding.style import Style
from nibbletune.errors import NibbletuneError
from nibbletune.formats import atomic
from nibbletune.jobs.frozen_model import Loader
from nibbletune.models.sources import Source
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Task

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def draw(
    source: Source,
    load: Loader,
    prompt: str,
    out: Path | None,
    style: Style,
    *,
    image_size: int | None,
    quant: Any,
    overwrite: bool,
) -> tuple[int, float]:
    """Returns the picture's size in tokens, and the seconds that it took."""
    task = load.task
    require_only_drawing_options(task, style)
    if not out or out.suffix.lower() not in _FORMATS:
        raise NibbletuneError(f"Name the picture with --out. It ends in {', '.join(_FORMATS)}.")
    if out.is_dir() or (out.exists() and not overwrite):
        raise NibbletuneError(f"{out} exists. Choose another --out, or pass --overwrite.")
    columns, media = Columns(predicting=True), {"image_size": image_size}
    reader = Reader.of(source, columns, None, task, None, as_taught=True, media=media)
    encoder = task.question_encoder(reader.tokenizer, reader.max_length, reader.asking)
    try:
        ((encoded,),) = encoder.encode([encoder.draft(Fields({"prompt": prompt}, False))])
    except Skip:
        raise NibbletuneError("The prompt is empty.") from None
    with atomic.new_file(out) as file, torch.no_grad():
        task.before_loading([example := encoded.example()], load.device, load.dtype)
        with task.predictor(load(source, quant), reader.tokenizer, style) as predictor:
            start = time.perf_counter()
            (found,) = predictor([[example]])
        found.values["prediction"].save(file, _FORMATS[out.suffix.lower()])
    return found.tokens, time.perf_counter() - start


def require_only_drawing_options(task: Task, style: Style) -> None:
    plain = Style.of(style.max_new_tokens, seed=style.sampling.seed, matmul=style.matmul)
    if (style.sampling, style.stop, style.schema) != (plain.sampling, (), None):
        raise NibbletuneError(
            f"The model is {task.noun}, and writes no text. Of the options for sampling, it takes "
            "--seed, --steps and --guidance."
        )


class Album:
    """The folder beside `predict`'s file, into which its pictures go."""

    def __init__(self, out: Path, *, overwrite: bool) -> None:
        self._folder, self._count = out.with_name(f"{out.stem}-images"), 0
        if self._folder.exists() and not (overwrite and self._folder.is_dir()):
            raise NibbletuneError(
                f"{self._folder} exists. Choose another --out, or pass --overwrite."
            )

    def kept(self, picture: Any) -> str:
        """Its path from that file."""
        self._count += 1
        with atomic.new_file(path := self._folder / f"{self._count:05}.png") as file:
            picture.save(file, "PNG")
        return f"{self._folder.name}/{path.name}"
