"""A whole dense decoder in C++, with one call for each pass over new tokens."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nibbletune.kernels import abi, buffers
from nibbletune.kernels.cpu_codes import (
    CodeProjections,
    has_whole_groups,
    is_integer_blocks,
    is_nibbles,
)
from nibbletune.kernels.operands import Activation, Projection

PAGE_TOKENS, _SPARE_VALUES = 64, 64  # see csrc/api.h

Group = tuple[Sequence[Projection], float]  # of one input, and the scale of their updates
Rotary = Callable[[int], tuple[torch.Tensor, torch.Tensor]]  # cos and sin of so many positions


class Norm(NamedTuple):
    gain: torch.Tensor
    eps: float


class Layer(NamedTuple):
    """x + after(attention(before(x))), and then the same around a gated MLP.

    `groups` are [query, key, value], [attention's output], [gate, up] and [down]. `norms` are those
    before the attention, of each query head, of each key head, after the attention, before the MLP
    and after it. Only those that come before are always there.
    """

    groups: Sequence[Group]
    norms: Sequence[Norm | None]
    activation: Activation
    scale: float
    softcap: float | None
    window: int | None
    rotary: Rotary | None


class Decoder(NamedTuple):
    """All its layers have the same shapes."""

    layers: Sequence[Layer]
    head_width: int
    last_norm: Norm
    head: Group | None


class Pages:
    """One sequence's keys and values. Full pages never change, so sequences can share them."""

    def __init__(self, donor: "Pages | None" = None, length: int = 0) -> None:
        whole, rest = divmod(length, PAGE_TOKENS)
        self.pages: list[torch.Tensor] = donor.pages[:whole] if donor else []
        if donor and rest:
            self.pages.append(_zeros(len(donor.pages[whole])).copy_(donor.pages[whole]))
        self.length, self._table = length, (abi.Page * 0)()

    def run(self, count: int, wants_output: bool, new_page: Callable[[], torch.Tensor]) -> abi.Run:
        while len(self.pages) * PAGE_TOKENS < self.length + count:
            self.pages.append(new_page())
        if len(self._table) != len(self.pages):
            self._table = (abi.Page * len(self.pages))(
                *(abi.Page(p.data_ptr()) for p in self.pages)
            )
        return abi.Run(self._table, len(self.pages), self.length, count, wants_output)


class NativeDecoder:
    """The caller has seen these very projections run one by one, so their shapes fit.

    With `narrowest`, 4-bit weights and blocks of at least that width are multiplied in integers.
    The rest of the pass is then float32, and the cache float16.
    """

    def __init__(
        self, library: abi.Library, decoder: Decoder, dtype: torch.dtype, narrowest: int | None
    ) -> None:
        self._library, self._decoder, self._narrowest = library, decoder, narrowest
        self._given_dtype, self._owned = dtype, list[object]()
        groups = [group for layer in decoder.layers for group in layer.groups]
        self.in_integers = any(map(self._suits_integers, groups))
        self._dtype = torch.float32 if self.in_integers else dtype
        self._cache_dtype = torch.float16 if self.in_integers else dtype
        self._layers = (abi.Layer * len(decoder.layers))(*map(self._layer, decoder.layers))
        into_attention, _, into_gate, _ = (_widths(group) for group in decoder.layers[0].groups)
        heads, key_heads, _ = (width // decoder.head_width for width in into_attention)
        shape = (len(self._layers), heads, key_heads, decoder.head_width, into_gate[0])
        self._struct = abi.Decoder(
            self._layers, *shape, abi.FORMATS[self._cache_dtype], self._norm(decoder.last_norm)
        )
        if decoder.head:
            self._struct.head = self._linear(decoder.head, self.in_integers)
        self._values_per_token = len(self._layers) * 2 * into_attention[1]
        self._positions, self._tables = 0, dict[Rotary, list[torch.Tensor]]()

    @property
    def bytes_per_token(self) -> int:
        return self._values_per_token * self._cache_dtype.itemsize

    def renewed(self) -> "NativeDecoder":
        """With the adapter's present values. The frozen weights' codes are not made again."""
        return NativeDecoder(self._library, self._decoder, self._given_dtype, self._narrowest)

    def __call__(
        self, embeddings: torch.Tensor, runs: Sequence[tuple[Pages, int, bool]]
    ) -> torch.Tensor:
        """Each run is a sequence, its count of the rows, and whether its last one has a result:
        float32 logits or, if the decoder has no head, the head's input."""
        x, head = embeddings.to(self._dtype, copy=True).contiguous(), self._decoder.head
        if x.shape != (sum(count for _, count, _ in runs), len(self._decoder.last_norm.gain)):
            raise RuntimeError(f"Embeddings of shape {list(x.shape)} do not fit the decoder.")
        self._cover(max(pages.length + count for pages, count, _ in runs))
        each = [pages.run(count, wanted, self._new_page) for pages, count, wanted in runs]
        hidden = x.new_empty(sum(wanted for *_, wanted in runs), x.shape[1])
        logits = head and x.new_empty(len(hidden), *_widths(head), dtype=torch.float32)
        results = abi.matrix(hidden), None if logits is None else abi.matrix(logits)
        structs = abi.Runs((abi.Run * len(each))(*each), len(each))
        self._library.call("nt_decode", self._struct, structs, abi.matrix(x), *results)
        for pages, count, _ in runs:
            pages.length += count
        return hidden if logits is None else logits

    def _new_page(self) -> torch.Tensor:
        values = self._values_per_token * PAGE_TOKENS + _SPARE_VALUES
        return _zeros(values * self._cache_dtype.itemsize)

    def _cover(self, positions: int) -> None:
        """Has the rotary tables reach that far."""
        if positions <= self._positions:
            return
        wanted, rotaries = max(2 * positions, 256), [layer.rotary for layer in self._decoder.layers]
        tables = {
            rotary: [table.float().contiguous() for table in rotary(wanted)]
            for rotary in set(filter(None, rotaries))
        }
        for struct, rotary in zip(self._layers, rotaries, strict=True):
            if rotary:
                struct.cos, struct.sin = (table.data_ptr() for table in tables[rotary])
        self._tables = tables
        self._positions = min((len(cos) for cos, _ in tables.values()), default=wanted)
        if self._positions < positions:
            raise RuntimeError(f"The rotary embedding has no position {positions}.")

    def _suits_integers(self, group: Group) -> bool:
        weights = _weights(group)
        if self._narrowest is None or weights[0].shape[1] < self._narrowest:
            return False
        in_codes = all(map(is_nibbles, weights)) or all(map(is_integer_blocks, weights))
        return in_codes and all(map(has_whole_groups, weights))

    def _layer(self, layer: Layer) -> abi.Layer:
        groups = (self._linear(group, self._suits_integers(group)) for group in layer.groups)
        return abi.Layer(
            tuple(groups),
            tuple(map(self._norm, layer.norms)),
            abi.ACTIVATIONS[layer.activation],
            layer.scale,
            layer.softcap or 0,
            layer.window or 0,
        )

    def _norm(self, norm: Norm | None) -> abi.Norm:
        return abi.Norm(self._kept(norm.gain.float()).data_ptr(), norm.eps) if norm else abi.Norm()

    def _linear(self, group: Group, in_integers: bool) -> abi.Linear:
        projections, scale = group
        if in_integers and all(map(has_whole_groups, _weights(group))):
            self._owned.append(codes := CodeProjections(self._library, projections, scale))
            return abi.Linear(codes=codes.struct)
        each = (abi.Projection * len(projections))()
        for struct, weight, p in zip(each, _weights(group), projections, strict=True):
            struct.weight = abi.operand(self._kept(weight) if torch.is_tensor(weight) else weight)
            if p.bias is not None:
                struct.bias = self._kept(p.bias.float()).data_ptr()
            if p.down is not None and p.up is not None:
                struct.down, struct.up = (abi.flat(self._kept(part)) for part in (p.down, p.up))
        self._owned.append(each)
        return abi.Linear(abi.Projections(each, len(each), scale))

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its present values, which a switch of adapters may take from the tensor itself."""
        self._owned.append(tensor := tensor.detach().contiguous())
        return tensor


def _zeros(size: int) -> torch.Tensor:
    """Bytes straight from the system. On the C heap, a server's pages would leave growing gaps."""
    return torch.frombuffer(buffers.pages(size), dtype=torch.uint8)


def _weights(group: Group) -> list[Any]:
    return [projection.weight for projection in group[0]]


def _widths(group: Group) -> list[int]:
    return [weight.shape[0] for weight in _weights(group)]
