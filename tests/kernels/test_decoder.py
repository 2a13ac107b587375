"""A whole decoder in one native call, against the same model in float64 with no cache."""

import pytest
import torch
from tiny import error
from torch.nn import functional

from nibbletune.kernels import Projection
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.kernels.cpu_decoder import Decoder, Layer, NativeDecoder, Norm, Pages
from nibbletune.kernels.dispatch import REFERENCE
from nibbletune.quant.spec import QuantSpec
from nibbletune.quant.tensor import quantize_tensor

WIDTH, INNER, WORDS, SCALE = 64, 96, 50, 0.5
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 4e-3, "integers": 4e-2}


@pytest.fixture(autouse=True)
def _native_only(backend):
    if not isinstance(backend, CpuKernels):
        pytest.skip("other backends run the model's own forward pass")


def build(heads, key_heads, head_width):
    def group(cols, *all_rows):
        def projection(rows):
            weight = quantize_tensor(torch.randn(rows, cols) / cols**0.5, QuantSpec(), "weight")
            factors = torch.randn(3, cols) / 5, torch.randn(rows, 3) / 5
            return Projection(weight, torch.randn(rows) / 5, *factors)

        return list(map(projection, all_rows)), SCALE

    def groups():
        queries, keys = heads * head_width, key_heads * head_width
        attention = group(WIDTH, queries, keys, keys), group(queries, WIDTH)
        return [*attention, group(WIDTH, INNER, INNER), group(INNER, WIDTH)]

    def norm(width):
        return width and Norm(torch.rand(width) + 0.5, 1e-3)

    def rotary(count):
        angles = torch.arange(count)[:, None] * 0.7 ** torch.arange(head_width // 2).repeat(2)
        return angles.cos(), angles.sin()

    plain = [norm(width) or None for width in (WIDTH, 0, 0, 0, WIDTH, 0)]
    every = [norm(width) for width in (WIDTH, head_width, head_width, WIDTH, WIDTH, WIDTH)]
    layers = [
        Layer(groups(), plain, "silu", head_width**-0.5, None, None, rotary),
        Layer(groups(), every, "gelu_tanh", 0.5, 2.0, 9, rotary),
        Layer(groups(), plain, "silu", 0.1, None, 70, None),
    ]
    head = [Projection(torch.randn(WORDS, WIDTH))], 1.0
    return Decoder(layers, head_width, norm(WIDTH), head)


def in_float64(decoder, x):
    def project(x, group):
        for weight, bias, down, up in group[0]:
            dense = REFERENCE.dequantize(weight, torch.float32) + SCALE * up @ down
            yield x @ dense.double().T + bias

    def norm(x, own):
        return functional.rms_norm(x, x.shape[-1:], own.gain.double(), own.eps) if own else x

    x, age = x.double(), torch.arange(len(x))[:, None] - torch.arange(len(x))
    for groups, norms, activation, scale, cap, window, rotary in decoder.layers:
        parts = project(norm(x, norms[0]), groups[0])
        query, key, value = (part.unflatten(1, (-1, decoder.head_width)) for part in parts)
        query, key = norm(query, norms[1]), norm(key, norms[2])
        if rotary:
            tables = [table.double() for table in rotary(len(x))]
            query, key = (REFERENCE.rotary(part, *tables) for part in (query, key))
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        scores = torch.einsum("qhw,khw->hqk", query, key) * scale
        scores = (scores / cap).tanh() * cap if cap else scores
        odds = scores.masked_fill((age < 0) | (age >= (window or len(x))), -torch.inf).softmax(2)
        (out,) = project(torch.einsum("hqk,khw->qhw", odds, value).flatten(1), groups[1])
        x = x + norm(out, norms[3])
        gate, up = project(norm(x, norms[4]), groups[2])
        gate = (
            functional.silu(gate)
            if activation == "silu"
            else functional.gelu(gate, approximate="tanh")
        )
        x = x + norm(next(project(gate * up, groups[3])), norms[5])
    return norm(x, decoder.last_norm) @ decoder.head[0][0].weight.double().T


@pytest.mark.parametrize("shape", [(8, 1, 12), (2, 2, 80)], ids=["one key head", "wide heads"])
@pytest.mark.parametrize("mode", TOLERANCE)
def test_prompts_single_tokens_and_a_shared_beginning(backend, set_threads, mode, shape):
    set_threads(2)
    decoder, dtype = build(*shape), torch.float32 if mode == "integers" else mode
    native = NativeDecoder(backend.library, decoder, dtype, 0 if mode == "integers" else None)
    # With 7-bit weights, each product is off by 1.2% and not by 0.8%.
    tolerance = TOLERANCE[mode] * (1.5 if native.in_integers and backend.short_sums else 1)
    first, other = torch.randn(2, 140, WIDTH).to(dtype)
    second = torch.cat([first[:67], other[:2]])
    long, short, expected = Pages(), Pages(), in_float64(decoder, first)

    assert not len(native(first[:60], [(long, 60, False)]))
    found = native(torch.cat([first[60:138], other[:1]]), [(long, 78, True), (short, 1, True)])
    assert error(found, torch.stack([expected[137], in_float64(decoder, other[:1])[0]])) < tolerance

    branch = Pages(long, 67)
    found = native(torch.cat([second[67:], first[138:139]]), [(branch, 2, True), (long, 1, True)])
    assert error(found, torch.stack([in_float64(decoder, second)[-1], expected[138]])) < tolerance
    last = native(first[139:], [(long, 1, True)])
    assert error(last, expected[139:]) < tolerance
    if mode == "integers":  # however its tokens were cut into passes
        assert torch.equal(last, native(first, [(Pages(), 140, True)]))
