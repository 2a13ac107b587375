"""What the kernels take, beside plain tensors."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from nibbletune.errors import NibbletuneError

NESTED_BLOCK_SIZE = 256
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)

Activation = Literal["silu", "gelu_tanh"]


class NestedScales(NamedTuple):
    """Double quantization: scale i is codebook[code i] * absmax[i // 256] + offset."""

    absmax: torch.Tensor
    codebook: torch.Tensor
    offset: torch.Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """A quantized tensor in the layout that it has on disk (docs/formats.md)."""

    type: str
    shape: torch.Size
    dtype: torch.dtype  # of the tensor that was quantized
    block_size: int  # int8 has one block per row
    codes: torch.Tensor
    scales: torch.Tensor
    nested: NestedScales | None = None

    def __post_init__(self) -> None:
        # Native code trusts these sizes, and they may have come from a file.
        count = self.shape.numel()
        if self.type == "int8":
            blocks = math.prod(self.shape[:-1])
            self._expect("codes", self.codes, torch.int8, count)
        elif self.type in ("nf4", "fp4") and self.block_size in BLOCK_SIZES:
            blocks = math.ceil(count / self.block_size)
            self._expect("codes", self.codes, torch.uint8, (count + 1) // 2)
        else:
            raise NibbletuneError(f"{self.type} in blocks of {self.block_size} is not supported.")
        self._expect("scales", self.scales, torch.uint8 if self.nested else torch.float32, blocks)
        if self.nested:
            sizes = (math.ceil(blocks / NESTED_BLOCK_SIZE), 256, 1)
            for part, size in zip(self.nested, sizes, strict=True):
                self._expect("nested scales", part, torch.float32, size)

    def _expect(self, name: str, part: torch.Tensor, dtype: torch.dtype, count: int) -> None:
        if part.dtype != dtype or part.numel() != count or not part.is_contiguous():
            raise NibbletuneError(
                f"The {name} of a packed {list(self.shape)} tensor should be {count} contiguous "
                f"{dtype} values, not {part.numel()} {part.dtype}."
            )

    @property
    def device(self) -> torch.device:
        return self.codes.device


class Term(NamedTuple):
    """left @ right, or left @ right.T. `right` is rounded to left's dtype, or kept more exact."""

    left: torch.Tensor
    right: torch.Tensor | Packed
    transposed: bool = False


class Projection(NamedTuple):
    """x @ (weight + scale * up @ down).T + bias. `weight` is [out, in] and gets no gradient."""

    weight: torch.Tensor | Packed | None
    bias: torch.Tensor | None = None
    down: torch.Tensor | None = None
    up: torch.Tensor | None = None


@dataclass(frozen=True)
class AttentionPattern:
    """Causal attention within each of the examples that lie end to end in a row."""

    lengths: tuple[int, ...]
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    dropout: float = 0.0
