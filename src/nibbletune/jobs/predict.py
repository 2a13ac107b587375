"""The predict job: rows in, and the same rows out with the model's prediction."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.columns import Columns, key_of
from nibbletune.data.data_sets import DataSets
from nibbletune.data.notes import Notes
from nibbletune.data.readers import Row
from nibbletune.data.readers.json_values import with_real_numbers
from nibbletune.data.records import Skipped
from nibbletune.data.row_encoder import RowEncoder, Skip
from nibbletune.data.special_tokens import SpeltTokens
from nibbletune.data.writers import Writer
from nibbletune.decoding.style import JsonSchema, Style
from nibbletune.errors import NibbletuneError, log, muted
from nibbletune.formats import atomic
from nibbletune.jobs.answering import Answering, Question
from nibbletune.jobs.draw import Album, require_only_drawing_options
from nibbletune.jobs.frozen_model import Loader
from nibbletune.models.sources import StrPath, resolve
from nibbletune.progress import progress_bar, say
from nibbletune.settings import given_data_sets
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.table import choose_task, require_trained
from nibbletune.tasks.writing import WritingTask

_ROWS_AT_ONCE = 1024  # they are sorted by length, so that little of a batch is padding
_BYTES_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class PredictResult:
    out: str
    rows: int
    tokens: int  # that were written or, if the task writes none, read
    seconds: float
    tokens_per_second: float
    task: str
    skipped: int  # rows whose prediction is empty


def predict(
    model: StrPath,
    data: Any,
    out: StrPath,
    *,
    task: str | None = None,
    quant: Any = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] | None = None,
    json_schema: JsonSchema = None,
    matmul: str = "auto",
    steps: int | None = None,
    guidance: float | None = None,
    template: str | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    image_size: int | None = None,
    language: str | None = None,
    prompt: str | None = None,
    overwrite: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    **columns: str | None,
) -> PredictResult:
    """Writes `data` to `out` with a `prediction` column. The arguments are the command's flags."""
    data, out = given_data_sets(data), Path(out)
    writer, source = Writer(out), resolve(model)
    _require_free(out, data, overwrite=overwrite)
    style = Style.of(
        max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        json_schema=json_schema,
        matmul=matmul,
        steps=steps,
        guidance=guidance,
    )
    named = replace(Columns.from_options(columns), predicting=True)
    kind = choose_task(source, task, DataSets(data, named, encoding, held_out=True))
    chosen = require_trained(kind, source)
    if chosen.draws:
        require_only_drawing_options(chosen, style)
    else:
        style.require_no_drawing()
    is_plain = chosen.draws or style == Style(max_new_tokens, matmul=style.matmul)
    if not (is_plain or isinstance(chosen, WritingTask)):
        raise NibbletuneError(
            f"{model} is {chosen.noun}, and writes no text. Leave out the options for sampling, "
            "--stop and --json-schema."
        )
    load = Loader.of(chosen, device, dtype)
    media = {"image_size": image_size, "language": language, "prompt": prompt}
    reader = Reader.of(
        source, named, max_length, chosen, template, encoding=encoding, as_taught=True, media=media
    )
    encoder = chosen.question_encoder(reader.tokenizer, reader.max_length, reader.asking)
    rows, skipped = _check(reader, encoder, data, writer)
    album = Album(out, overwrite=overwrite) if chosen.draws else None

    def questions() -> Iterator[Question]:
        return _questions(reader, encoder, data, Notes(), Notes(), quietly=True)

    with atomic.new_file(out) as file, torch.no_grad():
        encoded = (each for q in questions() if q.drafts for (each,) in encoder.encode([q.drafts]))
        chosen.before_loading((each.example() for each in encoded), load.device, load.dtype)
        loaded = load(source, quant)
        with (
            chosen.predictor(loaded, reader.tokenizer, style) as predictor,
            progress_bar("predict", rows) as bar,
        ):
            answering = Answering(encoder, predictor, chosen.typical_prediction, bar, album)
            writer.write(
                file, (row for each in _batches(questions()) for row in answering.rows(each))
            )
    seconds, tokens = time.perf_counter() - answering.start, answering.tokens
    if answering.truncated:
        log.warning(
            f"Only the first {reader.max_length:,} tokens of {answering.truncated:,} rows were "
            "read (see --max-length)."
        )
    if answering.cut:
        log.warning(f"{answering.cut:,} answers stopped at the limit (see --max-new-tokens).")
    return PredictResult(str(out), rows, tokens, seconds, tokens / seconds, chosen.name, skipped)


def _require_free(out: Path, data: list[Any], *, overwrite: bool) -> None:
    if out.is_dir():
        raise NibbletuneError(f"{out} is a folder. --out takes a file.")
    for each in (each for each in data if isinstance(each, Path)):
        read = each if each.exists() else Path(str(each).rpartition(":")[0] or each)  # or a sheet
        if read.exists() and read.resolve() in (out.resolve(), *out.resolve().parents):
            raise NibbletuneError(f"{out} would be an input of this command. Choose another --out.")
    if out.exists() and not overwrite:
        raise NibbletuneError(f"{out} exists. Choose another --out, or pass --overwrite.")


def _check(reader: Reader, encoder: RowEncoder, data: list[Any], writer: Writer) -> tuple[int, int]:
    """Reads all the data, so that a bad row is found before the model is loaded and not hours in.

    Returns the number of rows, and how many of them get no prediction.
    """
    rows, skipped, notes, added = 0, Notes(), Notes(), reader.task.typical_prediction
    for batch in _batches(_questions(reader, encoder, data, skipped, notes)):
        writer.see([question.row for question in batch])
        rows += len(batch)
    name = DataSets(data, reader.columns).name
    if taken := [column for column in writer.columns if key_of(column) in added]:
        raise NibbletuneError(f"{name} already has a column '{taken[0]}'. Rename or remove it.")
    writer.see([added])
    lines = [*skipped.lines(name, "{count:,} get no prediction ({note})"), *notes.lines(name)]
    summary = "\n  ".join([f"{name}: {rows:,} rows, for the task {reader.task.name}", *lines])
    if rows == skipped.total():
        raise NibbletuneError(f"There is nothing to predict. {summary}")
    say(summary)
    if reader.asking.system:
        log.warning("Rows without a system prompt get the one that the model was trained with.")
    return rows, skipped.total()


def _questions(
    reader: Reader,
    encoder: RowEncoder,
    data: list[Any],
    skipped: Notes,
    notes: Notes,
    *,
    quietly: bool = False,
) -> Iterator[Question]:
    spelt = SpeltTokens(reader.tokenizer)
    for records in map(reader.records, data):
        for place, record in _muted(iter(records)) if quietly else records:
            written, drafts = records.row, []
            try:
                if isinstance(record, Skipped):
                    raise Skip(record.reason)
                drafts = encoder.draft(record)
            except Skip as reason:
                skipped.add(place, str(reason))
            except NibbletuneError as error:
                raise NibbletuneError(f"{place}: {error}") from None
            if note := spelt.note_about(record) or encoder.note_about(record):
                notes.add(place, note)
            row = written.written if isinstance(written, Row) else with_real_numbers(written)
            yield Question(row, drafts)


def _muted(items: Iterator[Any]) -> Iterator[Any]:
    """A second reading would repeat the first one's notes."""
    while True:
        with muted():
            item = next(items, None)
        if item is None:
            return
        yield item


def _batches(questions: Iterator[Question]) -> Iterator[list[Question]]:
    batch, size = list[Question](), 0
    for question in questions:
        batch.append(question)
        size += _bytes_in(question.row)
        if len(batch) == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _bytes_in(value: Any) -> int:
    """Of the images and sounds that a row holds itself."""
    if isinstance(value, dict | list):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 32 * isinstance(value, float)
