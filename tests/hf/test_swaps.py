import pytest
import tiny
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from nibbletune.hf.swaps import fused_modules


def swapped(model):
    kinds = {type(module).__name__ for module in model.modules() if "forward" in vars(module)}
    return kinds - {"Linear"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "prefix"), [("llama", "Llama"), ("gemma2", "Gemma2")])
def test_known_modules_are_fused_and_then_put_back(kind, prefix, dtype):
    model = tiny.build_model(kind).to(dtype).requires_grad_(False)
    with fused_modules(model):
        assert swapped(model) == {f"{prefix}RMSNorm", f"{prefix}MLP"}
    assert not swapped(model)


def test_modules_that_compute_something_else_are_left(monkeypatch):
    model = tiny.build_model(hidden_act="gelu").requires_grad_(False)
    forward = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(
        modeling_llama.LlamaRMSNorm, "forward", lambda self, x: forward(self, x - x.mean())
    )
    with fused_modules(model):
        assert not swapped(model)


@torch.no_grad()
def test_siblings_are_right_in_any_order_and_on_any_inputs():
    model = tiny.adapt(tiny.build_model(), target_modules=["q_proj", "v_proj"])
    attention = model.model.layers[0].self_attn
    query, key, value = attention.q_proj, attention.k_proj, attention.v_proj

    def calls():
        x, y = torch.linspace(-1, 1, 96).view(2, 1, 48)
        return [value(x), query(x), query(x), key(y), value(y.mul_(2)), query(x)]

    expected = calls()
    with fused_modules(model):
        assert "forward" in vars(key)
        assert max(map(tiny.error, calls(), expected)) < 1e-5


@pytest.mark.parametrize("settings", [{"lora_dropout": 0.1}, {"alpha_pattern": {"v_proj": 1}}])
def test_siblings_with_dropout_or_unequal_scales_stay_apart(settings):
    model = tiny.adapt(tiny.build_model(), **settings)
    with fused_modules(model):
        assert "forward" not in vars(model.model.layers[0].self_attn.q_proj)


def test_a_trainable_norm_is_left():
    model = tiny.build_model()
    with fused_modules(model):
        assert "LlamaRMSNorm" not in swapped(model)


@pytest.mark.parametrize(
    ("kind", "source", "fused"),
    [("llama", modeling_llama, True), ("cohere", modeling_cohere, False)],
)
def test_only_the_usual_rotary_embedding_is_fused(kind, source, fused):
    original = source.apply_rotary_pos_emb
    with fused_modules(tiny.build_model(kind)):
        assert (source.apply_rotary_pos_emb is not original) == fused
    assert source.apply_rotary_pos_emb is original


def test_a_rotary_embedding_that_is_wider_than_the_model_keeps_the_models_dtype():
    model = tiny.build_model("olmo3").bfloat16().requires_grad_(False)
    expected = model(tiny.tokens(1)).logits
    with fused_modules(model):
        assert tiny.error(model(tiny.tokens(1)).logits, expected) < 0.03
