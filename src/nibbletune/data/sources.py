"""What a --data argument names: a file, a folder, a Hub data set, or a `datasets` object."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from nibbletune.data.columns import Columns, NoSuchColumns, key_of
from nibbletune.data.media import FILE_NAME, is_named_as
from nibbletune.data.readers import (
    RECORD_LIMIT,
    Reading,
    Rows,
    arrow,
    conll,
    data_file,
    delimited,
    holds_nul,
    hub,
    json_values,
    media_folder,
    too_large,
)
from nibbletune.errors import NibbletuneError, log, muted, some_of
from nibbletune.formats import file_names, output

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_DELIMITED, ".xlsx", ".parquet", ".conll", ".txt")
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|notice)(\W.*|_.*)?(?<=\.txt)|dataset_infos?\.json", re.I
)
_HELD_OUT_STEMS = ("test", "valid", "eval", "dev.", "val.")
_RESULT_MARKS = (file_names.ADAPTER_CONFIG, "tokenizer_config.json")
_CHARACTERS_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Stream:
    """A whole text file, to be cut into windows."""

    path: Path
    encoding: str | None = None

    def pieces(self) -> Iterator[str]:
        with data_file(self.path, self.encoding) as file:
            while piece := file.read(_CHARACTERS_AT_ONCE):
                if "\0" in piece:
                    raise holds_nul(self.path, self.encoding)
                yield piece


def name_of(data: Any) -> str:
    return str(data) if isinstance(data, str | PathLike) else f"the {type(data).__name__}"


def read_rows(data: Any, reading: Reading, *, held_out: bool = False) -> Rows:
    """`held_out` chooses among a data set's splits."""
    if not isinstance(data, str | PathLike):
        return _object_rows(data, name_of(data), reading.columns, held_out=held_out)
    path = Path(data)
    if path.is_dir():
        return _folder_rows(path, reading, held_out=held_out)
    if path.exists():
        return _file_rows(path, reading)
    book, _, sheet = str(path).rpartition(":")
    if book.lower().endswith(".xlsx") and Path(book).is_file():
        return _file_rows(Path(book), reading, sheet)
    if not (on_hub := _hub_name(path)):
        raise NibbletuneError(f"There is no data file at {path}.")
    return hub.rows(on_hub, reading, held_out=held_out)


def needs_datasets(data: Any) -> bool:
    """Whether that library reads it, which is slow to import."""
    if not isinstance(data, str | PathLike):
        return True
    return _is_saved_dataset(path) if (path := Path(data)).exists() else bool(_hub_name(path))


def _hub_name(path: Path) -> re.Match[str] | None:
    name = hub.NAME.fullmatch(path.as_posix())
    return name if name and Path(name["repo"]).suffix.lower() not in _SUFFIXES else None


def _object_rows(dataset: Any, name: str, columns: Columns, *, held_out: bool) -> Rows:
    if isinstance(dataset, Mapping):
        dataset = dataset[hub.choose_split(name, dataset, held_out=held_out)]
    return arrow.dataset_rows(dataset, name, columns)


def _file_rows(path: Path, reading: Reading, sheet: str | None = None) -> Rows:
    suffix, kind = path.suffix.lower(), reading.columns.media_kind
    reading.on_folder(path.parent)
    if kind and is_named_as(path.name, kind):
        return iter([(str(path), {FILE_NAME: path.name})])
    if suffix not in _SUFFIXES or not path.is_file():
        raise NibbletuneError(
            f"Cannot read {path}: a data file ends in {', '.join(_SUFFIXES)}. Save it as one."
        )
    if suffix in _JSON:
        return json_values.rows(path, reading.encoding)
    if suffix in _DELIMITED:
        return delimited.rows(path, reading)
    if suffix == ".parquet":
        return arrow.parquet_rows(path, reading.columns)
    if suffix == ".conll":
        return conll.rows(path, reading.encoding)
    if suffix == ".txt" and reading.columns.predicting:
        return _lines(path, reading.encoding)
    if suffix == ".txt":
        return iter([(str(path), Stream(path, reading.encoding))])
    from nibbletune.data.readers import workbook

    return workbook.rows(path, reading.columns, sheet)


def _lines(path: Path, encoding: str | None) -> Rows:
    with data_file(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 2), ""), start=1):
            if "\0" in line:
                raise holds_nul(path, encoding)
            if len(line) > RECORD_LIMIT + 1:
                raise too_large(f"{path}, line {number}")
            if line.strip():
                yield f"{path}, line {number}", {"text": line.removesuffix("\n")}


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or any(folder.glob("data-*-of-*.arrow"))


def _folder_rows(folder: Path, reading: Reading, *, held_out: bool) -> Rows:
    if _is_saved_dataset(folder):
        import datasets

        try:
            saved = datasets.load_from_disk(str(folder))
        except Exception as error:  # a damaged file can raise any kind
            raise NibbletuneError(
                f"{folder} is damaged ({error}). Copy or save it again."
            ) from None
        yield from _object_rows(saved, str(folder), reading.columns, held_out=held_out)
        return
    files, media, others = list[Path](), list[Path](), list[str]()
    wants_words = bool(reading.columns.shapes_in({"tokens", "tags"}))
    suffixes = [suffix for suffix in _SUFFIXES if suffix != ".conll" or wants_words]
    kind = reading.columns.media_kind if reading.columns.media_names else None
    if kind and any(is_named_as(path.name, kind) for path in _walk(folder, set())):
        folder = media_folder.split_of(folder, held_out=held_out)
    for path in _walk(folder, set()):
        if path.suffix.lower() in suffixes and not _PAPERWORK.fullmatch(path.name):
            files.append(path)
        elif kind and is_named_as(path.name, kind):
            media.append(path)
        else:
            others.append(path.name)
    if not (files or media):
        wanted = f"no {kind}s, and " if kind and reading.columns.fields else ""
        raise NoSuchColumns(f"{folder} holds {wanted}no file that ends in {', '.join(suffixes)}.")
    captions = media_folder.captions_among(files, media)
    if media:  # its own table says what the folder holds, and other files are about something else
        tables = [path for path in files if path.stem.lower() == "metadata"]
        is_text = not (captions or reading.columns.fields)  # and the images are stray
        tables = tables or [path for path in files if is_text or path.suffix.lower() != ".txt"]
        if reading.columns.fields and not any(p.stem.lower() == "metadata" for p in tables):
            tables = [path for path in tables if not _is_about_something_else(path, reading)]
        others += [path.name for path in sorted({*files} - {*(tables or captions)})]
        files = tables
    if others:
        log.warning(f"{folder}: not reading {some_of(others)}.")
    if not files:
        reading.on_folder(folder)
        yield from media_folder.rows(folder, media, captions, reading)
    tests = [path.name for path in files if path.name.lower().startswith(_HELD_OUT_STEMS)]
    if tests and not held_out:
        log.warning(f"Every data file in {folder} is trained on, {some_of(tests)} too.")
    for path in files:
        yield from _file_rows(path, reading)


def _is_about_something_else(table: Path, reading: Reading) -> bool:
    """Such as a labels.json beside the folders of classes."""
    try:
        with muted():
            _, row = next(_file_rows(table, reading), ("", None))
    except NibbletuneError as error:
        return isinstance(error, NoSuchColumns)
    return not (isinstance(row, dict) and {*map(key_of, row)} & {*reading.columns.media_names})


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Each file once, however it is linked, and each run or model as its folder."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")) or path.resolve() in seen:  # ~$ is Excel's
            continue
        seen.add(path.resolve())
        is_result = output.is_under_way(path) or any((path / m).exists() for m in _RESULT_MARKS)
        yield from _walk(path, seen) if path.is_dir() and not is_result else [path]
