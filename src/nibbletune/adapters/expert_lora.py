"""LoRA on fused experts: peft's `target_parameters`."""

import torch
from torch import nn

from nibbletune.adapters.config import LoraConfig
from nibbletune.adapters.layer import Method, Weight
from nibbletune.adapters.lora import draw_factors, rank_and_scale
from nibbletune.adapters.targeting import matches
from nibbletune.adapters.views import View
from nibbletune.errors import NibbletuneError
from nibbletune.quant import experts, layers


class ExpertLora(Method):
    """Each expert has factors of its own. A's rows go by expert, and B's columns by rank."""

    def __init__(self, base: View, layer: str, config: LoraConfig, *, wrapped: bool) -> None:
        """peft wraps the module once for each parameter. `wrapped` says that another follows."""
        super().__init__()
        rank, self.scale = rank_and_scale(experts.parameter_name(layer), config)
        self._count = base.layer.num_experts
        self._owner = layer.rpartition(".")[0] + ".base_layer" * wrapped
        rows, width = base.shape
        down = torch.zeros(self._count * rank, width, dtype=torch.float32, device="cpu")
        up = down.new_zeros(rows // self._count, rank * self._count)
        draw_factors(down, up, config.init_lora_weights)
        self.lora_A, self.lora_B = Weight(down.to(base.device)), Weight(up.to(base.device))

    def keyed(self, layer: str) -> dict[str, nn.Parameter]:
        return super().keyed(self._owner)

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        ups = self.lora_B.weight.unflatten(1, (-1, self._count)).permute(2, 0, 1)
        return self.lora_A.weight.unflatten(0, (self._count, -1)), ups.contiguous()

    def forward(self, base: View, x: experts.Routed) -> torch.Tensor:  # type: ignore[override]
        factors = list(zip(*self.factors(), strict=True))
        if isinstance(base.layer, experts.Stack) and (
            base.layer.weight.requires_grad or base.layer.is_transposed
        ):
            return base.layer(x) + experts.routed_product(x, None, factors, self.scale)
        return experts.routed_product(x, layers.weight_of(base.layer), factors, self.scale)

    def adapted_matrix(self, base: View) -> torch.Tensor:
        dense, (downs, ups) = base.dense().unflatten(0, (self._count, -1)), self.factors()
        return dense.baddbmm(ups.to(dense), downs.to(dense), alpha=self.scale).flatten(0, 1)


def expert_layers(model: nn.Module) -> list[str]:
    """The names that they have, or will have once opened."""
    opened = [name for name, layer in model.named_modules() if layers.is_stack(layer)]
    return [*opened, *experts.fused_parameters(model)]


def adaptable_expert_layers(model: nn.Module) -> list[str]:
    """peft does not know that Llama 4's are transposed, so it would misread their factors."""
    return [
        name
        for name in expert_layers(model)
        if not experts.takes_every_token(model.get_submodule(name.rpartition(".")[0]))
    ]


def find_expert_targets(model: nn.Module, wanted: list[str]) -> list[str]:
    known = {experts.parameter_name(name): name for name in adaptable_expert_layers(model)}
    for entry in wanted:
        if not any(matches(name, [entry]) for name in known):
            has = "This model has none in that layout"
            if known:
                has = "Only gate_up_proj and down_proj are. peft can merge an adapter of a router"
            raise NibbletuneError(
                f"target_parameters: {entry} is not a parameter of fused experts in the usual "
                f"layout. {has}."
            )
    return [layer for name, layer in known.items() if matches(name, wanted)]
