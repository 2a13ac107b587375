import pytest
import tiny
import torch
from torch import nn

import nibbletune as nt
from nibbletune.adapters.layer import adapted_layers
from nibbletune.adapters.lora import Lora


@pytest.mark.parametrize("targets", ["all-linear", r".*\.0\..*_proj", ["lm_head"]])
@pytest.mark.parametrize("quant", [None, "nf4", "int8"])
@pytest.mark.parametrize("base", ["llama", "gpt2"])
def test_the_merged_model_is_the_adapted_one_in_stock_transformers(
    request, tmp_path, base, quant, targets
):
    model = tiny.load(request.getfixturevalue(base), quant=quant)
    original_class, untrained = type(model), tiny.logits(model)
    adapted = tiny.logits(tiny.adapt(model, target_modules=targets))
    assert tiny.error(adapted, untrained) > 0.05

    merged = model.merge_and_unload()
    assert type(merged) is original_class
    assert all(p.dtype == torch.float32 and p.is_contiguous() for p in merged.parameters())
    assert tiny.error(tiny.logits(merged), adapted) < 1e-5
    merged.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert tiny.error(tiny.logits(tiny.load_stock(tmp_path)), adapted) < 1e-5


def test_a_bfloat16_merge_rounds_once(llama):
    model = tiny.adapt(tiny.load(llama, quant="nf4", dtype="bfloat16"))
    layer = model.model.layers[0].mlp.up_proj
    update = layer.method.lora_B.weight.double() @ layer.method.lora_A.weight.double()
    exact = layer.base_layer.packed.dequantize(torch.float32) + 1.5 * update
    merged = model.merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert (merged != exact.bfloat16()).float().mean() < 1e-3


def test_a_wrong_merge_is_caught_by_the_check(llama, monkeypatch):
    right = Lora.adapted_matrix
    monkeypatch.setattr(Lora, "adapted_matrix", lambda *arguments: right(*arguments) * 1.01)
    with pytest.raises(nt.NibbletuneError, match="q_proj differs from the adapted layer"):
        tiny.adapt(tiny.load(llama, quant="nf4")).merge_and_unload()


def test_an_update_smaller_than_the_rounding_is_reported(llama, caplog):
    tiny.adapt(tiny.load(llama, quant="nf4", dtype="bfloat16"), lora_alpha=1e-3).merge_and_unload()
    assert "Merge in float32" in caplog.text


def test_a_broken_adapter_is_refused_before_any_layer_changes(llama):
    model = tiny.adapt(tiny.load(llama, quant="nf4"))
    model.model.layers[1].mlp.down_proj.method.lora_B.weight.data[0, 0] = torch.inf
    with pytest.raises(nt.NibbletuneError, match=r"layers\.1\.mlp\.down_proj\..*lora_B"):
        model.merge_and_unload()
    assert len(adapted_layers(model)) == 14


def test_a_layer_that_does_more_than_its_weight_says_is_not_merged():
    class Tripled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 3

    with pytest.raises(nt.NibbletuneError, match="differs from the adapted layer"):
        tiny.adapt(nn.Sequential(Tripled(8, 8))).merge_and_unload()


def test_a_layer_used_twice_changes_only_where_it_was_adapted():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    model = tiny.adapt(nn.Sequential(layer, nn.Tanh(), layer))
    adapted = model(x)
    assert tiny.error(model.merge_and_unload()(x), adapted) < 1e-5
