"""Packed layers, and the weight of every kind of layer as a matrix."""

import copy
import sys
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nibbletune import kernels
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.kernels.operands import NestedScales
from nibbletune.quant.experts import Routed, Stack, routed_product
from nibbletune.quant.storage import kept
from nibbletune.quant.tensor import PackedTensor

LOADED_MARK = "_is_hf_initialized"
SETTINGS = {"in_features", "out_features", "nx", "nf", "num_embeddings", "embedding_dim"}
SETTINGS |= {"padding_idx", "num_experts", *nn.Conv2d.__constants__}


def _frozen(part: torch.Tensor) -> nn.Parameter:
    # Casts and mixed-precision policies pass over integer tensors.
    bits = part.view(torch.int32) if part.is_floating_point() else part
    return nn.Parameter(kept(bits), requires_grad=False)


def derived_parameter(values: torch.Tensor) -> nn.Parameter:
    """Frozen, and marked as transformers marks a weight that it loaded rather than drew."""
    parameter = nn.Parameter(kept(values.contiguous()), requires_grad=False)
    vars(parameter)[LOADED_MARK] = True
    return parameter


def _with_parameters(layer: nn.Module, weight: Any, bias: nn.Parameter | None) -> nn.Module:
    twin = copy.copy(layer)
    twin._parameters = {"weight": weight} | ({"bias": bias} if hasattr(layer, "bias") else {})
    vars(twin).pop("forward", None)  # it would be bound to the original
    return twin


class PackedLayer(nn.Module):
    """A layer whose weight is frozen, and quantized as the matrix that `weight_of` gives."""

    in_compute_dtype: torch.Tensor
    shell: Any  # the float layer without its tensors

    def __init__(self, weight: PackedTensor, replaces: Any) -> None:
        super().__init__()
        vars(self)["shell"] = _with_parameters(replaces, None, None)  # not as a submodule
        vars(self).update({k: v for k, v in vars(replaces).items() if k in SETTINGS})
        self.matrix_shape, self.weight_shape = weight.shape, replaces.weight.shape
        self.quant_type, self.block_size = weight.type, weight.block_size
        self.source_dtype = weight.dtype
        self.codes = _frozen(weight.codes.view(-1))
        self.scales = _frozen(weight.scales)
        self.columns = None if weight.columns is None else _frozen(weight.columns)
        self.double_quant = weight.nested is not None
        if weight.nested:
            self.nested_absmax, self.nested_codebook, self.nested_offset = map(
                _frozen, weight.nested
            )
        self.bias = bias_of(replaces)
        # Empty. It follows the model's casts, as a float weight would.
        marker = weight.codes.new_empty(0, dtype=replaces.weight.dtype)
        self.register_buffer("in_compute_dtype", marker, persistent=False)
        self.train(replaces.training)

    @property
    def weight(self) -> torch.Tensor:
        """A decoded copy, for model code that reads a layer's weight instead of calling it."""
        return as_weight(self, self.packed.dequantize(self.in_compute_dtype.dtype))

    @property
    def packed(self) -> PackedTensor:
        scales: torch.Tensor = self.scales
        nested = None
        if self.double_quant:
            parts = (self.nested_absmax, self.nested_codebook, self.nested_offset)
            nested = NestedScales(*(part.view(torch.float32) for part in parts))
        else:
            scales = scales.view(torch.float32)
        layout = (self.quant_type, self.matrix_shape, self.source_dtype, self.block_size)
        return PackedTensor(*layout, self.codes, scales, nested, self.columns)

    def extra_repr(self) -> str:
        return f"{list(self.weight_shape)}, bias={self.bias is not None}, type={self.quant_type}"


class PackedLinear(PackedLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return kernels.project(x, [kernels.Projection(self.packed, self.bias)])[0]


class PackedConv2d(PackedLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The backward pass decodes the weight again, instead of keeping it.
        return checkpoint(self._convolve, x, use_reentrant=False, preserve_rng_state=False)

    def _convolve(self, x: torch.Tensor) -> torch.Tensor:
        return self.shell._conv_forward(x, self.weight, self.bias)


class PackedEmbedding(PackedLayer):
    def __init__(self, weight: PackedTensor, replaces: Any) -> None:
        super().__init__(weight, replaces)
        # transformers takes a model's dtype from its first float parameter, which was this weight.
        self.in_compute_dtype = nn.Parameter(self.in_compute_dtype, requires_grad=False)
        if hasattr(replaces, "embed_scale"):  # Gemma's
            scale = torch.as_tensor(replaces.embed_scale)
            self.register_buffer("embed_scale", scale, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if (rows := self.packed.rows(x.flatten())) is None:
            found = functional.embedding(x, self.weight)
        else:
            found = rows.dequantize(self.in_compute_dtype.dtype).view(*x.shape, rows.shape[1])
        scale: torch.Tensor | None = getattr(self, "embed_scale", None)
        return found if scale is None else found * scale.to(found.dtype)


class PackedStack(PackedLayer):
    def forward(self, x: Routed) -> torch.Tensor:
        return routed_product(x, self.packed)


def _conv1d_class() -> Any:
    """No model can hold a Conv1D before transformers has been imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def unpacked(layer: nn.Module) -> Any:
    """The layer, or the shell of a packed one: whichever has its float class and settings."""
    return layer.shell if isinstance(layer, PackedLayer) else layer


def is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose float weight is [in, out]."""
    return type(unpacked(layer)) is _conv1d_class()


def is_linear(layer: nn.Module) -> bool:
    return isinstance(unpacked(layer), nn.Linear) or is_conv1d(layer)


def is_stack(layer: nn.Module) -> bool:
    return isinstance(unpacked(layer), Stack)


def plain_type(layer: nn.Module) -> str | None:
    """The type of a float layer that can be packed. A subclass may do more, so it has none."""
    if getattr(layer, "max_norm", None) is not None:  # such an embedding rewrites its weight
        return None
    types = {nn.Linear: "linear", nn.Conv2d: "conv2d", nn.Embedding: "embedding"}
    return (types | {_conv1d_class(): "linear", Stack: "experts"}).get(type(layer))


def packable_type(layer: nn.Module) -> str | None:
    """As `plain_type`, or that of a scaled embedding, which only a file's own blocks are put in."""
    is_scaled = isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale")
    return "embedding" if is_scaled else plain_type(layer)


def is_in_blocks(layer: object) -> bool:
    """Whether another tool quantized it."""
    return isinstance(layer, PackedLayer) and layer.quant_type in BLOCK_TYPES


def is_frozen_product(layer: nn.Module) -> bool:
    """Whether a kernel may stand in for the layer, and so skip its hooks and weight's gradient."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return False
    if type(layer) is PackedLinear:
        return True
    return plain_type(layer) == "linear" and not layer.get_parameter("weight").requires_grad


def is_sharded(layer: nn.Module) -> bool:
    """Its weight is then whole only while its block runs."""
    return any(hasattr(weight, "placements") for weight in layer.parameters())


def as_matrix(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """[out, in], a convolution's `in` being flattened. An embedding's is [words, width]."""
    if is_stack(layer):
        return (weight.mT if unpacked(layer).is_transposed else weight).flatten(0, 1)
    return weight.T if is_conv1d(layer) else weight.flatten(1)


def as_weight(layer: Any, matrix: torch.Tensor) -> torch.Tensor:
    shape = layer.weight_shape if isinstance(layer, PackedLayer) else layer.weight.shape
    if is_stack(layer) and unpacked(layer).is_transposed:
        return matrix.unflatten(0, (shape[0], -1)).mT
    return matrix.T if is_conv1d(layer) else matrix.reshape(shape)


def weight_of(layer: Any) -> torch.Tensor | PackedTensor:
    """The layer's matrix, as it is held."""
    return layer.packed if isinstance(layer, PackedLayer) else as_matrix(layer, layer.weight)


def bias_of(layer: nn.Module) -> nn.Parameter | None:
    return getattr(layer, "bias", None)


def dtype_of(layer: Any) -> torch.dtype:
    """The one that the layer computes in."""
    return (layer.in_compute_dtype if isinstance(layer, PackedLayer) else layer.weight).dtype


def dense_weight_of(layer: nn.Module) -> torch.Tensor:
    """The layer's matrix, in at least float32."""
    weight = weight_of(layer)
    if isinstance(weight, PackedTensor):
        return weight.dequantize(torch.float32)
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


def with_packed_weight(layer: nn.Module, matrix: PackedTensor) -> PackedLayer:
    if isinstance(layer, PackedLayer):
        shape_only = torch.empty(layer.weight_shape, dtype=dtype_of(layer), device="meta")
        layer = _with_parameters(layer.shell, shape_only, layer.bias).train(layer.training)
    classes = {"linear": PackedLinear, "conv2d": PackedConv2d, "embedding": PackedEmbedding}
    return (classes | {"experts": PackedStack})[str(packable_type(layer))](matrix, layer)


def with_float_weight(layer: nn.Module, matrix: torch.Tensor) -> nn.Module:
    """A float layer of the original class, holding this matrix. `layer` is left as it is."""
    weight = derived_parameter(as_weight(layer, matrix))
    if isinstance(layer, PackedLayer):
        return _with_parameters(layer.shell, weight, layer.bias).train(layer.training)
    twin = _with_parameters(layer, weight, bias_of(layer))
    twin._parameters = layer._parameters | {"weight": weight}  # a subclass may have others
    return twin


def replace_module(root: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(root.get_submodule(parent), child, module)


def is_packing_of(layer: PackedLayer, weight: torch.Tensor) -> bool:
    """Whether `weight` is what was packed, as far as the layer's precision can tell."""
    if weight.shape != layer.weight_shape or not weight.is_floating_point():
        return False
    matrix = as_matrix(layer, weight).to(layer.codes.device, torch.float32)
    error = (matrix - layer.packed.dequantize(torch.float32)).norm()
    return bool(error <= max(3.5 * 2.0**-layer.packed.bits, 0.1) * matrix.norm())
