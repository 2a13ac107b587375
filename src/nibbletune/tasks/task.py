"""What the jobs and the loop know of a task. docs/architecture.md says how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch

from nibbletune.adapters.config import AdapterConfig, TaskType
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.identity import Sides
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.decoding.style import Style
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.activations import Activations
from nibbletune.hf.loading import Quant, context_length
from nibbletune.hf.media_models import reads_text
from nibbletune.hf.saving import save_in_shards
from nibbletune.kernels.buffers import Pool
from nibbletune.kernels.eight_bit import Weight
from nibbletune.models.sources import Source
from nibbletune.models.towers import sparing_towers
from nibbletune.settings import DEFAULT_MAX_LENGTH
from nibbletune.tasks.findings import Finding


class Fit(IntEnum):
    """How well some data suits a task."""

    NO = 0
    POSSIBLE = 1
    LIKELY = 2
    SURE = 3


class Outcome(NamedTuple):
    """How a held-out example fared. It travels between processes as JSON."""

    expected: Any
    predicted: Any
    loss: float


@dataclass(frozen=True)
class Runner(ABC):
    """A model that is ready to run examples."""

    model: Any
    tokens_per_pass: int
    pool: Pool = field(default_factory=Pool, kw_only=True)

    @abstractmethod
    def passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Groups that run through the model at once."""

    def limited_to(self, tokens: int, shared: int) -> Self:
        """With passes of at most `tokens`, beside a `shared` beginning if it can run that once."""
        return replace(self, tokens_per_pass=min(self.tokens_per_pass, tokens))

    def for_integers(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """The weights that training may multiply in 8 bits, given the packed ones and the head."""
        return weights

    def excerpt(self, example: Example, tokens: int) -> Example:
        """For a quick trial: about that many of its tokens, if the task can cut it."""
        return example

    def size_of(self, examples: Sequence[Example]) -> int:
        """What a pass takes of `tokens_per_pass`."""
        return sum(map(len, examples))

    @abstractmethod
    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        """What the objective needs of one pass: for the supervised one, the sum of the losses."""

    @abstractmethod
    def run_tokens(self, tokens: torch.Tensor) -> object:
        """Any pass over these, to measure what it keeps in memory."""

    def judge(self, examples: Sequence[Example]) -> tuple[float, list[Outcome]]:
        """The summed loss of one pass and, if the task has metrics, each example's outcome."""
        return float(self(examples)), []


class Prediction(NamedTuple):
    row: int  # its place among those that were asked
    values: dict[str, Any]  # by the name of the column
    tokens: int  # that were written or, if the task writes none, read
    is_cut: bool = False  # whether writing stopped at the limit


# A row is one example, or several if it is too long for one. Predictions come in any order.
Predictor = Callable[[Sequence[Sequence[Example]]], Iterator[Prediction]]


class Scales(NamedTuple):
    """For targets that are far from 1 in size, so that one learning rate suits them all."""

    loss: float = 1.0  # gradients are those of the loss divided by this
    weights: Mapping[torch.Tensor, float] = {}  # the optimizer moves these in such units


class Task(ABC):
    """An instance holds what the task has learnt of the data or the model, such as the labels."""

    name: ClassVar[str]
    noun: ClassVar[str]  # what a model of this task is, for messages
    head: ClassVar[TaskType | None]
    pipeline_tag: ClassVar[str]  # the Hub's name for the task
    objective: ClassVar[str] = "supervised"
    dtype: ClassVar[str] = "auto"  # what --dtype auto means
    has_turns: ClassVar[bool] = False  # whether a chat template lays its rows out
    defaults: ClassVar[dict[str, Any]] = {}  # for the model's config, whatever the data
    untargeted: ClassVar[str | None] = None  # a pattern for the layers that the task never runs
    options: ClassVar[tuple[str, ...]] = ()  # those of MEDIA_OPTIONS that it takes
    has_words: ClassVar[bool] = True  # whether the model has a vocabulary
    has_perplexity: ClassVar[bool] = True  # whether the loss is one of predicting the data
    scores_by_writing: ClassVar[bool] = False  # whether its metrics always need --generate's work
    draws: ClassVar[bool] = False  # whether its predictions are pictures
    has_classes: ClassVar[bool] = False  # whether `answers_of` gives their names
    # The metrics that say how good a model is. The first that a score has is the one that counts.
    headlines: ClassVar[tuple[str, ...]] = ()
    has_head: ClassVar[bool] = False  # whether `head_layer` gives one
    is_new = False  # whether this run makes that head
    has_media = False  # whether the data has images or sound

    @classmethod
    def takes(cls, config: Any) -> bool:
        """Whether the model is of a kind that the task can use at all."""
        return reads_text(config)

    @classmethod
    @abstractmethod
    def stored_in(cls, source: Source) -> bool:
        """Whether the model was made for this task."""

    @classmethod
    @abstractmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        """Judged by the model's config and the first rows."""

    @classmethod
    def as_stored(cls, source: Source) -> Self:
        return cls()

    @classmethod
    def for_training(cls, source: Source, data: DataSets) -> Self:
        """It may read all the data, to find the labels."""
        return cls.as_stored(source)

    @classmethod
    @abstractmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        """What to look for in a row, given the names that the user chose."""

    @abstractmethod
    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder: ...

    @abstractmethod
    def runner(self, model: Any) -> AbstractContextManager[Runner]:
        """It may tune the model while it is open, and leaves it in eval mode."""

    @abstractmethod
    def predictor(
        self, model: Any, tokenizer: Any, style: Style
    ) -> AbstractContextManager[Predictor]: ...

    @property
    @abstractmethod
    def typical_prediction(self) -> dict[str, Any]:
        """Any values of the right types, from which a table's columns are made."""

    def question_encoder(self, tokenizer: Any, max_length: int, prompting: Prompting) -> RowEncoder:
        """For rows without answers."""
        return self.encoder(tokenizer, max_length, prompting)

    @abstractmethod
    def shown_answer(self, example: Example, tokenizer: Any) -> str:
        """What `preview` shows as the target, unless tokens of the text are supervised."""

    def shown_input(self, example: Example, tokenizer: Any) -> str:
        """For `preview` and the report."""
        tokens = example.parts()[0].tokens
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def sides(self, example: Example) -> Sides:
        """By which examples are told to be duplicates, or to contradict each other."""
        extras = example.extras
        return Sides((example.tokens, extras.get("media")), (example.label, extras))

    def answers_of(self, example: Example) -> Sequence[str]:
        """Each class or answer that the example teaches, once."""
        return ()

    def shortened(self, text: str, tokenizer: Any) -> str:
        """An example's text without what would only fill the screen."""
        return text

    def completed(self, prompting: Prompting, tokenizer: Any) -> Prompting:
        """With its `options` checked, and with any that the task chooses for itself."""
        return prompting

    def tokenizer(self, source: Source) -> Any:
        """Also the place to refuse a model."""
        return source.tokenizer()

    def longest_input(self, config: Any, tokenizer: Any) -> int | None:
        """RoBERTa has two positions more than it can use, which only its tokenizer knows."""
        context = context_length(config) if self.has_words else None
        return context and min(context, tokenizer.model_max_length)

    def usual_length(self, *, predicting: bool) -> int:
        """The default of --max-length, where the model allows it."""
        return DEFAULT_MAX_LENGTH

    def applied_to(self, source: Source, *, training: bool = False) -> Source:
        """What loads as this task's model."""
        return replace(source, head=self.head)

    def usual_quant(self, source: Source) -> str:
        """The default of --quant."""
        return "nf4"

    def planned(self, skeleton: Any, quant: Quant, adapter: AdapterConfig) -> Quant:
        """May change a new run's adapter, and returns how its base is to be quantized."""
        return sparing_towers(skeleton, quant, adapter, has_images=self.has_media)

    def activations(self, skeleton: Any, example: Example) -> Activations | None:
        """For the memory plan, if the widths of the model's layers do not tell."""
        return None

    def placeholders(self) -> set[int]:
        """Tokens whose embeddings the model replaces, so that they need no training."""
        return set()

    def before_loading(  # noqa: B027
        self, examples: Iterable[Example], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Work that needs other models, which must leave memory before this one comes."""

    def before_adapter(self, model: Any, tokenizer: Any, *, new_pad: bool) -> None:  # noqa: B027
        """For a model that training has just loaded."""

    def start(self, model: Any, tokenizer: Any, examples: Examples) -> None:  # noqa: B027
        """Once the adapter is on, before a run's first step."""

    def head_layer(self, model: Any) -> torch.nn.Linear | None:
        """The one that --head-lr is for."""
        return None

    def scales(self, model: Any) -> Scales:
        return Scales()

    def metrics(self, outcomes: Sequence[Outcome], examples: Examples) -> dict[str, Any]:
        """Those that are floats are also logged in training. Outcomes are in the same order."""
        return {}

    def findings(
        self, outcomes: Sequence[Outcome], examples: Examples, tokenizer: Any
    ) -> Iterator[Finding]:
        """What the report shows of them."""
        yield from ()

    def samples(
        self, model: Any, tokenizer: Any, examples: Sequence[Example]
    ) -> list[tuple[str, str, str]]:
        """For the report: each one's input, the answer in the data, and the model's."""
        return []

    @property
    def has_odds(self) -> bool:
        """Whether `logits` exists, so that two models can be compared."""
        return False

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        """One row for each choice that the model makes."""
        raise NotImplementedError

    def save_merged(self, model: Any, source: Source, folder: Path) -> None:
        tokenizer = source.copy_preprocessing_to(folder)
        self.export(model, source, tokenizer, folder)
        save_in_shards(model, folder)

    def export(self, model: Any, source: Source, tokenizer: Any, folder: Path) -> None:  # noqa: B027
        """Before a whole model is saved in `folder`: whatever other programs need to use it."""
