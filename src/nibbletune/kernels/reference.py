"""The definition of every kernel, in plain PyTorch, for any device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from nibbletune.kernels import codebooks, delta_rule, eight_bit, sharing
from nibbletune.kernels.dropout import Dropout
from nibbletune.kernels.eight_bit import FEWEST_ROUTED_ROWS
from nibbletune.kernels.operands import (
    BITS,
    NESTED_BLOCK_SIZE,
    Activation,
    AttentionPattern,
    DeltaHeads,
    Packed,
    Projection,
    RunningSoftmax,
    Term,
)
from nibbletune.kernels.recompute import Recipe
from nibbletune.kernels.transfers import sent

# A multiple of every block size. Larger tensors are encoded in pieces, to bound the temporaries.
_VALUES_AT_ONCE = 1 << 22


def in_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    missing = -values.numel() % size
    return (functional.pad(values, (0, missing)) if missing else values).view(-1, size)


def _regroup(values: torch.Tensor, bits: int, new_bits: int) -> torch.Tensor:
    """The same stream of bits, cut into values of another width. 24 bits suit 2, 3 and 8."""
    old, new = (torch.arange(24 - n, -1, -n, device=values.device).int() for n in (bits, new_bits))
    words = (in_blocks(values, len(old)).int() << old).sum(1, keepdim=True, dtype=torch.int32)
    return (words >> new).bitwise_and_(2**new_bits - 1).to(torch.uint8).view(-1)


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """One stream of bits, the highest first."""
    return _regroup(codes, bits, 8)[: (len(codes) * bits + 7) // 8].clone()


def block_scales(packed: Packed) -> torch.Tensor:
    if packed.nested is None:
        return packed.scales
    absmax, codebook, offset = packed.nested
    levels = in_blocks(codebook.index_select(0, packed.scales.int()), NESTED_BLOCK_SIZE)
    return (levels * absmax[:, None] + offset).view(-1)[: packed.scales.numel()]


def skew_blocks(triangles: torch.Tensor, size: int) -> torch.Tensor:
    """U - U^T, where each row of `triangles` is the strict upper triangle of one U, row by row."""
    rows, cols = sent(torch.triu_indices(size, size, 1, device="cpu"), triangles.device)
    upper = triangles.new_zeros(len(triangles), size, size)
    upper[:, rows, cols] = triangles
    return upper - upper.mT


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """At least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Reference:
    """A backend. Faster ones inherit whatever they do not cover."""

    name = "reference"
    skips_padding = False  # whether an encoder is faster on packed rows than on padded ones
    short_sums = False  # in 8-bit products

    def gains_by_eight_bits(self, dtype: torch.dtype) -> bool:
        """Whether such products are faster than those in `dtype`."""
        return False

    def unguarded(self) -> "Reference":
        """The same kernels, with no falling back from one that fails."""
        return self

    def encode_blocks(
        self, values: torch.Tensor, codebook: str, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One code per value, padded with zeros to whole blocks, and each block's absmax."""
        blocks = in_blocks(values.float(), block_size)
        absmax = blocks.abs().amax(dim=1)
        divisors = absmax.clamp(min=1e-38)[:, None]
        scaled = blocks * divisors.reciprocal()
        if values.numel() % block_size:
            scaled[-1] = blocks[-1] / divisors[-1]  # as the format's own encoder does
        return self.nearest_codes(scaled.view(-1), codebook), absmax

    def nearest_codes(self, values: torch.Tensor, codebook: str) -> torch.Tensor:
        """For flat, contiguous float32 values."""
        thresholds, codes = codebooks.encoder(codebook, values.device)
        return codes.index_select(0, torch.bucketize(values, thresholds, out_int32=True))

    def quantize_nibbles(
        self, values: torch.Tensor, codebook: str, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Bytes and block absmax for a flat tensor. A NaN or infinity shows in the absmax."""
        packed, absmax = [], []
        for piece in values.split(_VALUES_AT_ONCE):
            codes, piece_absmax = self.encode_blocks(piece, codebook, block_size)
            packed.append((codes[::2] * 16 + codes[1::2])[: (piece.numel() + 1) // 2])
            absmax.append(piece_absmax)
        return torch.cat(packed), torch.cat(absmax)

    def quantize_narrow(
        self, values: torch.Tensor, codebook: str, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `quantize_nibbles`, for codes of 2 or 3 bits: one stream, the high bit first."""
        packed, absmax, bits = [], [], BITS[codebook]
        for piece in values.split(_VALUES_AT_ONCE):
            codes, piece_absmax = self.encode_blocks(piece, codebook, block_size)
            packed.append(pack_codes(codes, bits)[: (piece.numel() * bits + 7) // 8])
            absmax.append(piece_absmax)
        return torch.cat(packed), torch.cat(absmax)

    def quantize_int8(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes and row absmax for a float16 matrix."""
        rows = rows.float()
        absmax = rows.abs().amax(dim=1) if rows.shape[1] else rows.new_zeros(len(rows))
        factors = torch.where(absmax > 0, absmax.reciprocal() * 127, 0)
        return (rows * factors[:, None]).round_().to(torch.int8), absmax

    def dequantize(self, packed: Packed, dtype: torch.dtype) -> torch.Tensor:
        if packed.columns is not None:
            stored = self.dequantize(replace(packed, columns=None), dtype)
            return torch.empty_like(stored).index_copy_(1, packed.columns, stored)
        if block := packed.block_type:
            return block.decode(packed.codes, dtype).view(packed.shape)
        scales = block_scales(packed)[:, None]
        if packed.type == "int8":
            values = (packed.codes.view(len(scales), packed.block_size) * scales).mul_(1 / 127)
        elif packed.bits < 4:
            codes = _regroup(packed.codes.view(-1), 8, packed.bits)[: packed.shape.numel()]
            levels = codebooks.codebook(packed.type, packed.device).index_select(0, codes.int())
            values = in_blocks(levels, packed.block_size).mul_(scales)
        else:
            codebook = codebooks.codebook(packed.type, packed.device)
            pairs = torch.cartesian_prod(codebook, codebook)  # what each byte stands for
            levels = pairs.index_select(0, packed.codes.view(-1).int()).view(-1)
            values = in_blocks(levels, packed.block_size).mul_(scales)
        return values.view(-1)[: packed.shape.numel()].view(packed.shape).to(dtype)

    def matmul(
        self,
        terms: Sequence[Term],
        *,
        scale: float = 1.0,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """scale * sum(terms) + bias, as `dtype` (the left operands' by default). No autograd."""
        first, *others = terms
        if len(first.left) and any(term.eight_bit for term in terms):
            total = torch.stack([self._in_float32(term) for term in terms]).sum(0)
        else:
            total = self.product(first)
            for term in others:
                total.addmm_(term.left, self._right_of(term))
        total = total.to(dtype or first.left.dtype)
        if scale != 1:
            total *= scale
        return total if bias is None else total.add_(bias)

    def product(self, term: Term) -> torch.Tensor:
        if not len(term.left):  # or a whole output head would be decoded for nothing
            return term.left.new_empty(0, term.right.shape[0 if term.transposed else 1])
        return term.left @ self._right_of(term)

    def summed_outer_products(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """left.T @ right, summed and returned in float32."""
        return left.float().T @ right.float()

    def _in_float32(self, term: Term) -> torch.Tensor:
        left = term.left.float()
        right = self._right_of(term._replace(left=left))
        return eight_bit.product(left, right, self.short_sums) if term.eight_bit else left @ right

    def _right_of(self, term: Term) -> torch.Tensor:
        left, right, transposed, _ = term
        if isinstance(right, Packed):
            right = self.dequantize(right, left.dtype)
        right = right.to(left.dtype)
        return right.T if transposed else right

    def can_project(self, x: torch.Tensor, projections: Sequence[Projection]) -> bool:
        """Whether `project` is worth calling. This one's keeps each unpacked weight."""
        return False

    def project(
        self,
        x: torch.Tensor,
        projections: Sequence[Projection],
        scale: float,
        recipe: Recipe | None,
    ) -> Sequence[torch.Tensor]:
        outputs = []
        for weight, bias, down, up in projections:
            assert weight is not None
            output = self.product(Term(x, weight, transposed=True))
            if down is not None and up is not None:
                output = output + scale * (x @ down.to(x.dtype).T) @ up.to(x.dtype).T
            outputs.append(output if bias is None else output + bias.to(x.dtype))
        return outputs

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        """Takes and returns [tokens, heads, width]. Keys and values may have fewer heads."""
        if pattern.shared:
            return sharing.attend_apart(self.attention, query, key, value, pattern)
        group = query.shape[1] // key.shape[1]
        key, value = (part.repeat_interleave(group, dim=1) for part in (key, value))
        parts = (
            part.transpose(0, 1)[None].split(pattern.lengths, 2) for part in (query, key, value)
        )
        outputs = [_attend(q, k, v, pattern) for q, k, v in zip(*parts, strict=True)]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])

    def two_way_attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        """An encoder's: each token sees its whole example. It has no window and no soft cap."""
        assert not (pattern.window or pattern.softcap)
        (tokens, heads, _), dropout, outputs = query.shape, Dropout.drawn(pattern.dropout), []
        key, value = (part.repeat_interleave(heads // key.shape[1], 1) for part in (key, value))
        rows = torch.arange(tokens * heads, device=query.device).view(tokens, heads)
        parts = (t.transpose(0, 1).split(pattern.lengths, 1) for t in (query, key, value, rows))
        for q, k, v, own in zip(*parts, strict=True):
            weights = (widened(q) @ widened(k).mT * pattern.scale).softmax(2)
            if dropout.share:
                weights = weights * dropout.factors(own, k.shape[1])
            outputs.append((weights @ widened(v)).transpose(0, 1))
        return torch.cat(outputs).to(query.dtype)

    def dropout(self, x: torch.Tensor, share: float) -> torch.Tensor:
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1])
        return (x * Dropout.drawn(share).factors(rows, x.shape[-1])).to(x.dtype)

    def short_convolution(
        self, x: torch.Tensor, taps: torch.Tensor, lengths: tuple[int, ...]
    ) -> torch.Tensor:
        return delta_rule.short_convolution(x, taps, lengths)

    def delta_rule(
        self,
        mixed: torch.Tensor,
        log_decays: torch.Tensor,
        strengths: torch.Tensor,
        heads: DeltaHeads,
        lengths: tuple[int, ...],
    ) -> torch.Tensor:
        return delta_rule.delta_rule(mixed, log_decays, strengths, heads, lengths)

    def routed_matmul(self, term: Term, counts: Sequence[int]) -> torch.Tensor:
        """`term.right` is the experts' matrices, one below the other. `counts` are their rows."""
        left, right, transposed, in_bytes = term
        whole = self.dequantize(right, torch.float32) if isinstance(right, Packed) else right
        pairs = zip(left.split(list(counts)), whole.chunk(len(counts)), strict=True)
        return torch.cat(
            [
                self.matmul([Term(x, own, transposed, in_bytes and len(x) >= FEWEST_ROUTED_ROWS)])
                for x, own in pairs
            ]
        )

    def sum_rows(self, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Row i is the sum of the rows of x that places[i] names. No autograd."""
        return x.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)

    def gate_halves(
        self, both: torch.Tensor, gains: torch.Tensor, activation: Activation
    ) -> torch.Tensor:
        """`gate` of each row's two halves, times that row's gain."""
        gate, up = widened(both).chunk(2, 1)
        return (Reference.gate(self, gate, up, activation) * gains[:, None]).to(both.dtype)

    def divergence(
        self, logits: torch.Tensor, wanted: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's KL divergence from softmax(wanted) to softmax(logits), and its gradient."""
        odds, wanted = logits.log_softmax(1), wanted.log_softmax(1)
        shares = wanted.exp()
        terms = wanted.sub_(odds).mul_(shares).masked_fill_(shares == 0, 0)
        return terms.sum(1), odds.exp_().sub_(shares)

    def absorb_logits(
        self, logits: torch.Tensor, first_word: int, softmax: RunningSoftmax, dtype: torch.dtype
    ) -> torch.Tensor:
        """Takes a slice of the head's output into `softmax`, and may overwrite it.

        Returns the derivative of `other_mass` by each of the slice's values.
        """
        logits, columns = softmax.transform(logits), softmax.targets - first_word
        nearest = columns.clamp(0, logits.shape[1] - 1)
        elsewhere = nearest != columns
        softmax.target_logit.copy_(softmax.target_logit.where(elsewhere, logits.gather(1, nearest)))
        slope = softmax.transform.slope(logits)

        peak = torch.maximum(softmax.peak, logits.amax(1, keepdim=True))
        softmax.decay.copy_((softmax.peak - peak).exp())
        softmax.peak.copy_(peak)
        mass = logits.sub_(peak).exp_()
        mass.scatter_(1, nearest, mass.gather(1, nearest) * elsewhere)
        softmax.other_mass.mul_(softmax.decay).add_(mass.sum(1, keepdim=True))
        return mass.mul_(slope).to(dtype)

    def block_product(
        self, x: torch.Tensor, blocks: torch.Tensor, halves: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        """x @ block_diag(*blocks), in at least float32 and with no dense matrix.

        With `halves`, block i acts on the half-blocks halves[2i] and halves[2i + 1] of a row.
        """
        rows = widened(x).reshape(-1, x.shape[-1])
        if halves:
            order = sent(torch.tensor(halves, device="cpu"), x.device)
            rows = rows.unflatten(1, (len(halves), -1))[:, order].flatten(1)
        with torch.autocast(x.device.type, enabled=False):
            parts = rows.unflatten(1, blocks.shape[:2]).transpose(0, 1) @ blocks.to(rows.dtype)
        rows = parts.transpose(0, 1).flatten(1)
        if halves:
            rows = rows.unflatten(1, (len(halves), -1))[:, order.argsort()]
        return rows.reshape(x.shape).to(x.dtype)

    def skew_series(self, triangles: torch.Tensor, size: int, degree: int) -> torch.Tensor:
        """I + 2Q + ... + 2Q^(degree - 1) + Q^degree, for each Q of `skew_blocks`."""
        series = skew = skew_blocks(triangles, size)
        identity = torch.eye(size, dtype=skew.dtype, device=skew.device)
        for _ in range(degree - 1):
            series = skew @ (series + 2 * identity)
        return series + identity

    def scale_columns(self, x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        """Or anything else that `gain` broadcasts over."""
        return (x * gain).to(x.dtype)

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        """`weight` is frozen."""
        wide = widened(x)
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

    def rotary(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Turns each pair (i, i + width / 2) of [tokens, heads, width]. The angles are frozen."""
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    def gate(self, gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
        if activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
) -> torch.Tensor:
    length = query.shape[2]
    window = min(length, pattern.window or length)
    visible = None
    if window < length or pattern.softcap:
        visible = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    if visible is None or not pattern.softcap:
        return functional.scaled_dot_product_attention(
            query, key, value, visible, pattern.dropout, visible is None, scale=pattern.scale
        )
    logits = (widened(query @ key.mT) * (pattern.scale / pattern.softcap)).tanh() * pattern.softcap
    weights = logits.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype)
    return functional.dropout(weights, pattern.dropout) @ value
