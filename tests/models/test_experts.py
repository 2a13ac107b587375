"""Mixtures of experts, against stock transformers' own experts and live peft."""

import peft
import pytest
import tiny
import torch

import nibbletune as nt
from nibbletune import kernels
from nibbletune.jobs import quantize as quantizing
from nibbletune.jobs.merge.packed import merge_quantized
from nibbletune.kernels.dispatch import only_the_reference
from nibbletune.quant.model import packed_hash

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_experts_per_tok": 2}
KINDS = {
    "qwen3_moe": SIZES | {"num_experts": 6, "moe_intermediate_size": 32, "head_dim": 16},
    "mixtral": SIZES | {"num_local_experts": 6},
    "olmoe": SIZES | {"num_experts": 6},
}
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MERGE = {"base": None, "base_quant": None, "onto_original": False, "overwrite": False}


@pytest.fixture(scope="module", params=KINDS)
def base(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("moe"), request.param, **KINDS[request.param])


def loss_and_gradients(model):
    inputs = model.get_input_embeddings()(tiny.tokens()).detach().requires_grad_()
    loss = model(inputs_embeds=inputs, labels=tiny.tokens()).loss
    loss.backward()
    return loss, inputs.grad


def float_twin(base, folder, quant="nf4"):
    nt.dequantize_model(tiny.load(base, quant=quant)).save_pretrained(folder)
    return tiny.load_stock(folder, experts_implementation="eager")


@pytest.mark.parametrize("quant", ["nf4", "int8", "nf3"])
def test_packed_experts_compute_what_their_float_twins_do(base, tmp_path, quant):
    model = tiny.load(base, quant=quant)
    count, tables = nt.count_parameters(model), 2 * tiny.VOCABULARY * 64
    assert count.total == tiny.load_stock(base).num_parameters()
    assert count.quantized > 0.9 * (count.total - tables)
    twin = float_twin(base, tmp_path, quant)
    for found, expected in zip(loss_and_gradients(model), loss_and_gradients(twin), strict=True):
        assert tiny.error(found, expected) < 1e-4
    original = tiny.load_stock(base).model.layers[0].mlp.experts.gate_up_proj
    assert 0 < tiny.error(twin.model.layers[0].mlp.experts.gate_up_proj, original) < 0.3


def test_experts_with_nested_scales_of_their_own(tmp_path):
    sizes = KINDS["olmoe"] | {"hidden_size": 128, "intermediate_size": 128}
    base = tiny.save_model(tmp_path / "base", "olmoe", num_hidden_layers=1, **sizes)
    expected = tiny.logits(float_twin(base, tmp_path / "twin"))
    assert tiny.error(tiny.logits(tiny.load(base, quant="nf4")), expected) < 1e-4


def test_only_the_chosen_experts_are_multiplied(base, monkeypatch):
    experts, calls = tiny.load(base, quant="nf4").model.layers[0].mlp.experts, []
    project = kernels.project
    monkeypatch.setattr(kernels, "project", lambda *args: calls.append(args) or project(*args))
    with only_the_reference():  # the C++ kernels take all the experts in one call
        experts(torch.randn(3, 64), torch.tensor([[1, 4]] * 3), torch.ones(3, 2))
    assert [list(call[1][0].weight.shape) for call in calls] == [[64, 64]] * 2 + [[64, 32]] * 2


def test_every_way_to_pack_gives_the_same_bytes_and_a_checkpoint_reloads(base, tmp_path):
    model = tiny.load(base, quant="nf4")
    options = {"device": "cpu", "overwrite": False}
    quantizing.quantize_checkpoint(str(base), tmp_path, nt.QuantConfig(), **options)
    others = [tiny.load(base, quant="nf4", dtype="bfloat16"), tiny.load(tmp_path)]
    others.append(nt.quantize_model(tiny.load_stock(base)))
    assert {packed_hash(other) for other in others} == {packed_hash(model)}
    assert torch.equal(tiny.logits(others[1]), tiny.logits(model))


@pytest.mark.parametrize("parameters", [BOTH, BOTH[1:]], ids=["both", "down"])
def test_peft_computes_the_same_with_our_adapter_and_we_with_its(base, tmp_path, parameters):
    settings = {"target_modules": ["q_proj"], "target_parameters": parameters}
    ours = tiny.adapt(tiny.load(base, quant="nf4"), **settings)
    ours.save_pretrained(tmp_path / "ours")
    twin = float_twin(base, tmp_path / "twin")
    theirs = peft.PeftModel.from_pretrained(twin, tmp_path / "ours", is_trainable=True)
    for found, expected in zip(loss_and_gradients(ours), loss_and_gradients(theirs), strict=True):
        assert tiny.error(found, expected) < 1e-4
    grads = {name.replace(".default", ""): p.grad for name, p in theirs.named_parameters()}
    for key, parameter in ours._active.parameters().items():
        assert tiny.error(parameter.grad, grads[f"base_model.model.{key}"]) < 1e-4

    tiny.perturb(theirs).save_pretrained(tmp_path / "theirs")
    on_floats = nt.PeftModel.from_pretrained(tiny.load(tmp_path / "twin"), tmp_path / "theirs")
    assert tiny.error(tiny.logits(on_floats), tiny.logits(theirs)) < 1e-4
    assert on_floats.unload().state_dict().keys() == tiny.load_stock(base).state_dict().keys()


@pytest.mark.parametrize(
    "settings",
    tiny.some_of(
        [
            {"target_parameters": "gate_up_proj,down_proj"},
            {"target_parameters": "down_proj", "quant": "none"},
            {"init": "loftq"},
            {"init": "calibrated", "target_parameters": "down_proj"},
        ],
        3,
    ),
    ids=str,
)
def test_a_run_learns_and_survives_merge_and_reload(base, data, tmp_path, caplog, settings):
    settings = settings | {"max_steps": 12, "lr": 0.01, "device": "cpu", "dtype": "float32"}
    result = nt.train(nt.TrainConfig(model=base, data=data, out=tmp_path / "run", **settings))
    assert "one example" not in caplog.text.lower()
    assert result.train_loss < 5
    nt.merge(result.out, tmp_path / "merged")
    merged = tiny.load_stock(tmp_path / "merged")
    assert tiny.error(tiny.logits(merged), tiny.logits(tiny.load(result.out))) < 1e-4


@pytest.mark.parametrize("parameters", [None, BOTH])
def test_peft_reads_an_adapter_of_a_model_with_dense_layers_too(tmp_path, caplog, parameters):
    base = tiny.save_model(tmp_path / "b", "qwen3_moe", mlp_only_layers=[0], **KINDS["qwen3_moe"])
    ours = tiny.adapt(tiny.load(base), target_modules="all-linear", target_parameters=parameters)
    assert ("experts stay frozen" in caplog.text) == (not parameters)
    ours.save_pretrained(tmp_path / "run")
    theirs = peft.PeftModel.from_pretrained(tiny.load_stock(base), tmp_path / "run")
    assert tiny.error(tiny.logits(ours), tiny.logits(theirs)) < 1e-4


def test_a_packed_merge_rounds_the_adapted_experts(base, data, tmp_path, caplog):
    model = tiny.adapt(tiny.load(base, quant="nf4"), target_modules=[], target_parameters=BOTH[1:])
    model.save_pretrained(tmp_path / "run")
    merge_quantized(str(tmp_path / "run"), tmp_path / "out", "nf4", [data], dtype="auto", **MERGE)
    assert "Plain rounding loses much" in caplog.text
    found, before, merged = (
        each.model.layers[0].mlp.experts
        for each in (
            nt.dequantize_model(tiny.load(tmp_path / "out")),
            nt.dequantize_model(tiny.load(base, quant="nf4")),
            model.merge_and_unload(),
        )
    )
    assert torch.equal(found.gate_up_proj, before.gate_up_proj)
    assert torch.equal(found.down_proj, nt.quantize(merged.down_proj).dequantize())


def test_an_adapter_made_on_float_experts_opens_on_them(base, tmp_path):
    model = tiny.adapt(tiny.load(base, quant=nt.QuantConfig(layer_types=["linear"])))
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(tiny.load(tmp_path)), tiny.logits(model))


def test_experts_that_blocks_do_not_fit_stay_float_with_a_note(base, caplog):
    model = tiny.load(base, quant=nt.QuantConfig(block_size=4096))
    assert model.model.layers[0].mlp.experts.gate_up_proj.dim() == 3
    assert "stay in float" in caplog.text


def test_other_parameters_are_refused(base):
    with pytest.raises(nt.NibbletuneError, match="Only gate_up_proj and down_proj are"):
        tiny.adapt(tiny.load(base), target_parameters=["mlp.gate.weight"])
