"""Which kind of record a row holds, from the names of its columns."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from nibbletune.data import media as media_files
from nibbletune.errors import NibbletuneError, some_of

Shape = tuple[str, ...]

CONVERSATIONS: tuple[Shape, ...] = (("messages",), ("conversations",), ("conversation",))
# A row that has the columns of several shapes takes the first.
_SHAPES: tuple[Shape, ...] = (
    ("messages",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "response"),
    ("question", "response"),
    ("conversations",),
    ("text",),
    ("input", "output"),
    ("conversation",),
)
SYSTEM, CONTEXT, TOOLS = ("system", "system_prompt"), ("input", "context"), ("tools", "functions")
HISTORY = "history"
RATINGS = ("label", "labels", "kto_tag", "desirable", "is_desirable", "is_good", "thumbs_up")
CAPTIONS = ("text", "caption", "captions", "description")
_KINDS = ("prompt", "completion", "text", "label", "messages", "pair", "media")


def key_of(name: object) -> str:
    return str(name).strip().lower()


def _with_plurals(shapes: Iterable[Shape]) -> tuple[Shape, ...]:
    """After all the others, so that a plural never takes a singular's place."""
    shapes = tuple(shapes)
    spellings = (
        product(*((key, key.removesuffix("s") + "s") for key in shape)) for shape in shapes
    )
    return tuple(dict.fromkeys([*shapes, *(shape for each in spellings for shape in each)]))


_USUAL_SHAPES = _with_plurals(_SHAPES)


class NoSuchColumns(NibbletuneError):
    """The data may be sound, and meant for another task."""


@dataclass(frozen=True)
class Columns:
    """Names for columns that are called something unusual, and what a task looks for."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    label: str | None = None
    messages: str | None = None
    pair: str | None = None
    media: str | None = None
    media_kind: media_files.Kind | None = None  # what the task reads beside text
    text_only: bool = False  # the objective takes no images, so a row that has one is refused
    context_heading: str = ""  # between an instruction and its input
    # A task that sets these gets each row's cells as they are. The first shape that fits is taken.
    fields: tuple[Shape, ...] = ()
    guesses: Collection[str] = ()  # last columns of `fields`, of which a row may have only one
    also: tuple[str, ...] = ()  # columns to read beside a shape's
    hint: str = ""  # what to do if no shape fits
    predicting: bool = False  # rows need no answer, and every column is read

    @classmethod
    def named_in(cls, settings: Mapping[str, Any]) -> "Columns":
        """By a run's settings. An older run lacks some."""
        names: dict[str, Any] = {kind: settings.get(f"{kind}_column") for kind in _KINDS}
        return cls(**names)

    @classmethod
    def from_options(cls, options: Mapping[str, str | None]) -> "Columns":
        """From a function's keyword arguments, such as `text_column`."""
        return cls.named_in(cls.checked(options))

    @staticmethod
    def checked(options: Mapping[str, str | None]) -> Mapping[str, str | None]:
        if unknown := options.keys() - {f"{kind}_column" for kind in _KINDS}:
            raise TypeError(f"Unexpected keyword argument: {some_of(sorted(unknown))}")
        return options

    def with_fields(
        self,
        inputs: Iterable[Shape],
        answers: Iterable[str],
        hint: str,
        guesses: Collection[str] = (),
    ) -> "Columns":
        """For rows that have one of `inputs`, and an answer under one of the other names."""
        if self.predicting:
            fields = tuple(tuple(map(key_of, shape)) for shape in inputs)
            return replace(self, fields=fields, hint=hint)
        shapes = product((*answers, *guesses), inputs)
        fields = tuple(tuple(map(key_of, (*shape, answer))) for answer, shape in shapes)
        return replace(self, fields=fields, guesses=guesses, hint=hint)

    def __post_init__(self) -> None:
        kinds = (
            self.text or self.label or self.pair,
            self.prompt or self.completion,
            self.messages,
        )
        if sum(map(bool, kinds)) > 1:
            raise NibbletuneError(
                "Name either text and label, or prompt and completion columns, or one of messages."
            )

    @property
    def named(self) -> bool:
        """Whether any column of text is."""
        return bool(self.names().keys() - {"media"})

    @cached_property
    def media_names(self) -> tuple[str, ...]:
        """Of the columns that may hold an image or a sound."""
        if not self.media_kind or (key_of(self.media) == media_files.NO_COLUMN and self.media):
            return ()
        usual = media_files.COLUMNS[self.media_kind]
        return (key_of(self.media),) if self.media else usual

    def names(self) -> dict[str, str]:
        """Those that are given, by kind."""
        return {kind: getattr(self, kind) for kind in _KINDS if getattr(self, kind)}

    def renamed(self, names: Mapping[str, str]) -> "Columns":
        """With these names, by kind, in place of its own."""
        changes: dict[str, Any] = {kind: names.get(kind) for kind in _KINDS}
        return replace(self, **changes)

    def shapes_in(self, keys: Collection[str]) -> list[Shape]:
        return [shape for shape in self._shapes if all(key in keys for key in shape)]

    def known(self, keys: Collection[str]) -> list[str]:
        """The keys that could be read, or none if they make no record."""
        shapes = self.shapes_in(keys)
        wanted = {*SYSTEM, *CONTEXT, *TOOLS, HISTORY, *self.also, *self.media_names}.union(*shapes)
        if any(shape[0].endswith("s") for shape in shapes):
            wanted.update(f"{key}s" for key in CONTEXT)
        return [key for key in keys if key in wanted] if shapes else []

    def complaint(self, names: Iterable[str], opening: str = "") -> NoSuchColumns:
        """Why a row with these columns is no record."""
        names = [name for name in names if name]
        keys, found = set(map(key_of, names)), some_of((name[:30] for name in names), 8) or "none"
        shapes = sorted(self._shapes, key=len) if self.fields else self._shapes
        nearest = max(shapes, key=lambda shape: len(keys.intersection(shape)))
        if self.named or self.fields or keys.intersection(nearest):
            fault = " and ".join(f"'{key}' is missing" for key in nearest if key not in keys)
        elif self.predicting:
            fault = "expected messages, conversations, prompt, question, instruction, text or input"
        else:
            fault = "expected messages, conversations, prompt and completion, question and answer, "
            fault += "instruction and output, or text"
        flags = "--prompt-column and --completion-column, --messages-column, or --text-column"
        hint = self.hint or f"Name other columns with {flags}."
        if not self.hint and keys and keys <= {*self.media_names}:
            hint = (
                "Each image needs an answer: a .txt file beside it, a subfolder for its class, or "
                "a row in metadata.csv."
            )
        return NoSuchColumns(f"{opening}{fault}; found: {found}. {hint}")

    @cached_property
    def _shapes(self) -> tuple[Shape, ...]:
        if self.fields:
            return self.fields
        shapes = self._text_shapes()
        if not (
            self.prompt or self.text or self.messages or self.text_only
        ):  # an image, and what to say of it
            answers = [self.completion] if self.completion else [*CAPTIONS, "answer", "label"]
            pairs = product(map(key_of, answers), self.media_names)
            shapes += tuple((name, answer) for answer, name in pairs)
        return tuple(dict.fromkeys(shape[:1] for shape in shapes)) if self.predicting else shapes

    def _text_shapes(self) -> tuple[Shape, ...]:
        if self.text or self.messages:
            return ((key_of(self.text or self.messages),),)
        if self.named:
            prompts = [self.prompt] if self.prompt else ["prompt", "prompts"]
            completions = [self.completion] if self.completion else ["completion", "completions"]
            return tuple(product(map(key_of, prompts), map(key_of, completions)))
        return _USUAL_SHAPES
