"""A folder of images or sounds with no table: subfolders are classes, and .txt files captions."""

from collections.abc import Sequence
from pathlib import Path

from nibbletune.data.media import FILE_NAME
from nibbletune.data.readers import RECORD_LIMIT, Reading, Rows, data_file, too_large
from nibbletune.errors import log

_TRAINING, _HELD_OUT = ("train", "training"), ("validation", "valid", "val", "dev", "eval", "test")


def split_of(folder: Path, *, held_out: bool) -> Path:
    """The subfolder to read, if the folder has train/ and the like. They are no classes."""
    inner = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    names = [name for name in inner if not name.startswith((".", "__macosx"))]
    wanted = [name for name in (_HELD_OUT if held_out else _TRAINING) if name in inner]
    has_own_table = any(path.stem.lower() == "metadata" for path in folder.iterdir())
    if not wanted or has_own_table or not {*names} <= {*_TRAINING, *_HELD_OUT}:
        return folder
    if len(names) > 1:
        log.warning(f"Of the splits in {folder}, only {inner[wanted[0]].name}/ is read.")
    return inner[wanted[0]]


def captions_among(texts: Sequence[Path], files: Sequence[Path]) -> list[Path]:
    """That of a.jpg is named a.txt or a.jpg.txt."""
    stems = {*files, *(path.with_suffix("") for path in files)}
    return [p for p in texts if p.suffix.lower() == ".txt" and p.with_suffix("") in stems]


def rows(folder: Path, files: Sequence[Path], captions: Sequence[Path], reading: Reading) -> Rows:
    caption_of = {path.with_suffix(""): path for path in captions}
    has_classes = any(path.parent != folder for path in files)
    for path in files:
        inside = path.relative_to(folder)
        row: dict[str, str | None] = {FILE_NAME: inside.as_posix()}
        if captions:
            caption = caption_of.get(path) or caption_of.get(path.with_suffix(""))
            row["text"] = _text(caption, reading.encoding) if caption else None
        if has_classes:
            row["label"] = inside.parts[0] if inside.parts[1:] else None
        yield f"{folder}, file {inside.as_posix()}", row


def _text(path: Path, encoding: str | None) -> str:
    with data_file(path, encoding) as file:
        if len(text := file.read(RECORD_LIMIT + 1)) > RECORD_LIMIT:
            raise too_large(str(path))
    return text.strip()
