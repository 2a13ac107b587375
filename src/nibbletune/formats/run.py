"""nibbletune.json: which base an adapter belongs on, and how it was trained (docs/formats.md)."""

import json
import os
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from nibbletune.adapters.config import TaskType
from nibbletune.errors import NibbletuneError
from nibbletune.formats.prompting import Prompting
from nibbletune.settings import QUANT_TYPES

RECORD_FILE = "nibbletune.json"
METRICS_FILE = "metrics.jsonl"
REFERENCE_FILE = "reference.safetensors"
BASE_FOLDER = "base"
CHECKPOINTS_FOLDER = "checkpoints"
FORMAT_VERSION = 1

_HEADS = {"causal-lm": TaskType.CAUSAL_LM, "classify": TaskType.SEQ_CLS}


class BaseRecord(BaseModel):
    source: str | None = None  # a Hub name or an absolute path
    relative_source: str | None = None  # from the run, for when both folders have moved
    revision: str | None = None
    fingerprint: str | None = None
    sample: list[float] | None = None  # for when there are no files to fingerprint
    task: str | None = None  # one of _HEADS; `architecture` tells any other head
    architecture: str | None = None  # the class that the adapter was trained on
    config_changes: dict[str, Any] = {}  # to the stored config: labels, a rope factor and the like
    config: dict[str, Any] = {}  # the text model's, as it was in training
    checksums: dict[str, str] = {}  # of each frozen float tensor

    @property
    def head(self) -> TaskType | None:
        return _HEADS.get(self.task or "")

    def with_head(self, head: TaskType | None) -> "BaseRecord":
        task = next((name for name in _HEADS if _HEADS[name] == head), None)
        return self.model_copy(update={"task": task})

    def locate(self, run: Path) -> str | None:
        """Prefers the neighbouring folder or file only when the recorded one is gone."""
        if self.source and self.relative_source and not Path(self.source).exists():
            neighbour = (run / self.relative_source).resolve()
            if neighbour.exists():
                return str(neighbour)
        return self.source

    def seen_from(self, run: Path) -> "BaseRecord":
        source, run = Path(self.source or ""), run.resolve()
        if not source.is_absolute() or source.anchor != run.anchor:
            return self
        relative = Path(os.path.relpath(source, run)).as_posix()
        return self.model_copy(update={"relative_source": relative})


class QuantRecord(BaseModel):
    type: str
    block_size: int
    double_quant: bool
    skip_modules: list[str]
    layer_types: list[str] = ["linear"]
    packed_hash: str

    @property
    def is_in_blocks(self) -> bool:
        """Another tool's, which we cannot make again from floats."""
        return self.type not in QUANT_TYPES


class DataRecord(BaseModel):
    name: str
    examples: int
    digest: str  # of their tokens, masks and labels


class ScoreRecord(BaseModel):
    step: int
    loss: float | None  # None if it was not finite
    accuracy: float | None = None
    metrics: dict[str, float] = {}  # the task's others

    @property
    def figures(self) -> dict[str, float]:
        return ({} if self.accuracy is None else {"accuracy": self.accuracy}) | self.metrics


class AutoRecord(BaseModel):
    """What --auto has chosen and seen."""

    chosen: dict[str, Any] = {}  # settings
    trials: list[tuple[float, float | None]] = []  # each rate, and its held-out loss
    scores: list[ScoreRecord] = []
    seconds: float = 0.0  # of --time
    score_seconds: float = 0.0
    ended: Literal["plateau", "time", "limit"] | None = None


class EightBitRecord(BaseModel):
    """The layers whose products training computes in integers."""

    forward: list[str]
    backward: list[str]


class Progress(BaseModel):
    """What `train` was given, and how far it has come."""

    model: str  # a Hub name or an absolute path
    data: list[DataRecord]
    eval_data: list[DataRecord]
    machine: str  # what decides the last bits of a sum
    tokens_per_pass: int | None = None  # so does this, which depends on the memory that was free
    loss_scale: float | None = None  # in float16
    eight_bit: EightBitRecord | None = None  # and this; None if all products are in float
    began: date | None = None  # what a chat template takes for today
    attempt: int = 1  # one more than that of the run which it replaces
    finished: bool = False

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    supervised_tokens: int = 0  # these two leave skipped steps out
    summed_loss: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    witness: int | None = None  # an example that had a finite loss, to try the weights on

    auto: AutoRecord | None = None
    held_out: int = 0  # examples
    before: ScoreRecord | None = None  # of the model as the run began
    latest: ScoreRecord | None = None
    best: ScoreRecord | None = None
    scores_since_best: int = 0
    reference_checksum: str | None = None  # of REFERENCE_FILE, if the objective keeps one


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    written_by: str = Field(default_factory=lambda: f"nibbletune {version('nibbletune')}")
    base: BaseRecord
    own_base: bool = False  # the packed base is in BASE_FOLDER, and cannot be derived again
    quantization: QuantRecord | None
    settings: dict[str, Any] | None = None
    progress: Progress | None = None
    prompting: Prompting | None = None
    adapter_checksum: str | None = None
    end_tokens: list[int] | None = None  # that answers were taught to end with


def write_record(folder: Path, record: RunRecord) -> None:
    (folder / RECORD_FILE).write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_record(folder: Path) -> RunRecord | None:
    """None for an adapter that another tool wrote."""
    path = folder / RECORD_FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            return RunRecord.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise NibbletuneError(f"{path} is damaged: {error}") from None
    raise NibbletuneError(
        f"{path} has format {stored['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade nibbletune."
    )


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Nothing depends on them, so a file that is gone or cut short gives what it has."""
    lines = []
    with suppress(OSError, ValueError), (folder / METRICS_FILE).open("rb") as file:
        for line in file:
            lines.append(json.loads(line))
    return lines


def owns_its_base(folder: Path) -> bool:
    try:
        record = read_record(folder)
    except NibbletuneError:
        return False
    return bool(record and record.own_base)


def keeps_reference(folder: Path) -> bool:
    record = read_record(folder)
    return bool(record and record.progress and record.progress.reference_checksum)


def require_room_for_base(folder: Path) -> None:
    if (folder / BASE_FOLDER).exists() and not owns_its_base(folder):
        raise NibbletuneError(f"{folder / BASE_FOLDER} is in the way of this adapter's own base.")
