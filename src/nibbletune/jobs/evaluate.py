"""The eval job: a model's loss on some data, and its task's metrics."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.errors import NibbletuneError, log, muted
from nibbletune.formats import reference
from nibbletune.hf import vocabulary
from nibbletune.jobs.divergence import divergence
from nibbletune.jobs.frozen_model import Loader
from nibbletune.jobs.matching import count_answers, match_answers
from nibbletune.jobs.scoring import DEFAULT_NEW_TOKENS, objective_for_scoring
from nibbletune.models.loading import packing_of
from nibbletune.models.sources import Source, StrPath, resolve
from nibbletune.objectives.objective import Score
from nibbletune.objectives.reference import Reference
from nibbletune.objectives.table import SUPERVISED, for_task
from nibbletune.processes import ONE_PROCESS
from nibbletune.settings import ObjectiveSettings, given_data_sets
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.table import choose_task, require_trained
from nibbletune.tasks.task import Task

_LARGEST_EXPONENT = 700  # JSON has no infinity


@dataclass(frozen=True)
class Evaluation:
    """Each of `metrics` is an attribute too, such as `micro_f1`."""

    loss: float
    perplexity: float | None  # None where the loss is not one of predicting the data
    tokens: int  # the targets over which the loss is the mean
    examples: int
    accuracy: float | None = None  # these two are a classifier's
    macro_f1: float | None = None
    kl_divergence: float | None = None  # these two are against another model
    top1_agreement: float | None = None
    task: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    base: dict[str, float | None] | None = None  # the loss and metrics without a run's adapter
    objective: str = SUPERVISED
    against: dict[str, float | None] | None = None  # the other model's loss and metrics

    @property
    def forgotten(self) -> float | None:
        """For a run that writes, with `against`: the share by which the adapter has raised the
        perplexity. Quantization's part is left out, since the base has that too."""
        writes = self.task in ("causal-lm", "seq2seq") and self.perplexity
        before = self.base["loss"] if self.base and self.against and writes else None
        return math.expm1(min(self.loss - before, _LARGEST_EXPONENT)) if before else None

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["metrics"][name]
        except KeyError:
            raise AttributeError(f"This evaluation has no '{name}'.") from None

    def to_dict(self) -> dict[str, Any]:
        """As `eval --json` prints it."""
        fields = {key: value for key, value in asdict(self).items() if key != "metrics"}
        return fields | {"forgotten": self.forgotten} | self.metrics


def evaluate(
    model: StrPath,
    data: Any,
    *,
    task: str | None = None,
    objective: str | None = None,
    reward: Any = None,
    chosen_column: str | None = None,
    rejected_column: str | None = None,
    quant: Any = None,
    generate: bool = False,
    max_new_tokens: int | None = None,
    base: bool = True,
    against: StrPath | None = None,
    template: str | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    image_size: int | None = None,
    language: str | None = None,
    prompt: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    **columns: str | None,
) -> Evaluation:
    """Scores a model or a run on held-out data. The arguments are the flags of `eval`."""
    source, data = resolve(model), given_data_sets(data)
    flags = {**Columns.checked(columns), "task": task, "encoding": encoding}
    settings = ObjectiveSettings(
        objective=objective,
        reward=reward,
        chosen_column=chosen_column,
        rejected_column=rejected_column,
    )
    named, judge = objective_for_scoring(source, settings, flags, data, max_new_tokens)
    kind = choose_task(source, judge.task or task, DataSets(data, named, encoding, held_out=True))
    chosen = require_trained(kind, source)
    judge = for_task(judge, chosen)
    other = resolve(against) if against else None
    shared_words = _words_in_common(chosen, source, other, against) if other else math.inf
    media = {"image_size": image_size, "language": language, "prompt": prompt}
    reader = Reader.of(
        source, named, max_length, chosen, template, encoding=encoding, as_taught=True, media=media
    )
    if reader.asking.system:
        log.warning("Rows without a system prompt get the one that the model was trained with.")
    read = replace(reader, layout=judge).read(data, held_out=True)
    if read.highest_token >= shared_words:
        raise NibbletuneError(f"The data uses an added token, which --against {against} lacks.")

    plain, limit = read.examples, DEFAULT_NEW_TOKENS if max_new_tokens is None else max_new_tokens
    if judge.task and (generate or other):
        plain = plain.changed(judge.plain)
    generate = generate and not chosen.scores_by_writing
    if generate:
        count_answers(chosen, plain)

    def measure(model: Any, *, generate: bool = generate) -> Score:
        with judge.attached(chosen, model, None), chosen.runner(model) as runner:
            score = judge.score(chosen, runner, read.examples, ONE_PROCESS, shown=True)
        if not (generate and math.isfinite(score.loss)):
            return score
        matched = match_answers(chosen, model, reader.tokenizer, plain, limit)
        return replace(score, metrics=score.metrics | matched)

    load = Loader.of(chosen, device, dtype)
    chosen.before_loading(read.examples, load.device, load.dtype)
    loaded = load(source, quant)
    began = None
    if judge.needs_reference:  # which remembers what the first model gives
        judge.reference = Reference()
        began = _as_it_began(source, loaded, load, measure)
    score = measure(loaded)
    if not math.isfinite(score.loss):
        raise NibbletuneError(f"The loss is not finite in {loaded.dtype}. Try --dtype float32.")
    result = Evaluation(
        score.loss,
        None
        if judge.task or not chosen.has_perplexity
        else math.exp(min(score.loss, _LARGEST_EXPONENT)),
        score.targets,
        len(read.examples),
        score.metrics.get("accuracy"),
        score.metrics.get("macro_f1"),
        task=chosen.name,
        metrics=score.metrics,
        objective=judge.name,
    )
    if other:
        kl, agreement = divergence(chosen, loaded, second := load(other), plain)
        if not math.isfinite(kl):
            raise NibbletuneError(
                f"{against} is not finite in {loaded.dtype}. Try --dtype float32."
            )
        result = replace(result, kl_divergence=kl, top1_agreement=agreement)
        if not judge.task:
            with muted():  # it would repeat the notes
                result = replace(result, against=_figures_of(measure(second, generate=False)))
        del second
    if not (base and source.adapter):
        return result
    if judge.needs_reference:
        return replace(result, base={"loss": began.loss, **began.figures} if began else None)
    if source.record and source.record.own_base:
        words = loaded.config.get_text_config().vocab_size if chosen.has_words else 0
        del loaded
        if not (loaded := _original(source, load, words)):
            return result
    else:
        loaded = loaded.unload()
    with muted():  # it would repeat the notes
        return replace(result, base=_figures_of(measure(loaded)))


def _figures_of(score: Score) -> dict[str, float | None]:
    return {"loss": score.loss if math.isfinite(score.loss) else None, **score.figures}


def _as_it_began(
    source: Source, model: Any, load: Loader, measure: Callable[[Any], Score]
) -> Score | None:
    """Of the reference that the run kept or, if it kept none, of the base."""
    if not source.adapter:
        log.warning("The model has no adapter, and so no reference to measure rewards against.")
        return None
    if tensors := reference.read(source.adapter):
        with muted():  # the notes will come again
            return Reference(tensors).run(model, partial(measure, model))
    if source.record and source.record.own_base:
        original = _original(source, load, model.config.get_text_config().vocab_size)
        return original and measure(original)
    with model.disable_adapter(), muted():
        return measure(model)


def _original(source: Source, load: Loader, words: int) -> Any:
    """A run's own base is right only with the adapter, so the original is packed afresh."""
    assert source.record and source.record.quantization
    first, packing = source.original, source.record.quantization
    plain = replace(
        source, base=str(first.source), revision=first.revision, adapter=None, record=None
    )
    try:
        model = load(plain, packing_of(packing))
    except NibbletuneError as error:
        log.warning(f"The base is not scored. {error}")
        return None
    if words and words > model.config.get_text_config().vocab_size:
        vocabulary.grow(model, words)
    return model


def _words_in_common(task: Task, source: Source, other: Source, name: object) -> int:
    """One past the last of them. A run may have added more."""
    if not task.has_odds:
        raise NibbletuneError(
            f"--against compares the probabilities of tokens or classes, and is not for "
            f"{task.noun} of this kind."
        )
    theirs = other.tokenizer().get_vocab()
    if not theirs.items() <= source.tokenizer().get_vocab().items():
        raise NibbletuneError(f"--against {name} has another tokenizer, so it cannot be compared.")
    heads = [(each.label_head, each.label_head and each.labels()) for each in (source, other)]
    if heads[0] != heads[1]:
        raise NibbletuneError(f"--against {name} has another task or other labels.")
    return int(max(theirs.values())) + 1
