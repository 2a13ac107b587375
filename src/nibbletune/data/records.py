"""Rows as records: conversations, exchanges, texts, and the plain fields of other tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nibbletune.data import columns as names
from nibbletune.data.columns import Columns, NoSuchColumns, Shape
from nibbletune.data.fields import fields_of, items_of, list_of, text_of
from nibbletune.data.image_turns import with_images
from nibbletune.data.media import Media, media_of, seems_an_image
from nibbletune.data.messages import Message, Tool, Turns, is_answer, is_list_of_messages
from nibbletune.data.notes import Notes
from nibbletune.data.ratings import Ratings
from nibbletune.data.readers import Reading
from nibbletune.data.sources import Stream, name_of, read_rows
from nibbletune.errors import NibbletuneError, some_of

_MOST_COLUMNS_NOTED = 100
_WITHOUT_IMAGES = "To use the text alone, pass --media-column none."


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # the last is an answer or, for predicting, awaits one
    tools: list[Tool] = field(default_factory=list)


@dataclass(frozen=True)
class Exchange:
    prompt: str
    completion: str
    continues: bool = field(default=False, compare=False)  # the same text; it is not an answer


@dataclass(frozen=True)
class Text:
    text: str
    start: int = 0  # of what is trained on


@dataclass(frozen=True)
class Captioned:
    """Images with a text that answers no question in the row."""

    images: list[Media]
    text: str


@dataclass(frozen=True)
class Fields:
    values: dict[str, Any]  # by column, in the order of the task's shape
    answered: bool = True  # or else the shape lacks the answer's column

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(list(self.values.items())[: -1 if self.answered else None])


@dataclass(frozen=True)
class Skipped:
    reason: str


@dataclass(frozen=True)
class Bundle:
    """Records that make one example, such as two answers to compare."""

    records: tuple["Record", ...]
    extras: dict[str, Any] = field(default_factory=dict)


Record = Conversation | Exchange | Text | Captioned | Stream | Fields | Bundle | Skipped


class Records:
    """Iterates over each record with its place, and notes which columns they were made of."""

    def __init__(
        self,
        data: Any,
        columns: Columns,
        *,
        held_out: bool = False,
        encoding: str | None = None,
        legacy: bool = False,
    ) -> None:
        # Where the rows' paths start. Those of a request to the server name no files.
        self._folder: Path | None = Path() if getattr(data, "may_name_files", True) else None
        reading = Reading(columns, encoding, legacy, partial(setattr, self, "_folder"))
        self._rows = read_rows(data, reading, held_out=held_out)
        self.name, self._columns, self._legacy = name_of(data), columns, legacy
        self.used: dict[str, None] = {}
        self.row: Any = None  # the one that the latest record was made of
        self.notes, self.ratings = Notes(), Ratings()
        self._seen: dict[str, None] = {}
        self._no_image: dict[str, str] = {}  # by column, the first cell that was none
        self._row_notes: dict[str, None] = {}
        self._turns = Turns(
            self._row_notes.setdefault,
            legacy,
            self._media if columns.media_kind and not columns.text_only else None,
        )

    @property
    def unused(self) -> list[str]:
        return [key for key in self._seen if key not in self.used]

    @property
    def _is_taught(self) -> bool:
        return not (self._legacy or self._columns.predicting)

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        for place, value in self._rows:
            if isinstance(value, Stream):
                if self._columns.fields or self._columns.also:
                    raise NoSuchColumns(
                        f"{place}: a text file has no labels or answers, and this task needs them."
                    )
                yield place, value
                continue
            self.row = value
            try:
                row = fields_of(value, "the row")
                shape = self._shape(row)
                if len(self._seen) < _MOST_COLUMNS_NOTED:
                    self._seen.update(dict.fromkeys(row))
                self.used.update(dict.fromkeys(shape))
                if self._columns.text_only:
                    self._images(row)
                record = self._record(row, shape)
            except NoSuchColumns as error:
                raise NoSuchColumns(f"{place}: {error}") from None
            except ValueError as error:  # ours, or Python's about an endless number
                raise NibbletuneError(f"{place}: {error}") from None
            except RecursionError:
                raise NibbletuneError(f"{place}: the JSON is nested too deeply.") from None
            if isinstance(record, Conversation | Exchange) and self._is_taught:
                self.ratings.see(place, row, shape)
            for note in self._row_notes:
                self.notes.add(place, note)
            self._row_notes.clear()
            yield place, record

    def _record(self, row: dict[str, Any], shape: Shape) -> Record:
        if self._columns.fields:
            media = self._columns.media_names
            values = {
                key: self._media(row[key]) if key in media else self._caption(key, row[key])
                for key in shape
            }
            return Fields(values, not self._columns.predicting)
        if not self._columns.media_kind or self._columns.text_only:
            return self._text_record(row, shape)
        images = self._images(row)
        if shape[0] in self._columns.media_names or (images and shape == self._plain_text):
            return self._captioned(row, shape, images)
        record = self._text_record(row, shape)
        if images and isinstance(record, Exchange):
            turns = {"user": record.prompt, "assistant": record.completion}.items()
            record = self._conversation(row, [{"role": r, "content": text} for r, text in turns])
        if isinstance(record, Conversation):
            return Conversation(with_images(record.messages, images), record.tools)
        return record

    @property
    def _plain_text(self) -> Shape:
        return (names.key_of(self._columns.text or "text"),)

    def _media(self, value: Any) -> Media | None:
        assert self._columns.media_kind
        return media_of(value, self._columns.media_kind, self._folder)

    def _images(self, row: dict[str, Any]) -> list[Media]:
        """A column that holds an image in one row is to hold images in all."""
        named = self._columns.media
        if named and self._columns.media_names and names.key_of(named) not in row:
            raise NoSuchColumns(f"'{named}' is missing; found: {some_of(row, 8)}.")
        for key in filter(row.get, self._columns.media_names):
            cell = row[key]
            cells = cell if isinstance(cell, list) else [cell]
            if isinstance(cell, str) and cell.lstrip().startswith(("['", '["', "[]")):
                cells = items_of(cell, key) or []
            if not cells:
                continue
            if not (named or key in self.used or seems_an_image(key, cells[0], self._folder)):
                self._no_image.setdefault(key, str(cells[0])[:60])
                continue
            self.used[key] = None
            try:
                return self._found(key, cells)
            except NibbletuneError as error:
                raise NibbletuneError(f"in '{key}', {error} {_WITHOUT_IMAGES}") from None
        return []

    def _found(self, key: str, cells: list[Any]) -> list[Media]:
        if self._columns.text_only:
            raise NibbletuneError("there is an image, and only 'supervised' training takes any.")
        if key in self._no_image:
            raise NibbletuneError(f"an earlier row has {self._no_image[key]!r}, which is no image.")
        images = list(filter(None, map(self._media, cells)))
        for image in images:
            image.opened().close()
        return images

    def _caption(self, key: str, value: Any) -> Any:
        if key in names.CAPTIONS and isinstance(value, list) and self._columns.media_kind:
            self._row_notes[f"only the first of several in '{key}' is used"] = None
            return next(iter(value), None)
        return value

    def _captioned(self, row: dict[str, Any], shape: Shape, images: list[Media]) -> Record:
        key = shape[-1]
        text = (
            ""
            if key in self._columns.media_names
            else text_of(self._caption(key, row[key]), key).strip()
        )
        if not images:
            return Skipped("no image")
        if not (text or self._columns.predicting):
            return Skipped(f"empty {key}")
        return Captioned(images, text)

    def _text_record(self, row: dict[str, Any], shape: Shape) -> Record:
        if self._columns.messages or (shape in names.CONVERSATIONS and not self._columns.named):
            return self._conversation(row, list_of(row[shape[0]], shape[0]))
        if len(shape) == 2 or self._columns.predicting:
            return self._exchange(row, *shape)
        text = text_of(row[shape[0]], shape[0])
        return Text(text) if text.strip() else Skipped("empty text")

    def _shape(self, row: dict[str, Any]) -> Shape:
        """In a table of mixed kinds, a row has nulls in the columns of the others."""
        shapes = self._columns.shapes_in(row)
        filled = [shape for shape in shapes if any(row[key] is not None for key in shape)]
        if not shapes:
            raise self._columns.complaint(row)
        if shapes[0][-1] in self._columns.guesses and len(found := {s[-1] for s in shapes}) > 1:
            raise NibbletuneError(
                f"the labels could be in {' or '.join(sorted(found))}. Say which with "
                "--label-column."
            )
        return (filled or shapes)[0]

    def _exchange(self, row: dict[str, Any], asked: str, answered: str = "") -> Record:
        """Without `answered`, the record awaits its answer."""
        if not answered and is_list_of_messages(row[asked]):
            return self._conversation(row, list_of(row[asked], asked))
        if answered and is_list_of_messages(row[asked]) and is_list_of_messages(row[answered]):
            before = list_of(row[asked], asked)
            if not before and not self._legacy:
                return Skipped(f"empty {asked}")
            return self._conversation(row, before + list_of(row[answered], answered), len(before))

        prompt, completion = (
            text_of(row[asked], asked),
            text_of(answered and row[answered], answered),
        )
        kind = None if self._columns.named else asked.removesuffix("s")
        if kind in ("instruction", "question"):
            keys = [*names.CONTEXT, *(f"{key}s" for key in names.CONTEXT if kind != asked)]
            parts = [prompt, *(text_of(self._take(row, key), key) for key in keys)]
            prompt = f"\n\n{self._columns.context_heading}".join(filter(str.strip, parts))
        if answered and not completion.strip():
            return Skipped(f"empty {answered}")
        if not prompt.strip() and not (
            self._legacy and asked == "prompt" and row[asked] is not None
        ):
            return Skipped(f"empty {asked}")

        is_alpaca = kind == "instruction"
        history = list_of(self._take(row, names.HISTORY), names.HISTORY) if is_alpaca else []
        if not (is_alpaca or any(self._take(row, key) for key in (*names.SYSTEM, *names.TOOLS))):
            continues = asked.startswith("prompt") and answered.startswith("completion")
            return Exchange(prompt, completion, continues)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise NibbletuneError("'history' must be a list of [prompt, answer] pairs.")
        turns = [
            {"role": role, "content": content}
            for pair in (*history, (prompt, completion))
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
        return self._conversation(row, turns)

    def _conversation(self, row: dict[str, Any], turns: list[Any], untrained: int = 0) -> Record:
        """The first `untrained` turns are a prompt."""
        tools = [t for key in names.TOOLS for t in self._turns.tools(self._take(row, key), key)]
        messages = self._turns.messages(turns, tools)
        for message in messages[:untrained]:
            message["weight"] = 0
        messages = self._turns.conversation(messages)
        predicting = self._columns.predicting
        while messages and (
            messages[-1]["role"] == "assistant" if predicting else not is_answer(messages[-1])
        ):
            messages.pop()
        if not messages:
            return Skipped("empty prompt" if predicting else "no assistant answer")
        asked = [message["content"] for message in messages if message["role"] == "user"]
        if asked and not any(map(str.strip, asked)) and not self._legacy:
            return Skipped("empty prompt")
        for key in names.SYSTEM:
            system = {"role": "system", "content": text_of(self._take(row, key), key)}
            if system["content"].strip() and messages[0] != system:
                if messages[0]["role"] == "system":
                    raise NibbletuneError(f"the '{key}' column and the system message differ.")
                messages.insert(0, system)
        return Conversation(messages, tools)

    def _take(self, row: dict[str, Any], key: str) -> Any:
        if key in row:
            self.used[key] = None
        return row.get(key)
