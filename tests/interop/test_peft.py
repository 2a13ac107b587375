import peft
import pytest
import tiny
import torch
import transformers
from peft.tuners.lora import LoraLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

import nibbletune as nt
from nibbletune.adapters.layer import adapted_layers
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
    assert {name: len(m.method.lora_A.weight) for name, m in adapted_layers(ours).items()} == ranks

    ours.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(tiny.load_stock(folder), tmp_path)
    assert tiny.error(tiny.logits(theirs), tiny.logits(ours)) < 1e-5
    assert tiny.error(tiny.logits(tiny.load_stock(folder)), tiny.logits(ours)) > 1e-2


@every_case
def test_their_adapter_loads_here(request, tmp_path, base, settings):
    theirs = their_model(request.getfixturevalue(base), settings).eval()
    theirs.save_pretrained(tmp_path)
    assert tiny.error(tiny.logits(tiny.load(tmp_path)), tiny.logits(theirs)) < 1e-5


METHODS = {
    "lora": ("LoraConfig", {"r": 3, "lora_alpha": 5}),
    "dora": ("LoraConfig", {"r": 3, "lora_alpha": 5, "use_dora": True}),
    "oft": ("OFTConfig", {"oft_block_size": 8}),
    "oft-exact": ("OFTConfig", {"oft_block_size": 8, "use_cayley_neumann": False}),
    "oft-counted": ("OFTConfig", {"r": 5, "oft_block_size": 0, "num_cayley_neumann_terms": 3}),
    "oft-shared": (
        "OFTConfig",
        {"oft_block_size": 7, "block_share": True, "num_cayley_neumann_terms": 2},
    ),
    "coft": ("OFTConfig", {"oft_block_size": 8, "coft": True, "eps": 0.5}),
    "boft": ("BOFTConfig", {"boft_block_size": 4, "bias": "boft_only"}),
}
NOT_IN_PEFT = {("boft", "embedding"), ("boft", "conv1d")} | {
    (m, "conv1d") for m in METHODS if "oft" in m
}


@pytest.fixture(autouse=True)
def _no_cuda_build(monkeypatch):
    monkeypatch.setattr(peft.tuners.boft.layer, "get_fbd_cuda", lambda: None)


def check_both_ways(build, config_class, settings, folder):
    for writer, reader in ((nt, peft), (peft, nt)):
        config = getattr(writer, config_class)(**settings)
        written = tiny.perturb(writer.get_peft_model(build(), config)).eval()
        written.save_pretrained(folder / writer.__name__)
        read = reader.PeftModel.from_pretrained(build(), folder / writer.__name__)
        assert tiny.error(tiny.logits(build()), tiny.logits(written)) > 1e-3
        assert tiny.error(tiny.logits(read), tiny.logits(written)) < 1e-5, f"from {writer.__name__}"
    return read, written


@pytest.mark.parametrize(
    ("method", "layer"),
    [
        (m, layer)
        for m in METHODS
        for layer in ("linear", "conv1d", "conv2d", "embedding")
        if (m, layer) not in NOT_IN_PEFT
    ],
)
def test_every_method_crosses_both_ways_with_equal_gradients(tmp_path, method, layer):
    config_class, settings = METHODS[method]
    settings = settings | {"target_modules": [layer]}
    ours, theirs = check_both_ways(tiny.EveryLayer, config_class, settings, tmp_path)
    ours.set_adapter("default")
    norms = []
    for model in (ours, theirs):
        model(tiny.tokens()).square().sum().backward()
        norms.append(sorted(p.grad.norm().item() for p in model.parameters() if p.requires_grad))
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"bias": "all"}),
        ("qwen2", {"bias": "lora_only", "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"trainable_token_indices": list(range(4, 200, 2))}),
        (
            "qwen2",
            {"trainable_token_indices": {"embed_tokens": list(range(99)), "lm_head": [7, 3]}},
        ),
        ("gemma2", {"trainable_token_indices": list(range(4, 200, 2))}),
        ("gemma2", {"target_modules": ["embed_tokens"], "use_dora": True}),
    ],
)
def test_weights_beside_the_adapter_cross_both_ways(tmp_path, kind, settings):
    base = tiny.save_model(tmp_path / "base", kind)
    ours, theirs = check_both_ways(lambda: tiny.load_stock(base), "LoraConfig", settings, tmp_path)
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert tiny.error(tiny.logits(tiny.load_stock(tmp_path / "merged")), tiny.logits(theirs)) < 1e-5


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_classifier_crosses_both_ways(tmp_path, kind):
    base = tiny.save_backbone(tmp_path / "base", kind)

    def build():
        return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)

    _, theirs = check_both_ways(build, "LoraConfig", ALL | {"task_type": "SEQ_CLS"}, tmp_path)
    assert tiny.error(tiny.logits(tiny.load(tmp_path / "peft")), tiny.logits(theirs)) < 1e-5


def test_their_boft_has_one_factor_on_a_cpu_whatever_its_config_says(tmp_path):
    config = peft.BOFTConfig(target_modules=["linear"], boft_n_butterfly_factor=2)
    theirs = tiny.perturb(peft.get_peft_model(tiny.EveryLayer(), config))
    theirs.save_pretrained(tmp_path)
    ours = nt.PeftModel.from_pretrained(tiny.EveryLayer(), tmp_path)
    assert tiny.error(tiny.logits(ours), tiny.logits(theirs)) < 1e-5


@pytest.mark.parametrize("iterations", [1, 4])
def test_loftq_starts_as_close_as_theirs(iterations):
    weight, errors = torch.randn(192, 256) * torch.rand(192, 1), []
    for library in (nt, peft):
        model = torch.nn.Sequential(torch.nn.Linear(256, 192, bias=False))
        model[0].weight.data.copy_(weight)
        loftq = {"init_lora_weights": "loftq", "loftq_config": library.LoftQConfig(4, iterations)}
        config = library.LoraConfig(r=16, lora_alpha=16, target_modules=["0"], **loftq)
        errors.append(tiny.error(library.get_peft_model(model, config)(torch.eye(256)), weight.T))
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


def test_a_loftq_run_opens_there_on_its_own_base(tmp_path):
    model = tiny.load(tiny.save_model(tmp_path / "base", **tiny.WHOLE_BLOCKS))
    config = nt.LoraConfig(
        **ALL, init_lora_weights="loftq", loftq_config=nt.LoftQConfig(4, 3), task_type="CAUSAL_LM"
    )
    tiny.perturb(nt.get_peft_model(model, config)).save_pretrained(tmp_path / "run")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run", device_map="cpu")
    assert tiny.error(tiny.logits(theirs.train()), tiny.logits(model)) < 1e-5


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
    theirs = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    assert {kind: set(targets) for kind, targets in DEFAULT_TARGETS.items()} == {
        kind: set(targets) for kind, targets in theirs.items()
    }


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
