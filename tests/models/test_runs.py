"""Saving an adapter, and getting it back on the right base only."""

import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import nibbletune as nt
from nibbletune.adapters.layer import adapted_layers


@pytest.mark.parametrize(
    "quant",
    [None, "int8", nt.QuantConfig("fp4", 32, False, skip_modules=["lm_head", "model.layers.0"])],
)
def test_a_saved_adapter_comes_back_on_the_same_packed_base(llama, tmp_path, quant):
    model = tiny.adapt(tiny.load(llama, quant=quant), rank_pattern={"v_proj": 2}, use_rslora=True)
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(tiny.load(tmp_path)), tiny.logits(model))
    attached = nt.PeftModel.from_pretrained(tiny.load(llama, quant=quant), tmp_path)
    assert torch.equal(tiny.logits(attached), tiny.logits(model))
    assert isinstance(attached, nt.PeftModel)
    assert attached.get_nb_trainable_parameters()[0] == 0


@pytest.mark.parametrize("load", [tiny.load, tiny.load_stock])
def test_changes_to_the_bases_config_come_back(llama, tmp_path, load):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    model = tiny.adapt(load(llama, rope_parameters=rope, rms_norm_eps=0.1))
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(tiny.load(tmp_path)), tiny.logits(model))


def test_a_run_finds_its_base_after_both_have_moved(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "old/base")
    model = tiny.adapt(tiny.load(tmp_path / "old/base", quant="nf4"))
    model.save_pretrained(tmp_path / "old/run")
    (tmp_path / "old").rename(tmp_path / "new")
    assert torch.equal(tiny.logits(tiny.load(tmp_path / "new/run")), tiny.logits(model))
    shutil.rmtree(tmp_path / "new/base")
    with pytest.raises(nt.NibbletuneError, match="Cannot find the base model"):
        tiny.load(tmp_path / "new/run")


@pytest.mark.parametrize("quant", [None, "nf4"])
def test_a_base_whose_weights_have_changed_is_refused(tmp_path, quant):
    base = tiny.save_model(tmp_path / "base")
    tiny.adapt(tiny.load(base, quant=quant)).save_pretrained(tmp_path / "run")
    tiny.save_model(base, seed=1)
    with pytest.raises(nt.NibbletuneError, match="does not hold the weights"):
        tiny.load(tmp_path / "run")
    forced = nt.PeftModel.from_pretrained(
        tiny.load(base), tmp_path / "run", allow_different_base=True
    )
    assert adapted_layers(forced)


def test_so_is_another_base_that_we_did_not_load(llama, tmp_path):
    twin = tiny.load_stock(llama)
    twin.model.norm.weight.data += 0.01  # as near as a fine-tune is
    twin.save_pretrained(tmp_path / "twin")
    tiny.adapt(tiny.load_stock(llama)).save_pretrained(tmp_path / "run")
    for other in (tiny.load_stock(tmp_path / "twin"), tiny.build_model(seed=1)):
        with pytest.raises(nt.NibbletuneError, match="does not hold the weights"):
            nt.PeftModel.from_pretrained(other, tmp_path / "run")
    same = nt.quantize_model(tiny.build_model(), "nf2")
    assert adapted_layers(nt.PeftModel.from_pretrained(same, tmp_path / "run"))


def test_a_base_that_packs_to_other_bytes_is_refused(llama, tmp_path):
    model = nt.quantize_model(tiny.load(llama, dtype="bfloat16"))
    tiny.adapt(model).save_pretrained(tmp_path)
    with pytest.raises(nt.NibbletuneError, match="does not give the weights"):
        tiny.load(tmp_path)


def test_another_quantization_is_allowed_and_reported(run, caplog):
    tiny.load(run, quant="none")
    assert "was trained on nf4" in caplog.text


def test_keys_that_do_not_fit_are_listed_and_the_model_is_left_alone(llama, run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    tensors = load_file(run / "adapter_model.safetensors")
    first, second = sorted(tensors)[:2]
    tensors["stray"], tensors[second] = tensors.pop(first), tensors[second][1:].clone()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = tiny.load(llama, quant="nf4")
    with pytest.raises(nt.NibbletuneError, match=r"Missing: .*Unused: stray.*Misshapen"):
        nt.PeftModel.from_pretrained(model, tmp_path)
    assert not adapted_layers(model)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("nibbletune.json", {"format_version": 99}, "Upgrade nibbletune"),
        ("nibbletune.json", {"base": 3}, "damaged"),
        ("adapter_config.json", {"peft_type": "IA3"}, "IA3 adapter"),
        ("adapter_config.json", {"layer_replication": [[0, 1]]}, "not implement layer_replication"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(run, tmp_path, file, changes, message):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / file, **changes)
    with pytest.raises(nt.NibbletuneError, match=message):
        tiny.load(tmp_path)
