"""Decoding's integer dot products, against the same arithmetic in float64."""

import pytest
import torch
from tiny import error

from nibbletune.kernels import Projection, codebooks
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_codes import CodeProjections
from nibbletune.kernels.dispatch import REFERENCE
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import quantize_tensor


@pytest.fixture(autouse=True)
def _native_only(backend):
    if not isinstance(backend, CpuKernels):
        pytest.skip("only the C++ kernels decode in integers")


def packed(rows, cols, kind="nf4", block=64, nested=True):
    weight = torch.randn(rows, cols) * torch.rand(rows, 1)
    return quantize_tensor(weight, QuantSpec(kind, block, nested), "weight")


def in_bytes(x):
    groups = x.double().unflatten(1, (-1, 32))
    steps = groups.abs().amax(2, keepdim=True) / 127
    return ((groups / steps).round() * steps).flatten(1)


@pytest.mark.parametrize(
    ("rows", "cols", "kind", "block", "nested"),
    [
        (1, 32, "nf4", 32, False),
        (37, 96, "nf4", 64, True),  # blocks that straddle rows
        (48, 576, "fp4", 64, True),
        (70, 1120, "nf4", 256, False),
    ],
)
def test_the_products_are_those_of_the_rounded_operands(backend, rows, cols, kind, block, nested):
    weight, x = packed(rows, cols, kind, block, nested), torch.randn(15, cols)
    exact = REFERENCE.dequantize(weight, torch.float32).double().flatten()
    levels = codebooks.sixteen_levels(kind, x.device).double()
    codes = torch.stack([weight.codes >> 4, weight.codes & 15], -1).flatten().long()
    largest = [
        (part.abs().max() / levels[own].abs().max()).expand(len(part))
        for part, own in zip(exact.split(block), codes.split(block), strict=True)
    ]
    top = 63 if backend.short_sums else 127
    rounded = (levels[codes] * top).round() * (torch.cat(largest) / top).bfloat16().double()
    (found,) = CodeProjections(backend.library, [Projection(weight)], 1)(x)
    assert error(found, in_bytes(x) @ rounded.view(rows, cols).T) < 3e-4
    assert error(found, x.double() @ exact.view(rows, cols).T) < 0.025


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_biases_and_a_float_weight(backend, dtype):
    def projection(weight, rank):
        rows = weight.shape[0]
        factors = [torch.randn(rank, 544) / 4, torch.randn(rows, rank)] * bool(rank)
        return Projection(weight, torch.randn(rows) * 9, *factors)

    weights = [packed(40, 544), torch.randn(21, 544).to(dtype), packed(5, 544, "int8")]
    projections, x = list(map(projection, weights, (3, 0, 20))), torch.randn(6, 544)
    outs = CodeProjections(backend.library, projections, 0.5)(x)
    for found, (weight, bias, down, up) in zip(outs, projections, strict=True):
        dense = weight if torch.is_tensor(weight) else REFERENCE.dequantize(weight, torch.float32)
        dense = dense.double() + (0 if up is None else 0.5 * up.double() @ down.double())
        assert error(found, x.double() @ dense.T + bias) < 0.02


def test_a_row_gets_the_same_bits_whatever_is_beside_it(backend, set_threads):
    projections = [Projection(packed(90, 672), None, torch.randn(7, 672), torch.randn(90, 7))]
    project, x = CodeProjections(backend.library, projections, 1), torch.randn(15, 672)
    x[3, 5], x[9, 671], x[11] = torch.nan, torch.inf, 0
    set_threads(2)
    (together,) = project(x)
    set_threads(1)
    alone = torch.cat([project(row[None])[0] for row in x])
    assert torch.equal(together.nan_to_num(), alone.nan_to_num())
    assert together.isnan().all(1).nonzero().flatten().tolist() == [3, 9]
    assert not together[11].any()


def test_the_largest_values_do_not_overflow_and_a_huge_channel_harms_only_its_group(backend):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 128).contiguous()
    weight = quantize_tensor(signs, QuantSpec("nf4", 64, False), "weight")
    for each in (weight, signs):
        (found,) = CodeProjections(backend.library, [Projection(each)], 1)(signs)
        assert error(found, signs @ signs.T) < 0.01

    dense, x = torch.randn(32, 1024), torch.randn(4, 1024)
    dense[:, 7], x[:, 7] = 0, 1e5
    (found,) = CodeProjections(backend.library, [Projection(dense)], 1)(x)
    assert error(found, x[:, 32:] @ dense[:, 32:].T) < 0.02
