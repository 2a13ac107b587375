"""Attention, RMSNorm, rotary embedding, the gate and cross-entropy, against float64 formulas."""

from itertools import count, islice, zip_longest

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import error
from torch.nn import functional

from nibbletune.kernels import AttentionPattern, LogitTransform, linear_cross_entropy

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def check(kernel, formula, inputs):
    tolerance = TOLERANCE[inputs[0].dtype]
    exact = [part.detach().double().requires_grad_() for part in inputs]
    ours = [part.requires_grad_() for part in inputs]
    found, expected = kernel(*ours), formula(*exact)
    assert error(found, expected) < tolerance
    grad = torch.randn_like(found)
    grads = torch.autograd.grad(found, ours, grad), torch.autograd.grad(expected, exact, grad)
    size = max(part.norm() for part in grads[1])  # a lone token's query has no gradient at all
    for found_grad, expected_grad in zip(*grads, strict=True):
        assert (found_grad - expected_grad).norm() < tolerance * size


def attention_formula(query, key, value, pattern):
    distance, sequence, tokens = torch.full((len(query),) * 2, -1), [], count()
    for length, kept in zip_longest(pattern.lengths, pattern.shared, fillvalue=0):
        sequence = sequence[:kept]
        for token in islice(tokens, length):
            sequence.append(token)
            distance[token, sequence] = torch.arange(len(sequence)).flip(0)
    visible = (distance >= 0) & (distance < (pattern.window or len(query)))
    shared = torch.arange(query.shape[1]) * key.shape[1] // query.shape[1]
    logits = torch.einsum("qhw,khw->hqk", query, key[:, shared]) * pattern.scale
    if pattern.softcap:
        logits = (logits / pattern.softcap).tanh() * pattern.softcap
    weights = logits.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khw->qhw", weights, value[:, shared])


def check_attention(backend, pattern, groups, group_size, widths, dtype):
    tokens, (width, value_width) = sum(pattern.lengths), widths
    shapes = [(groups * group_size, width), (groups, width), (groups, value_width)]
    # Heads first, as transformers lays them out.
    inputs = [torch.randn(heads, tokens, w).to(dtype).transpose(0, 1) for heads, w in shapes]
    check(
        lambda *parts: backend.attention(*parts, pattern),
        lambda *parts: attention_formula(*parts, pattern),
        inputs,
    )


@given(
    lengths=st.lists(st.integers(1, 75), min_size=1, max_size=4),
    groups=st.integers(1, 3),
    group_size=st.integers(1, 3),
    widths=st.tuples(st.integers(2, 70), st.integers(2, 70)),
    window=st.none() | st.integers(1, 40),
    softcap=st.sampled_from([None, 2.0]),
    dtype=st.sampled_from(list(TOLERANCE)),
)
def test_attention(backend, lengths, groups, group_size, widths, window, softcap, dtype):
    pattern = AttentionPattern(tuple(lengths), widths[0] ** -0.5, window, softcap)
    check_attention(backend, pattern, groups, group_size, widths, dtype)


@pytest.mark.parametrize("window", [None, 70])
def test_attention_over_a_long_example(backend, window):
    pattern = AttentionPattern((301, 2), 0.3, window)
    check_attention(backend, pattern, 1, 2, (24, 24), torch.float32)


@pytest.mark.parametrize(
    ("dtype", "window", "threads"),
    [(torch.float32, None, 1), (torch.float32, 20, 2), (torch.bfloat16, None, 2)],
)
def test_attention_to_shared_beginnings(backend, set_threads, dtype, window, threads):
    set_threads(threads)
    lengths, shared = (270, 9, 1, 30, 7, 5, 3, 4), (0, 261, 265, 3, 33, 0, 0, 2)
    check_attention(
        backend, AttentionPattern(lengths, 0.3, window, shared=shared), 2, 2, (19, 24), dtype
    )


def test_an_example_cannot_share_more_than_there_is():
    with pytest.raises(ValueError, match="cannot share 6"):
        AttentionPattern((5, 2), 1, shared=(0, 6))


@pytest.mark.parametrize("words", [3, 1001])
def test_divergence(backend, words):
    logits, wanted = 9 * torch.randn(2, 5, words)
    wanted[1, -1], logits[4, 1] = -torch.inf, torch.nan
    found, grads = backend.divergence(logits.clone(), wanted.clone())
    exact = logits[:4].double().requires_grad_()
    expected = functional.kl_div(
        exact.log_softmax(1), wanted[:4].double().softmax(1), reduction="none"
    ).sum(1)
    assert error(found[:4], expected) < 1e-5 and found[4].isnan()
    assert error(grads[:4], *torch.autograd.grad(expected.sum(), exact)) < 1e-5


def test_attention_never_reads_another_example(backend):
    pattern = AttentionPattern((5, 30, 7), 0.25)
    query, key, value = torch.randn(3, 42, 2, 16)
    expected = backend.attention(query, key, value, pattern)[5:35]
    for part in (query, key, value):
        part[:5] = part[35:] = torch.nan
    assert torch.equal(backend.attention(query, key, value, pattern)[5:35], expected)


@every_dtype
@pytest.mark.parametrize("shape", [(1, 3), (2, 3, 37), (300, 129)])
def test_rms_norm(backend, shape, dtype):
    gain = torch.randn(shape[-1])
    check(
        lambda x: backend.rms_norm(x, gain, 0.1),
        lambda x: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * gain,
        [torch.randn(shape).to(dtype)],
    )


@every_dtype
@pytest.mark.parametrize("shape", [(1, 1, 2), (7, 3, 38), (200, 2, 64)])
def test_rotary(backend, shape, dtype):
    angles = torch.randn(shape[0], shape[2] // 2)
    cos, sin = (torch.cat([part, part], 1).to(dtype) for part in (angles.cos(), angles.sin()))

    def by_complex_numbers(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    x = torch.randn(shape[1], shape[0], shape[2]).to(dtype).transpose(0, 1)
    check(lambda x: backend.rotary(x, cos, sin), by_complex_numbers, [x])


@every_dtype
@pytest.mark.parametrize("size", [1, 60])
@pytest.mark.parametrize("shape", [(1, 5), (2, 3, 37), (300, 129)])
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate(backend, activation, shape, size, dtype):
    def formula(gate, up):
        if activation == "silu":
            return gate / (1 + (-gate).exp()) * up
        return gate / 2 * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up

    inputs = [(torch.randn(shape) * size).to(dtype), torch.randn(shape).to(dtype)]
    check(lambda gate, up: backend.gate(gate, up, activation), formula, inputs)


@every_dtype
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("rows", "count", "size"), [(1, 1, 2), (7, 9, 6), (101, 5, 32), (50, 2, 134)]
)
def test_block_product(backend, rows, count, size, shuffled, dtype):
    halves = torch.randperm(2 * count) if shuffled else torch.arange(2 * count)
    columns = torch.arange(count * size).view(2 * count, -1)[halves].flatten()
    gather = torch.eye(count * size, dtype=torch.float64)[:, columns]
    check(
        lambda x, blocks: backend.block_product(
            x, blocks, tuple(halves.tolist()) if shuffled else None
        ),
        lambda x, blocks: x @ gather @ torch.block_diag(*blocks) @ gather.T,
        [torch.randn(2, rows, count * size).to(dtype), torch.randn(count, size, size)],
    )


@pytest.mark.parametrize(
    ("count", "size", "degree"), [(1, 2, 1), (3, 7, 2), (5, 32, 4), (2, 67, 6)]
)
def test_skew_series(backend, count, size, degree):
    def formula(triangles):
        above = torch.ones(count, size, size, dtype=torch.bool).triu(1)
        upper = torch.zeros(above.shape, dtype=torch.float64).masked_scatter(above, triangles)
        powers = [(upper - upper.mT).matrix_power(power) for power in range(degree + 1)]
        return 2 * sum(powers) - powers[0] - powers[-1]

    triangles = torch.randn(count, size * (size - 1) // 2) / 8
    check(lambda triangles: backend.skew_series(triangles, size, degree), formula, [triangles])


@every_dtype
@pytest.mark.parametrize("shape", [(1, 5), (2, 3, 37), (300, 129)])
def test_scale_columns(backend, shape, dtype):
    check(backend.scale_columns, torch.mul, [torch.randn(shape).to(dtype), torch.randn(shape[-1])])


@every_dtype
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, None), (2.0, 3.0)])
@pytest.mark.parametrize(("tokens", "words"), [(1, 5), (9, 301), (21, 7001)])
def test_cross_entropy(dispatched, tokens, words, scale, softcap, dtype):
    weight, bias = (torch.randn(words, 19) / 3).to(dtype), torch.randn(words).to(dtype)
    targets = torch.linspace(0, words - 1, tokens).long()

    def formula(hidden):
        logits = (hidden @ weight.double().T + bias) * scale
        logits = (logits / softcap).tanh() * softcap if softcap else logits
        return functional.cross_entropy(logits, targets, reduction="none")

    transform = LogitTransform(scale, softcap)
    check(
        lambda hidden: linear_cross_entropy(hidden, weight, bias, targets, transform),
        formula,
        [torch.randn(tokens, 19).to(dtype)],
    )


def test_cross_entropy_does_not_hide_a_nan(dispatched):
    weight = torch.randn(40, 8)
    weight[17] = torch.nan
    losses = linear_cross_entropy(
        torch.randn(3, 8), weight, None, torch.arange(3), LogitTransform()
    )
    assert losses.isnan().all()


def test_cross_entropy_keeps_the_small_gradient_of_a_confident_answer(dispatched):
    weight, targets = torch.eye(8), torch.arange(8)
    hidden = (torch.eye(8) * 16).requires_grad_()
    exact = hidden.detach().double().requires_grad_()
    linear_cross_entropy(hidden, weight, None, targets, LogitTransform()).sum().backward()
    functional.cross_entropy(exact, targets, reduction="sum").backward()
    assert error(hidden.grad, exact.grad) < 1e-5
