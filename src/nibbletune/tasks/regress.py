"""A text or a pair of texts gets a number, of any scale.

The head gives the user's own units, so the model needs nothing of ours. Only the optimizer works
in units of the numbers' spread.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from nibbletune.adapters.config import TaskType
from nibbletune.data import task_columns
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.fields import text_of
from nibbletune.data.readers import Cell
from nibbletune.data.records import Record
from nibbletune.data.row_encoder import Draft, RowEncoder, Skip
from nibbletune.data.texts import TextEncoder, answer_of, has_text
from nibbletune.errors import NibbletuneError, log
from nibbletune.figures import number
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.classes import can_have
from nibbletune.kernels import sent
from nibbletune.models.sources import Source
from nibbletune.tasks.findings import Finding, Scatter
from nibbletune.tasks.heads import HeadTask, label_settings, last_layer, predicts_numbers
from nibbletune.tasks.padded import shortest
from nibbletune.tasks.task import Fit, Outcome, Scales

_MISSING = {"", "na", "n/a", "nan", "null", "none"}
_NO_DIGIT = re.compile(r"[\s$€£¥'\u2019%]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_LARGEST = 1e15  # its square is still far from float32's limit
_FAR_FROM_ZERO = 30  # standard deviations
_MANY_NUMBERS, _ROWS_FOR_THE_MEAN, _RIDGE = 20, 256, 1e-4


@dataclass
class Regress(HeadTask):
    name, noun = "regress", "a model that predicts a number"
    headlines = ("rmse",)
    head, pipeline_tag = TaskType.SEQ_CLS, "text-classification"
    dtype = "float32"  # 16 bits would round a prediction to two or three digits
    defaults = {"num_labels": 1, "problem_type": "regression"}  # noqa: RUF012

    mean: float = 0.0
    unit: float = 1.0  # the power of two next to the standard deviation
    is_new: bool = False

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        return source.label_head == cls.head and predicts_numbers(source.config())

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        config, stored = source.config(), cls.stored_in(source)
        if not stored and (
            data.legacy or config.is_encoder_decoder or not can_have(config, cls.head)
        ):
            return Fit.NO
        if not (rows := data.sample(cls.columns(data.columns))):
            return Fit.NO
        if stored or not rows[0].answered:
            return Fit.LIKELY if stored else Fit.NO
        try:
            values = {value for row in rows if (value := _number(*answer_of(row))) is not None}
        except NibbletuneError:
            return Fit.NO
        name = answer_of(rows[0])[0]
        is_score = name in task_columns.SCORES and not data.columns.label
        if is_score or any(value % 1 for value in values):
            return Fit.SURE
        return Fit.LIKELY if name == "target" and len(values) > _MANY_NUMBERS else Fit.POSSIBLE

    def tokenizer(self, source: Source) -> Any:
        if not self.is_new and (count := source.config().num_labels) > 1:
            raise NibbletuneError(
                f"The head of {source.base} predicts {count} numbers (regression), and "
                "nibbletune's commands take heads that predict one."
            )
        return source.tokenizer()

    @classmethod
    def for_training(cls, source: Source, data: DataSets) -> Self:
        stored = cls.stored_in(source)
        values = np.fromiter(_numbers_in(data), float)
        if not len(values):
            raise NibbletuneError(f"{data.name} has no row with a text and a number.")
        spread = values.std() or abs(values.mean()) or 1
        return cls(float(values.mean()), 2.0 ** round(math.log2(spread)), is_new=not stored)

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.regress(given)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting)

    def head_settings(self, config: Any) -> dict[str, Any]:
        return label_settings(["score"]) | {"problem_type": "regression"}

    @torch.no_grad()
    def start(self, model: Any, tokenizer: Any, examples: Examples) -> None:
        """A new head begins by predicting the mean."""
        if abs(self.mean) + self.unit > torch.finfo(model.dtype).max:
            raise NibbletuneError(
                f"float16 cannot hold numbers around {number(self.mean)}. Leave --dtype out."
            )
        if not self.is_new:
            return
        layer = last_layer(model)
        layer.weight.mul_(self.unit)
        if layer.bias is not None:
            layer.bias.fill_(self.mean)
            return
        # A decoder's head has no bias. A direction that all its inputs share stands in for one.
        if abs(self.mean) > _FAR_FROM_ZERO * self.unit:
            log.warning(
                f"The numbers lie close together around {number(self.mean)}, which a decoder "
                "learns slowly. Subtract that from each, or take an encoder."
            )
        seen, inputs = [], []
        with (
            layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])),
            self.runner(model) as runner,
        ):
            for group in runner.passes(list(examples.spread(_ROWS_FOR_THE_MEAN))):
                runner.logits(group)
                inputs += [
                    row[len(each) - 1].cpu() for row, each in zip(seen.pop(), group, strict=True)
                ]
        rows = torch.stack(inputs).double()
        products = rows @ rows.T
        products.diagonal().add_(_RIDGE * products.diagonal().mean())
        drawn = layer.weight[0].cpu().double()
        layer.weight.copy_(drawn + torch.linalg.solve(products, self.mean - rows @ drawn) @ rows)

    def scales(self, model: Any) -> Scales:
        return Scales(self.unit**2, dict.fromkeys(last_layer(model).parameters(), self.unit))

    def losses(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        expected = sent(torch.tensor(list(map(self.expected, examples))), logits.device)
        return (logits[:, 0] - expected).square()

    def expected(self, example: Example) -> float:
        return example.extras["number"]

    def read(self, logits: torch.Tensor, example: Example) -> dict[str, Any]:
        return {"prediction": shortest(logits[0])}

    @property
    def typical_prediction(self) -> dict[str, Any]:
        return {"prediction": 0.5}

    def shown(self, answer: Any, example: Example, tokenizer: Any) -> str:
        return f"{answer:,.6g}" if abs(answer) < 1e5 else number(answer)

    def metrics(self, outcomes: Sequence[Outcome], examples: Examples) -> dict[str, Any]:
        expected, predicted, _ = np.array(outcomes, dtype=float).T
        varies = np.ptp(expected) > 0 and np.ptp(predicted) > 0
        spearman = np.corrcoef(_ranks(expected), _ranks(predicted))[0, 1] if varies else None
        return {
            "rmse": math.sqrt(np.mean((predicted - expected) ** 2)),
            "spearman": None if spearman is None else float(spearman),
        }

    def findings(
        self, outcomes: Sequence[Outcome], examples: Examples, tokenizer: Any
    ) -> Iterator[Finding]:
        yield Scatter("Predictions", [(each.expected, each.predicted) for each in outcomes])
        yield from super().findings(outcomes, examples, tokenizer)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def _numbers_in(data: DataSets) -> Iterator[float]:
    for place, row in data.fields(Regress.columns(data.columns)):
        try:
            value = _number(*answer_of(row))
        except NibbletuneError as error:
            raise NibbletuneError(f"{place}: {error}") from None
        if value is not None and has_text(row):
            yield value


def _number(name: str, value: Any) -> float | None:
    """As people write them: 1,5 and $1,234.50 and 15%. None for an empty cell."""
    if isinstance(value, Cell) and type(value.value) in (int, float):
        value = value.value
    written = text_of(value, name).strip()
    if written.lower() in _MISSING:
        return None
    text = _NO_DIGIT.sub("", written.lower().replace("\u2212", "-"))
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise NibbletuneError(
            f"'{name}' is {written}, where the comma could mark thousands or decimals. Write "
            "the numbers without a thousands mark, and with a point for decimals."
        )
    if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?", text) and not re.fullmatch(
        r"[-+]?0,\d+", text
    ):
        text = text.replace(",", "")
    elif re.fullmatch(r"[-+]?\d{1,3}((\.\d{3})+,\d*|(\.\d{3}){2,})", text):
        text = text.replace(".", "")
    text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text):
        raise NibbletuneError(f"'{name}' must be a number, not '{written[:40]}'.")
    if abs(found := float(text) / (100 if written.endswith("%") else 1)) > _LARGEST:
        raise NibbletuneError(f"'{name}' is {written[:40]}, and the limit is {_LARGEST:g}.")
    return found


class _Encoder(TextEncoder):
    _lowest, _highest = math.inf, -math.inf

    def answered(self, draft: Draft, name: str, value: Any) -> Draft:
        if (found := _number(name, value)) is None:
            raise Skip("no number")
        self._lowest, self._highest = min(self._lowest, found), max(self._highest, found)
        return draft._replace(extras={"number": found})

    def describe(self, rest: Iterable[Record]) -> list[str]:
        lowest, highest = self._lowest, self._highest
        self._lowest, self._highest = math.inf, -math.inf
        return [f"numbers from {lowest:,.6g} to {highest:,.6g}"] if lowest <= highest else []


TASK = Regress
