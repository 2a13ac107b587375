"""A folder of images or sounds with no table: subfolders are classes, and .txt files captions."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nibbletune.data.media import FILE_NAME
from nibbletune.data.readers import RECORD_LIMIT, Reading, Rows, data_file, too_large
from nibbletune.errors import log

_TRAINING = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test", "testing")


def split_of(folder: Path, *, held_out: bool) -> Path:
    """The subfolder to read, if the folder has train/, seg_test/ and the like."""
    inner = _folders_in(folder)
    if any(path.stem.lower() == "metadata" for path in folder.iterdir()):
        return folder
    if len(inner) == 1 and _folders_in(inner[0]):  # as unzipping leaves it
        return found if (found := split_of(inner[0], held_out=held_out)) != inner[0] else folder
    splits = {word: path for path in inner for word in re.split(r"[\W_]", path.name.lower())}
    splits = {word: splits[word] for word in (*_TRAINING, *_HELD_OUT) if word in splits}
    wanted = next((splits[word] for word in splits if (word in _HELD_OUT) == held_out), None)
    # Beside car/ and boat/, train/ is a class.
    is_split = wanted and (
        {*inner} == {*splits.values()} or _folders_in(wanted) or any(wanted.glob("metadata.*"))
    )
    if not (wanted and is_split):
        return folder
    if len(inner) > 1:
        log.warning(f"Of the splits in {folder}, only {wanted.name}/ is read.")
    return wanted


def _folders_in(folder: Path) -> list[Path]:
    inner = sorted(path for path in folder.iterdir() if path.is_dir())
    return [path for path in inner if not path.name.startswith((".", "__MACOSX"))]


def captions_among(texts: Sequence[Path], files: Sequence[Path]) -> list[Path]:
    """That of a.jpg is named a.txt or a.jpg.txt."""
    stems = {*files, *(path.with_suffix("") for path in files)}
    return [p for p in texts if p.suffix.lower() == ".txt" and p.with_suffix("") in stems]


def rows(folder: Path, files: Sequence[Path], captions: Sequence[Path], reading: Reading) -> Rows:
    caption_of = {path.with_suffix(""): path for path in captions}
    has_classes = any(path.parent != folder for path in files)
    shared = Path(os.path.commonpath([path.parent for path in files]))
    # The classes begin below the folders that only wrap them.
    depth = len(shared.parts) - len(folder.parts) - all(path.parent == shared for path in files)
    for path in files:
        inside = path.relative_to(folder)
        row: dict[str, str | None] = {FILE_NAME: inside.as_posix()}
        if captions:
            caption = caption_of.get(path) or caption_of.get(path.with_suffix(""))
            row["text"] = _text(caption, reading.encoding) if caption else None
        if has_classes:
            row["label"] = inside.parts[depth] if inside.parts[depth + 1 :] else None
        yield f"{folder}, file {inside.as_posix()}", row


def _text(path: Path, encoding: str | None) -> str:
    with data_file(path, encoding) as file:
        if len(text := file.read(RECORD_LIMIT + 1)) > RECORD_LIMIT:
            raise too_large(str(path))
    return text.strip()
