"""--matmul: which frozen weights training multiplies in 8-bit integers."""

from dataclasses import replace

import torch
from torch import nn

from nibbletune import devices, kernels
from nibbletune.adapters.targeting import output_head
from nibbletune.data.examples import Example, Examples
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.run import EightBitRecord
from nibbletune.kernels import eight_bit
from nibbletune.kernels.buffers import Pool
from nibbletune.kernels.eight_bit import Directions, Weight
from nibbletune.kernels.eight_bit_trial import trial
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.table import own_objective
from nibbletune.processes import ONE_PROCESS
from nibbletune.quant.layers import PackedLinear, PackedStack
from nibbletune.settings import TrainConfig
from nibbletune.tasks.task import Runner, Task
from nibbletune.training.placement import Placement

_MOST_ERROR = 0.04  # relative. A product is usually 1 to 2% off, and NF4's weights are 9% off.
_NARROWEST = 128  # in a smaller matrix, rounding the operands costs more than it saves
_TOKENS_TRIED = 128


def require_possible(config: TrainConfig, place: Placement) -> None:
    if config.matmul == "int8" and place.device != devices.CPU:
        raise NibbletuneError(f"--matmul int8 is for the CPU, not for {place.device}.")


def choose(
    config: TrainConfig,
    place: Placement,
    task: Task,
    runner: Runner,
    examples: Examples,
    objective: Objective,
) -> EightBitRecord | None:
    """None if every product is to be in float."""
    weights = _weights(runner)
    if config.matmul == "float" or not any(isinstance(w, kernels.Packed) for w in weights.values()):
        if config.matmul == "int8":
            log.warning("--matmul int8 changes nothing: the model has no quantized layers.")
        return None
    gains = kernels.backend_for(torch.empty(0, device=place.device)).gains_by_eight_bits(
        place.dtype
    )
    if config.matmul == "int8":
        if not gains:
            log.warning("On this machine, --matmul int8 is no faster than --matmul float.")
        return EightBitRecord(forward=list(weights), backward=list(weights))
    weights = {name: weight for name, weight in weights.items() if min(weight.shape) >= _NARROWEST}
    if config.shard or not all(place.processes.gathered(gains)) or not weights:
        return None

    with trial() as tried:
        rows = [
            runner.excerpt(objective.plain(row), _TOKENS_TRIED) for row in _first_rows(examples)
        ]
        # With a pool of its own, since training cuts its memory into other sizes.
        own_objective(task).accumulate_gradients(replace(runner, pool=Pool()), rows, ONE_PROCESS, 1)
    runner.model.zero_grad(set_to_none=False)
    devices.release_freed_memory()
    errors = {name: tried.errors_of(weight) for name, weight in weights.items()}
    forward, backward = place.processes.from_main(
        [
            [name for name, pair in errors.items() if pair and pair[side] <= _MOST_ERROR]
            for side in (0, 1)
        ]
    )
    return EightBitRecord(forward=[] if objective.exact_forward else forward, backward=backward)


def describe(record: EightBitRecord | None, runner: Runner) -> str:
    if not record:
        return "Matrix products are in float."
    return (
        f"Matrix products are in 8-bit integers for {len(record.forward)} of "
        f"{len(_weights(runner))} layers forward, and {len(record.backward)} backward."
    )


def choice_of(
    record: EightBitRecord | None, runner: Runner, *, sharded: bool
) -> eight_bit.Choice | None:
    if not record:
        return None
    forward, backward, weights = set(record.forward), set(record.backward), _weights(runner)
    if sharded:  # a sharded weight has no lasting address, so it is all of them or none
        if not forward == backward == weights.keys():
            log.warning("With --shard, this run goes on in float.")
            return None
        head = [weight for weight in weights.values() if isinstance(weight, torch.Tensor)]
        return lambda weight: Directions(
            *[isinstance(weight, kernels.Packed) or any(weight is each for each in head)] * 2
        )
    by_key = {
        eight_bit.key_of(weight): Directions(name in forward, name in backward)
        for name, weight in weights.items()
    }
    return lambda weight: by_key.get(eight_bit.key_of(weight), eight_bit.FLOAT)


def _weights(runner: Runner) -> dict[str, Weight]:
    """Of the packed linear layers and experts, and a frozen output head, by name."""
    head = output_head(model := runner.model)
    head, weights = getattr(head, "base_layer", head), dict[str, Weight]()
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLinear | PackedStack):
            weights[name.removesuffix(".base_layer")] = layer.packed
        elif layer is head and type(layer) is nn.Linear and not layer.weight.requires_grad:
            weights[name.removesuffix(".base_layer")] = layer.weight
    return runner.for_integers(weights)


def _first_rows(examples: Examples) -> list[Example]:
    """Two at least, since some objectives compare rows with each other."""
    count = int(examples.lengths[:_TOKENS_TRIED].cumsum().searchsorted(_TOKENS_TRIED)) + 1
    return [examples[index] for index in range(min(max(count, 2), len(examples)))]
