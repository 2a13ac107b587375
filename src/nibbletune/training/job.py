"""The train job: settings in, a run folder out."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch

from nibbletune import devices, kernels
from nibbletune.api import adapter_files
from nibbletune.api.loading import load_source
from nibbletune.api.peft_model import get_peft_model
from nibbletune.api.sources import Source, resolve
from nibbletune.data.examples import Dataset
from nibbletune.data.labelled import read_labels
from nibbletune.data.records import Columns
from nibbletune.errors import NibbletuneError
from nibbletune.formats.output import new_result
from nibbletune.formats.run import METRICS_FILE, require_room_for_base
from nibbletune.hf.loading import CAUSAL_LM, CLASSIFY
from nibbletune.progress import say
from nibbletune.quant.model import count_parameters
from nibbletune.training.choices import ADAPTER_SETTINGS, choose_adapter, choose_quant
from nibbletune.training.config import TrainConfig
from nibbletune.training.evaluation import score
from nibbletune.training.inputs import Reader, stored_labels, with_label_column
from nibbletune.training.loop import StepMetrics, run_steps
from nibbletune.training.loss import loss_for
from nibbletune.training.packing import plan_steps


@dataclass(frozen=True)
class TrainResult:
    out: str
    steps: int
    tokens: int  # prompts and answers; there is no padding
    seconds: float
    tokens_per_second: float
    peak_memory_mb: float
    train_loss: float | None  # the mean over every supervised token of the run
    eval_loss: float | None
    eval_accuracy: float | None
    backend: str
    device: str
    dtype: str


def train(config: TrainConfig) -> TrainResult:
    """Trains an adapter and writes the run to `config.out`."""
    device = devices.choose_device(config.device)
    dtype = devices.choose_dtype(config.dtype, device)
    backend = kernels.backend_for(torch.empty(0, device=device)).name
    source = resolve(config.model)
    columns = Columns(
        config.prompt_column, config.completion_column, config.text_column, config.label_column
    )
    labels = _labels(config, source, columns)
    quant, adapter = (
        choose_quant(config, source),
        choose_adapter(config, source, classify=bool(labels)),
    )
    reader = Reader.of(source, columns, config.max_length, labels)
    if config.init == "loftq" or (source.record and source.record.own_base):
        require_room_for_base(config.out)

    with new_result(config.out, overwrite=config.overwrite, inputs=source.folders()) as stage:
        data, held_out = _read(config, reader)
        steps = plan_steps(data.examples, config)

        torch.manual_seed(config.seed)  # loading draws a new head
        task, head = (CLASSIFY, _head(labels, reader, source)) if labels else (CAUSAL_LM, {})
        model = load_source(source, quant=quant, task=task, device=device, dtype=dtype, **head)
        highest = max(dataset.highest_token() for dataset in filter(None, (data, held_out)))
        if adapter and reader.words and highest >= reader.words:
            model.resize_token_embeddings(len(reader.tokenizer))
        torch.manual_seed(config.seed)
        if adapter:
            get_peft_model(model, adapter)
        model.set_adapter(model.active_adapter)
        count = count_parameters(model)
        say(
            f"{count.trainable:,} trainable and {count.quantized:,} quantized of {count.total:,} "
            f"parameters; {devices.dtype_name(dtype)} on {device} ({backend})"
        )

        history: list[StepMetrics] = []
        with (
            loss_for(model, classify=bool(labels)) as loss_of,
            (stage / METRICS_FILE).open("w") as metrics,
        ):
            start = time.perf_counter()
            for step in run_steps(loss_of, steps, config):
                history.append(step)
                print(json.dumps(asdict(step)), file=metrics, flush=True)
            seconds = time.perf_counter() - start
            scored = score(loss_of, held_out.examples) if held_out else None
            if scored:
                print(json.dumps({"step": len(steps), "eval_loss": scored.loss}), file=metrics)

        used = {"task": task, "max_length": reader.max_length}
        used |= {"device": str(device), "dtype": devices.dtype_name(dtype)}
        unused = {"out", "overwrite"} | (set() if adapter else ADAPTER_SETTINGS)
        settings = config.model_dump(mode="json", exclude=unused) | used
        adapter_files.write(model, model._active, stage, config.out, settings)
        reader.tokenizer.save_pretrained(stage)

    tokens = sum(step.tokens for step in history)
    targets = sum(step.supervised_tokens for step in history)
    summed = sum(step.loss * step.supervised_tokens for step in history)
    return TrainResult(
        out=str(config.out),
        steps=len(history),
        tokens=tokens,
        seconds=seconds,
        tokens_per_second=tokens / seconds,
        peak_memory_mb=devices.peak_memory_mb(device),
        train_loss=summed / targets if targets else None,
        eval_loss=scored.loss if scored else None,
        eval_accuracy=scored.accuracy if scored else None,
        backend=backend,
        device=str(device),
        dtype=devices.dtype_name(dtype),
    )


def _labels(config: TrainConfig, source: Source, columns: Columns) -> list[str] | None:
    """A stored classifier keeps its own. None for a language model."""
    stored = stored_labels(source)
    if source.adapter and config.task not in (None, CLASSIFY if stored else CAUSAL_LM):
        raise NibbletuneError(f"{config.model} was trained for another task than {config.task}.")
    if config.task == CAUSAL_LM or (config.task is None and not stored):
        return None
    return stored or read_labels(config.data, with_label_column(columns))


def _head(labels: list[str], reader: Reader, source: Source) -> dict[str, Any]:
    """The settings of a classifier."""
    head: dict[str, Any] = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    if source.config().get_text_config().pad_token_id is None:
        # A decoder finds the last real token of a row by this.
        padding = reader.tokenizer.pad_token_id
        head["pad_token_id"] = reader.tokenizer.eos_token_id if padding is None else padding
    return head


def _read(config: TrainConfig, reader: Reader) -> tuple[Dataset, Dataset | None]:
    data = reader.read(config.data, may_add_tokens=True)
    template = reader.tokenizer.chat_template
    held_out = reader.read(config.eval_data, may_add_tokens=True) if config.eval_data else None
    if reader.tokenizer.chat_template != template:
        raise NibbletuneError("--eval-data holds conversations, and --data does not.")
    return data, held_out
