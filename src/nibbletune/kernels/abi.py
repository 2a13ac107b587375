"""csrc/api.h in ctypes. A struct holds addresses only: its tensors must outlive the call."""

import ctypes
import importlib.util
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p
from itertools import accumulate
from typing import Any

import torch

from nibbletune.kernels import codebooks, openmp
from nibbletune.kernels.operands import Packed

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1}
SOFTMAX_ARRAYS = ("targets", "peak", "decay", "other_mass", "target_logit")
_PACKED_FORMATS = {4: 3, 8: 4, 3: 5, 2: 6}  # by a code's bits
_BLOCKS = 7


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Matrix(ctypes.Structure):
    _fields_ = _fields(
        format=c_int32,
        data=c_void_p,
        rows=c_int64,
        cols=c_int64,
        stride=c_int64,
        scales=c_void_p,
        codebook=c_void_p,
        block_shift=c_int32,
        nested_scales=c_void_p,
        nested_map=c_void_p,
        nested_offset=c_void_p,
        first_row=c_int64,
        block_type=c_int32,
        block_bytes=c_int32,
    )


class Term(ctypes.Structure):
    _fields_ = _fields(left=Matrix, right=Matrix, transposed=c_int32, eight_bit=c_int32)


class Projection(ctypes.Structure):
    _fields_ = _fields(
        weight=Matrix,
        out=Matrix,
        down=Matrix,
        up=Matrix,
        grad_down=Matrix,
        grad_up=Matrix,
        bias=c_void_p,
        eight_bit=c_int32,
    )


class Projections(ctypes.Structure):
    _fields_ = _fields(
        each=POINTER(Projection), count=c_int64, scale=c_float, x=Matrix, narrow=Matrix
    )


class Heads(ctypes.Structure):
    _fields_ = _fields(
        format=c_int32,
        data=c_void_p,
        heads=c_int64,
        width=c_int64,
        token_stride=c_int64,
        head_stride=c_int64,
    )


class Dropout(ctypes.Structure):
    _fields_ = _fields(share=c_float, seed=ctypes.c_uint32)


class Attention(ctypes.Structure):
    _fields_ = _fields(
        query=Heads,
        key=Heads,
        value=Heads,
        out=Heads,
        log_sums=c_void_p,
        bounds=POINTER(c_int64),
        examples=c_int64,
        heads_per_task=c_int64,
        window=c_int64,
        scale=c_float,
        softcap=c_float,
        causal=c_int32,
        dropout=Dropout,
        shared=POINTER(c_int64),
    )


class DecoderBlock(ctypes.Structure):
    _fields_ = _fields(
        groups=Projections * 4,
        first_gain=c_void_p,
        second_gain=c_void_p,
        first_eps=c_float,
        second_eps=c_float,
        activation=c_int32,
        attention=Attention,
        cos=Matrix,
        sin=Matrix,
        x=Matrix,
        kept=c_void_p,
        work=c_void_p,
        narrow_gates=c_int32,
    )


class Codes(ctypes.Structure):
    _fields_ = _fields(
        data=c_void_p,
        rows=c_int64,
        cols=c_int64,
        bits=c_int32,
        group=c_int32,
        scales=c_void_p,
        levels=c_void_p,
        block_type=c_int32,
        in_order=c_int32,
    )


class CodeProjection(ctypes.Structure):
    _fields_ = _fields(weight=Codes, up=c_void_p, rank=c_int64, bias=c_void_p, out=Matrix)


class CodeProjections(ctypes.Structure):
    _fields_ = _fields(each=POINTER(CodeProjection), count=c_int64, downs=Codes, x=Matrix)


class Linear(ctypes.Structure):
    _fields_ = _fields(floats=Projections, codes=CodeProjections)


class Norm(ctypes.Structure):
    _fields_ = _fields(gain=c_void_p, eps=c_float)


class Layer(ctypes.Structure):
    _fields_ = _fields(
        groups=Linear * 4,
        norms=Norm * 6,
        activation=c_int32,
        scale=c_float,
        softcap=c_float,
        window=c_int64,
        cos=c_void_p,
        sin=c_void_p,
    )


class Decoder(ctypes.Structure):
    _fields_ = _fields(
        layers=POINTER(Layer),
        **dict.fromkeys(("count", "heads", "key_heads", "head_width", "inner"), c_int64),
        cache_format=c_int32,
        last_norm=Norm,
        head=Linear,
    )


class Page(ctypes.Structure):
    _fields_ = _fields(data=c_void_p)


class Run(ctypes.Structure):
    _fields_ = _fields(
        pages=POINTER(Page), count=c_int64, start=c_int64, length=c_int64, wants_output=c_int32
    )


class Runs(ctypes.Structure):
    _fields_ = _fields(each=POINTER(Run), count=c_int64)


class Spans(ctypes.Structure):
    _fields_ = _fields(bounds=POINTER(c_int64), examples=c_int64)


class DeltaRule(ctypes.Structure):
    _fields_ = _fields(
        spans=Spans,
        key_heads=c_int64,
        key_width=c_int64,
        value_heads=c_int64,
        value_width=c_int64,
        mixed=Matrix,
        log_decays=c_void_p,
        strengths=c_void_p,
    )


class RowGains(ctypes.Structure):
    _fields_ = _fields(values=c_void_p, grads=c_void_p)


class Softmax(ctypes.Structure):
    _fields_ = _fields(**dict.fromkeys(SOFTMAX_ARRAYS, c_void_p), scale=c_float, softcap=c_float)


class Blocks(ctypes.Structure):
    _fields_ = _fields(values=c_void_p, count=c_int64, size=c_int64, halves=POINTER(c_int64))


_MATRIX, _HEADS = POINTER(Matrix), POINTER(Heads)
_ARGUMENTS: dict[str, list[Any]] = {  # after the thread count
    "nt_quantize_nibbles": [_MATRIX, c_int32, c_void_p, c_void_p, c_void_p, c_void_p],
    "nt_nearest_codes": [_MATRIX, c_int32, c_void_p, c_void_p, c_void_p],
    "nt_quantize_int8": [_MATRIX, c_void_p, c_void_p],
    "nt_dequantize": [_MATRIX, _MATRIX],
    "nt_matmul": [POINTER(Term), c_int32, c_float, c_void_p, _MATRIX],
    "nt_routed_matmul": [POINTER(Term), POINTER(Spans), c_int64, _MATRIX],
    "nt_sum_rows": [_MATRIX, c_void_p, c_int64, _MATRIX],
    "nt_project": [POINTER(Projections)],
    "nt_project_backward": [POINTER(Projections), _MATRIX],
    "nt_attention": [POINTER(Attention)],
    "nt_attention_backward": [POINTER(Attention), _HEADS, _HEADS, _HEADS, _HEADS],
    "nt_decoder_block_room": [POINTER(DecoderBlock), c_void_p],
    "nt_decoder_block": [POINTER(DecoderBlock), _MATRIX],
    "nt_decoder_block_backward": [POINTER(DecoderBlock), _MATRIX, _MATRIX, c_int32],
    "nt_make_codes": [_MATRIX, POINTER(Codes)],
    "nt_project_codes": [POINTER(CodeProjections)],
    "nt_decode": [POINTER(Decoder), POINTER(Runs), _MATRIX, _MATRIX, _MATRIX],
    "nt_delta_rule": [POINTER(DeltaRule), _MATRIX],
    "nt_delta_rule_backward": [POINTER(DeltaRule), _MATRIX, POINTER(DeltaRule)],
    "nt_short_convolution": [POINTER(Spans), _MATRIX, _MATRIX, _MATRIX],
    "nt_short_convolution_backward": [POINTER(Spans), _MATRIX, _MATRIX, _MATRIX, _MATRIX],
    "nt_absorb_logits": [_MATRIX, c_int64, POINTER(Softmax), _MATRIX],
    "nt_divergence": [_MATRIX, _MATRIX, c_void_p, _MATRIX],
    "nt_block_product": [POINTER(Blocks), _MATRIX, _MATRIX],
    "nt_block_product_backward": [POINTER(Blocks), _MATRIX, _MATRIX, _MATRIX, c_void_p],
    "nt_skew_series": [_MATRIX, c_int32, POINTER(Blocks)],
    "nt_skew_series_backward": [_MATRIX, c_int32, POINTER(Blocks), c_void_p],
    "nt_scale_columns": [_MATRIX, c_void_p, _MATRIX],
    "nt_scale_columns_backward": [_MATRIX, _MATRIX, c_void_p, _MATRIX, _MATRIX],
    "nt_rms_norm": [_MATRIX, c_void_p, c_float, _MATRIX],
    "nt_rms_norm_backward": [_MATRIX, _MATRIX, c_void_p, c_float, _MATRIX],
    "nt_rotary": [_MATRIX, _MATRIX, _MATRIX, c_int32, _MATRIX],
    "nt_dropout": [POINTER(Dropout), _MATRIX, _MATRIX],
    "nt_gate": [c_int32, POINTER(RowGains), _MATRIX, _MATRIX, _MATRIX],
    "nt_gate_backward": [c_int32, POINTER(RowGains), _MATRIX, _MATRIX, _MATRIX, _MATRIX, _MATRIX],
}


def library_path(name: str) -> str | None:
    """Where the install put a native library, if it built one."""
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    return spec.origin if spec else None


def cpu_features() -> list[str]:
    """The instruction sets that this machine can run, the fastest first."""
    path = library_path("features")
    if path is None:
        return []
    features = ctypes.CDLL(path).nt_features
    features.restype = ctypes.c_char_p
    return list(features().decode().split())


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        for name, arguments in _ARGUMENTS.items():
            getattr(self._library, name).argtypes = [c_int32, *arguments]
        self.use_team(openmp.fork_join())

    def use_team(self, fork_join: Any) -> None:
        self._library.nt_use_team(fork_join)

    def call(self, name: str, *arguments: object) -> None:
        if getattr(self._library, name)(torch.get_num_threads(), *arguments):
            raise MemoryError(f"{name} ran out of memory or threads.")


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return with_contiguous_rows(tensor.reshape(-1, tensor.shape[-1]))


def matrix(tensor: torch.Tensor) -> Matrix:
    """A 2-D tensor whose rows are contiguous."""
    return Matrix(FORMATS[tensor.dtype], tensor.data_ptr(), *tensor.shape, tensor.stride(0))


def flat(tensor: torch.Tensor) -> Matrix:
    """A contiguous tensor of any rank, as rows of its last axis."""
    cols = tensor.shape[-1]
    return Matrix(FORMATS[tensor.dtype], tensor.data_ptr(), tensor.numel() // cols, cols, cols)


def packed_matrix(packed: Packed, rows: int, cols: int) -> Matrix:
    codes, scales = packed.codes.data_ptr(), packed.scales.data_ptr()
    if block := packed.block_type:
        kind = {"block_type": block.number, "block_bytes": block.bytes}
        shift = block.weights.bit_length() - 1
        return Matrix(_BLOCKS, codes, rows, cols, cols, block_shift=shift, **kind)
    layout = _PACKED_FORMATS[packed.bits]
    if packed.type == "int8":
        return Matrix(layout, codes, rows, cols, cols, scales)
    codebook = codebooks.sixteen_levels(packed.type, packed.device).data_ptr()
    shift = packed.block_size.bit_length() - 1
    nested = [part.data_ptr() for part in packed.nested or ()]
    return Matrix(layout, codes, rows, cols, cols, scales, codebook, shift, *nested)


def heads(tensor: torch.Tensor) -> Heads:
    """[tokens, heads, width] with a contiguous last axis."""
    return Heads(FORMATS[tensor.dtype], tensor.data_ptr(), *tensor.shape[1:], *tensor.stride()[:2])


def operand(weight: torch.Tensor | Packed) -> Matrix:
    return packed_matrix(weight, *weight.shape) if isinstance(weight, Packed) else matrix(weight)


def counts(values: Sequence[int]) -> ctypes.Array[c_int64] | None:
    return (c_int64 * len(values))(*values) if values else None


def spans(lengths: Sequence[int]) -> Spans:
    return Spans((c_int64 * (len(lengths) + 1))(*accumulate(lengths, initial=0)), len(lengths))
