"""The choices that need no model: how much to hold out, a step's size, and how to start."""

import math
import time
from typing import Any

import numpy as np
import torch

from nibbletune import devices
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.models.plan import ModelPlan
from nibbletune.objectives.objective import Objective
from nibbletune.settings import DEFAULT_BATCH_SIZE, TrainConfig
from nibbletune.training.auto.budget import Budget
from nibbletune.training.placement import Placement
from nibbletune.training.schedule import steps_in_an_epoch

_SHARE_HELD_OUT, _FEWEST_HELD_OUT, _MOST_TOKENS_HELD_OUT = 0.1, 8, 24_000
_ENOUGH_OF_LONG_ONES, _FEWEST_IN_A_HURRY = 32, 4
_TIME_FOR_A_SCORE = 0.03  # these shares are of --time
_TIME_FOR_CALIBRATION = 0.25
_TOKENS_IN_A_STEP, _FEWEST_STEPS_IN_AN_EPOCH, _LARGEST_BATCH = 512, 16, 32
_FEWEST_BETWEEN_SCORES, _MOST_BETWEEN_SCORES = 4, 100
_TRAINED_FOR_EACH_SCORED = 3  # tokens, so that scoring takes at most an eighth of the time
_LONGEST_WARMUP = 30
# Calibrating takes as long as training on this many tokens. It needs more memory than training
# does, and what it gains at 4 bits has only been measured on small models (docs/quality.md).
_TOKENS_LIKE_CALIBRATION, _LARGEST_CALIBRATED = 120_000, 500_000_000


def estimate_pace(plan: ModelPlan, place: Placement) -> float:
    """Roughly the tokens that training will take in a second, from the time of one product."""
    side = 768 if place.device == devices.CPU else 4096
    matrix, times = torch.ones(side, side, dtype=place.dtype, device=place.device), []
    for _ in range(3):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start)
    # Each weight is multiplied once forward and once backward.
    return side**3 / min(times) / (2 * _weights(plan)) * place.processes.world_size


def held_out_count(lengths: np.ndarray, objective: Objective, budget: Budget, pace: float) -> int:
    count, length = len(lengths), float(lengths.mean())
    wanted = max(round(_SHARE_HELD_OUT * count), min(_FEWEST_HELD_OUT, count // 5), 1 + (count > 4))
    affordable = 2 * pace * budget.share(_TIME_FOR_A_SCORE) / length  # there is no backward pass
    return int(
        min(
            wanted,
            objective.most_held_out,
            max(_MOST_TOKENS_HELD_OUT / length, _ENOUGH_OF_LONG_ONES),
            max(affordable, _FEWEST_IN_A_HURRY),
        )
    )


def batch_size(lengths: np.ndarray, objective: Objective) -> int:
    """Short rows go many at a time, since that is faster. Few rows need all the steps they give."""
    filled = round(_TOKENS_IN_A_STEP / float(lengths.mean()))
    largest = DEFAULT_BATCH_SIZE if objective.judges_answers else _LARGEST_BATCH
    size = min(max(filled, DEFAULT_BATCH_SIZE), largest)
    return min(size, max(len(lengths) // _FEWEST_STEPS_IN_AN_EPOCH, 4 if len(lengths) > 8 else 2))


def cadence(
    config: TrainConfig, trained: np.ndarray, held_out: np.ndarray, longest: float
) -> dict[str, Any]:
    """From the examples' lengths, once the size of a step and the most steps are known."""
    epoch = steps_in_an_epoch(trained, config)
    cheap = _TRAINED_FOR_EACH_SCORED * int(held_out.sum()) * epoch / int(trained.sum())
    usual = min(epoch / 2, longest / 4)
    between = max(min(usual, _MOST_BETWEEN_SCORES), min(cheap, epoch), _FEWEST_BETWEEN_SCORES)
    return {"eval_every": math.ceil(between), "warmup_steps": int(min(usual, _LONGEST_WARMUP))}


def calibration_pays(
    config: TrainConfig, plan: ModelPlan, tokens: int, budget: Budget, pace: float, place: Placement
) -> bool:
    """For a model that can be calibrated. `tokens` are those of one epoch."""
    if not isinstance(plan.quant, QuantConfig) or plan.quant.type == "int8":
        return False
    if plan.quant.type in ("nf3", "nf2"):  # which are of little use without it
        return True
    if _weights(plan) > _LARGEST_CALIBRATED or place.device != devices.CPU:
        return False
    if config.time:
        return _TOKENS_LIKE_CALIBRATION / pace <= budget.share(_TIME_FOR_CALIBRATION)
    return 2 * tokens * _TIME_FOR_CALIBRATION >= _TOKENS_LIKE_CALIBRATION  # in two epochs


def _weights(plan: ModelPlan) -> int:
    if plan.skeleton is None:
        return _LARGEST_CALIBRATED + 1
    return sum(weight.numel() for weight in plan.skeleton.parameters())
