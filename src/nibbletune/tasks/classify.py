"""A text or a pair of texts gets one label; or, with multi-label data, none or several."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any, Self

import torch
from torch.nn import functional

from nibbletune.adapters.config import TaskType
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.fields import items_of, text_of
from nibbletune.data.labels import Classes, numbers_among, scores_among
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, RowEncoder, Skip
from nibbletune.data.texts import TextEncoder, answer_of, has_text
from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.classes import can_have
from nibbletune.kernels import sent
from nibbletune.models.sources import Source
from nibbletune.tasks.findings import Finding, Matrix, Table
from nibbletune.tasks.heads import (
    HeadTask,
    head_logits,
    label_settings,
    logits_of_shares,
    predicts_numbers,
)
from nibbletune.tasks.padded import shortest
from nibbletune.tasks.task import Fit, Outcome

_ONE, _SEVERAL = "single_label_classification", "multi_label_classification"
_SEPARATOR = re.compile("[,;|]")
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MANY_NUMBERS, _MOST_CONFUSIONS, _LARGEST_MATRIX = 20, 10, 16


@dataclass
class Classify(HeadTask):
    name, noun = "classify", "a classifier"
    head, pipeline_tag = TaskType.SEQ_CLS, "text-classification"
    has_classes, headlines = True, ("accuracy",)

    classes: Classes
    several: bool = False  # each class is a yes or a no of its own
    is_new: bool = False

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        return source.label_head == cls.head and not predicts_numbers(source.config())

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        config, stored = source.config(), cls.stored_in(source)
        if not stored and (config.is_encoder_decoder or not can_have(config, cls.head)):
            return Fit.NO
        rows = data.sample(cls.columns(data.columns, legacy=data.legacy))
        if not rows or any(isinstance(next(iter(row.values.values())), list) for row in rows):
            return Fit.NO
        if not rows[0].answered:
            return Fit.POSSIBLE if stored else Fit.NO
        name = answer_of(rows[0])[0]
        labels = [str(answer_of(row)[1]).strip() for row in rows if answer_of(row)[1] is not None]
        distinct = list(set(labels))
        if scores_among(distinct) and not (stored or data.legacy):
            return Fit.NO
        if stored or data.legacy or len(numbers_among(distinct)) < len(distinct):
            return Fit.LIKELY
        rarely_repeat = len(distinct) > max(_MANY_NUMBERS, len(labels) // 2)
        return Fit.POSSIBLE if rarely_repeat or name in ("rating", "stars") else Fit.LIKELY

    @classmethod
    def as_stored(cls, source: Source) -> Self:
        return cls(Classes(source.labels()), source.config().problem_type == _SEVERAL)

    @classmethod
    def for_training(cls, source: Source, data: DataSets) -> Self:
        """A stored classifier keeps its own labels."""
        if cls.stored_in(source):
            return cls.as_stored(source)
        return cls.with_new_head(data)

    @classmethod
    def labels_in(cls, data: DataSets) -> tuple[Counter[str], bool]:
        """Each label as it is written, with its count, and whether a row can have several."""
        return _labels_in(data, cls.columns(data.columns, legacy=data.legacy))

    @classmethod
    def with_new_head(cls, data: DataSets) -> Self:
        written, several = cls.labels_in(data)
        classes = Classes.of(written, legacy=data.legacy)
        if len(classes) < 2:
            raise NibbletuneError(
                f"A classifier needs two labels or more; {data.name} has {len(classes)}."
            )
        if (scores := scores_among(classes.names)) and not data.legacy:
            raise NibbletuneError(
                f"The labels of {data.name} are scores ({some_of(scores, 3)}), and each would "
                "become a class of its own. To predict a number (regression), pass --task regress."
            )
        return cls(classes, several, is_new=True)

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.classify(given, legacy=legacy)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting, self)

    def head_settings(self, config: Any) -> dict[str, Any]:
        kind = _SEVERAL if self.several else config.problem_type and _ONE
        return label_settings(self.classes.names) | {"problem_type": kind}

    def start(self, model: Any, tokenizer: Any, examples: Examples) -> None:
        self.start_at_shares(model, examples, self._share_logits)

    def _share_logits(self, examples: Sequence[Example]) -> torch.Tensor:
        if self.several:
            return ((self._flags(examples).sum(0) + 1) / (len(examples) + 2)).logit()
        return logits_of_shares(map(_class_of, examples), len(self.classes))

    def losses(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        if self.several:
            flags = sent(self._flags(examples), logits.device)
            return functional.binary_cross_entropy_with_logits(
                logits, flags, reduction="none"
            ).mean(1)
        labels = sent(torch.tensor(list(map(_class_of, examples))), logits.device)
        return functional.cross_entropy(logits, labels, reduction="none")

    def _flags(self, examples: Sequence[Example]) -> torch.Tensor:
        flags = torch.zeros(len(examples), len(self.classes))
        for row, example in zip(flags, examples, strict=True):
            row[example.extras["labels"]] = 1
        return flags

    def expected(self, example: Example) -> str | list[str]:
        if self.several:
            return [self.classes.names[index] for index in example.extras["labels"]]
        return self.classes.names[_class_of(example)]

    def answers_of(self, example: Example) -> list[str]:
        expected = self.expected(example)
        return [expected] if isinstance(expected, str) else expected

    def read(self, logits: torch.Tensor, example: Example) -> dict[str, Any]:
        if self.several:
            chosen = (logits > 0).nonzero()[:, 0].tolist()
            names = [self.classes.names[index] for index in chosen]
            return {"prediction": names, "probability": shortest(logits[chosen].sigmoid())}
        odds, best = logits.softmax(0).max(0)
        return {"prediction": self.classes.names[best], "probability": shortest(odds)}

    @property
    def typical_prediction(self) -> dict[str, Any]:
        if self.several:
            return {"prediction": [""], "probability": [0.5]}
        return {"prediction": "", "probability": 0.5}

    def shown(self, answer: Any, example: Example, tokenizer: Any) -> str:
        return (", ".join(answer) or "(none)") if self.several else answer

    @property
    def has_odds(self) -> bool:
        return not self.several

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        return head_logits(model, [example])

    def metrics(self, outcomes: Sequence[Outcome], examples: Examples) -> dict[str, Any]:
        """The mean F1 is over the classes that occur as a label or as a prediction."""
        pairs = [self._as_sets(outcome) for outcome in outcomes]
        wanted = Counter(label for expected, _ in pairs for label in expected)
        given = Counter(label for _, predicted in pairs for label in predicted)
        hits = Counter(label for expected, predicted in pairs for label in expected & predicted)
        per_class = {
            label: {
                "precision": hits[label] / max(given[label], 1),
                "recall": hits[label] / max(wanted[label], 1),
                "f1": 2 * hits[label] / (wanted[label] + given[label]),
                "support": wanted[label],
            }
            for label in self.classes.names
            if wanted[label] or given[label]
        }
        return {
            "accuracy": fmean(expected == predicted for expected, predicted in pairs),
            "macro_f1": fmean([each["f1"] for each in per_class.values()] or [0]),
            "micro_f1": 2 * hits.total() / max(wanted.total() + given.total(), 1),
            "per_class": per_class,
            "confusions": [
                {"label": label, "prediction": predicted, "count": count}
                for (label, predicted), count in self._confusions(outcomes)
            ],
        }

    def _as_sets(self, outcome: Outcome) -> tuple[set[str], set[str]]:
        expected, predicted = (set(each if self.several else [each]) for each in outcome[:2])
        return expected, predicted

    def _confusions(self, outcomes: Sequence[Outcome]) -> list[tuple[tuple[Any, Any], int]]:
        """Of several labels, each that was missed is paired with each that was added, or None."""
        counts = Counter[tuple[str | None, str | None]]()
        for expected, predicted in map(self._as_sets, outcomes):
            if expected != predicted:
                sides: list[list[Any]] = [
                    sorted(expected - predicted),
                    sorted(predicted - expected),
                ]
                counts.update(product(sides[0] or [None], sides[1] or [None]))
        return counts.most_common(_MOST_CONFUSIONS)

    def findings(
        self, outcomes: Sequence[Outcome], examples: Examples, tokenizer: Any
    ) -> Iterator[Finding]:
        confusions, names = self._confusions(outcomes), self.classes.names
        if not self.several:
            title, counts = "Confusion matrix", Counter(outcome[:2] for outcome in outcomes)
            if len(names) > _LARGEST_MATRIX:
                mixed = (
                    label for pair, _ in counts.most_common() if len({*pair}) > 1 for label in pair
                )
                names = list(dict.fromkeys([*mixed, *names]))[:_LARGEST_MATRIX]
                title += f" of the {_LARGEST_MATRIX} classes that are most often confused"
            yield Matrix(title, names, [[counts[a, b] for b in names] for a in names])
        if confusions:
            rows: list[Sequence[str]] = [
                (a or "(none)", b or "(none)", f"{count:,}") for (a, b), count in confusions
            ]
            yield Table("The commonest confusions", ("In the data", "Predicted", "Rows"), rows)
        yield from super().findings(outcomes, examples, tokenizer)


def _class_of(example: Example) -> int:
    return example.extras["label"] if example.label is None else example.label


def _labels_in(data: DataSets, columns: Columns) -> tuple[Counter[str], bool]:
    texts, lists, plural = Counter[str](), Counter[tuple[str, ...]](), False
    for place, row in data.fields(columns):
        name, value = answer_of(row)
        try:
            items = None if data.legacy and isinstance(value, str) else items_of(value, name)
            if has_text(row) and items is not None:
                lists[tuple(items)] += 1
            elif has_text(row) and (label := text_of(value, name).strip()):
                texts[label] += 1
        except NibbletuneError as error:
            raise NibbletuneError(f"{place}: {error}") from None
        plural |= name.endswith("s") and name != "class" and not data.legacy

    # "Arts, Crafts" is one class, unless a part of it also occurs in another cell.
    parts = Counter(part for text in texts for part in set(_split(text)))
    if not lists and not (plural and max(parts.values(), default=0) > 1):
        return texts, False
    widths = set(map(len, lists))
    if not texts and len(widths) == 1 and all(map(_are_flags, lists)):
        places = range(width := widths.pop())
        digits = len(str(width - 1))  # so that they sort in the order of their places
        return Counter(f"LABEL_{index:0{digits}}" for index in places), True
    lists.update({tuple(_split(text)): count for text, count in texts.items()})
    return Counter(label for labels in lists.elements() for label in labels if label), True


def _split(text: str) -> list[str]:
    return [part.strip() for part in _SEPARATOR.split(text) if part.strip()]


def _are_flags(items: Sequence[str]) -> bool:
    return len(items) > 1 and all(item.lower() in _FLAGS for item in items)


class _Encoder(TextEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, task: Classify
    ) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._labels = LabelReader(task)

    def answered(self, draft: Draft, name: str, value: Any) -> Draft:
        return self._labels.answered(draft, name, value)

    def describe(self, rest: Iterable[Record]) -> list[str]:
        return self._labels.describe(rest)


class LabelReader:
    """Reads each row's labels, and counts them."""

    def __init__(self, task: Classify) -> None:
        self._classes, self._several, self._written = task.classes, task.several, Counter[str]()

    def answered(self, draft: Draft, name: str, value: Any) -> Draft:
        labels = self._labels(name, value)
        self._written.update(labels)
        indices = sorted(set(map(self._classes.index, labels)))
        if self._several:
            return draft._replace(extras={"labels": indices})
        if len(indices) > 1:
            raise NibbletuneError(
                f"'{name}' holds several labels, and this classifier chooses one. For multi-label "
                "data, train a new one from the base model."
            )
        if not indices:
            raise Skip("no label")
        return draft._replace(label=indices[0])

    def _labels(self, name: str, value: Any) -> list[str]:
        names = self._classes.names
        known = isinstance(value, str) and self._classes.find(value.strip()) is not None
        if known or (items := items_of(value, name)) is None:
            text = text_of(value, name).strip()
            return _split(text) if self._several and not known else [text] * bool(text)
        # [0, 1] is a flag for each of two classes, or the numbers of both.
        is_clear = len(names) > 2 or names[0] == "LABEL_0"
        if is_clear and len(items) == len(names) and _are_flags(items):
            return [label for label, item in zip(names, items, strict=True) if _FLAGS[item.lower()]]
        return list(filter(None, items))

    def describe(self, rest: Iterable[Record]) -> list[str]:
        for row in rest:  # files are often sorted by class, so a preview counts the rest too
            with suppress(NibbletuneError):
                if isinstance(row, Fields) and has_text(row):
                    self._written.update(self._labels(*answer_of(row)))
        noun = (
            "classes, of which a row has any number (multi-label)" if self._several else "classes"
        )
        lines, self._written = self._classes.describe(self._written, noun), Counter()
        return lines


TASK = Classify
