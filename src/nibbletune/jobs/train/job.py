"""The train job: settings in, a run folder out."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from nibbletune import devices
from nibbletune.errors import log
from nibbletune.formats import reference
from nibbletune.formats.checkpoints import OBJECTIVE_FILE, OPTIMIZER_FILE, remove_attempts
from nibbletune.formats.output import output_folder
from nibbletune.formats.run import Progress, read_metrics
from nibbletune.jobs.report.pages import describe
from nibbletune.jobs.report.recital import Recital
from nibbletune.jobs.report.samples import showing
from nibbletune.jobs.train.auto import Auto, ByHand
from nibbletune.jobs.train.conflicts import ADAPTER_SETTINGS
from nibbletune.jobs.train.exportable import require_exportable_plan
from nibbletune.jobs.train.inputs import Inputs, objective_and_reader
from nibbletune.jobs.train.model import load_for_training, plan_model
from nibbletune.jobs.train.result import TrainResult, result_of, written_score
from nibbletune.jobs.train.shortness import warn_if_too_short
from nibbletune.jobs.train.start import agreed_record, agreed_start, require_same_model
from nibbletune.jobs.train.verdict import Judge, Verdict
from nibbletune.models.plan import ModelPlan
from nibbletune.models.sources import resolve
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.reference import Reference
from nibbletune.processes import joined, own_device
from nibbletune.progress import say
from nibbletune.quant.model import count_parameters
from nibbletune.settings import CHOSEN_BY_AUTO, TrainConfig, data_sets
from nibbletune.training import products, resuming, signals, word_tables
from nibbletune.training.commands import located
from nibbletune.training.loop import Loop
from nibbletune.training.placement import Placement
from nibbletune.training.planning import Planner
from nibbletune.training.publishing import Trackers, open_repository, push
from nibbletune.training.saving import Bystander, Saver, require_room
from nibbletune.training.sharding import shard
from nibbletune.training.trainer import Trainer, optimizer_for


@dataclass(frozen=True)
class _Job:
    asked: TrainConfig  # as the user gave it
    config: TrainConfig  # completed by the objective's defaults
    place: Placement
    inputs: Inputs
    objective: Objective
    began: float


def train(config: TrainConfig) -> TrainResult:
    """Trains an adapter and writes the run to `config.out`."""
    result = train_since(time.monotonic(), config)
    if result.verdict:
        say(result.verdict)
    return result


def train_since(began: float, asked: TrainConfig) -> TrainResult:
    """--time counts from `began`, on the monotonic clock. The caller shows the verdict."""
    config, device = asked, own_device(asked.device)
    data = [
        each for each in (*data_sets(config.data), config.teacher) if isinstance(each, Path | str)
    ]
    with joined(device, shard=config.shard) as processes, ExitStack() as claim:
        source = resolve(config.model)
        if processes.is_main:
            claim.enter_context(output_folder(config.out, inputs=[*source.folders(), *data]))
            resuming.require_permission(config)
        resumed = agreed_record(config, processes)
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
            model=located(config.model),
            machine=place.machine,
            began=reader.asking.today,
            **inputs.records(),
        )
        start = agreed_start(config, settings, new, processes)
        trackers = Trackers(config.report_to or [])
        repository = (
            processes.is_main and config.push_to_hub and open_repository(config.push_to_hub)
        )
        job = _Job(asked, config, place, inputs, objective, began)
        if not start.progress.finished:
            result = _train_from(start, job, plan, trackers)
        else:
            result = result_of(start.progress, config, place, reader.task.name)
            if processes.is_main:
                say(f"{config.out} is already finished.")
                remove_attempts(config.out, before=start.progress.attempt)
                result = replace(result, verdict=str(_verdict(job, start.progress, None)))
        if repository:
            push(config.out, repository)
    return result


def _settings_in_effect(
    config: TrainConfig, place: Placement, plan: ModelPlan, inputs: Inputs
) -> dict[str, Any]:
    unused = {"out", "overwrite", "resume"} | (set() if plan.adapter else ADAPTER_SETTINGS)
    settings = config.model_dump(mode="json", exclude=unused)
    waiting = config.left_to_auto & settings.keys()
    return (
        settings
        | dict.fromkeys(waiting, resuming.LEFT_TO_AUTO)
        | {
            "task": inputs.reader.task.name,
            "max_length": inputs.reader.max_length,
            "device": str(place.device),
            "dtype": devices.dtype_name(place.dtype),
        }
    )


def _train_from(
    start: resuming.Start, job: _Job, plan: ModelPlan, trackers: Trackers
) -> TrainResult:
    place, inputs, objective = job.place, job.inputs, job.objective
    progress, processes, task = start.progress, place.processes, inputs.reader.task
    course = (Auto if job.config.auto else ByHand)(job.config, progress, job.began)
    examples, held_out = course.before_loading(plan, inputs, objective, place)
    config, progress.held_out = course.config, len(held_out or ())
    notes = inputs.faults(objective, held_out)
    for note in notes:
        log.warning(note)
    warn_if_too_short(config, examples, task)
    if processes.is_main:
        require_room(config, plan.trainable, with_reference=objective.needs_reference)
    task.before_loading(chain(examples, held_out or ()), place.device, place.dtype)
    planner = Planner(config, place, plan, examples, progress, objective, task)
    model = load_for_training(config, place, plan, inputs, examples, start.checkpoint)
    require_same_model(model, processes)
    _begin(objective, model, start.checkpoint)
    count = count_parameters(model)
    say(
        f"{count.trainable:,} trainable and {count.quantized:,} quantized of {count.total:,} "
        f"parameters; {devices.dtype_name(place.dtype)} on {place.device} ({place.backend})"
        + f", in {processes.world_size} processes"
        * (processes.world_size > 1)
    )
    settings = _settings_in_effect(config, place, plan, inputs)

    def note_choices() -> None:
        settings.update(course.config.model_dump(include=settings.keys() & CHOSEN_BY_AUTO.keys()))

    saver: Saver | Bystander = Bystander()
    if processes.is_main:
        tokenizer, prompting = inputs.reader.tokenizer, inputs.data.prompting
        saver = Saver(job.config, settings, start, model, tokenizer, prompting, trackers, objective)
    with signals.held_back() as stops, saver.opened():
        if config.shard:
            shard(model, place.device)
        elif task.has_words:
            if task.has_media:
                word_tables.put_towers_away(model, config.out.parent)
            word_tables.shrink(model, config.out.parent)
        optimizer = optimizer_for(model, task, config, averaged=course.is_averaged)
        if start.checkpoint:
            # Not mapped, or Windows could not remove the checkpoint later.
            optimizer.restore(load_file(start.checkpoint / OPTIMIZER_FILE, backend="pread"))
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
            trainer = Trainer(examples, held_out, task, objective, runner, stops, processes)
            if not start.checkpoint:
                course.before_the_first_step(trainer)
            note_choices()
            stopping = course.stopping(trainer)
            loop = Loop(trainer, course.for_the_loop, progress, optimizer, saver, stopping)
            loop.run()
        course.after_the_last_step()
        note_choices()
        saver.result()
    result = result_of(progress, config := course.config, place, task.name)
    if not processes.is_main:
        return result
    shown = showing(
        config, trainer, inputs.reader, loop.result_score, has_trained=bool(progress.step)
    )
    verdict = _verdict(job, progress, shown.recital)
    describe(config, settings, inputs, objective, model, shown, result, verdict.findings, notes)
    return replace(result, verdict=str(verdict))


def _verdict(job: _Job, progress: Progress, recital: Recital | None) -> Verdict:
    config = job.config.model_copy(update=progress.auto.chosen if progress.auto else {})
    after, metrics = written_score(progress, config), read_metrics(config.out)
    task = job.inputs.reader.task
    return Judge(
        job.asked, config, progress, after, metrics, task, job.objective, recital
    ).verdict()


def _begin(objective: Objective, model: Any, checkpoint: Path | None) -> None:
    if objective.needs_reference:
        stored = checkpoint and reference.read(checkpoint)
        objective.reference = Reference(stored) if stored else Reference.of(model)
    if checkpoint and (state := checkpoint / OBJECTIVE_FILE).exists():
        objective.restore(json.loads(state.read_bytes()))
