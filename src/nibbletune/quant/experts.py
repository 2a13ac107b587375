"""The experts of a mixture, which transformers keeps as two [experts, out, in] parameters.

Some models have [experts, in, out] instead. Opened, each parameter is a layer whose matrix has the
experts' rows one after another. So packing, saving and merging treat it as they do any other.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import torch
from torch import nn

from nibbletune import kernels
from nibbletune.kernels import eight_bit, eight_bit_trial
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.dispatch import REFERENCE
from nibbletune.kernels.operands import NESTED_BLOCK_SIZE, Packed
from nibbletune.kernels.reference import block_scales
from nibbletune.kernels.routing import RoutedProduct, Routes

# Under the parameters' own names, transformers would split the packed bytes when it saves.
LAYER_OF = {"gate_up_proj": "gate_up", "down_proj": "down"}
_OTHER_LAYOUTS = ("has_post_expert_norm", "_is_expert_parallel")
_BIASES = [f"{name}_bias" for name in LAYER_OF]
_TAKES_EVERY_TOKEN = "Llama4TextExperts"


class Routed(NamedTuple):
    """Inputs, sorted by the expert that takes them."""

    rows: torch.Tensor
    counts: list[int]

    def to(self, device: torch.device) -> "Routed":
        return self._replace(rows=self.rows.to(device))


class Stack(nn.Module):
    def __init__(self, weight: nn.Parameter, *, transposed: bool) -> None:
        super().__init__()
        self.weight, self.num_experts, self.is_transposed = weight, len(weight), transposed

    def forward(self, x: Routed) -> torch.Tensor:
        if not (self.weight.requires_grad or self.is_transposed):
            return routed_product(x, self.weight.flatten(0, 1))
        matrices = self.weight if self.is_transposed else self.weight.mT
        pairs = zip(x.rows.split(x.counts), matrices, strict=True)
        return torch.cat([rows @ matrix for rows, matrix in pairs])


class OpenExperts(nn.Module):
    shell: Any  # the model's own module, without its parameters

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        vars(self)["shell"] = copy.copy(fused)
        self.shell._parameters = dict.fromkeys(fused._parameters)
        transposed = is_transposed(fused)
        self.gate_up, self.down = (
            Stack(fused.get_parameter(name), transposed=transposed) for name in LAYER_OF
        )
        for name in _BIASES:
            self.register_parameter(name, getattr(fused, name, None))
        self.train(fused.training)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        routes, choices = Routes.of(top_k_index), top_k_index.flatten()
        counts = choices.bincount(minlength=self.down.num_experts).tolist()
        gains = top_k_weights.flatten()[routes.order]
        both = self.gate_up(Routed(routes.spread(hidden_states), counts))
        if (bias := getattr(self, _BIASES[0])) is not None:
            both = both + bias[choices[routes.order]]
        # Weighted before the last product, so that no answer is kept for the backward pass.
        if self._activation:
            inner = kernels.backend_for(both).gate_halves(both, gains, self._activation)
        else:
            inner = (self.shell._apply_gate(both) * gains[:, None]).to(both.dtype)
        answers = self.down(Routed(inner, counts))
        if (bias := getattr(self, _BIASES[1])) is not None:
            answers = answers + bias[choices[routes.order]] * gains[:, None]
        return routes.collect(answers).to(hidden_states.dtype)

    @cached_property
    def _activation(self) -> kernels.Activation | None:
        """If the model's gate is a plain one. The probe reaches values where a clamp would show."""
        noise = torch.randn(4, 64, generator=torch.Generator().manual_seed(0), device="cpu")
        both, ones = noise * noise.new_tensor([[1e-3], [1], [3], [300]]), noise.new_ones(4)
        try:
            expected = self.shell._apply_gate(both)
        except RuntimeError:  # it has weights, or a width of its own
            return None
        for activation in get_args(kernels.Activation):
            found = REFERENCE.gate_halves(both, ones, activation)
            if found.shape == expected.shape and torch.allclose(found, expected, 1e-5, 1e-6):
                return activation
        return None


class OpenLlama4Experts(OpenExperts):
    """Each expert is given every token, as zeros if it was not chosen. Those rows stay zeros."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        chosen = hidden_states.any(-1)
        counts, places = chosen.view(self.down.num_experts, -1).sum(1).tolist(), chosen.nonzero()
        if not len(places):
            return hidden_states
        gate, up = self.gate_up(Routed(hidden_states[places[:, 0]], counts)).chunk(2, -1)
        answers = self.down(Routed(up * self.shell.act_fn(gate), counts))
        return torch.zeros_like(hidden_states).index_copy(0, places[:, 0], answers)


def is_transposed(fused: nn.Module) -> bool:
    return bool(getattr(fused, "is_transposed", takes_every_token(fused)))


def takes_every_token(fused: nn.Module) -> bool:
    return type(getattr(fused, "shell", fused)).__name__ == _TAKES_EVERY_TOKEN


def routed_product(
    x: Routed,
    matrix: torch.Tensor | Packed | None,
    factors: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
    scale: float = 1,
) -> torch.Tensor:
    """An expert without rows is never unpacked. `factors` are each expert's down and up."""
    count, directions = len(x.counts), eight_bit.directions_of(matrix)
    in_one_call = isinstance(kernels.backend_for(x.rows), CpuKernels) and matrix is not None
    watched = eight_bit_trial.current.get() or torch.is_autocast_enabled("cpu")
    if in_one_call and not (factors or watched):
        return RoutedProduct.apply(x.rows, matrix, x.counts)
    if isinstance(matrix, Packed) and len(matrix.scales) // count % NESTED_BLOCK_SIZE:
        matrix = replace(matrix, scales=block_scales(matrix), nested=None)  # or they would share
    results: list[torch.Tensor] = []
    for index, rows in enumerate(x.rows.split(x.counts)):
        if len(rows):
            own = None if matrix is None else _part(matrix, index, count)
            projection = kernels.Projection(own, None, *(factors[index] if factors else ()))
            worth_it = len(rows) >= eight_bit.FEWEST_ROUTED_ROWS
            with eight_bit.chosen((lambda _: directions) if worth_it else None):
                results += kernels.project(rows, [projection], scale)
    return torch.cat(results)


def _part(matrix: torch.Tensor | Packed, index: int, count: int) -> torch.Tensor | Packed:
    def share(whole: torch.Tensor) -> torch.Tensor:
        return whole.unflatten(0, (count, -1))[index]

    if not isinstance(matrix, Packed):
        return share(matrix)
    if matrix.block_type:
        rows = matrix.shape[0] // count
        return matrix.span(slice(index * rows, (index + 1) * rows))
    return replace(
        matrix,
        shape=torch.Size((matrix.shape[0] // count, matrix.shape[1])),
        codes=share(matrix.codes),
        scales=share(matrix.scales),
        nested=matrix.nested and matrix.nested._replace(absmax=share(matrix.nested.absmax)),
    )


def fused_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that can be opened, by the names that their layers would have."""
    return {
        f"{name}.{layer}": module.get_parameter(parameter)
        for name, module in model.named_modules()
        if (hasattr(module, "_apply_gate") or takes_every_token(module))
        and not any(getattr(module, flag, False) for flag in _OTHER_LAYOUTS)
        and dict(module.named_parameters()).keys() - set(_BIASES) == LAYER_OF.keys()
        for parameter, layer in LAYER_OF.items()
    }


def parameter_name(layer: str) -> str:
    owner, _, part = layer.rpartition(".")
    return f"{owner}.{next(name for name in LAYER_OF if LAYER_OF[name] == part)}"


def layer_name(parameter: str) -> str:
    """Of the layer that holds this parameter, or would."""
    owner, _, part = parameter.rpartition(".")
    return f"{owner}.{LAYER_OF[part]}" if part in LAYER_OF else owner


def open_experts(model: nn.Module, layers: Iterable[str]) -> None:
    """So that these layers exist. The model computes what it did."""
    for owner, _, part in (name.rpartition(".") for name in layers):
        if part in LAYER_OF.values() and not hasattr(fused := model.get_submodule(owner), part):
            kind = OpenLlama4Experts if takes_every_token(fused) else OpenExperts
            model.set_submodule(owner, kind(fused))


def close_experts(model: nn.Module) -> None:
    """Wherever they are plain floats again."""
    for name, module in list(model.named_modules()):
        if isinstance(module, OpenExperts) and all(type(c) is Stack for c in module.children()):
            fused = copy.copy(module.shell).train(module.training)
            fused._parameters = {
                key: module.get_parameter(f"{LAYER_OF[key]}.weight" if key in LAYER_OF else key)
                for key in module.shell._parameters
            }
            model.set_submodule(name, fused)
