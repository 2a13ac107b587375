"""Other tools' blocks in each kernel, against the gguf package and float64."""

from dataclasses import replace

import gguf
import pytest
import torch
from tiny import error

from nibbletune import kernels
from nibbletune.kernels import LogitTransform, Projection, Term
from nibbletune.kernels.block_types import BLOCK_TYPES
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_codes import CodeProjections
from nibbletune.kernels.dispatch import REFERENCE
from nibbletune.quant.tensor import in_stored_blocks

IN_GGUF = [name for name, block in BLOCK_TYPES.items() if block.number < 100]


def any_blocks(kind, rows, cols, *, tame=True):
    """Random bytes. Untamed, a float16 scale has any finite value, subnormal ones included."""
    block = BLOCK_TYPES[kind]
    data = torch.randint(256, (rows * cols // block.weights, block.bytes), dtype=torch.uint8)
    for factor in filter(None, (block.scale, block.offset)):
        if factor.at is None:
            data[:, 0] = data[:, 0] % 4 + 120 if tame else data[:, 0] % 250
        elif tame or factor.dtype != torch.float16:
            factor.write(data, (torch.randn(len(data)) / 100).half())
        else:
            data[:, factor.at + 1] &= 0xFB
    return in_stored_blocks(kind, (rows, cols), data)


@pytest.mark.parametrize("kind", IN_GGUF)
def test_each_type_decodes_exactly_as_the_gguf_package_does(backend, kind):
    weight, number = any_blocks(kind, 40, 768, tame=False), gguf.GGMLQuantizationType[kind.upper()]
    assert number == BLOCK_TYPES[kind].number
    expected = torch.from_numpy(gguf.dequantize(weight.codes.view(40, -1).numpy(), number))
    assert torch.equal(backend.dequantize(weight, torch.float32), expected)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_products_in_both_directions(backend, kind):
    size = BLOCK_TYPES[kind].weights
    weight = any_blocks(kind, 37, 1120 // size * size)
    dense = REFERENCE.dequantize(weight, torch.float32)
    assert torch.equal(backend.dequantize(weight, torch.bfloat16), dense.bfloat16())
    for rows, eight_bit in ((1, False), (9, False), (9, True)):
        x, grad = torch.randn(rows, dense.shape[1]), torch.randn(rows, 37)
        terms = Term(x, weight, True, eight_bit), Term(grad, weight, False, eight_bit)
        for term, right in zip(terms, (dense.T, dense), strict=True):
            expected = term.left.double() @ right.double()
            assert error(backend.matmul([term]), expected) < (0.04 if eight_bit else 1e-5)


@pytest.mark.parametrize("kind", [name for name in BLOCK_TYPES if not name.startswith("fp8")])
def test_decoding_in_integers_reads_the_blocks_in_place(backend, kind):
    if not isinstance(backend, CpuKernels):
        pytest.skip("only the C++ kernels decode in integers")
    block = BLOCK_TYPES[kind]
    weight = any_blocks(kind, 53, 864 // block.weights * block.weights)
    dense, x = REFERENCE.dequantize(weight, torch.float32).double(), torch.randn(7, weight.shape[1])
    groups = x.double().unflatten(1, (-1, 32))
    steps = groups.abs().amax(2, keepdim=True) / 127
    expected = ((groups / steps).round() * steps).flatten(1) @ dense.T
    project = CodeProjections(backend.library, [Projection(weight)], 1)
    loses_a_bit = backend.short_sums and max(block.codes.levels) - min(block.codes.levels) > 127
    assert error(project(x)[0], expected) < (0.01 if loses_a_bit else 3e-4)
    assert torch.equal(project(x[2:3])[0], project(x)[0][2:3])
    down, up = torch.randn(5, x.shape[1]) * dense.std().item(), torch.randn(53, 5)
    (found,) = CodeProjections(backend.library, [Projection(weight, None, down, up)], 0.5)(x)
    assert error(found, x.double() @ (dense + 0.5 * up.double() @ down.double()).T) < 0.02


def test_shuffled_columns_give_the_product_and_the_gradients_of_the_matrix():
    order, stored = torch.randperm(256), any_blocks("int4_g32", 24, 256)
    weight, dense = replace(stored, columns=order), torch.empty(24, 256, dtype=torch.float64)
    dense[:, order] = stored.dequantize().double()
    assert torch.equal(weight.dequantize().double(), dense)
    x, down, up = (
        torch.randn(shape, requires_grad=True) for shape in ((5, 256), (3, 256), (24, 3))
    )
    (found,) = kernels.project(x, [Projection(weight, None, down, up)], 0.5)
    expected = x.double() @ (dense + 0.5 * up.double() @ down.double()).T
    grads = (torch.autograd.grad(y.square().sum(), (x, down, up)) for y in (found, expected))
    assert all(error(*pair) < 1e-5 for pair in ((found, expected), *zip(*grads, strict=True)))


def test_the_loss_reads_a_head_in_blocks_a_slice_at_a_time():
    head, targets = any_blocks("q5_1", 7000, 64), torch.tensor([0, 3071, 3072, 6999])
    hidden = torch.randn(4, 64, requires_grad=True)
    found = kernels.linear_cross_entropy(hidden, head, None, targets, LogitTransform())
    logits = hidden.double() @ head.dequantize().double().T
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    assert error(found, expected) < 1e-5
    assert error(*(torch.autograd.grad(y.sum(), hidden)[0] for y in (found, expected))) < 1e-5
