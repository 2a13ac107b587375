"""The preview job: examples as the model sees them."""

from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example
from nibbletune.errors import log
from nibbletune.jobs.data_checks import DataChecks
from nibbletune.models.sources import StrPath, resolve
from nibbletune.objectives.table import Choosing, defaults_for
from nibbletune.progress import say
from nibbletune.settings import ObjectiveSettings, given_data_sets
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.table import choose_task

_ROWS_CHECKED = 10_000  # of each data set, which takes a few seconds


@dataclass(frozen=True)
class Shown:
    text: str
    supervised: str  # the trained parts, joined; or another answer, such as a label
    trained: list[tuple[int, int]]  # where those parts are in the text
    tokens: int
    caption: str = ""  # such as "chosen", where a row has more than an answer


def preview(
    model: StrPath,
    data: Any,
    *,
    rows: int = 3,
    task: str | None = None,
    objective: str | None = None,
    chosen_column: str | None = None,
    rejected_column: str | None = None,
    template: str | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    image_size: int | None = None,
    language: str | None = None,
    prompt: str | None = None,
    **columns: str | None,
) -> list[Shown]:
    """The first `rows` examples of each data set. Loads no weights."""
    source, data = resolve(model), given_data_sets(data)
    settings = ObjectiveSettings(
        objective=objective, chosen_column=chosen_column, rejected_column=rejected_column
    )
    flags = {**Columns.checked(columns), **dict(settings), "task": task, "encoding": encoding}
    choosing = Choosing(source, flags, data)
    defaults_for(kind := choosing.kind_for(settings), settings)
    named, layout = choosing.columns_for(kind), choosing.make(kind, settings)
    sets = DataSets(data, named, encoding)
    chosen = choose_task(source, kind.task or task, sets).for_training(source, sets)
    if kind.task and not objective:
        say(f"The objective is {kind.name}; --objective chooses another.")
    elif not (task or kind.task):
        say(f"The task is {chosen.name}; --task chooses another.")
    media = {"image_size": image_size, "language": language, "prompt": prompt}
    reader = Reader.of(source, named, max_length, chosen, template, encoding=encoding, media=media)
    reader = replace(reader, layout=layout)
    read = reader.read(data, may_add_tokens=True, most_rows=max(rows, _ROWS_CHECKED))
    for fault in DataChecks(read, chosen, layout).of_training_data():
        log.warning(fault)
    shown, first = [], 0
    for tally in read.tallies:
        indices = islice(range(first, first + tally.examples), rows)
        for example in map(read.examples.__getitem__, indices):
            if captions := layout.captions(example):
                parts = zip(example.parts(), captions, strict=True)
                shown += [replace(_show(part, reader), caption=text) for part, text in parts]
            else:
                shown.append(_show(example, reader))
        first += tally.examples
    return shown


def _show(example: Example, reader: Reader) -> Shown:
    def decode(end: int) -> str:
        text = reader.tokenizer.decode(example.tokens[:end], clean_up_tokenization_spaces=False)
        return reader.task.shortened(text, reader.tokenizer)

    text, trained, done = decode(len(example)) if example.supervised.any() else "", [], 0
    for is_trained, run in groupby(example.supervised.tolist()):
        start, done = done, done + len(list(run))
        if is_trained:  # from prefixes, since a part that is decoded alone can lose its space
            trained.append((len(decode(start).rstrip("\ufffd")), len(decode(done))))
    supervised = "".join(text[start:end] for start, end in trained)
    if not trained:  # the answer is no part of the text
        text = str(reader.task.shown_input(example, reader.tokenizer))
        supervised = reader.task.shown_answer(example, reader.tokenizer)
    return Shown(text, supervised, trained, len(example))
