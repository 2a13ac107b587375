"""The packed layer, and one view of every kind of linear layer."""

import sys
from typing import Any

import torch
from torch import nn

from nibbletune import kernels
from nibbletune.kernels.operands import NestedScales
from nibbletune.quant.tensor import PackedTensor


def _frozen(part: torch.Tensor) -> nn.Parameter:
    # Casts and mixed-precision policies pass over integer tensors.
    bits = part.view(torch.int32) if part.is_floating_point() else part
    return nn.Parameter(bits, requires_grad=False)


class PackedLinear(nn.Module):
    """A Linear or Conv1D with a frozen, quantized [out, in] weight."""

    in_compute_dtype: torch.Tensor

    def __init__(self, weight: PackedTensor, replaces: nn.Module) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.quant_type, self.block_size = weight.type, weight.block_size
        self.source_dtype, self.conv1d = weight.dtype, is_conv1d(replaces)
        self.codes = _frozen(weight.codes.view(-1))
        self.scales = _frozen(weight.scales)
        self.double_quant = weight.nested is not None
        if weight.nested:
            self.nested_absmax, self.nested_codebook, self.nested_offset = map(
                _frozen, weight.nested
            )
        self.bias = bias_of(replaces)
        # Empty. It follows the model's casts, as a float weight would.
        marker = weight.codes.new_empty(0, dtype=weight_of(replaces).dtype)
        self.register_buffer("in_compute_dtype", marker, persistent=False)
        self.train(replaces.training)

    @property
    def weight(self) -> torch.Tensor:
        """A decoded copy, for model code that reads a layer's weight instead of calling it."""
        weight = self.packed.dequantize(self.in_compute_dtype.dtype)
        return weight.T if self.conv1d else weight

    @property
    def packed(self) -> PackedTensor:
        scales: torch.Tensor = self.scales
        nested = None
        if self.double_quant:
            parts = (self.nested_absmax, self.nested_codebook, self.nested_offset)
            nested = NestedScales(*(part.view(torch.float32) for part in parts))
        else:
            scales = scales.view(torch.float32)
        shape = torch.Size((self.out_features, self.in_features))
        return PackedTensor(
            self.quant_type, shape, self.source_dtype, self.block_size, self.codes, scales, nested
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.project(x, [kernels.Projection(self.packed, self.bias)])[0]

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, type={self.quant_type}"
        )


def _conv1d_class() -> Any:
    """No model can hold a Conv1D before transformers has been imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose float weight is [in, out]."""
    return layer.conv1d if isinstance(layer, PackedLinear) else type(layer) is _conv1d_class()


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | PackedLinear) or is_conv1d(layer)


def is_plain_linear(layer: nn.Module) -> bool:
    """A float layer known to do nothing but x @ weight.T + bias. A subclass may do more."""
    return type(layer) in (nn.Linear, _conv1d_class())


def is_frozen_product(layer: nn.Module) -> bool:
    """Whether a kernel may stand in for the layer, and so skip its hooks and weight's gradient."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return False
    if is_plain_linear(layer):
        return not layer.get_parameter("weight").requires_grad
    return type(layer) is PackedLinear


def weight_of(layer: nn.Module) -> torch.Tensor | PackedTensor:
    """The [out, in] weight of a linear layer, as it is held."""
    if isinstance(layer, PackedLinear):
        return layer.packed
    weight: Any = layer.weight
    return weight.T if is_conv1d(layer) else weight


def bias_of(layer: nn.Module) -> nn.Parameter | None:
    return getattr(layer, "bias", None)


def dense_weight_of(layer: nn.Module) -> torch.Tensor:
    """The [out, in] weight in float32, as a copy."""
    weight = weight_of(layer)
    if isinstance(weight, PackedTensor):
        return weight.dequantize(torch.float32)
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def with_float_weight(layer: nn.Module, weight: torch.Tensor) -> nn.Module:
    """`layer` as a float layer of its original kind, holding this [out, in] weight."""
    conv1d = is_conv1d(layer)
    if isinstance(layer, PackedLinear):
        packed, (rows, cols) = layer, weight.shape
        with torch.device("meta"):
            layer = _conv1d_class()(rows, cols) if conv1d else nn.Linear(cols, rows)
        layer.register_parameter("bias", packed.bias)
        layer.train(packed.training)
    layer.weight = nn.Parameter((weight.T if conv1d else weight).contiguous(), requires_grad=False)
    return layer


def replace_module(root: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(root.get_submodule(parent), child, module)
