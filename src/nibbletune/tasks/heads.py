"""What the tasks share whose model has a small new head: classes, numbers and tags."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

from nibbletune import devices
from nibbletune.adapters.config import TaskType
from nibbletune.data.examples import Example, Examples
from nibbletune.decoding.style import Style
from nibbletune.models.sources import Source
from nibbletune.tasks.findings import Finding, worst_mistakes
from nibbletune.tasks.padded import PaddedRunner, choose_padding, padded_inputs, tuned
from nibbletune.tasks.task import Outcome, Prediction, Predictor, Task

_ROWS_FOR_SHARES = 2000


class HeadTask(Task):
    head: ClassVar[TaskType]
    has_head = True

    @abstractmethod
    def head_settings(self, config: Any) -> dict[str, Any]:
        """For the config of a new head. `config` is the stored one."""

    @abstractmethod
    def losses(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        """One for each example, as transformers computes them."""

    @abstractmethod
    def expected(self, example: Example) -> Any:
        """In the form of a prediction."""

    @abstractmethod
    def read(self, logits: torch.Tensor, example: Example) -> dict[str, Any]:
        """What one example's logits predict, by the names of `predict`'s columns."""

    def shown(self, answer: Any, example: Example, tokenizer: Any) -> str:
        return str(answer)

    def shown_answer(self, example: Example, tokenizer: Any) -> str:
        return self.shown(self.expected(example), example, tokenizer)

    def applied_to(self, source: Source, *, training: bool = False) -> Source:
        settings = self.head_settings(source.config()) if self.is_new else {}
        return replace(source, head=self.head, config_changes=source.config_changes | settings)

    @torch.no_grad()
    def start_at_shares(
        self, model: Any, examples: Examples, logits: Callable[[list[Example]], torch.Tensor]
    ) -> None:
        """A new head begins by giving each answer its share of the data.

        From even odds, a model learns that one answer is by far the commonest by making all its
        vectors alike, and the run may never recover.
        """
        if self.is_new and (bias := last_layer(model).bias) is not None:
            bias.copy_(logits(list(examples.spread(_ROWS_FOR_SHARES))))

    def head_layer(self, model: Any) -> nn.Linear:
        return last_layer(model)

    def before_adapter(self, model: Any, tokenizer: Any, *, new_pad: bool) -> None:
        if self.has_words:
            choose_padding(model, tokenizer, is_new=new_pad)

    @contextmanager
    def runner(self, model: Any) -> Iterator["HeadRunner"]:
        can_pad = model.config.get_text_config().pad_token_id is not None
        budget = devices.tokens_per_pass(model.dtype, model.device) * can_pad
        with tuned(model) as skips_padding:
            yield HeadRunner(model, budget, self, skips_padding=skips_padding)

    @contextmanager
    def predictor(self, model: Any, tokenizer: Any, style: Style) -> Iterator[Predictor]:
        def predict(rows: Sequence[Sequence[Example]]) -> Iterator[Prediction]:
            for place, logits in runner.by_row(runner.logits, rows):
                values, *rest = map(self.read, logits, rows[place])
                for piece in rest:  # of a long row, whose predictions are lists
                    values = {name: values[name] + piece[name] for name in values}
                yield Prediction(place, values, sum(map(len, rows[place])))

        with self.runner(model) as runner:
            yield predict

    def samples(
        self, model: Any, tokenizer: Any, examples: Sequence[Example]
    ) -> list[tuple[str, str, str]]:
        with self.runner(model) as runner:
            outcomes = [runner.judge([example])[1][0] for example in examples]
        return [
            self._shown_outcome(outcome, example, tokenizer, self.shown_input(example, tokenizer))
            for outcome, example in zip(outcomes, examples, strict=True)
        ]

    def findings(
        self, outcomes: Sequence[Outcome], examples: Examples, tokenizer: Any
    ) -> Iterator[Finding]:
        def shown(index: int) -> Sequence[str]:
            example = examples[index]
            if self.has_words:
                text = tokenizer.decode(example.tokens, skip_special_tokens=True)
            else:
                text = self.shown_input(example, tokenizer)
            return self._shown_outcome(outcomes[index], example, tokenizer, text)

        yield from worst_mistakes(outcomes, shown)

    def _shown_outcome(
        self, outcome: Outcome, example: Example, tokenizer: Any, text: str
    ) -> tuple[str, str, str]:
        expected, predicted = (self.shown(answer, example, tokenizer) for answer in outcome[:2])
        return text, expected, predicted


@dataclass(frozen=True)
class HeadRunner(PaddedRunner):
    task: HeadTask

    def logits(self, examples: Sequence[Example]) -> torch.Tensor:
        return head_logits(self.model, examples)

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        return self.task.losses(self.logits(examples), examples).sum()

    def judge(self, examples: Sequence[Example]) -> tuple[float, list[Outcome]]:
        logits, task = self.logits(examples).cpu(), self.task
        losses = task.losses(logits, examples).tolist()
        outcomes = [
            Outcome(task.expected(example), task.read(row, example)["prediction"], loss)
            for example, row, loss in zip(examples, logits, losses, strict=True)
        ]
        return sum(losses), outcomes


def head_logits(model: Any, examples: Sequence[Example]) -> torch.Tensor:
    return model(**padded_inputs(model, examples)).logits.float()


def logits_of_shares(answers: Iterable[int], classes: int) -> torch.Tensor:
    """Zeros, if all the classes are equally common."""
    seen = Counter(answers)
    counts = torch.tensor([seen[index] + 1.0 for index in range(classes)])  # so that none is zero
    return (counts / counts.mean()).log()


def label_settings(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def predicts_numbers(config: Any) -> bool:
    """transformers' own rule, for a head on a whole text."""
    return config.problem_type == "regression" or (
        not config.problem_type and config.num_labels == 1
    )


def last_layer(model: Any) -> nn.Linear:
    """The one that gives the logits. It is trained whole, so it has no adapter."""
    width = model.config.num_labels
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == width][-1]
