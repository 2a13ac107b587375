"""AdamW over a model's trainable weights, with a state that can be stored."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from nibbletune.processes import ONE_PROCESS, Processes
from nibbletune.settings import TrainConfig

_FLOAT32_COPY, _AVERAGE = "float32", "average"
_RECENCY = 4  # in the average, a step counts as its number to this power


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        units: Mapping[torch.Tensor, float] | None = None,
        head: nn.Module | None = None,
        *,
        averaged: bool = False,
    ) -> None:
        """A weight that has one of `units` is learnt as a multiple of it. `head` has --head-lr."""
        self._units = dict(units or {})
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # A head in 16 bits would round small steps away, so it is kept in float32 here.
        self._copies = {
            p: p.detach().float() / self._units.get(p, 1)
            for p in trainable.values()
            if p.dtype.itemsize < 4 or p in self._units
        }
        self._weights = {name: self._copies.get(p, p) for name, p in trainable.items()}
        self._copied = [name for name, p in trainable.items() if p in self._copies]
        for weight in (*trainable.values(), *self._copies.values()):
            weight.grad = torch.zeros_like(weight)  # or it would adopt, and pin, a pass's memory
        own = {self._copies.get(p, p) for p in head.parameters()} if head else set()
        groups = [
            [w for w in self._weights.values() if (w in own) == side] for side in (False, True)
        ]
        self._adam = torch.optim.AdamW(
            [{"params": group} for group in groups], weight_decay=config.weight_decay, fused=True
        )
        self._averages = {n: w.detach().clone() for n, w in self._weights.items() if averaged}
        self._limit = config.max_grad_norm or math.inf

    def collect_gradients(self, processes: Processes = ONE_PROCESS, loss_scale: float = 1) -> float:
        """Adds up every process's, and clips them. Returns their norm before clipping."""
        for weight, exact in self._copies.items():
            unit = self._units.get(weight, 1)
            exact.grad = weight.grad.float() * unit if weight.grad is not None else None
            weight.grad = torch.zeros_like(weight)
        grads = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        processes.add_up(grads)
        if loss_scale != 1:
            torch._foreach_div_(grads, loss_scale)
        return float(torch.nn.utils.clip_grad_norm_(self._weights.values(), self._limit))

    def step(self, lr: float, head_lr: float | None = None) -> None:
        others, head = self._adam.param_groups
        others["lr"], head["lr"] = lr, lr if head_lr is None else head_lr
        self._adam.step()
        self._update_model()
        if self._averages:
            steps = max(int(state["step"]) for state in self._adam.state.values())
            weights = [weight.detach() for weight in self._weights.values()]
            share = (_RECENCY + 1) / (_RECENCY + steps)
            torch._foreach_lerp_(list(self._averages.values()), weights, share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """With the running average in the model, if one is kept."""
        self.exchange_with_average()
        try:
            yield
        finally:
            self.exchange_with_average()

    def exchange_with_average(self) -> None:
        for name, average in self._averages.items():
            weight = self._weights[name].detach()
            self._averages[name] = weight.clone()
            weight.copy_(average)
        if self._averages:
            self._update_model()

    def _update_model(self) -> None:
        for weight, exact in self._copies.items() if self._adam.state else ():
            weight.detach().copy_(exact * self._units.get(weight, 1))

    def clear_gradients(self) -> None:
        self._adam.zero_grad(set_to_none=False)

    def weights_are_finite(self) -> bool:
        return math.isfinite(torch.nn.utils.get_total_norm(list(self._weights.values())))

    def state(self) -> dict[str, torch.Tensor]:
        """Beside an average, which is what the adapter's file holds, the weights are all here."""
        copied = self._averages or self._copied
        copies = {f"{name}.{_FLOAT32_COPY}": self._weights[name].detach() for name in copied}
        copies |= {f"{name}.{_AVERAGE}": value for name, value in self._averages.items()}
        return copies | {
            f"{name}.{part}": value
            for name, weight in self._weights.items()
            for part, value in self._adam.state.get(weight, {}).items()
        }

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for key, value in state.items():
            name, _, part = key.rpartition(".")
            weight = self._weights[name]
            if part == _FLOAT32_COPY:
                weight.detach().copy_(value)
            elif part == _AVERAGE:
                self._averages[name].copy_(value)
            else:
                self._adam.state[weight][part] = value.to(weight.device, copy=True)
        if self._averages:
            self._update_model()
