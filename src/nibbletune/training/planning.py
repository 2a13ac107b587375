"""Fitting one run into memory: an estimate before loading, and a measurement if it is close."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nibbletune import devices
from nibbletune.data.examples import Examples
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.run import Progress
from nibbletune.hf import stored_blocks
from nibbletune.hf.gguf_names import is_gguf
from nibbletune.hf.loading import context_length
from nibbletune.hf.quant_config import QuantConfig, adopt_stored_quantization
from nibbletune.hf.recomputation import recomputing
from nibbletune.kernels.operands import BITS
from nibbletune.models.plan import ModelPlan
from nibbletune.objectives.objective import Objective
from nibbletune.processes import processes_on_this_machine
from nibbletune.progress import say
from nibbletune.settings import DEFAULT_BATCH_SIZE, TrainConfig
from nibbletune.tasks.task import Runner, Task
from nibbletune.training.memory import Needs, Plan, in_gb, pass_sizes
from nibbletune.training.placement import Placement
from nibbletune.training.word_tables import movable_embedding, movable_towers

_WORST_SURPRISE = 4  # times the estimate of what layers keep
_LONG_BEGINNING = 128  # tokens. A shorter one leaves room in a pass for the rest.


class Planner:
    def __init__(
        self,
        config: TrainConfig,
        place: Placement,
        model: ModelPlan,
        examples: Examples,
        progress: Progress,
        objective: Objective,
        task: Task,
    ) -> None:
        """Says the estimate, or refuses."""
        self._config, self._place, self._model = config, place, model
        self._examples, self._progress = examples, progress
        self._task, self._activations, skeleton = task, None, model.skeleton
        try:
            longest = examples[int(examples.lengths.argmax())]
            self._activations = skeleton and task.activations(skeleton, longest)
        except (RuntimeError, NotImplementedError) as error:  # some models look at their values
            log.warning(
                f"There is no memory plan, since the model needs its weights to run: {error}"
            )
            skeleton = None
        self._demands, self._has_reference = objective.demands(examples), objective.needs_reference
        self._shared = self._demands.shared * (self._demands.shared >= _LONG_BEGINNING)
        self._shared *= not task.has_media
        self._limit = min(place.processes.gathered(config.max_memory or _own_limit(place.device)))
        self._sizes = pass_sizes(devices.tokens_per_pass(place.dtype, place.device))
        self._in_use = max(place.processes.gathered(devices.memory_in_use(place.device)))
        self._needs = self._estimate(place.dtype, _bits(model)) if skeleton else None
        if self._needs and config.max_steps != 0:
            plan = self._choose(self._needs)
            if plan.peak > self._limit:
                raise self._refusal(self._needs, plan)
            say(plan.describe(self._limit))

    @property
    def spare_memory(self) -> float | None:
        """For the caches of sampling, if that is known."""
        return self._needs.room_for_cache(self._limit) if self._needs else None

    @contextmanager
    def applied_to(self, runner: Runner) -> Iterator[Runner]:
        if not self._needs or self._config.max_steps == 0:
            yield runner
            return
        plan = estimated = self._choose(self._needs)
        worst = replace(self._needs, kept=self._needs.kept * _WORST_SURPRISE)
        if not self._activations and worst.plan(plan.tokens_per_pass, 0).peak > self._limit:
            plan = self._choose(self._agreed(self._needs.measured(runner, self._examples[0])))
            if plan.slowness != estimated.slowness:
                say(f"{plan.describe(self._limit)}, as measured")
            if plan.peak > self._limit:
                log.warning(f"The run may need {in_gb(plan.peak)}, which is more than is allowed.")
        if self._progress.tokens_per_pass not in (None, plan.tokens_per_pass):
            log.warning(
                "With smaller passes, the run will differ from an unbroken one by rounding."
            )
        self._progress.tokens_per_pass = plan.tokens_per_pass
        with recomputing(runner.model, plan.recomputed):
            yield runner.limited_to(plan.tokens_per_pass, self._shared)

    def _choose(self, needs: Needs) -> Plan:
        """Recomputing changes no bit of the result and the size of a pass does, so that is kept."""
        if earlier := self._progress.tokens_per_pass:
            plan = needs.best_plan(self._limit, [earlier])
            if plan.peak <= self._limit:
                return plan
        return needs.best_plan(self._limit, self._sizes)

    def _agreed(self, needs: Needs) -> Needs:
        """Every process must come to the same plan."""
        fixed, kept = zip(*self._place.processes.gathered([needs.fixed, needs.kept]), strict=True)
        return replace(needs, fixed=max(fixed), kept=max(kept))

    def _estimate(self, dtype: torch.dtype, bits: float | None) -> Needs:
        demands = self._demands
        context = context_length(self._model.skeleton.config) if demands.samples else None
        lengths = np.minimum(
            self._examples.lengths + np.int64(demands.new_tokens), context or 2**62
        )
        fullest = np.sort(lengths)[-(self._config.batch_size or DEFAULT_BATCH_SIZE) :]
        step = int(fullest.sum()) if demands.samples else self._config.batch_tokens
        if self._config.shard:
            bits = (bits or 8 * dtype.itemsize) / self._place.processes.world_size
        table = movable_embedding(self._model.skeleton) if self._task.has_words else None
        towers = movable_towers(self._model.skeleton, self._model.adapter) * self._task.has_media
        movable = (w.numel() for part in filter(None, [table, *towers]) for w in part.parameters())
        leaves = self._place.device == devices.CPU and not self._config.shard
        needs = Needs.estimate(
            self._model.skeleton,
            in_use=self._in_use,
            dtype=dtype,
            bits=bits,
            trainable=self._model.trainable,
            longest=int(lengths.max()),
            largest_step=(step or int(fullest.sum())) * (demands.samples or 1),
            on_disk=sum(movable) if leaves else 0,
            packed_tables=is_gguf(self._model.source.base) and not self._model.quant,
            activations=self._activations,
        )
        # The reference, and the live values while it stands in for them.
        others = 8.0 * self._model.trainable * self._has_reference
        # The average, and a trial's start.
        others += 8.0 * self._model.trainable * self._config.auto
        if (second := demands.second_model) and second.skeleton:
            alone: dict[str, Any] = {"in_use": 0, "trainable": 0, "longest": 0, "largest_step": 0}
            others += Needs.estimate(
                second.skeleton, dtype=dtype, bits=_bits(second), **alone
            ).fixed
        needs = replace(needs, fixed=needs.fixed + others, shared=self._shared)
        if not demands.samples:
            return needs
        rows = min(demands.rows_at_once, len(fullest) * demands.samples)
        return needs.sampling(self._model.skeleton, dtype, rows, needs.longest)

    def _refusal(self, needs: Needs, plan: Plan) -> NibbletuneError:
        def fits(changed: Needs) -> bool:
            return changed.best_plan(self._limit, self._sizes).peak <= self._limit

        remedies = []
        shorter = (1 << power for power in range(needs.longest.bit_length(), 5, -1))
        if self._task.has_media:
            remedies += ["a smaller --image-size"] * ("image_size" in self._task.options)
        elif length := next((n for n in shorter if fits(replace(needs, longest=n))), None):
            flag = "--max-new-tokens" if self._demands.samples else "--max-length"
            prompts = needs.longest - self._demands.new_tokens if self._demands.samples else 0
            remedies += [f"{flag} {length - prompts}"] * (length > prompts)
        if (second := self._demands.second_model) and not _bits(second):
            remedies.append("--teacher-quant nf4")
        nf4 = _bits_of(QuantConfig.type, QuantConfig.block_size, double_quant=True)
        if self._model.quant and fits(self._estimate(self._place.dtype, nf4)):
            remedies.append("--quant nf4")
        if fits(self._estimate(torch.bfloat16, bits := _bits(self._model))):
            remedies.append("--dtype bfloat16, which is slower here")
        if self._place.device != devices.CPU and not devices.has_own_memory(self._place.device):
            on_the_cpu = self._estimate(devices.choose_dtype("auto", devices.CPU), bits)
            room = self._config.max_memory or _own_limit(devices.CPU)
            remedies += ["--device cpu"] * (on_the_cpu.best_plan(room, self._sizes).peak <= room)
        enough = f"--max-memory {plan.peak / 1e9 + 0.1:.1f}GB"
        remedies.append(enough if self._config.max_memory else f"{enough} to rely on swap")
        allowed = "--max-memory is" if self._config.max_memory else "what is free comes to"
        return NibbletuneError(
            f"This run needs about {in_gb(plan.peak)} of memory, and {allowed} "
            f"{in_gb(self._limit)}. Use {', or '.join(remedies)}, or a smaller model."
        )


def _own_limit(device: torch.device) -> int:
    sharers = 1 if devices.has_own_memory(device) else processes_on_this_machine()
    in_use = devices.memory_in_use(device)
    return in_use + (devices.memory_limit(device) - in_use) // sharers


def _bits(model: ModelPlan) -> float | None:
    """For each packed weight, its share of the scales included."""
    quant, source = model.quant, model.source
    if isinstance(quant, str):
        return None
    if in_blocks := stored_blocks.foreign_settings(source.config()):
        return stored_blocks.bits_of(in_blocks)
    trained = source.record.quantization if source.record else None
    spec = adopt_stored_quantization(source.config()) or quant or trained
    return _bits_of(spec.type, spec.block_size, spec.double_quant) if spec else None


def _bits_of(kind: str, block_size: int, double_quant: bool) -> float:
    return BITS[kind] + (0 if kind == "int8" else (8 if double_quant else 32) / block_size)
