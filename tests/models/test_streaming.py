"""`merge` and `quantize` work from files, and must give what the model in memory gives."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

import nibbletune as nt
from nibbletune.hf import saving
from nibbletune.jobs import quantize as quantizing
from nibbletune.jobs.merge import floats as merge
from nibbletune.quant import storage
from nibbletune.quant.model import packed_hash
from nibbletune.tasks import task


@pytest.fixture
def saved_from_disk(monkeypatch):
    """Small shards. Gives the share of the saved model's bytes that was in files."""
    shares = []

    def save(model, folder):
        disk, weights = storage.current_disk(), list(model.parameters())
        mapped = sum(weight.nbytes for weight in weights if disk.keep(weight) is weight)
        shares.append(mapped / sum(weight.nbytes for weight in weights))
        saving.save_in_shards(model, folder)

    monkeypatch.setattr(saving, "_SMALLEST_SHARD", 20_000)
    monkeypatch.setattr(storage, "_SMALLEST_WINDOW", 5_000)
    for module in (task, quantizing):
        monkeypatch.setattr(module, "save_in_shards", save)
    return shares


def tensors_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def test_a_config_that_names_no_dtype_takes_that_of_the_weights(tmp_path):
    base = tiny.save_model(tmp_path / "base", "gpt2", dtype=torch.bfloat16)
    tiny.edit_json(base / "config.json", dtype=None)
    options = {"device": "cpu", "overwrite": False}
    quantizing.quantize_checkpoint(str(base), tmp_path / "out", nt.QuantConfig(), **options)
    assert tensors_in(tmp_path / "out")["transformer.wte.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("quant", ["nf4", "none"])
@pytest.mark.parametrize(
    "extra", [{}, {"use_dora": True, "bias": "all", "modules_to_save": ["lm_head"]}]
)
def test_a_merge_from_files_equals_one_in_memory(tmp_path, saved_from_disk, kind, quant, extra):
    base = tiny.save_model(tmp_path / "base", kind)
    model = tiny.load(base, quant=quant)
    tiny.perturb(tiny.adapt(model, target_modules=["c_fc", "q_proj"], **extra))
    model.save_pretrained(tmp_path / "run")
    model.merge_and_unload().save_pretrained(tmp_path / "whole")
    options = {"base": None, "base_quant": None, "onto_original": False, "overwrite": False}
    merge.merge_to_floats(str(tmp_path / "run"), tmp_path / "merged", dtype="auto", **options)

    assert saved_from_disk == [1]
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        *(tensors_in(tmp_path / n) for n in ("merged", "whole")), rtol=0, atol=0
    )
    assert torch.equal(tiny.logits(tiny.load_stock(tmp_path / "merged")), tiny.logits(model))


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_so_does_quantizing(llama, tmp_path, saved_from_disk, quant):
    config = nt.QuantConfig(quant)
    quantizing.quantize_checkpoint(str(llama), tmp_path, config, device="cpu", overwrite=False)
    assert saved_from_disk == [1]
    assert (tmp_path / "model.safetensors.index.json").exists()
    found, expected = tiny.load(tmp_path), tiny.load(llama, quant=config)
    assert packed_hash(found) == packed_hash(expected)
    assert torch.equal(tiny.logits(found), tiny.logits(expected))
