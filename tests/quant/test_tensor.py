import pytest
import torch
from tiny import error

import nibbletune as nt
from nibbletune.kernels.operands import BLOCK_SIZES

TYPES = ("nf4", "fp4", "int8", "nf3", "nf2")


@pytest.mark.parametrize(
    ("kind", "least", "most"), [("nf4", 0.08, 0.10), ("fp4", 0.11, 0.13), ("int8", 0.005, 0.01)]
)
def test_the_error_on_normal_weights_is_the_types_own(kind, least, most):
    weight = torch.randn(128, 256)
    assert least < error(nt.quantize(weight, kind).dequantize(), weight) < most


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_size_follows_the_block_size(block_size):
    blocks = 1024 * 1024 // block_size
    plain, nested = (
        nt.quantize(torch.randn(1024, 1024), nt.QuantConfig("nf4", block_size, double_quant))
        for double_quant in (False, True)
    )
    assert plain.nbytes == 2**19 + 4 * blocks
    assert nested.nbytes == 2**19 + blocks + 4 * (blocks // 256 + 256 + 1)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (0, 3), (7, 9), (2, 3, 5, 7)])
def test_any_shape_comes_back(kind, shape):
    weight = torch.randn(shape)
    packed = nt.quantize(weight, kind)
    assert packed.shape == weight.shape
    torch.testing.assert_close(
        packed.dequantize(), weight, atol=1.7 if kind == "nf2" else 0.9, rtol=0
    )


@pytest.mark.parametrize("kind", TYPES)
def test_strides_make_no_difference(kind):
    wide = torch.randn(40, 70)
    for view in (wide.T, wide[::2, 1::3], wide[:1].expand(5, 70), wide[:, 3], wide[5:]):
        decoded = nt.quantize(view, kind).dequantize()
        assert decoded.is_contiguous()
        assert torch.equal(decoded, nt.quantize(view.clone().contiguous(), kind).dequantize())


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_any_float_dtype_is_quantized_from_its_exact_values(kind, dtype):
    weight = torch.randn(9, 70).to(dtype)
    packed = nt.quantize(weight, kind)
    assert packed.dequantize().dtype == dtype
    assert torch.equal(packed.codes, nt.quantize(weight.float(), kind).codes)


@pytest.mark.parametrize("kind", TYPES)
def test_zeros_stay_zero(kind):
    weight = torch.cat([torch.zeros(2, 64), torch.randn(2, 64)])
    assert not nt.quantize(weight, kind).dequantize()[:2].any()
    assert not nt.quantize(torch.zeros(3, 64), kind).dequantize().any()


@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_codes_are_one_bit_stream_of_normal_quantiles(bits):
    def quantiles(count):
        return torch.special.ndtri(torch.linspace(0.9677083, 0.5, count + 1, dtype=torch.float64))

    levels = torch.cat([-quantiles(2 ** (bits - 1) - 1)[:-1], quantiles(2 ** (bits - 1)).flip(0)])
    codes = torch.cat([torch.randint(2**bits, (20,)), torch.tensor([0])])
    weight = (levels / levels[-1])[codes].float()
    packed = nt.quantize(weight, nt.QuantConfig(f"nf{bits}", double_quant=False))
    stream = "".join(f"{byte:08b}" for byte in packed.codes.tolist())
    assert len(stream) - 8 < 21 * bits
    assert stream.startswith("".join(f"{code:0{bits}b}" for code in codes.tolist()))
    torch.testing.assert_close(packed.dequantize(), weight)


def test_a_cast_changes_only_what_is_returned():
    packed = nt.quantize(torch.randn(9, 70))
    cast = packed.to(torch.bfloat16)
    assert cast.dequantize().dtype == torch.bfloat16
    assert torch.equal(cast.dequantize(torch.float32), packed.dequantize())
    assert {part.device.type for part in packed.to("meta").parts()} == {"meta"}


@pytest.mark.parametrize(
    ("tensor", "kind", "message"),
    [
        (torch.ones(4, dtype=torch.int32), "nf4", "only float tensors"),
        (torch.ones(4, device="meta"), "nf4", "meta device"),
        (torch.full((4,), 1e6), "int8", "range of float16"),
        (torch.ones(4), "nf5", "Choose from: nf4, fp4, int8"),
    ],
)
def test_bad_input_names_its_cause(tensor, kind, message):
    with pytest.raises(nt.NibbletuneError, match=message):
        nt.quantize(tensor, kind)


@pytest.mark.parametrize("block_size", [0, 16, 48, 8192, 64.0])
def test_other_block_sizes_are_refused(block_size):
    with pytest.raises(nt.NibbletuneError, match="power of two from 32 to 4096"):
        nt.QuantConfig(block_size=block_size)
