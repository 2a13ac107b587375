"""Frozen projections made ready for decoding's integer dot products.

A 4-bit code becomes a byte by a table, and the codes of other tools' blocks are small integers, so
both are read as they are stored. The input, a float output head and an update's `down` are rounded
to bytes, with a scale for every 32 values. On an x86 CPU without VNNI, the weights' bytes have 7
bits. The scales of our own types and an update's `up` are bfloat16.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch.nn import functional

from nibbletune.kernels import abi
from nibbletune.kernels.operands import Packed, Projection

_GROUPS = (64, 32)
_STRIP = 16  # rows; see csrc/api.h


def is_nibbles(weight: object) -> bool:
    return isinstance(weight, Packed) and weight.bits == 4 and not weight.block_type


def is_integer_blocks(weight: object) -> bool:
    block = isinstance(weight, Packed) and weight.block_type
    return bool(block and block.has_whole_levels)


def has_whole_groups(weight: torch.Tensor | Packed) -> bool:
    return weight.shape[1] % min(_GROUPS) == 0


class _Codes:
    def __init__(
        self, library: abi.Library, weight: torch.Tensor | Packed, in_order: bool = False
    ) -> None:
        rows, cols = weight.shape
        if isinstance(weight, Packed) and weight.block_type and is_integer_blocks(weight):
            kind = {"block_type": weight.block_type.number, "in_order": True}
            self.owned, self.struct = [], abi.Codes(weight.codes.data_ptr(), rows, cols, **kind)
            return
        padded = rows + -rows % _STRIP
        block, bits, data = min(_GROUPS), 8, None
        if isinstance(weight, Packed) and is_nibbles(weight):
            block, bits, data = weight.block_size, 4, weight.codes
        group = next(size for size in _GROUPS if size <= block and cols % size == 0)
        if data is None:
            data = torch.empty(padded * cols, dtype=torch.uint8, device="cpu")
        scales = data.new_empty(padded * cols // group, dtype=torch.bfloat16)
        levels = data.new_zeros(64)
        self.owned = [data, scales, levels]
        addresses = scales.data_ptr(), levels.data_ptr()
        self.struct = abi.Codes(data.data_ptr(), rows, cols, bits, group, *addresses, 0, in_order)
        library.call("nt_make_codes", abi.operand(weight), self.struct)


# A fine-tune and its base share theirs. Each keeps its weight alive, so no address is reused.
_made = WeakValueDictionary[tuple[object, ...], _Codes]()


def _codes_of(library: abi.Library, weight: torch.Tensor | Packed) -> _Codes:
    stored = weight.codes if isinstance(weight, Packed) else weight
    key = (library, stored.data_ptr(), stored._version, weight.shape)
    if not (codes := _made.get(key)):
        codes = _made[key] = _Codes(library, weight)
        codes.owned.append(stored.detach())
    return codes


class CodeProjections:
    """Projections of one input. They fit it, have whole groups, and all or none are blocks."""

    def __init__(
        self, library: abi.Library, projections: Sequence[Projection], scale: float
    ) -> None:
        self._library, self._owned = library, list[object]()
        each = (abi.CodeProjection * len(projections))()
        for struct, (weight, bias, _, up) in zip(each, projections, strict=True):
            assert weight is not None
            self._owned.append(codes := _codes_of(library, weight))
            struct.weight = codes.struct
            if bias is not None:
                struct.bias = self._address(bias.float())
            if up is not None:
                padded = functional.pad(up.float() * scale, (0, 0, 0, -len(up) % _STRIP))
                struct.up = self._address(padded.bfloat16().unflatten(0, (-1, _STRIP)).mT)
                struct.rank = up.shape[1]
        self.struct = abi.CodeProjections(each, len(each))
        if downs := [each.down for each in projections if each.down is not None]:
            self._owned.append(codes := _Codes(library, torch.cat(downs), each[0].weight.in_order))
            self.struct.downs = codes.struct

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        each = [self.struct.each[index] for index in range(self.struct.count)]
        outs = [x.new_empty(len(x), p.weight.rows, dtype=torch.float32) for p in each]
        for projection, out in zip(each, outs, strict=True):
            projection.out = abi.matrix(out)
        self.struct.x = abi.matrix(x)
        self._library.call("nt_project_codes", self.struct)
        return outs

    def _address(self, tensor: torch.Tensor) -> int:
        self._owned.append(tensor := tensor.detach().contiguous())
        return tensor.data_ptr()
