"""What `train` returns."""

from dataclasses import dataclass, field
from typing import Any

from nibbletune import devices
from nibbletune.formats.run import Progress, ScoreRecord
from nibbletune.objectives.table import SUPERVISED
from nibbletune.settings import TrainConfig
from nibbletune.training.placement import Placement


@dataclass(frozen=True)
class TrainResult:
    """Of the whole run, however often it was resumed."""

    out: str
    steps: int
    tokens: int  # prompts and answers; there is no padding
    seconds: float
    tokens_per_second: float
    peak_memory_mb: float
    train_loss: float | None  # the mean over every supervised token of the run
    eval_loss: float | None  # these two are of the adapter that was written
    eval_accuracy: float | None
    backend: str
    device: str
    dtype: str
    skipped_steps: int = 0
    best_step: int | None = None
    task: str = ""
    matmul: str = "float"  # or "int8", if any products were in integers
    eval_metrics: dict[str, float] = field(default_factory=dict)  # as `eval` names them
    objective: str = SUPERVISED
    eval_before: dict[str, float | None] = field(default_factory=dict)  # the loss and the metrics
    auto: dict[str, Any] = field(default_factory=dict)  # the settings that --auto chose
    verdict: str = field(default="", compare=False)


def written_score(progress: Progress, config: TrainConfig) -> ScoreRecord | None:
    return (progress.best if config.ends_at_best else None) or progress.latest


def result_of(progress: Progress, config: TrainConfig, place: Placement, task: str) -> TrainResult:
    scored = written_score(progress, config)
    targets, before = progress.supervised_tokens, progress.before
    return TrainResult(
        out=str(config.out),
        steps=progress.step,
        tokens=progress.tokens,
        seconds=progress.seconds,
        tokens_per_second=progress.tokens / progress.seconds if progress.step else 0.0,
        peak_memory_mb=devices.peak_memory_mb(place.device),
        train_loss=progress.summed_loss / targets if targets else None,
        eval_loss=scored.loss if scored else None,
        eval_accuracy=scored.accuracy if scored else None,
        backend=place.backend,
        device=str(place.device),
        dtype=devices.dtype_name(place.dtype),
        skipped_steps=progress.skipped_steps,
        best_step=progress.best.step if progress.best else None,
        task=task,
        matmul="int8" if progress.eight_bit else "float",
        eval_metrics=scored.figures if scored else {},
        objective=config.objective or SUPERVISED,
        eval_before={"loss": before.loss, **before.figures} if before else {},
        auto=dict(progress.auto.chosen) if progress.auto else {},
    )
