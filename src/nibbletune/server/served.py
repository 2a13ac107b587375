"""The models on offer: a run and its base, which share their weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.examples import Example
from nibbletune.decoding.engine import Engine, parse_matmul
from nibbletune.decoding.limits import stop_tokens
from nibbletune.decoding.style import Style
from nibbletune.errors import NibbletuneError, log
from nibbletune.hf.classes import LABEL_HEADS
from nibbletune.hf.gguf_names import lasting_name
from nibbletune.jobs.frozen_model import Loader
from nibbletune.models.sources import Source, resolve
from nibbletune.models.taught import prompting_of
from nibbletune.server.prompts import Prompts
from nibbletune.server.rows import Rows
from nibbletune.tasks.embed import Embed
from nibbletune.tasks.table import own_task, require_trained, tasks_for
from nibbletune.tasks.task import Prediction, Predictor, Task
from nibbletune.tasks.writing import WritingTask


@dataclass(frozen=True)
class Served:
    name: str
    given_name: str  # a folder's whole path, which a request may use too
    task: Task
    rows: Rows


@dataclass(frozen=True)
class Writer(Served):
    prompts: Prompts
    engine: Engine


@dataclass(frozen=True)
class Scorer(Served):
    """A model that gives labels, numbers or vectors."""

    predict: Callable[[Sequence[Sequence[Example]]], list[Prediction]]


class _Predictors(ExitStack):
    """One is open at a time, since its speed-ups hold on to the adapter that was on."""

    def __init__(self, task: Task, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self._task, self._model, self._tokenizer = task, model, tokenizer
        self._open: dict[bool, Predictor] = {}

    def predict(self, is_base: bool, rows: Sequence[Sequence[Example]]) -> list[Prediction]:
        if is_base not in self._open:
            self._open.clear()
            self.close()
            self.enter_context(self._model.disable_adapter() if is_base else nullcontext())
            predictor = self._task.predictor(self._model, self._tokenizer, Style())
            self._open[is_base] = self.enter_context(predictor)
        return list(self._open[is_base](rows))


@contextmanager
def opened(given: str, quant: Any, device: str, dtype: str, matmul: str) -> Iterator[list[Served]]:
    """The model, and then its base if it has an adapter."""
    source, matmul = resolve(given), parse_matmul(matmul)
    tasks = tasks_for(source)
    bare = tasks.get(Embed.name) or next(iter(tasks.values()))  # a bare encoder gives vectors
    task = require_trained(own_task(source) or bare, source)
    if task.draws:
        raise NibbletuneError(f"{given} is {task.noun}. Use `nibbletune generate` or `predict`.")
    if isinstance(task, WritingTask):
        with suppress(NibbletuneError):  # it is then served for text alone
            task.expect_images()
    load, rows = Loader.of(task, device, dtype), Rows(source, task)
    names = {False: (_short(given), given)}  # by whether it is the base
    if source.adapter and task.head not in LABEL_HEADS:  # the base's head would be untrained
        base = str(source.original.source)
        names[True] = _short(base) + "-base" * (_short(base) == _short(given)), base
    model = load(source, quant).eval()
    with ExitStack() as stack, torch.no_grad():
        served = list[Served]()
        if isinstance(task, WritingTask):
            task.require_usable(model)
            for is_base, name in names.items():
                asked, own = _as_base(source, task, rows) if is_base else (source, rows)
                with model.disable_adapter() if is_base else nullcontext():
                    stops = stop_tokens(model, own.tokenizer)
                size = {"image_size": prompting_of(source, rows.tokenizer).image_size}
                taught = prompting_of(asked, own.tokenizer).model_copy(update=size)
                prompts = Prompts(task, model, source.config(), own.tokenizer, taught, stops)
                engine = stack.enter_context(Engine.open(model, matmul, is_base))
                served.append(Writer(*name, task, own, prompts, engine))
            if prompting_of(source, rows.tokenizer).system:
                log.warning("A chat without a system message gets the one it was trained with.")
        else:
            predictors = stack.enter_context(_Predictors(task, model, rows.tokenizer))
            for is_base, name in names.items():
                served.append(Scorer(*name, task, rows, partial(predictors.predict, is_base)))
        yield served


def _as_base(run: Source, task: Task, rows: Rows) -> tuple[Source, Rows]:
    """The base is asked in its own way. Lacking a chat template, it is asked as the run is."""
    with suppress(NibbletuneError):  # a run that has its own copy of the weights may outlive it
        base = Source(str(run.original.source), run.original.revision)
        if (own := Rows(base, task)).tokenizer.chat_template:
            return base, own
    return run, rows


def _short(name: str) -> str:
    """Clients need not see this machine's paths."""
    return Path(lasting_name(name)).name if Path(name).exists() else name
