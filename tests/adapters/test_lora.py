import pytest
import tiny
import torch
from torch import nn

import nibbletune as nt
from nibbletune.adapters.layer import adapted_layers


def one_layer(**settings):
    return tiny.adapt(nn.Sequential(nn.Linear(40, 24)), **settings)


@pytest.mark.parametrize("init", [True, "gaussian"])
def test_a_new_adapter_changes_nothing_and_alone_is_trained_in_float32(llama, init):
    model = tiny.load(llama, quant="nf4", dtype="bfloat16")
    before = tiny.logits(model)
    nt.get_peft_model(model, nt.LoraConfig(target_modules="all-linear", init_lora_weights=init))
    assert torch.equal(tiny.logits(model), before)
    for name, weight in model.named_parameters():
        assert weight.requires_grad == ("lora_" in name) == (weight.dtype == torch.float32)


@pytest.mark.parametrize(("rslora", "scale"), [(False, 6 / 4), (True, 6 / 2)])
def test_the_update_is_scaled_as_configured(rslora, scale):
    (layer,), x = one_layer(use_rslora=rslora), torch.randn(3, 40)
    update = (
        x.double() @ (layer.method.lora_B.weight.double() @ layer.method.lora_A.weight.double()).T
    )
    assert tiny.error(layer(x) - layer.base_layer(x), scale * update) < 1e-5


def test_dropout_reaches_only_the_adapter_and_only_in_training():
    model, x = one_layer(lora_dropout=0.5), torch.randn(1, 40).expand(20_000, 40)
    exact = model.eval()(x)
    assert torch.equal(model(x), exact)
    dropped = model.train()(x)
    assert tiny.error(dropped, exact) > 0.1
    assert tiny.error(dropped.mean(0), exact[0]) < 0.02
    model[0].method.lora_B.weight.data.zero_()
    assert tiny.error(model(x), model[0].base_layer(x)) < 1e-6


@pytest.mark.parametrize("quantized", [False, True])
def test_a_parent_that_reads_the_weight_sees_the_adapter(quantized):
    model = nn.TransformerEncoderLayer(16, 2, 64, dropout=0.0, batch_first=True)
    model, x = tiny.adapt(nt.quantize_model(model) if quantized else model), torch.randn(2, 5, 16)
    trained = model(x)
    trained[0, 0, 0].backward()
    assert model.self_attn.out_proj.method.lora_A.weight.grad.any()
    with torch.no_grad():
        assert tiny.error(model.eval()(x), trained) < 1e-5
        assert tiny.error(model.merge_and_unload()(x), trained) < 1e-5


def test_a_hook_on_the_base_layer_still_runs():
    model, x = one_layer(), torch.randn(3, 40)
    before = model(x)
    model[0].base_layer.register_forward_hook(lambda layer, inputs, output: output + 1)
    assert tiny.error(model(x), before + 1) < 1e-6


def test_an_unfrozen_base_weight_gets_its_gradient():
    model, x = one_layer(), torch.randn(3, 40)
    model[0].base_layer.weight.requires_grad_()
    model(x).sum().backward()
    assert tiny.error(model[0].base_layer.weight.grad, x.sum(0).expand(24, 40)) < 1e-6


def test_gradient_checkpointing_gives_the_same_gradients(llama):
    def gradients(model):
        loss = model.train()(tiny.tokens(), labels=tiny.tokens()).loss
        model.zero_grad()
        loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    model = tiny.adapt(tiny.load(llama, quant="nf4"))
    expected = gradients(model)
    model.activation_checkpointing_enable()
    assert tiny.error(gradients(model), expected) < 1e-6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 0}, "positive integer"),
        ({"lora_dropout": 1}, "lora_dropout must"),
        ({"bias": "oft_only"}, "bias must be one of"),
        ({"lora_alpha": "x"}, "must be a number"),
        ({"loftq_config": nt.LoftQConfig()}, "needs init_lora_weights"),
        ({"trainable_token_indices": [9999]}, "resize_token_embeddings"),
        ({"init_lora_weights": "pissa"}, "does not implement init_lora_weights"),
        ({"target_modules": "("}, "not a regex"),
        ({"target_modules": ["query"]}, "select no layer.*q_proj"),
        ({"target_modules": ["mlp"]}, "Cannot adapt model.layers.0.mlp"),
    ],
)
def test_bad_settings_name_their_cause_and_change_nothing(settings, message):
    model = tiny.build_model()
    with pytest.raises(nt.NibbletuneError, match=message):
        nt.get_peft_model(model, nt.LoraConfig(**settings))
    assert not adapted_layers(model)
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_misspelt_target_among_good_ones_is_reported(caplog):
    tiny.adapt(tiny.build_model(), target_modules=["q_proj", "v_prj"])
    assert "No layer is named v_prj" in caplog.text


def test_a_second_adapter_is_refused():
    with pytest.raises(nt.NibbletuneError, match="already has an adapter"):
        tiny.adapt(one_layer())
