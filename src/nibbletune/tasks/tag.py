"""Each word of a sentence gets a tag, as in named-entity recognition.

The words are joined by spaces, as transformers' pipeline will see them, and a word's tag is that
of its first token.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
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
from nibbletune.data.labels import Classes
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.classes import can_have
from nibbletune.kernels import sent
from nibbletune.models.sources import Source
from nibbletune.tasks.heads import HeadTask, head_logits, label_settings, logits_of_shares
from nibbletune.tasks.padded import shortest
from nibbletune.tasks.task import Fit, Outcome

_SPAN_TAG = re.compile(r"O|[BIESLU]([-_].+)?", re.IGNORECASE)
_IGNORED, _NO_TOKEN = -100, -1


@dataclass
class Tag(HeadTask):
    name, noun = "tag", "a tagger"
    has_classes, headlines = True, ("entity_f1", "accuracy")
    head, pipeline_tag = TaskType.TOKEN_CLS, "token-classification"

    classes: Classes
    is_new: bool = False

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        return source.label_head == cls.head

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        if not can_have(source.config(), cls.head) or data.columns.pair:
            return Fit.NO
        if not (rows := data.sample(cls.columns(data.columns))):
            return Fit.NO
        if cls.stored_in(source) or not rows[0].answered:
            return Fit.LIKELY if cls.stored_in(source) else Fit.NO
        (name, words), *_ = rows[0].values.items()
        if isinstance(words, list) or name in task_columns.WORDS[:2]:
            return Fit.SURE
        try:  # a text with a list of labels is for tagging if each word has one
            sentences = list(map(_sentence, rows))
        except NibbletuneError:
            return Fit.NO
        return Fit.SURE if any(len(tags) > len({*tags}) for _, tags in sentences) else Fit.NO

    @classmethod
    def as_stored(cls, source: Source) -> Self:
        return cls(Classes(source.labels()))

    @classmethod
    def for_training(cls, source: Source, data: DataSets) -> Self:
        """A stored tagger keeps its own tags."""
        written = Counter[str]()
        for place, row in data.fields(cls.columns(data.columns)):
            try:
                written.update(_sentence(row)[1])
            except NibbletuneError as error:
                raise NibbletuneError(f"{place}: {error}") from None
        if cls.stored_in(source):
            task = cls.as_stored(source)
            for tag in written:
                task.classes.index(tag)
            return task
        if len(classes := Classes.of(written)) < 2:
            raise NibbletuneError(
                f"A tagger needs two tags or more; {data.name} has {len(classes)}."
            )
        return cls(classes, is_new=True)

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.tag(given)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting, self.classes)

    def head_settings(self, config: Any) -> dict[str, Any]:
        return label_settings(self.classes.names)

    def start(self, model: Any, tokenizer: Any, examples: Examples) -> None:
        self.start_at_shares(model, examples, self._share_logits)

    def _share_logits(self, examples: Sequence[Example]) -> torch.Tensor:
        tags = (tag for example in examples for tag in example.extras["tags"])
        return logits_of_shares(map(self.classes.index, tags), len(self.classes))

    def losses(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        labels = torch.full(logits.shape[:2], _IGNORED)
        for row, example in zip(labels, examples, strict=True):
            known = _known_tags(example.extras["starts"], example.extras["tags"], self.classes)
            row[list(known)] = torch.tensor(list(known.values()), dtype=torch.long)
        labels = sent(labels, logits.device).flatten()
        losses = functional.cross_entropy(logits.flatten(0, 1), labels, reduction="none")
        return losses.view(len(examples), -1).sum(1)

    def expected(self, example: Example) -> list[str]:
        return example.extras["tags"]

    def answers_of(self, example: Example) -> list[str]:
        """B-person and I-person are one class here."""
        tags = set(example.extras["tags"]) - {"O"}
        return sorted({tag[2:] or tag if _SPAN_TAG.fullmatch(tag) else tag for tag in tags})

    def read(self, logits: torch.Tensor, example: Example) -> dict[str, Any]:
        starts, names = torch.tensor(example.extras["starts"]), self.classes.names
        odds, best = logits[starts].softmax(1).max(1)
        if (outside := self.classes.find("O")) is not None:
            best[starts == _NO_TOKEN], odds[starts == _NO_TOKEN] = outside, 1
        return {
            "prediction": [names[index] for index in best.tolist()],
            "probability": shortest(odds),
        }

    @property
    def typical_prediction(self) -> dict[str, Any]:
        return {"prediction": [""], "probability": [0.5]}

    def shown(self, answer: Any, example: Example, tokenizer: Any) -> str:
        pairs = zip(example.extras["words"], answer, strict=True)
        return " ".join(f"{word}/{tag}" for word, tag in pairs if tag != "O") or "(none)"

    @property
    def has_odds(self) -> bool:
        return True

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        starts = [start for start in example.extras["starts"] if start != _NO_TOKEN]
        return head_logits(model, [example])[0, starts]

    def metrics(self, outcomes: Sequence[Outcome], examples: Examples) -> dict[str, Any]:
        """An entity is right only if its type and both its ends are."""
        expected, predicted = list[str](), list[str]()
        right = list[bool]()
        for outcome, example in zip(outcomes, examples, strict=True):
            gap = ["O"] * (not example.extras.get("continues"))  # no entity spans two sentences
            expected += gap + outcome.expected
            predicted += gap + outcome.predicted
            right += map(str.__eq__, outcome.expected, outcome.predicted)
        if not all(map(_SPAN_TAG.fullmatch, self.classes.names)):  # such as parts of speech
            return {"entity_f1": None, "accuracy": fmean(right)}
        wanted, given = _entities(expected), _entities(predicted)
        per_class = {
            kind: _scores(*({each for each in side if each[0] == kind} for side in (wanted, given)))
            for kind in sorted({kind for kind, *_ in wanted | given})
        }
        overall = _scores(wanted, given)
        entities = {f"entity_{name}": overall[name] for name in ("f1", "precision", "recall")}
        return entities | {"accuracy": fmean(right), "per_class": per_class}


def _entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """Each one's type, start and end. As in CoNLL's scoring, one may begin without its B- tag."""
    found, start = set(), 0
    marked = [(tag[0].upper(), tag[2:]) for tag in ("O", *tags, "O")]
    for at, ((before, kind), (mark, next_kind)) in enumerate(pairwise(marked)):
        if not (before in "BI" and mark in "IEL" and kind == next_kind):
            if before != "O":
                found.add((kind, start, at))
            start = at
    return found


def _scores(wanted: set[Any], given: set[Any]) -> dict[str, float]:
    hits = len(wanted & given)
    return {
        "precision": hits / max(len(given), 1),
        "recall": hits / max(len(wanted), 1),
        "f1": 2 * hits / max(len(wanted) + len(given), 1),
        "support": len(wanted),
    }


def _known_tags(starts: list[int], tags: list[str], classes: Classes) -> dict[int, int]:
    """The class of each token that the loss counts."""
    found = zip(starts, map(classes.find, tags), strict=True)
    return {start: index for start, index in found if start != _NO_TOKEN and index is not None}


def _sentence(row: Fields) -> tuple[list[str], list[str]]:
    """Its words, and its tags if it has any. Either can be a list, or a text with spaces."""
    words, *tags = (
        text_of(value, name).split() if (items := items_of(value, name)) is None else items
        for name, value in row.values.items()
    )
    if tags and (len(tags[0]) != len(words) or not all(tags[0])):
        count = sum(map(bool, tags[0]))
        raise NibbletuneError(f"each word needs a tag, and {len(words)} words have {count}.")
    return words, tags[0] if tags else []


class _Encoder(RowEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, classes: Classes
    ) -> None:
        if not tokenizer.is_fast:
            raise NibbletuneError("To find where words begin, the model needs a tokenizer.json.")
        super().__init__(tokenizer, max_length, prompting)
        self._classes, self._written = classes, Counter[str]()

    def draft(self, record: Record) -> list[Draft]:
        assert isinstance(record, Fields)
        words, tags = _sentence(record)
        if not any(words):
            raise Skip("no words")
        self._written.update(tags)
        places = map(self._classes.find, tags)
        tags = [
            t if at is None else self._classes.names[at] for t, at in zip(tags, places, strict=True)
        ]
        return [Draft(" ".join(words), extras={"words": words, "tags": tags})]

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        drafts = [draft for (draft,) in rows]
        texts = [draft.text for draft in drafts]
        whole = self._tokenizer(texts, verbose=False).encodings if texts else []
        for draft, encoding in zip(drafts, whole, strict=True):
            assert draft.extras
            words, tags = draft.extras["words"], draft.extras["tags"]
            if len(encoding) <= self._max_length:
                yield [self._encoded(encoding, words, tags)]
                continue
            examples = []
            for start, end in pairwise(self._cuts(encoding, words)):
                text, limit = " ".join(words[start:end]), self._max_length
                (piece,) = self._tokenizer(text, truncation=True, max_length=limit).encodings
                examples.append(self._encoded(piece, words[start:end], tags[start:end], start > 0))
            yield examples

    def _cuts(self, encoding: Any, words: list[str]) -> list[int]:
        """A long sentence becomes several examples, so that every word has a prediction."""
        sizes = Counter(_owners(encoding, words))
        # Without the space before it, a piece's first word may take a few more tokens.
        room = max(self._max_length - sizes[None] - 3, 1)
        cuts, used = [0], 0
        for word in range(len(words)):
            if used and sizes[word] and used + sizes[word] > room:
                cuts.append(word)
                used = 0
            used += sizes[word]
        return [*cuts, len(words)]

    def _encoded(
        self, encoding: Any, words: list[str], tags: list[str], continues: bool = False
    ) -> Encoded:
        firsts: dict[int | None, int] = {}
        for place, word in enumerate(_owners(encoding, words)):
            firsts.setdefault(word, place)
        starts = [firsts.get(word, _NO_TOKEN) for word in range(len(words))]
        extras = {"words": words, "starts": starts, "tags": tags, "continues": continues}
        # A sentence with no tag that the model knows adds nothing to the loss, and is still scored.
        targets = max(len(_known_tags(starts, tags, self._classes)), 1) if tags else 0
        return Encoded(
            encoding.ids, [], None, bool(encoding.overflowing), extras | {"targets": targets}
        )

    def describe(self, rest: Iterable[Record]) -> list[str]:
        written, self._written = self._written, Counter()
        lines = self._classes.describe(written, "tags")
        if unknown := [tag for tag in written if self._classes.find(tag) is None]:
            lines.append(f"the model has no tag {some_of(unknown)}, so it gets those words wrong")
        if all(map(str.isdecimal, self._classes.names)):
            lines.append("the tags are numbers; for entity F1, give them names such as B-person")
        return lines


def _owners(encoding: Any, words: list[str]) -> Iterator[int | None]:
    """The word that each token belongs to. A space goes with the word that follows it."""
    ends = [end - 1 for end in accumulate(len(word) + 1 for word in words)]
    for (start, _), sequence in zip(encoding.offsets, encoding.sequence_ids, strict=True):
        yield None if sequence is None else bisect_right(ends, start)


TASK = Tag
