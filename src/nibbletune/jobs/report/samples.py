"""What the report shows of the model at work: a few answers, and the task's findings."""

import base64
import io
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from nibbletune.data.examples import Example, Examples
from nibbletune.data.media import Media
from nibbletune.errors import NibbletuneError, log
from nibbletune.jobs.report.recital import Recital, ask_again
from nibbletune.objectives.objective import Score
from nibbletune.objectives.table import own_objective
from nibbletune.processes import ONE_PROCESS
from nibbletune.progress import progress_bar
from nibbletune.settings import TrainConfig
from nibbletune.tasks.findings import Finding
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.writing import WritingTask
from nibbletune.training.trainer import Trainer

_EXAMPLES_JUDGED = 200
_POSITIONS_JUDGED = 48_000  # of images or sound: 32 of Whisper's windows


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    before: str
    after: str


@dataclass(frozen=True)
class Showing:
    samples: list[Sample] = field(default_factory=list)
    judged: int = 0  # the examples that the findings are of
    findings: list[Finding] = field(default_factory=list)
    recital: Recital | None = None


def showing(
    config: TrainConfig,
    trainer: Trainer,
    reader: Reader,
    score: Score | None,
    *,
    has_trained: bool,
) -> Showing:
    """The result is already written, and nothing here may fail the run."""
    count = config.samples if has_trained and not config.shard else 0
    model, objective, held_out = trainer.runner.model, trainer.objective, trainer.held_out
    examples = held_out or trainer.examples
    try:
        return Showing(
            draw_samples(model, reader, [*map(objective.plain, examples.spread(count))]),
            *draw_findings(model, reader, examples, score, may_run=bool(count)),
            ask_again(model, reader, objective, trainer.examples, held_out) if count else None,
        )
    except Exception as error:  # not every model that trains can generate, or has the memory
        log.warning(f"The report has no sample answers: {error}")
        return Showing()


@torch.no_grad()
def draw_samples(model: Any, reader: Reader, chosen: list[Example]) -> list[Sample]:
    if not chosen:
        return []
    with progress_bar("samples", 2 * len(chosen)) as bar:
        with model.disable_adapter():
            before = reader.task.samples(model, reader.tokenizer, chosen)
        bar.advance(len(chosen))
        after = reader.task.samples(model, reader.tokenizer, chosen)
        bar.advance(len(chosen))
    return [Sample(*first, second[2]) for first, second in zip(before, after, strict=True)]


def draw_findings(
    model: Any, reader: Reader, examples: Examples, score: Score | None, *, may_run: bool
) -> tuple[int, list[Finding]]:
    """With the number of examples that they are of. `score` is that of `examples`, if known."""
    task = reader.task
    if not score:
        if not may_run or isinstance(task, WritingTask) or task.draws:
            return 0, []
        affordable = int(_POSITIONS_JUDGED / examples.lengths.mean()) if task.has_media else None
        examples = examples.spread(min(_EXAMPLES_JUDGED, affordable or _EXAMPLES_JUDGED))
        with task.runner(model) as runner:
            score = own_objective(task).score(task, runner, examples, ONE_PROCESS, shown=False)
    return len(examples), list(task.findings(score.outcomes, examples, reader.tokenizer))


def inline_pictures(shown: str, side: int) -> list[str]:
    """Those that go with a text, as addresses that hold them."""
    addresses = []
    for each in getattr(shown, "pictures", ()):
        from nibbletune.data.media.pictures import read_picture, within

        with suppress(NibbletuneError):  # the file is gone
            picture = read_picture(each) if isinstance(each, Media) else each
            within(picture, side).save(file := io.BytesIO(), "JPEG", quality=85)
            addresses.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return addresses
