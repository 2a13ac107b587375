"""What a task can ask the report to show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from nibbletune.data.media import Kind, Media

_MOST_MISTAKES = 10


class Shown(str):
    """A text, and pictures that the report shows with it."""

    pictures: Sequence[Any] = ()

    @classmethod
    def with_pictures(cls, text: str, pictures: Sequence[Any]) -> "Shown":
        shown = cls(text)
        shown.pictures = pictures
        return shown

    @classmethod
    def of(cls, media: Media, kind: Kind) -> "Shown":
        """A report may be shared, so it names no folder beyond the file's own."""
        name = "/".join(media.source.parts[-2:]) if isinstance(media.source, Path) else media.name
        return cls.with_pictures(name, [media] * (kind == "image"))


@dataclass(frozen=True)
class Matrix:
    kind: ClassVar[str] = "matrix"
    title: str
    labels: list[str]
    counts: list[list[int]]  # a row for each label in the data, and a column for each prediction


@dataclass(frozen=True)
class Scatter:
    kind: ClassVar[str] = "scatter"
    title: str
    points: list[tuple[float, float]]  # the number in the data, and the prediction


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    title: str
    headings: Sequence[str]
    rows: list[Sequence[str]]


Finding = Matrix | Scatter | Table


def worst_mistakes(outcomes: Sequence[Any], shown: Callable[[int], Sequence[str]]) -> list[Table]:
    """`shown` gives, by an outcome's index, the input, the data's answer and the model's."""
    wrong = [index for index, each in enumerate(outcomes) if each.expected != each.predicted]
    worst = sorted(wrong, key=lambda index: -outcomes[index].loss)[:_MOST_MISTAKES]
    headings = ("Input", "In the data", "Predicted")
    return [Table("The worst mistakes", headings, list(map(shown, worst)))] if worst else []
