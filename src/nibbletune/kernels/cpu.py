"""The C++ backend. What it does not cover (float64, empty tensors) falls to the reference."""

import math
from collections.abc import Sequence

import torch

from nibbletune.kernels import (
    abi,
    buffers,
    codebooks,
    cpu_adapters,
    cpu_autograd,
    cpu_delta_rule,
    cpu_projections,
)
from nibbletune.kernels.abi import as_rows, with_contiguous_rows
from nibbletune.kernels.autograd import applied
from nibbletune.kernels.dropout import Dropout
from nibbletune.kernels.eight_bit import FEWEST_ROUTED_ROWS
from nibbletune.kernels.operands import (
    Activation,
    AttentionPattern,
    DeltaHeads,
    Packed,
    Projection,
    RunningSoftmax,
    Term,
)
from nibbletune.kernels.recompute import Recipe, recipe_of
from nibbletune.kernels.reference import Reference


def _native(*operands: torch.Tensor | Packed) -> bool:
    return all(
        operand.codes.is_cpu and operand.codes.numel() > 0 and operand.columns is None
        if isinstance(operand, Packed)
        else operand.is_cpu and operand.dtype in abi.FORMATS and operand.numel() > 0
        for operand in operands
    )


def _row_major(term: Term) -> Term:
    left, right, transposed, eight_bit = term
    if isinstance(right, torch.Tensor) and right.stride(1) != 1:
        right, transposed = with_contiguous_rows(right.T), not transposed
    return Term(with_contiguous_rows(left), right, transposed, eight_bit)


class CpuKernels(Reference):
    skips_padding = True

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.library = abi.Library(path)
        self.short_sums = name in ("avx2", "avx512")  # see csrc/simd

    def gains_by_eight_bits(self, dtype: torch.dtype) -> bool:
        # Plain NEON has no product of bytes to gain by. AMX multiplies bfloat16 faster still.
        return self.name != "neon" and (self.name, dtype) != ("amx", torch.bfloat16)

    def nearest_codes(self, values: torch.Tensor, codebook: str) -> torch.Tensor:
        if not _native(values):
            return super().nearest_codes(values, codebook)
        thresholds, codes = codebooks.encoder(codebook, values.device)
        out = values.new_empty(len(values), dtype=torch.uint8)
        addresses = (part.data_ptr() for part in (thresholds, codes, out))
        self.library.call("nt_nearest_codes", abi.flat(values), len(codes), *addresses)
        return out

    def quantize_nibbles(
        self, values: torch.Tensor, codebook: str, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not _native(values):
            return super().quantize_nibbles(values, codebook, block_size)
        row = as_rows(values)
        packed = values.new_empty((len(values) + 1) // 2, dtype=torch.uint8)
        absmax = values.new_empty(math.ceil(len(values) / block_size), dtype=torch.float32)
        thresholds, codes = (part.float() for part in codebooks.encoder(codebook, values.device))
        addresses = (part.data_ptr() for part in (thresholds, codes, packed, absmax))
        self.library.call("nt_quantize_nibbles", abi.matrix(row), block_size, *addresses)
        return packed, absmax

    def quantize_int8(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = rows.contiguous()
        if not _native(rows):
            return super().quantize_int8(rows)
        codes = rows.new_empty(rows.shape, dtype=torch.int8)
        absmax = rows.new_empty(len(rows), dtype=torch.float32)
        self.library.call("nt_quantize_int8", abi.matrix(rows), codes.data_ptr(), absmax.data_ptr())
        return codes, absmax

    def dequantize(self, packed: Packed, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in abi.FORMATS or not _native(packed):
            return super().dequantize(packed, dtype)
        out = buffers.empty(packed.shape, dtype)
        rows = out.view(-1, out.shape[-1] if out.dim() else 1)
        self.library.call("nt_dequantize", abi.packed_matrix(packed, *rows.shape), abi.matrix(rows))
        return out

    def matmul(
        self,
        terms: Sequence[Term],
        *,
        scale: float = 1.0,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        first = terms[0]
        rows, cols = first.left.shape[0], first.right.shape[0 if first.transposed else 1]
        if not all(_native(t.left, t.right) for t in terms):
            return super().matmul(terms, scale=scale, bias=bias, dtype=dtype)

        terms = [_row_major(term) for term in terms]
        structs = (abi.Term * len(terms))(*(_term_struct(term, rows, cols) for term in terms))
        out = buffers.empty((rows, cols), dtype or first.left.dtype)
        if bias is not None:
            bias = bias.to(out.device, torch.float32).expand(cols).contiguous()
        address = None if bias is None else bias.data_ptr()
        self.library.call("nt_matmul", structs, len(terms), scale, address, abi.matrix(out))
        return out

    def summed_outer_products(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if not _native(left, right):
            return super().summed_outer_products(left, right)
        return self.matmul([Term(left.T, right)], dtype=torch.float32)

    def can_project(self, x: torch.Tensor, projections: Sequence[Projection]) -> bool:
        operands = [part for projection in projections for part in projection if part is not None]
        fitting = all(projection.fits(x) for projection in projections)
        return fitting and _native(x, *operands)

    def project(
        self,
        x: torch.Tensor,
        projections: Sequence[Projection],
        scale: float,
        recipe: Recipe | None,
    ) -> Sequence[torch.Tensor]:
        weights = [projection.weight for projection in projections]
        others = [part for projection in projections for part in projection[1:]]
        return cpu_projections.Project.apply(self.library, weights, scale, recipe, x, *others)

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        if pattern.dropout or not _can_attend(query, key, value, pattern):
            return super().attention(query, key, value, pattern)
        inputs = map(with_contiguous_rows, (query, key, value))
        return cpu_autograd.Attention.apply(self.library, pattern, None, *inputs)

    def two_way_attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
    ) -> torch.Tensor:
        if pattern.window or not _can_attend(query, key, value, pattern):
            return super().two_way_attention(query, key, value, pattern)
        inputs, dropout = (
            map(with_contiguous_rows, (query, key, value)),
            Dropout.drawn(pattern.dropout),
        )
        return cpu_autograd.Attention.apply(self.library, pattern, dropout, *inputs)

    def dropout(self, x: torch.Tensor, share: float) -> torch.Tensor:
        if not _native(x):
            return super().dropout(x, share)
        return cpu_autograd.Drop.apply(self.library, Dropout.drawn(share), x)

    def short_convolution(
        self, x: torch.Tensor, taps: torch.Tensor, lengths: tuple[int, ...]
    ) -> torch.Tensor:
        if x.shape != (sum(lengths), taps.shape[1]) or not _native(x, taps):
            return super().short_convolution(x, taps, lengths)
        inputs = (taps.float().contiguous(), x.contiguous())
        return cpu_delta_rule.ShortConvolution.apply(self.library, abi.spans(lengths), *inputs)

    def delta_rule(
        self,
        mixed: torch.Tensor,
        log_decays: torch.Tensor,
        strengths: torch.Tensor,
        heads: DeltaHeads,
        lengths: tuple[int, ...],
    ) -> torch.Tensor:
        fits = mixed.shape == (sum(lengths), sum(heads.columns))
        fits &= log_decays.shape == strengths.shape == (len(mixed), heads.value_heads)
        if not fits or heads.value_heads % heads.key_heads or not _native(mixed, log_decays):
            return super().delta_rule(mixed, log_decays, strengths, heads, lengths)
        inputs = (part.contiguous() for part in (mixed, log_decays.float(), strengths.float()))
        return cpu_delta_rule.DeltaRule.apply(self.library, abi.spans(lengths), heads, *inputs)

    def routed_matmul(self, term: Term, counts: Sequence[int]) -> torch.Tensor:
        left, right = with_contiguous_rows(term.left), term.right
        height, rest = divmod(right.shape[0], len(counts))
        depth, cols = (right.shape[1], height) if term.transposed else (height, right.shape[1])
        in_rows = isinstance(right, Packed) or right.stride(1) == 1
        if rest or left.shape != (sum(counts), depth) or not (in_rows and _native(left, right)):
            return super().routed_matmul(term, counts)
        out = buffers.empty((len(left), cols), left.dtype)
        struct = abi.Term(abi.matrix(left), abi.operand(right), *term[2:])
        operands = (struct, abi.spans(counts), FEWEST_ROUTED_ROWS, abi.flat(out))
        self.library.call("nt_routed_matmul", *operands)
        return out

    def sum_rows(self, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        if not (_native(x) and places.numel() and 0 <= places.min() <= places.max() < len(x)):
            return super().sum_rows(x, places)
        x, places = with_contiguous_rows(x), places.long().contiguous()
        out = buffers.empty((len(places), x.shape[1]), x.dtype)
        operands = (abi.matrix(x), places.data_ptr(), places.shape[1], abi.flat(out))
        self.library.call("nt_sum_rows", *operands)
        return out

    def gate_halves(
        self, both: torch.Tensor, gains: torch.Tensor, activation: Activation
    ) -> torch.Tensor:
        if both.shape[1] % 2 or gains.shape != (len(both),) or not _native(both, gains):
            return super().gate_halves(both, gains, activation)
        inputs = (both.contiguous(), gains.float().contiguous())
        return applied(cpu_autograd.GateHalves, self.library, abi.ACTIVATIONS[activation], *inputs)

    def divergence(
        self, logits: torch.Tensor, wanted: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if logits.shape != wanted.shape or not _native(logits, wanted):
            return super().divergence(logits, wanted)
        logits, wanted, grads = logits.contiguous(), wanted.contiguous(), buffers.empty_like(logits)
        sums = logits.new_empty(len(logits), dtype=torch.float32)
        operands = (abi.flat(logits), abi.flat(wanted), sums.data_ptr(), abi.flat(grads))
        self.library.call("nt_divergence", *operands)
        return sums, grads

    def absorb_logits(
        self, logits: torch.Tensor, first_word: int, softmax: RunningSoftmax, dtype: torch.dtype
    ) -> torch.Tensor:
        fits = softmax.peak.dtype == torch.float32 and len(softmax.targets) == len(logits)
        if not fits or dtype not in abi.FORMATS or not _native(logits, softmax.peak):
            return super().absorb_logits(logits, first_word, softmax, dtype)
        logits, transform = logits.contiguous(), softmax.transform
        out = logits if dtype == logits.dtype else buffers.empty(logits.shape, dtype)
        addresses = (getattr(softmax, name).data_ptr() for name in abi.SOFTMAX_ARRAYS)
        state = abi.Softmax(*addresses, transform.scale, transform.softcap or 0)
        self.library.call("nt_absorb_logits", abi.flat(logits), first_word, state, abi.flat(out))
        return out

    def block_product(
        self, x: torch.Tensor, blocks: torch.Tensor, halves: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        count, size, cols = blocks.shape
        fits = x.shape[-1] == count * size and cols == size and blocks.dtype == torch.float32
        fits &= not halves or (size % 2 == 0 and sorted(halves) == [*range(2 * count)])
        if not fits or not _native(x, blocks):
            return super().block_product(x, blocks, halves)
        return cpu_adapters.BlockProduct.apply(self.library, halves, recipe_of(x), x, blocks)

    def skew_series(self, triangles: torch.Tensor, size: int, degree: int) -> torch.Tensor:
        fits = triangles.shape[1:] == (size * (size - 1) // 2,) and triangles.dtype == torch.float32
        if degree < 2 or not fits or not _native(triangles):
            return super().skew_series(triangles, size, degree)
        return cpu_adapters.SkewSeries.apply(self.library, triangles, size, degree)

    def scale_columns(self, x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        if gain.shape != x.shape[-1:] or gain.dtype != torch.float32 or not _native(x, gain):
            return super().scale_columns(x, gain)
        return cpu_adapters.ScaleColumns.apply(self.library, x, gain)

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        if weight.shape != x.shape[-1:] or not _native(x, weight):
            return super().rms_norm(x, weight, eps)
        return applied(cpu_autograd.RmsNorm, self.library, x, weight.float().contiguous(), eps)

    def rotary(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        tokens, _, width = x.shape
        fits = all((part.shape, part.dtype) == ((tokens, width), x.dtype) for part in (cos, sin))
        if width % 2 or not fits or not _native(x, cos, sin):
            return super().rotary(x, cos, sin)
        return applied(cpu_autograd.Rotary, self.library, x, cos.contiguous(), sin.contiguous())

    def gate(self, gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
        if (gate.shape, gate.dtype) != (up.shape, up.dtype) or not _native(gate, up):
            return super().gate(gate, up, activation)
        return applied(cpu_autograd.Gate, self.library, abi.ACTIVATIONS[activation], gate, up)


def _can_attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pattern: AttentionPattern
) -> bool:
    tokens, heads, width = query.shape
    return (
        sum(pattern.lengths) == len(value) == tokens
        and key.shape == (tokens, value.shape[1], width)
        and heads % key.shape[1] == 0
        and _native(query, key, value)
    )


def _term_struct(term: Term, rows: int, cols: int) -> abi.Term:
    left, right, transposed, _ = term
    depth = left.shape[1]
    if left.shape[0] != rows or right.shape != ((cols, depth) if transposed else (depth, cols)):
        raise RuntimeError(
            f"Cannot multiply {list(left.shape)} by {list(right.shape)}{'.T' * transposed}."
        )
    return abi.Term(abi.matrix(left), abi.operand(right), *term[2:])
