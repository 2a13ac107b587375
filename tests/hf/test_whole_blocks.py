"""Which blocks and mixers run in native calls. test_loss.py compares the results with float64."""

import weakref

import pytest
import tiny
import torch
from torch import nn

from nibbletune import kernels
from nibbletune.hf.attention import packed_attention, run_packed
from nibbletune.hf.delta_net import fused_delta_net
from nibbletune.hf.recomputation import recomputing
from nibbletune.hf.swaps import fused_modules
from nibbletune.hf.whole_blocks import whole_blocks
from nibbletune.kernels import buffers, eight_bit

pytestmark = pytest.mark.skipif(
    kernels.backend_for(torch.empty(0)).name == "reference", reason="it takes the C++ kernels"
)
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}


def count_of(model):
    with fused_modules(model), packed_attention(model), whole_blocks(model) as count:
        return count


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "count"),
    [
        ("llama", {}, {}, 2),
        ("llama", {}, {"target_modules": ["q_proj", "v_proj"]}, 2),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}, 2),
        ("qwen2", {}, {}, 2),
        ("mistral", {}, {}, 2),
        ("llama", {"attention_dropout": 0.1}, {}, 0),
        ("llama", {}, {"lora_dropout": 0.1}, 0),
        ("llama", {}, {"use_dora": True}, 0),
        ("qwen2", {}, {"bias": "all"}, 0),
        ("qwen3", {}, {}, 0),
        ("gemma2", {}, {}, 0),
        ("granite", {"residual_multiplier": 1.0001}, {}, 0),
    ],
)
def test_only_a_block_that_is_llamas_runs_whole(kind, changes, settings, count):
    assert count_of(tiny.adapt(tiny.build_model(kind, **changes), **settings)) == count


def test_a_limit_that_the_probe_does_not_reach_is_still_seen():
    model = tiny.adapt(tiny.build_model())
    attention = model.model.layers[1].self_attn
    plain = attention.forward
    attention.forward = lambda **options: (plain(**options)[0].clamp(max=1e9), None)
    assert count_of(model) == 1


def test_a_block_with_a_hook_inside_it_runs_by_its_parts():
    model = tiny.adapt(tiny.build_model())
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert count_of(model) == 1


def test_a_whole_block_that_is_recomputed_lets_go_of_its_insides(monkeypatch):
    model, made, empty = tiny.adapt(tiny.build_model()), [], buffers.empty

    def noted(shape, dtype):
        tensor = empty(shape, dtype)
        made.extend([weakref.ref(tensor.untyped_storage())] * (dtype == torch.uint8))
        return tensor

    with fused_modules(model), packed_attention(model), whole_blocks(model), recomputing(model, 1):
        monkeypatch.setattr(buffers, "empty", noted)
        logits = run_packed(model.train(), tiny.tokens(1, 9)[0], (9,)).logits
        assert logits.requires_grad  # each block has what it keeps, and then its working memory
        assert [storage() is not None for storage in made] == [False, False, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("choice", [None, lambda _: eight_bit.BOTH], ids=["float", "int8"])
def test_whole_blocks_give_the_bits_of_their_parts_also_when_run_again(dtype, choice):
    model, tokens = tiny.adapt(tiny.build_model("mistral").to(dtype)), tiny.tokens(1, 30)[0]
    factors = [weight for weight in model.parameters() if weight.requires_grad]

    def results():
        with eight_bit.chosen(choice):
            logits = run_packed(model.train(), tokens, (11, 19)).logits
            return logits, *torch.autograd.grad(logits.float().square().mean(), factors)

    with fused_modules(model), packed_attention(model):
        expected = results()
        with whole_blocks(model) as count:
            found = results()
            with recomputing(model, 2):
                again = results()
    assert count == 2 and all(map(torch.equal, again, found))
    if choice and dtype == torch.float32:  # the gates are rounded, which moves some 8-bit levels
        with fused_modules(model), packed_attention(model):
            choice = None
            exact = results()
        whole, parts = (sum(map(tiny.error, each, exact)) for each in (found, expected))
        assert 0.8 * parts < whole < 1.2 * parts
    else:
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_delta_net_is_fused_unless_it_computes_something_else(dtype):
    model = tiny.build_model("qwen3_5_text", **DELTA_NET).to(dtype).requires_grad_(False)
    mixer, x = model.model.layers[0].linear_attn, torch.randn(1, 80, 48).to(dtype)
    found = fused_delta_net(mixer, lambda: (7, 73))(x)
    expected = torch.cat([mixer(part) for part in x.split((7, 73), 1)], 1)
    assert tiny.error(found, expected) < (1e-5 if dtype == torch.float32 else 0.02)

    mixer.A_log.requires_grad_()
    assert fused_delta_net(mixer, tuple) is None
    mixer.requires_grad_(False).conv1d.bias = nn.Parameter(torch.randn(80).to(dtype), False)
    assert fused_delta_net(mixer, tuple) is None
