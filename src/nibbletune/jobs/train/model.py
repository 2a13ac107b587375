"""A run's model: every check that needs no weights, and then loading and adapting it."""

import mmap
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibbletune import devices
from nibbletune.adapters.adapter import Adapter
from nibbletune.adapters.config import AdapterConfig
from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError, muted
from nibbletune.formats import peft, run
from nibbletune.hf import vocabulary
from nibbletune.jobs.calibrate import require_calibratable
from nibbletune.jobs.train.choices import choose_adapter, choose_quant
from nibbletune.jobs.train.exportable import require_exportable_adapter
from nibbletune.jobs.train.inputs import Inputs
from nibbletune.jobs.train.load_proof import require_loadable
from nibbletune.jobs.train.tokens import TokenNeeds
from nibbletune.models.calibration import calibrate
from nibbletune.models.loading import load_source
from nibbletune.models.more_tokens import extend_adapter
from nibbletune.models.peft_model import DEFAULT, attach_new_adapter
from nibbletune.models.plan import ModelPlan, skeleton_of
from nibbletune.models.sources import Source, resolve
from nibbletune.settings import TrainConfig
from nibbletune.tasks.task import Task
from nibbletune.training.placement import Placement


def plan_model(config: TrainConfig, source: Source, task: Task) -> ModelPlan:
    quant, adapter = choose_quant(config, source, task), choose_adapter(config, source, task)
    source, trainable = task.applied_to(source, training=True), 0
    if skeleton := skeleton_of(source):
        if adapter:
            quant = task.planned(skeleton, quant, adapter)
        trainable = _count_trainable(skeleton, source, adapter)
    if task.has_media and config.shard:
        raise NibbletuneError("--shard is for text. Without it, each process holds the whole base.")
    if config.init == "calibrated":
        if task.has_media:
            raise NibbletuneError("--init calibrated is for text. Use --init loftq.")
        require_calibratable(source, quant)
    if config.init in ("loftq", "calibrated") or (source.record and source.record.own_base):
        run.require_room_for_base(config.out)
    return ModelPlan(source, quant, adapter, skeleton, trainable)


def load_for_training(
    config: TrainConfig,
    place: Placement,
    plan: ModelPlan,
    inputs: Inputs,
    examples: Examples,
    checkpoint: Path | None,
) -> Any:
    """With its adapter trainable. A checkpoint is checked against its base, as any run is."""
    device = devices.CPU if config.shard else place.device
    torch.manual_seed(config.seed)  # loading draws a new head
    if checkpoint:
        source = replace(resolve(checkpoint), head=plan.source.head)
        model = load_source(source, quant=None, device=device, dtype=place.dtype)
    else:
        model = load_source(plan.source, quant=plan.quant, device=device, dtype=place.dtype)
        _adapt(model, config, plan, inputs, examples)
        if plan.adapter and config.init == "calibrated":
            calibrate(model, inputs.calibration or examples, place.dtype, adapter=model._active)
    model.set_adapter(model.active_adapter)
    require_exportable_adapter(config, plan.source, model)
    # Machines round differently, and an adapter's own base depends on that.
    everything = model._active.own_base and not checkpoint
    place.processes.copy_from_main(p for p in model.parameters() if p.requires_grad or everything)
    _make_resident(model)
    return model


def _make_resident(model: Any) -> None:
    """Weights from the cache take memory only once they are read, and the plan must count them."""
    for weight in model.parameters():
        if weight.device == devices.CPU and weight.is_contiguous():
            weight.detach().view(-1)[:: mmap.PAGESIZE // weight.element_size()].clone()


def _adapt(
    model: Any, config: TrainConfig, plan: ModelPlan, inputs: Inputs, examples: Examples
) -> None:
    task, tokenizer, given = inputs.reader.task, inputs.reader.tokenizer, config.special_tokens
    task.before_adapter(model, tokenizer, new_pad="pad_token" in (given or ()))
    needs = TokenNeeds(None, set())
    if task.has_words:
        used = inputs.vocabulary - task.placeholders()
        needs = TokenNeeds.of(model, tokenizer, used, examples, given=given, source=plan.source)
    if plan.adapter:
        if needs.size:
            vocabulary.grow(model, needs.size)
        torch.manual_seed(config.seed)
        attach_new_adapter(model, DEFAULT, plan.adapter, needs.to_learn)
    elif needs.size or needs.to_learn:
        extend_adapter(model, needs.size, needs.to_learn)
    model.set_adapter(model.active_adapter)
    needs.finish(model, tokenizer)
    task.start(model, tokenizer, examples)
    if plan.skeleton:
        require_loadable(model, plan.source)


def _count_trainable(skeleton: Any, source: Source, adapter: AdapterConfig | None) -> int:
    """This also finds targets and block sizes that do not fit, before a long download and load."""
    if not adapter:
        stored = peft.read_tensors(source.adapter) if source.adapter else {}
        return sum(tensor.numel() for tensor in stored.values())
    with muted():  # the real one will make its notes
        tried = Adapter.new(skeleton, DEFAULT, replace(adapter), stored={})
    return sum(weight.numel() for weight in tried.parameters().values())
