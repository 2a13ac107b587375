"""Quantizing one tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.kernels import backend_for, codebooks
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.kernels.operands import BITS, NESTED_BLOCK_SIZE, NestedScales, Packed
from nibbletune.quant.spec import QuantSpec


class PackedTensor(Packed):
    """What `quantize` returns."""

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The decoded values, contiguous, in the source's dtype unless another is given."""
        return backend_for(self.codes).dequantize(self, dtype or self.dtype)

    def to(
        self,
        device: str | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Moves the bytes. A dtype changes only what `dequantize` returns."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        return replace(
            self,
            dtype=dtype or self.dtype,
            codes=self.codes.to(device),
            scales=self.scales.to(device),
            nested=self.nested and NestedScales(*(part.to(device) for part in self.nested)),
            columns=None if self.columns is None else self.columns.to(device),
        )

    def rows(self, indices: torch.Tensor) -> "PackedTensor | None":
        """Those of a matrix, still packed. None if a block reaches from one row into the next."""
        if self.block_type:
            return self.picked(indices)
        count, width = self.shape
        if not width or width % self.block_size:
            return None
        codes, scales = (
            p.view(count, -1).index_select(0, indices) for p in (self.codes, self.scales)
        )
        if self.nested:
            absmax, codebook, offset = self.nested
            blocks = indices[:, None].long() * scales.shape[1] + torch.arange(
                scales.shape[1], device=self.device
            )
            scales = codebook[scales.long()] * absmax[blocks // NESTED_BLOCK_SIZE] + offset
        shape = torch.Size([len(indices), width])
        return PackedTensor(
            self.type, shape, self.dtype, self.block_size, codes.flatten(), scales.flatten()
        )

    def parts(self) -> Iterator[torch.Tensor]:
        yield from (self.codes, self.scales, *(self.nested or ()))
        if self.columns is not None:
            yield self.columns

    @property
    def nbytes(self) -> int:
        return sum(part.numel() * part.element_size() for part in self.parts())

    def __repr__(self) -> str:
        return f"PackedTensor({self.type}, shape={list(self.shape)}, nbytes={self.nbytes})"


def in_stored_blocks(
    kind: str, shape: Sequence[int], data: torch.Tensor, columns: torch.Tensor | None = None
) -> PackedTensor:
    """A matrix in one of the BLOCK_TYPES, from its bytes."""
    layout = (kind, torch.Size(shape), torch.float32, BLOCK_TYPES[kind].weights)
    no_scales = data.new_empty(0, dtype=torch.float32)
    return PackedTensor(*layout, data.reshape(-1), no_scales, None, columns)


def quantize_tensor(
    tensor: torch.Tensor, spec: QuantSpec, name: str = "The tensor"
) -> PackedTensor:
    if not tensor.is_floating_point():
        raise NibbletuneError(f"{name} is {tensor.dtype}; only float tensors can be quantized.")
    if tensor.is_meta:
        raise NibbletuneError(f"{name} is on the meta device and has no values to quantize.")
    values, backend = tensor.detach(), backend_for(tensor)
    if spec.type == "int8":
        block_size = values.shape[-1] if values.dim() else 1
        rows = values.reshape(math.prod(values.shape[:-1]), block_size)
        codes, scales = backend.quantize_int8(rows.to(torch.float16))
    else:
        block_size = spec.block_size
        encode = backend.quantize_nibbles if BITS[spec.type] == 4 else backend.quantize_narrow
        codes, scales = encode(values.reshape(-1), spec.type, block_size)
    if not scales.isfinite().all():
        require_finite(values.float() if values.element_size() == 1 else values, name)
        limit = "float16, which int8 starts from" if spec.type == "int8" else "float32"
        raise NibbletuneError(f"{name} has values beyond the range of {limit}.")
    nested = None
    if spec.double_quant and spec.type != "int8" and scales.numel():
        scales, nested = nest(scales)
    return PackedTensor(
        spec.type, values.shape, values.dtype, block_size, codes.contiguous(), scales, nested
    )


def require_finite(tensor: torch.Tensor, name: str) -> None:
    # The extremes carry any NaN or infinity, and need no temporary the size of the tensor.
    if tensor.numel() and not torch.stack(tensor.detach().aminmax()).isfinite().all():
        raise NibbletuneError(f"{name} holds NaN or infinite values.")


def nest(scales: torch.Tensor) -> tuple[torch.Tensor, NestedScales]:
    offset = _order_free_mean(scales)
    codes, absmax = backend_for(scales).encode_blocks(scales - offset, "nested", NESTED_BLOCK_SIZE)
    codebook = codebooks.codebook("nested", scales.device).clone()
    return codes[: len(scales)].clone(), NestedScales(absmax, codebook, offset)


def _order_free_mean(scales: torch.Tensor) -> torch.Tensor:
    """A float sum depends on the device and the thread count. A fixed-point one does not."""
    largest, one = scales.max().clamp(min=1e-38), 2**30
    total = (scales / largest * one).round().long().sum()
    return scales.new_tensor([int(total) / (one * len(scales)) * float(largest)])
