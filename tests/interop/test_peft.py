import peft
import pytest
import tiny
import torch
import transformers
from peft.tuners.lora import LoraLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

import nibbletune as nt
from nibbletune.adapters.lora import adapted_layers
from nibbletune.adapters.targeting import DEFAULT_TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = {"target_modules": "all-linear"}
CASES = [
    ("gpt2", {}),
    ("gpt2", ALL),
    ("llama", {}),
    ("llama", ALL | {"use_rslora": True, "lora_dropout": 0.1}),
    ("llama", ALL | {"exclude_modules": ["k_proj", "1.mlp.up_proj"]}),
    ("llama", ALL | {"exclude_modules": r".*\.0\..*"}),
    ("llama", {"target_modules": r".*\.1\.self_attn\.[qk]_proj"}),
    ("llama", {"target_modules": ["mlp.up_proj", "lm_head"]}),
    ("llama", {"target_modules": ["q_proj"], "layers_to_transform": 0}),
    (
        "llama",
        {"target_modules": ["o_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    ),
    ("llama", ALL | {"rank_pattern": {"1.mlp.up_proj": 2, ".*p_proj": 7}}),
    ("llama", ALL | {"alpha_pattern": {"v_proj": 20, "^model.layers.0.*": 1}}),
]
every_case = pytest.mark.parametrize(("base", "settings"), CASES)
COMMON = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "task_type": "CAUSAL_LM"}


def their_model(folder, settings):
    return peft.get_peft_model(tiny.load_stock(folder), peft.LoraConfig(**COMMON, **settings))


@every_case
def test_our_adapter_has_their_targets_and_loads_there(request, tmp_path, base, settings):
    folder = request.getfixturevalue(base)
    ours = nt.get_peft_model(tiny.load(folder), nt.LoraConfig(**COMMON, **settings))
    modules = their_model(folder, settings).get_base_model().named_modules()
    ranks = {name: m.r["default"] for name, m in modules if isinstance(m, LoraLayer)}
    assert {name: len(m.lora_A.weight) for name, m in adapted_layers(ours).items()} == ranks

    ours.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(tiny.load_stock(folder), tmp_path)
    assert tiny.error(tiny.logits(theirs), tiny.logits(ours)) < 1e-5
    assert tiny.error(tiny.logits(tiny.load_stock(folder)), tiny.logits(ours)) > 1e-2


@every_case
def test_their_adapter_loads_here(request, tmp_path, base, settings):
    theirs = their_model(request.getfixturevalue(base), settings).eval()
    theirs.save_pretrained(tmp_path)
    assert tiny.error(tiny.logits(tiny.load(tmp_path)), tiny.logits(theirs)) < 1e-5


def test_stock_tools_open_a_run_as_it_is(run):
    expected = tiny.logits(tiny.load(run, quant="none"))
    for loader in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert tiny.error(tiny.logits(loader.from_pretrained(run)), expected) < 1e-5


def test_a_run_and_its_packed_base_give_the_same_gradients_there(tmp_path):
    packed, run = tmp_path / "packed", tmp_path / "run"
    model = tiny.load(tiny.save_model(tmp_path / "base", **tiny.WHOLE_BLOCKS), quant="nf4")
    model.save_pretrained(packed)
    tiny.adapt(model).save_pretrained(run)
    bases = tiny.load(packed), tiny.load_stock(packed, device_map="cpu")
    gradients = []
    for loader, base in zip((nt.PeftModel, peft.PeftModel), bases, strict=True):
        model = loader.from_pretrained(base, run, is_trainable=True).train()
        model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert tiny.error(*gradients) < 1e-4


def test_default_targets_are_theirs():
    for model_type, targets in DEFAULT_TARGETS.items():
        assert set(targets) == set(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[model_type])


@pytest.mark.parametrize("init", [True, "gaussian"])
def test_initial_factors_have_their_spread(init):
    spreads = []
    for library in (nt, peft):
        model = torch.nn.Sequential(torch.nn.Linear(900, 8))
        config = library.LoraConfig(r=32, target_modules=["0"], init_lora_weights=init)
        down, up = (
            p for p in library.get_peft_model(model, config).parameters() if p.requires_grad
        )
        assert not up.any()
        spreads.append(down.std().item())
    assert spreads[0] == pytest.approx(spreads[1], rel=0.03)
