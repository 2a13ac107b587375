"""LoRA over any linear layer, float or packed."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nibbletune import kernels
from nibbletune.adapters.config import LoraConfig
from nibbletune.adapters.targeting import setting_for
from nibbletune.quant.layers import (
    bias_of,
    dense_weight_of,
    is_conv1d,
    is_frozen_product,
    weight_of,
)


class _Factor(nn.Module):
    """Gives a matrix the name that it has in peft's files, without passing for a Linear."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class LoraLayer(nn.Module):
    def __init__(self, base_layer: nn.Module, name: str, config: LoraConfig) -> None:
        super().__init__()
        rank = setting_for(name, config.rank_pattern, config.r)
        alpha = setting_for(name, config.alpha_pattern, config.lora_alpha)
        self.scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        self.dropout = config.lora_dropout
        self.base_layer = base_layer

        base = weight_of(base_layer)
        self.out_features, self.in_features = base.shape
        # Drawn on the CPU, so that a seed gives the same adapter on every device.
        down = torch.empty(rank, self.in_features, dtype=torch.float32)
        up = down.new_zeros(self.out_features, rank)
        if config.init_lora_weights == "gaussian":
            down.normal_(std=1 / rank)
        else:
            down.uniform_(-(self.in_features**-0.5), self.in_features**-0.5)
        if config.init_lora_weights is False:
            up.uniform_(-(rank**-0.5), rank**-0.5)
        self.lora_A, self.lora_B = _Factor(down.to(base.device)), _Factor(up.to(base.device))
        self.training = base_layer.training

    @property
    def weight(self) -> torch.Tensor:
        """An adapted copy: model code that reads it instead of calling the layer still trains."""
        base: Any = self.base_layer.weight
        with torch.autocast(base.device.type, enabled=False):
            update = self.lora_B.weight @ self.lora_A.weight
        update = update.T if is_conv1d(self.base_layer) else update
        return base.add(update, alpha=self.scale).to(base.dtype)

    @property
    def bias(self) -> nn.Parameter | None:
        return bias_of(self.base_layer)

    def factors(self) -> dict[str, nn.Parameter]:
        return {"lora_A.weight": self.lora_A.weight, "lora_B.weight": self.lora_B.weight}

    def update(self) -> kernels.Projection:
        return kernels.Projection(None, None, self.lora_A.weight, self.lora_B.weight)

    def projection(self) -> kernels.Projection:
        base, down, up = self.base_layer, self.lora_A.weight, self.lora_B.weight
        return kernels.Projection(weight_of(base), bias_of(base), down, up)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dropped = functional.dropout(x, self.dropout) if self.training and self.dropout else None
        if is_frozen_product(self.base_layer):
            return kernels.project(x, [self.projection()], self.scale, dropped)[0]
        return self.base_layer(x) + kernels.project(x, [self.update()], self.scale, dropped)[0]

    @torch.no_grad()
    def merged_weight(self) -> torch.Tensor:
        """[out, in] in float32, on top of the values that the base layer computes with."""
        weight = dense_weight_of(self.base_layer)
        up, down = (factor.weight.to(weight.dtype) for factor in (self.lora_B, self.lora_A))
        return weight.addmm_(up, down, alpha=self.scale)

    def extra_repr(self) -> str:
        return f"rank={len(self.lora_A.weight)}, scale={self.scale:g}, dropout={self.dropout}"


def adapted_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def name_without_adapter(name: str) -> str:
    return name.removesuffix(".base_layer")
