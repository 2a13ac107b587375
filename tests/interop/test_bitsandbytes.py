import bitsandbytes as bnb
import pytest
import tiny
import torch
from transformers import BitsAndBytesConfig

import nibbletune as nt
from nibbletune.formats import bitsandbytes as layout
from nibbletune.kernels.operands import BLOCK_SIZES
from nibbletune.quant.model import packed_layers

FOUR_BIT = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SETTINGS = {
    "nf4": FOUR_BIT,
    "nested": FOUR_BIT | {"bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "stored-as-bf16": FOUR_BIT | {"bnb_4bit_quant_storage": torch.bfloat16},
    "skips": FOUR_BIT | {"llm_int8_skip_modules": ["lm_head", "mlp.down_proj", "mlp.c_proj"]},
    "int8": {"load_in_8bit": True},
}
every_checkpoint = pytest.mark.parametrize("settings", SETTINGS)


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def base(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), request.param, **tiny.WHOLE_BLOCKS)


def their_weights(model):
    decoded = {}
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            decoded[name] = bnb.functional.dequantize_4bit(layer.weight, layer.weight.quant_state)
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            decoded[name] = bnb.functional.int8_vectorwise_dequant(layer.weight, layer.weight.SCB)
    return decoded


def assert_equal_weights(ours, theirs):
    expected, layers = their_weights(theirs), packed_layers(ours)
    assert layers
    assert layers.keys() == expected.keys()
    for name, layer in layers.items():
        assert torch.equal(layer.packed.dequantize(expected[name].dtype), expected[name]), name
    floats = {name: p for name, p in ours.named_parameters() if p.is_floating_point()}
    assert all(torch.equal(p, theirs.get_parameter(name)) for name, p in floats.items())


@every_checkpoint
def test_their_checkpoint_loads_here(tmp_path, base, settings):
    config = BitsAndBytesConfig(**SETTINGS[settings])
    theirs = tiny.load_stock(base, quantization_config=config, device_map="cpu")
    theirs.save_pretrained(tmp_path)
    assert_equal_weights(tiny.load(tmp_path), theirs)


@every_checkpoint
def test_their_live_layers_are_taken_over_by_an_adapter(tmp_path, base, settings):
    config = BitsAndBytesConfig(**SETTINGS[settings])
    model = tiny.load_stock(base, quantization_config=config, device_map="cpu")
    expected = tiny.adapt(tiny.load(base, quant=config))
    assert torch.equal(tiny.logits(tiny.adapt(model)), tiny.logits(expected))
    assert model.num_parameters() == expected.num_parameters()
    model.save_pretrained(tmp_path / "run")
    assert torch.equal(tiny.logits(tiny.load(tmp_path / "run")), tiny.logits(expected))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert (
        tiny.error(tiny.logits(tiny.load_stock(tmp_path / "merged")), tiny.logits(expected)) < 1e-5
    )


@every_checkpoint
def test_our_checkpoint_loads_there(tmp_path, base, settings):
    ours = tiny.load(base, quant=BitsAndBytesConfig(**SETTINGS[settings]))
    ours.save_pretrained(tmp_path)
    theirs = tiny.load_stock(tmp_path, device_map="cpu")
    assert_equal_weights(ours, theirs)
    # In eval mode their CPU layers rewrite their weights. Their int8 also rounds activations.
    tolerance = 0.05 if settings == "int8" else 1e-5
    assert tiny.error(tiny.logits(theirs.train()), tiny.logits(ours)) < tolerance


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(64, 128), (37, 131)])
def test_codes_and_scales_are_the_ones_that_they_would_choose(shape, kind, block_size):
    weight = torch.randn(shape)
    codes, state = bnb.functional.quantize_4bit(weight, blocksize=block_size, quant_type=kind)
    ours = nt.quantize(weight, nt.QuantConfig(kind, block_size, double_quant=False))
    assert torch.equal(ours.codes, codes.flatten())
    assert torch.equal(ours.scales, state.absmax)


@pytest.mark.parametrize(
    "block_size",  # bitsandbytes compiles its decoder for the largest, which takes long
    [pytest.param(size, marks=[pytest.mark.exhaustive] * (size >= 2048)) for size in BLOCK_SIZES],
)
def test_blocks_that_cross_rows_decode_as_their_flat_tensor_does(block_size):
    ours = nt.quantize(torch.randn(150, 130), nt.QuantConfig("nf4", block_size))
    stored = layout.write_layer(ours, torch.uint8)
    codes = stored.pop("weight")
    state = bnb.functional.QuantState.from_dict(stored, codes.device)
    state.shape = torch.Size([1, 150 * 130])
    theirs = bnb.functional.dequantize_4bit(codes, state)
    assert torch.equal(ours.dequantize(), theirs.view(150, 130))


def test_int8_codes_are_the_ones_that_they_would_choose():
    weight = torch.randn(37, 131)
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half())
    ours = nt.quantize(weight, "int8")
    assert torch.equal(ours.scales, scales)
    assert torch.equal(ours.codes, codes)


def test_nested_scales_are_as_accurate_as_theirs():
    weight = torch.randn(256, 512)
    codes, state = bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    exact = nt.quantize(weight, nt.QuantConfig(double_quant=False)).dequantize()
    their_error = tiny.error(bnb.functional.dequantize_4bit(codes, state), exact)
    assert 0 < tiny.error(nt.quantize(weight).dequantize(), exact) < 1.001 * their_error


def test_scales_that_their_cpu_inference_left_transposed_are_put_right():
    packed = nt.quantize(torch.randn(32, 192), nt.QuantConfig(double_quant=False))
    tensors = layout.write_layer(packed, torch.uint8)
    tensors["weight.absmax"] = packed.scales.view(32, 3).T.bfloat16().contiguous()
    read = layout.read_layer("layer", tensors, torch.float32)
    assert tiny.error(read.dequantize(), packed.dequantize()) < 3e-3
