"""The model as a run began, with which DPO, KTO and GRPO compare the one that is trained.

Only the trained tensors differ between the two, so only those are kept.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from nibbletune.adapters import whole
from nibbletune.data.examples import Example
from nibbletune.objectives.passes import measured, summed_log_odds
from nibbletune.processes import Processes
from nibbletune.tasks.token_loss import SummedLoss

_Result = TypeVar("_Result")


class Reference:
    def __init__(self, tensors: dict[str, torch.Tensor] | None = None) -> None:
        """Without `tensors`, the first model that is asked about an example is the reference."""
        self.tensors = tensors
        self.known: dict[str, list[float]] = {}  # the results of `log_odds`
        self._live: dict[str, torch.Tensor] = {}  # kept, since finding them walks the whole model

    @classmethod
    def of(cls, model: Any) -> "Reference":
        return cls({key: each.detach().clone() for key, each in _trained(model).items()})

    def run(self, model: Any, work: Callable[[], _Result]) -> _Result:
        """With the starting values in the model's own tensors, which fused layers point to."""
        if self.tensors is None:
            return work()
        live = self._live = self._live or _trained(model)
        now = {key: each.detach().clone() for key, each in live.items()}
        try:
            _fill(live, self.tensors)
            result = work()
            _fill(live, now)
        except BaseException:  # Ctrl-C may come at any line, and a checkpoint follows it
            _fill(live, now)
            raise
        return result

    def is_yet_to_be_chosen(self) -> bool:
        return self.tensors is None and not self.known

    def log_odds(
        self,
        runner: SummedLoss,
        examples: Sequence[Example],
        processes: Processes,
        *,
        held_out: bool,
        remember: bool = True,
    ) -> list[list[float]]:
        """Of each part's answer. New examples take the same passes as they do in training, so
        that a model which has not changed has a ratio of exactly 1."""
        # A row may be in both sets, and only training multiplies in integers.
        keys = {id(each): "held-out " * held_out + _key(each) for each in examples}
        new, found = [each for each in examples if keys[id(each)] not in self.known], {}
        if new:
            work = partial(measured, runner, new, processes, partial(summed_log_odds, runner))
            values = self.run(runner.model, work)
            found = {keys[id(each)]: value for each, value in zip(new, values, strict=True)}
        if remember:
            self.known |= found
        return [found.get(keys[id(each)]) or self.known[keys[id(each)]] for each in examples]


def _trained(model: Any) -> dict[str, torch.Tensor]:
    adapter, own = model._active, whole.own_tensors(model)
    return {**adapter.parameters(), **{name: own[name] for name in adapter.trained_whole}}


@torch.no_grad()
def _fill(tensors: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    for key, tensor in tensors.items():
        tensor.copy_(values[key])


def _key(example: Example) -> str:
    parts = (example.tokens, example.supervised)
    return hashlib.blake2b(b"".join(p.numpy().tobytes() for p in parts), digest_size=12).hexdigest()
