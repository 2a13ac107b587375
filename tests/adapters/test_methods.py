import pytest
import tiny
import torch
from torch import nn

import nibbletune as nt
from nibbletune.quant.model import packed_hash, packed_layers

LAYER_TYPES = ["linear", "conv2d", "embedding"]
METHODS = {
    "lora": lambda **more: nt.LoraConfig(r=3, **more),
    "dora": lambda **more: nt.LoraConfig(r=3, use_dora=True, **more),
    "oft": lambda **more: nt.OFTConfig(oft_block_size=8, **more),
    "oft-exact": lambda **more: nt.OFTConfig(oft_block_size=8, use_cayley_neumann=False, **more),
    "boft": lambda **more: nt.BOFTConfig(boft_block_size=4, boft_n_butterfly_factor=3, **more),
    "loftq": lambda **more: nt.LoraConfig(r=3, init_lora_weights="loftq", **more),
}
LAYERS = ["linear", "conv1d", "conv2d", "embedding"]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def build(quant=None, dtype=torch.float32):
    model = tiny.EveryLayer().to(dtype)
    return (
        nt.quantize_model(model, nt.QuantConfig(quant, layer_types=LAYER_TYPES)) if quant else model
    )


@pytest.mark.parametrize("dtype", tiny.some_of(TOLERANCE, len(TOLERANCE)))
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("method", "quant"),
    [(m, q) for m in METHODS for q in (None, "nf4", "int8") if not (m == "loftq" and q)],
)
def test_every_method_on_every_layer(tmp_path, method, layer, quant, dtype):
    model = nt.get_peft_model(build(quant, dtype), METHODS[method](target_modules=[layer]))
    assert len(packed_layers(model)) == (4 if quant else method == "loftq")
    untrained, packed = tiny.logits(model), packed_hash(model)
    if method != "loftq":
        assert tiny.error(untrained, tiny.logits(build(quant, dtype))) < TOLERANCE[dtype]

    tiny.perturb(model)(tiny.tokens()).float().square().mean().backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    adapted = tiny.logits(model.eval())
    assert tiny.error(adapted, untrained) > 2.5e-2
    assert packed_hash(model) == packed

    model.save_pretrained(tmp_path)
    reloaded = nt.PeftModel.from_pretrained(build(quant, dtype), tmp_path)
    assert torch.equal(tiny.logits(reloaded), adapted)

    merged = model.merge_and_unload()
    assert tiny.error(tiny.logits(merged), adapted) < TOLERANCE[dtype]
    assert all(t.is_contiguous() and t.dtype == dtype for t in merged.state_dict().values())
    tiny.EveryLayer().load_state_dict(merged.state_dict())


@pytest.mark.parametrize(("size", "factors"), [(2, 1), (2, 4), (4, 2), (6, 3), (6, 4)])
def test_boft_equals_its_dense_construction(size, factors):
    settings = {"boft_block_size": size, "boft_n_butterfly_factor": factors, "init_weights": False}
    (layer,) = nt.get_peft_model(
        nn.Sequential(nn.Linear(48, 5)), nt.BOFTConfig(target_modules=["0"], **settings)
    )
    free, gain = (p.detach().double().requires_grad_() for p in layer.method.parameters())
    rotation = torch.eye(48, dtype=torch.float64)
    for level, blocks in enumerate(free):
        skew, eye = (blocks - blocks.mT) / 2, torch.eye(size)
        runs = torch.arange(48).view(-1, 2 ** (level + 1), size // 2)
        permutation = torch.eye(48).double()[torch.cat([runs[:, ::2], runs[:, 1::2]], 1).flatten()]
        diagonal = torch.block_diag(*((eye - skew) @ (eye + skew).inverse()))
        rotation = permutation @ diagonal @ permutation.T @ rotation
    x = torch.randn(7, 48)
    expected = x.double() @ (gain * (layer.base_layer.weight.double() @ rotation.T)).T + layer.bias
    assert tiny.error(layer(x), expected) < 1e-5
    found = torch.autograd.grad(layer(x).square().sum(), list(layer.method.parameters()))
    assert (
        max(map(tiny.error, found, torch.autograd.grad(expected.square().sum(), [free, gain])))
        < 1e-4
    )


def test_boft_builds_no_dense_matrix():
    model = nn.Sequential(nn.Linear(2**17, 1))  # its dense rotation would take 64 GB
    config = nt.BOFTConfig(target_modules=["0"], boft_n_butterfly_factor=3, init_weights=False)
    x = torch.randn(2, 2**17)
    adapted = nt.get_peft_model(model, config)(x)
    assert tiny.error(model.merge_and_unload()(x), adapted) < 1e-4


@pytest.mark.parametrize(
    ("method", "dropout"),
    [("dora", "lora_dropout"), ("oft", "module_dropout"), ("boft", "boft_dropout")],
)
def test_dropout_acts_only_in_training_and_only_on_the_change(method, dropout):
    model = nt.get_peft_model(
        build("nf4"), METHODS[method](target_modules=LAYERS, **{dropout: 0.5})
    )
    assert tiny.error(tiny.logits(model.train()), tiny.logits(build("nf4"))) < 1e-5
    exact = tiny.logits(tiny.perturb(model).eval())
    assert torch.equal(tiny.logits(model), exact)
    assert tiny.error(tiny.logits(model.train()), exact) > 1e-2


def test_a_constrained_rotation_changes_no_weight_in_its_forward_pass():
    model = tiny.perturb(
        nt.get_peft_model(build(), nt.OFTConfig(target_modules=["linear"], coft=True))
    )
    before = model.linear.method.oft_R.weight.clone()
    assert tiny.error(tiny.logits(model), tiny.logits(build())) < 1e-4
    assert torch.equal(model.linear.method.oft_R.weight, before)


def test_a_packed_convolution_keeps_no_float_weight_for_backward():
    model = nt.quantize_model(
        nn.Sequential(nn.Conv2d(32, 32, 3)), nt.QuantConfig(layer_types=LAYER_TYPES)
    )
    x, kept = torch.randn(1, 32, 3, 3, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        model(x).sum().backward()
    assert max(kept) == x.numel()
    assert tiny.error(x.grad[0], model[0].weight.sum(0)) < 1e-5


def test_a_grouped_convolution_is_refused():
    with pytest.raises(nt.NibbletuneError, match="grouped"):
        tiny.adapt(nn.Sequential(nn.Conv2d(4, 4, 1, groups=2)), target_modules=["0"])
