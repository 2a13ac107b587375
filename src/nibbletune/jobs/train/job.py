"""The train job: settings in, a run folder out."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from nibbletune import devices
from nibbletune.formats import reference
from nibbletune.formats.checkpoints import OBJECTIVE_FILE, OPTIMIZER_FILE, remove_attempts
from nibbletune.formats.output import output_folder
from nibbletune.formats.run import Progress
from nibbletune.jobs.report.pages import describe
from nibbletune.jobs.train.conflicts import ADAPTER_SETTINGS
from nibbletune.jobs.train.exportable import require_exportable_plan
from nibbletune.jobs.train.inputs import Inputs, objective_and_reader
from nibbletune.jobs.train.model import load_for_training, plan_model
from nibbletune.jobs.train.start import agreed_start
from nibbletune.models.plan import ModelPlan
from nibbletune.models.sources import resolve
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.reference import Reference
from nibbletune.objectives.table import SUPERVISED
from nibbletune.processes import joined, own_device
from nibbletune.progress import say
from nibbletune.quant.model import count_parameters
from nibbletune.settings import TrainConfig, data_sets
from nibbletune.training import products, resuming, signals, word_tables
from nibbletune.training.loop import Loop
from nibbletune.training.optimizer import Optimizer
from nibbletune.training.placement import Placement
from nibbletune.training.planning import Planner
from nibbletune.training.publishing import Trackers, open_repository, push
from nibbletune.training.saving import Bystander, Saver, require_room
from nibbletune.training.sharding import shard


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


def train(config: TrainConfig) -> TrainResult:
    """Trains an adapter and writes the run to `config.out`."""
    source, device = resolve(config.model), own_device(config.device)
    data = [
        each for each in (*data_sets(config.data), config.teacher) if isinstance(each, Path | str)
    ]
    with joined(device, shard=config.shard) as processes, ExitStack() as claim:
        if processes.is_main:
            claim.enter_context(output_folder(config.out, inputs=[*source.folders(), *data]))
            resuming.require_permission(config)
        resumed = resuming.record_to_resume(config)
        config, objective, reader = objective_and_reader(config, source, resumed)
        if not (config.task or objective.task):
            say(f"The task is {reader.task.name}; --task chooses another.")
        dtype = reader.task.dtype if config.dtype == "auto" else config.dtype
        place = Placement(device, devices.choose_dtype(dtype, device), processes)
        products.require_possible(config, place)
        plan, had_media = plan_model(config, source, reader.task), reader.task.has_media
        require_exportable_plan(config, source, reader)
        inputs = Inputs.read(config, source, reader, config.out if processes.is_main else None)
        if reader.task.has_media != had_media:  # some rows of a language model have images
            plan = plan_model(config, source, reader.task)
        objective.look_over(inputs.data.examples)
        settings = _settings_in_effect(config, place, plan, inputs)
        new = Progress(
            model=resuming.located(config.model),
            machine=place.machine,
            began=reader.asking.today,
            **inputs.records(),
        )
        start = agreed_start(config, settings, new, processes)
        trackers = Trackers(config.report_to or [])
        repository = (
            processes.is_main and config.push_to_hub and open_repository(config.push_to_hub)
        )
        if not start.progress.finished:
            _train_from(start, config, place, plan, inputs, objective, trackers)
        elif processes.is_main:
            say(f"{config.out} is already finished.")
            remove_attempts(config.out, before=start.progress.attempt)
        if repository:
            push(config.out, repository)
    return _result(start.progress, config, place, reader.task.name)


def _settings_in_effect(
    config: TrainConfig, place: Placement, plan: ModelPlan, inputs: Inputs
) -> dict[str, Any]:
    unused = {"out", "overwrite", "resume"} | (set() if plan.adapter else ADAPTER_SETTINGS)
    return config.model_dump(mode="json", exclude=unused) | {
        "task": inputs.reader.task.name,
        "max_length": inputs.reader.max_length,
        "device": str(place.device),
        "dtype": devices.dtype_name(place.dtype),
    }


def _train_from(
    start: resuming.Start,
    config: TrainConfig,
    place: Placement,
    plan: ModelPlan,
    inputs: Inputs,
    objective: Objective,
    trackers: Trackers,
) -> None:
    progress, processes, task = start.progress, place.processes, inputs.reader.task
    examples, held_out = inputs.split(config.eval_split, config.seed)
    if processes.is_main:
        require_room(config, plan.trainable, with_reference=objective.needs_reference)
    task.before_loading(chain(examples, held_out or ()), place.device, place.dtype)
    planner = Planner(config, place, plan, examples, progress, objective, task)
    model = load_for_training(config, place, plan, inputs, examples, start.checkpoint)
    _begin(objective, model, start.checkpoint)
    count = count_parameters(model)
    say(
        f"{count.trainable:,} trainable and {count.quantized:,} quantized of {count.total:,} "
        f"parameters; {devices.dtype_name(place.dtype)} on {place.device} ({place.backend})"
        + f", in {processes.world_size} processes"
        * (processes.world_size > 1)
    )
    settings = _settings_in_effect(config, place, plan, inputs)
    saver: Saver | Bystander = Bystander()
    if processes.is_main:
        tokenizer, prompting = inputs.reader.tokenizer, inputs.data.prompting
        saver = Saver(config, settings, start, model, tokenizer, prompting, trackers, objective)
    with signals.held_back() as stops, saver.opened():
        if config.shard:
            shard(model, place.device)
        elif task.has_words:
            if task.has_media:
                word_tables.put_towers_away(model, config.out.parent)
            word_tables.shrink(model, config.out.parent)
        optimizer = Optimizer(model, config, task.scales(model).weights)
        if start.checkpoint:
            optimizer.restore(load_file(start.checkpoint / OPTIMIZER_FILE))
            say(f"Resuming from {start.checkpoint}")
        with (
            objective.attached(task, model, planner.spare_memory),
            task.runner(model) as unplanned,
            planner.applied_to(unplanned) as runner,
        ):
            if not start.checkpoint and config.max_steps != 0:
                progress.eight_bit = products.choose(
                    config, place, task, runner, examples, objective
                )
            say(products.describe(progress.eight_bit, runner))
            loop = Loop(
                config,
                progress,
                examples,
                held_out,
                task,
                objective,
                runner,
                optimizer,
                saver,
                stops,
                processes,
            )
            loop.run()
        saver.result()
    if processes.is_main:
        result = _result(progress, config, place, task.name)
        shown = held_out or examples
        describe(config, settings, inputs, objective, model, shown, loop.result_score, result)


def _begin(objective: Objective, model: Any, checkpoint: Path | None) -> None:
    if objective.needs_reference:
        stored = checkpoint and reference.read(checkpoint)
        objective.reference = Reference(stored) if stored else Reference.of(model)
    if checkpoint and (state := checkpoint / OBJECTIVE_FILE).exists():
        objective.restore(json.loads(state.read_bytes()))


def _result(progress: Progress, config: TrainConfig, place: Placement, task: str) -> TrainResult:
    scored = (progress.best if config.ends_at_best else None) or progress.latest
    targets, accuracy = progress.supervised_tokens, scored.accuracy if scored else None
    metrics = {} if accuracy is None else {"accuracy": accuracy}
    return TrainResult(
        out=str(config.out),
        steps=progress.step,
        tokens=progress.tokens,
        seconds=progress.seconds,
        tokens_per_second=progress.tokens / progress.seconds if progress.step else 0.0,
        peak_memory_mb=devices.peak_memory_mb(place.device),
        train_loss=progress.summed_loss / targets if targets else None,
        eval_loss=scored.loss if scored else None,
        eval_accuracy=accuracy,
        backend=place.backend,
        device=str(place.device),
        dtype=devices.dtype_name(place.dtype),
        skipped_steps=progress.skipped_steps,
        best_step=progress.best.step if progress.best else None,
        task=task,
        matmul="int8" if progress.eight_bit else "float",
        eval_metrics=metrics | (scored.metrics if scored else {}),
        objective=config.objective or SUPERVISED,
    )
