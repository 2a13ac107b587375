"""What the kernels take, beside plain tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.kernels.block_types import BLOCK_TYPES, BlockType

BITS = {"nf4": 4, "fp4": 4, "int8": 8, "nf3": 3, "nf2": 2}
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
    """A quantized tensor in the layout that it has on disk (docs/formats.md).

    One of the BLOCK_TYPES is a matrix with all its bytes in `codes`, and no `scales`.
    """

    type: str
    shape: torch.Size
    dtype: torch.dtype  # of the tensor that was quantized
    block_size: int  # int8 has one block per row
    codes: torch.Tensor
    scales: torch.Tensor
    nested: NestedScales | None = None
    columns: torch.Tensor | None = None  # which of the matrix's each stored one is, if not in order

    def __post_init__(self) -> None:
        # Native code trusts these sizes, and they may have come from a file.
        count = self.shape.numel()
        if block := self.block_type:
            if len(self.shape) != 2 or self.shape[1] % block.weights:
                raise NibbletuneError(f"Rows of {list(self.shape)} are not whole {self.type}s.")
            self._expect("blocks", self.codes, torch.uint8, count // block.weights * block.bytes)
            return
        if self.type == "int8":
            blocks = math.prod(self.shape[:-1])
            self._expect("codes", self.codes, torch.int8, count)
        elif self.type in BITS and self.block_size in BLOCK_SIZES:
            blocks = math.ceil(count / self.block_size)
            self._expect("codes", self.codes, torch.uint8, (count * self.bits + 7) // 8)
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
                f"The {name} of a quantized {list(self.shape)} tensor should be {count} contiguous "
                f"{dtype} values, not {part.numel()} {part.dtype}."
            )

    @property
    def block_type(self) -> BlockType | None:
        return BLOCK_TYPES.get(self.type)

    @property
    def bits(self) -> int:
        return block.bits if (block := self.block_type) else BITS[self.type]

    def span(self, rows: slice) -> Self:
        """Those rows of a matrix in blocks, with no copy."""
        codes = self.codes.view(self.shape[0], -1)[rows]
        return replace(self, shape=torch.Size([len(codes), self.shape[1]]), codes=codes.view(-1))

    def picked(self, rows: torch.Tensor) -> Self:
        """Likewise, in any order."""
        codes = self.codes.view(self.shape[0], -1).index_select(0, rows)
        return replace(self, shape=torch.Size([len(codes), self.shape[1]]), codes=codes.view(-1))

    @property
    def device(self) -> torch.device:
        return self.codes.device


class Term(NamedTuple):
    """left @ right, or left @ right.T. `right` is rounded to left's dtype, or kept more exact."""

    left: torch.Tensor
    right: torch.Tensor | Packed
    transposed: bool = False
    eight_bit: bool = False  # whether it is computed in integers, as eight_bit.py defines


class Projection(NamedTuple):
    """x @ (weight + scale * up @ down).T + bias. `weight` is [out, in] and gets no gradient."""

    weight: torch.Tensor | Packed | None
    bias: torch.Tensor | None = None
    down: torch.Tensor | None = None
    up: torch.Tensor | None = None

    def fits(self, x: torch.Tensor) -> bool:
        """Whether a kernel may trust its shapes and read it as contiguous."""
        weight, bias, down, up = self
        if weight is None or len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
            return False
        if not (weight.columns is None if isinstance(weight, Packed) else weight.is_contiguous()):
            return False
        out, width = weight.shape
        if bias is not None and bias.shape != (out,):
            return False
        if down is None or up is None:
            return down is up
        rank = down.shape[0]
        shapes = down.shape == (rank, width) and up.shape == (out, rank)
        return shapes and down.is_contiguous() and up.is_contiguous()


@dataclass(frozen=True)
class AttentionPattern:
    """Attention within each of the examples that lie end to end in a row.

    With `shared`, each example begins with that many first tokens of the one before it. Those are
    in the row only once, and `lengths` leaves them out.
    """

    lengths: tuple[int, ...]
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    dropout: float = 0.0
    shared: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        most = 0  # native code trusts these
        for count, length in zip(self.shared, self.lengths, strict=bool(self.shared)):
            if not 0 <= count <= most:
                raise ValueError(f"An example cannot share {count} tokens with one of {most}.")
            most = count + length


class DecoderBlock(NamedTuple):
    """Llama's: x + attention(norm(x)), and then x + gated MLP(norm(x)). The norms are frozen.

    The groups are [query, key, value], [attention's output], [gate, up] and [down], each with the
    scale of its updates. Heads are as wide as their rotary embedding.
    """

    groups: Sequence[tuple[Sequence[Projection], float]]
    gains: tuple[torch.Tensor, torch.Tensor]
    eps: tuple[float, float]
    activation: Activation


class DeltaHeads(NamedTuple):
    """Neighbouring value heads share a head of queries and keys."""

    key_heads: int
    key_width: int
    value_heads: int
    value_width: int

    @property
    def columns(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [*[self.key_heads * self.key_width] * 2, self.value_heads * self.value_width]


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def divided_by(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.softcap and self.softcap / temperature)

    def slope(self, transformed: torch.Tensor) -> torch.Tensor | float:
        if self.softcap:
            return (1 - (transformed / self.softcap).square()) * self.scale
        return self.scale


@dataclass(frozen=True)
class RunningSoftmax:
    """What the words so far add up to. Each tensor is [tokens, 1], and is updated in place.

    Keeping the target apart avoids cancellation when the model is nearly sure of it.
    """

    transform: LogitTransform
    targets: torch.Tensor
    peak: torch.Tensor  # the largest logit
    decay: torch.Tensor  # exp(the peak before the latest slice - peak)
    other_mass: torch.Tensor  # the sum of exp(logit - peak), without the target's
    target_logit: torch.Tensor

    @classmethod
    def start(
        cls, targets: torch.Tensor, transform: LogitTransform, dtype: torch.dtype
    ) -> "RunningSoftmax":
        column = targets.long().contiguous()[:, None]
        values = (-torch.inf, 0, 0, torch.nan)
        return cls(transform, column, *(torch.full_like(column, v, dtype=dtype) for v in values))
