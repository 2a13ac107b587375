"""The types of block that other tools store weights in, as data. csrc/block_types.h has the same.

A block holds a run of one row with its own scales. A weight is scale * level + offset, where the
level is that of its code, and each group of the block has one scale and one offset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

# For the number i: its byte, the shift there, the count of bits, and their place in the number.
Piece = Callable[[int], tuple[int, int, int, int]]

_WEIGHTS_AT_ONCE = 1 << 22


def _plane(start: int, bits: int, run: int, place: int = 0) -> Piece:
    """Runs of bytes. Each has `run` numbers in its lowest bits, the next above them, and so on."""
    layers = 8 // bits
    return lambda i: (
        start + i // (run * layers) * run + i % run,
        i // run % layers * bits,
        bits,
        place,
    )


@dataclass(frozen=True, eq=False)
class Numbers:
    """Small whole numbers in a block, each of which stands for one of `levels`."""

    count: int
    levels: Sequence[float]
    pieces: Sequence[Piece]

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        """The levels, as [blocks, count]."""
        levels, pieces = _tensors(self, blocks.device)
        parts = [
            (blocks.index_select(1, at) >> shift & mask) << place
            for at, shift, mask, place in pieces
        ]
        numbers = sum(parts[1:], parts[0])
        return levels.index_select(0, numbers.flatten().int()).view(numbers.shape)

    def write(self, blocks: torch.Tensor, numbers: torch.Tensor) -> None:
        """Replaces them, and leaves the blocks' other bits."""
        numbers = numbers.reshape(len(blocks), self.count).to(torch.uint8)
        for at, shift, mask, place in _tensors(self, blocks.device)[1]:
            blocks &= ~blocks.new_zeros(blocks.shape[1]).index_add_(0, at, mask << shift)
            blocks.index_add_(1, at, (numbers >> place & mask) << shift)


@cache
def _tensors(
    numbers: Numbers, device: torch.device
) -> tuple[torch.Tensor, list[list[torch.Tensor]]]:
    pieces = []
    with torch.inference_mode(False):
        for piece in numbers.pieces:
            places = [piece(index) for index in range(numbers.count)]
            at, shift, bits, place = torch.tensor(places, device="cpu").T.contiguous()
            small = [part.to(device, torch.uint8) for part in (shift, 2**bits - 1, place)]
            pieces.append([at.to(device), *small])
        return torch.tensor(numbers.levels, dtype=torch.float32, device=device), pieces


@dataclass(frozen=True)
class Factor:
    """A scale or an offset: the block's one float at byte `at`, times a level for each group."""

    at: int | None
    levels: Numbers | None = None
    dtype: torch.dtype = torch.float16

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        levels = self.levels.read(blocks) if self.levels else blocks.new_ones(1, 1).float()
        if self.at is None:
            return levels
        stored = blocks[:, self.at : self.at + self.dtype.itemsize]
        return stored.reshape(-1).clone().view(self.dtype).float()[:, None] * levels

    def write(self, blocks: torch.Tensor, floats: torch.Tensor) -> None:
        assert self.at is not None
        stored = floats.to(self.dtype).flatten().contiguous().view(torch.uint8)
        blocks[:, self.at : self.at + self.dtype.itemsize] = stored.view(len(blocks), -1)


@dataclass(frozen=True)
class BlockType:
    number: int  # GGUF's; ours begin at 100
    bytes: int
    codes: Numbers
    scale: Factor
    offset: Factor | None = None
    has_whole_levels: bool = True  # so that decoding can multiply them as integers

    @property
    def weights(self) -> int:
        return self.codes.count

    @property
    def group(self) -> int:
        """The weights that share a scale."""
        return self.weights // (self.scale.levels.count if self.scale.levels else 1)

    @property
    def bits(self) -> int:
        """Of a code."""
        return (len(self.codes.levels) - 1).bit_length()

    def decode(self, data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Flat bytes to flat weights."""
        blocks, step = data.view(-1, self.bytes), _WEIGHTS_AT_ONCE // self.weights
        out = data.new_empty((len(blocks), self.weights), dtype=dtype)
        for part, result in zip(blocks.split(step), out.split(step), strict=True):
            values = self.codes.read(part).unflatten(1, (-1, self.group))
            values *= self.scale.read(part)[..., None]
            if self.offset:
                values += self.offset.read(part)[..., None]
            result.copy_(values.flatten(1))
        return out.view(-1)


def _negated(count: int) -> range:
    return range(0, -count, -1)


def _six_bits(side: int) -> Numbers:
    """Q4_K's eight scales, or on side 1 its offsets."""

    def low(i: int) -> tuple[int, int, int, int]:
        return (4 + 4 * side + i, 0, 6, 0) if i < 4 else (8 + i, 4 * side, 4, 0)

    def high(i: int) -> tuple[int, int, int, int]:
        return 4 * side + i, 6, 2 * (i >= 4), 4

    return Numbers(8, _negated(64) if side else range(64), [low, high])


def _integers(number: int, bits: int, weights: int) -> BlockType:
    """GPTQ's and AWQ's: the codes, a float32 scale, and the code that stands for zero."""
    end, codes = weights * bits // 8, Numbers(weights, range(2**bits), [_plane(0, bits, 16)])
    scale = Factor(end, None, torch.float32)
    zero = Numbers(1, _negated(256), [_plane(end + 4, 8, 1)])
    return BlockType(number, end + 5, codes, scale, replace(scale, levels=zero))


def _fp8(number: int, weights: int) -> BlockType:
    """E4M3 bytes, and a float32 scale. The two NaNs of that type count as 480."""
    sizes = [(8 * (code > 7) + code % 8) * 2.0 ** (max(code // 8, 1) - 10) for code in range(128)]
    codes = Numbers(weights, [*sizes, *(-size for size in sizes)], [_plane(0, 8, 1)])
    return BlockType(number, weights + 4, codes, Factor(weights, None, torch.float32), None, False)


_SIGNED_BYTES = [*range(128), *range(-128, 0)]
_UNEVEN = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FP4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
_POWERS = Numbers(1, [2.0 ** (power - 128) for power in range(256)], [_plane(0, 8, 1)])
_short, _long = partial(Numbers, 32), partial(Numbers, 256)
_SIX_BITS = Factor(0, _six_bits(0)), Factor(2, _six_bits(1))

BLOCK_TYPES = {
    "q4_0": BlockType(2, 18, _short(range(-8, 8), [_plane(2, 4, 16)]), Factor(0)),
    "q4_1": BlockType(3, 20, _short(range(16), [_plane(4, 4, 16)]), Factor(0), Factor(2)),
    "q5_0": BlockType(
        6, 22, _short(range(-16, 16), [_plane(6, 4, 16), _plane(2, 1, 1, 4)]), Factor(0)
    ),
    "q5_1": BlockType(
        7, 24, _short(range(32), [_plane(8, 4, 16), _plane(4, 1, 1, 4)]), Factor(0), Factor(2)
    ),
    "q8_0": BlockType(8, 34, _short(_SIGNED_BYTES, [_plane(2, 8, 1)]), Factor(0)),
    "q2_k": BlockType(
        10,
        84,
        _long(range(4), [_plane(16, 2, 32)]),
        Factor(80, Numbers(16, range(16), [lambda i: (i, 0, 4, 0)])),
        Factor(82, Numbers(16, _negated(16), [lambda i: (i, 4, 4, 0)])),
    ),
    "q3_k": BlockType(
        11,
        110,
        _long(range(-4, 4), [_plane(32, 2, 32), _plane(0, 1, 32, 2)]),
        Factor(108, Numbers(16, range(-32, 32), [_plane(96, 4, 8), _plane(104, 2, 4, 4)])),
    ),
    "q4_k": BlockType(12, 144, _long(range(16), [_plane(16, 4, 32)]), *_SIX_BITS),
    "q5_k": BlockType(
        13, 176, _long(range(32), [_plane(48, 4, 32), _plane(16, 1, 32, 4)]), *_SIX_BITS
    ),
    "q6_k": BlockType(
        14,
        210,
        _long(range(-32, 32), [_plane(0, 4, 64), _plane(128, 2, 32, 4)]),
        Factor(208, Numbers(16, _SIGNED_BYTES, [_plane(192, 8, 1)])),
    ),
    "iq4_nl": BlockType(20, 18, _short(_UNEVEN, [_plane(2, 4, 16)]), Factor(0)),
    "iq4_xs": BlockType(
        23,
        136,
        _long(_UNEVEN, [_plane(8, 4, 16)]),
        Factor(0, Numbers(8, range(-32, 32), [_plane(4, 4, 1), _plane(2, 2, 1, 4)])),
    ),
    "mxfp4": BlockType(39, 17, _short(_DOUBLED_FP4, [_plane(1, 4, 16)]), Factor(None, _POWERS)),
    "int4_g32": _integers(100, 4, 32),
    "int4_g128": _integers(101, 4, 128),
    "int8_g32": _integers(102, 8, 32),
    "int8_g128": _integers(103, 8, 128),
    "fp8_g32": _fp8(104, 32),
    "fp8_g128": _fp8(105, 128),
}
