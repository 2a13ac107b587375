"""A load from the cache gives the model that packing gives, whatever state the cache is in."""

import errno
import json
import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from families import FAMILIES
from filelock import FileLock
from safetensors.torch import load_file, save_file

import nibbletune as nt
from nibbletune.formats import cache
from nibbletune.hf import packed_cache, quantizer
from nibbletune.models.provenance import base_of
from nibbletune.quant.model import packed_hash, packed_layers

QUICK = ("Qwen3.5", "Mixtral", "gpt-oss", "GPT-2")  # towers, stacked and transposed experts, Conv1D

changes_a_mapped_file = pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids that")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("NIBBLETUNE_CACHE_SIZE")
    monkeypatch.setattr(cache, "_LEFT_FREE", 0)
    monkeypatch.setattr(packed_cache, "_LARGE", 1 << 14)  # so that an embedding is
    return tmp_path / "cache"


@pytest.fixture
def packed(monkeypatch):
    """The names of the layers that were computed, and not taken from the cache."""
    names, original = [], quantizer.quantize_tensor

    def counted(weight, spec, name):
        names.append(name)
        return original(weight, spec, name)

    monkeypatch.setattr(quantizer, "quantize_tensor", counted)
    return names


def aged(model):
    """A file that was written this instant is not cached."""
    for file in model.glob("*.safetensors"):
        os.utime(file, (1e9, 1e9))
    return model


@pytest.fixture
def base(tmp_path, llama):
    return aged(shutil.copytree(llama, tmp_path / "base"))


def entry(folder):
    (path,) = folder.glob("*.packed")
    return path


def store(key, *sizes):
    draft = cache.Draft(key, 0)
    for size in sizes:
        draft.add([bytes(size)])
    draft.finish({})


def described(model):
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    layers = packed_layers(model).values()
    return [
        {
            name: (t.dtype, t.shape, t.requires_grad, t.flatten().view(torch.uint8).tolist())
            for name, t in tensors.items()
            if t.numel()
        },
        [(each.source_dtype, each.matrix_shape, each.block_size) for each in layers],
        [repr(model), model.config.to_dict(), base_of(model)],
    ]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK)) for name in FAMILIES],
)
def test_a_hit_is_the_same_model_and_reads_no_packed_layers_weights(
    name, tmp_path, packed, monkeypatch
):
    base = aged(FAMILIES[name].save(tmp_path / "base"))
    read, original = [], packed_cache.Packing.read

    def counted(*arguments):
        tensor = original(*arguments)
        read.append(0 if tensor.isnan().any() else tensor.numel())
        return tensor

    monkeypatch.setattr(packed_cache.Packing, "read", counted)
    first = tiny.load(base, quant="nf4")
    whole = sum(read)
    assert packed
    packed.clear(), read.clear()
    second = tiny.load(base, quant="nf4")
    assert not packed
    assert sum(read) == whole - nt.count_parameters(first).quantized
    assert described(second) == described(first)
    first.save_pretrained(tmp_path / "first")
    second.save_pretrained(tmp_path / "second")
    assert tiny.contents(tmp_path / "second") == tiny.contents(tmp_path / "first")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "Llama 3")) for name in FAMILIES],
)
def test_a_hit_trains_the_same_run_which_loads_from_the_same_entry(
    name, tmp_path, data, folder, packed
):
    base, made = aged(FAMILIES[name].save(tmp_path / "base")), []
    for out in (tmp_path / "miss", tmp_path / "hit"):
        packed.clear()
        settings = {"rank": 2, "max_steps": 2, "samples": 0, "device": "cpu", "dtype": "float32"}
        nt.train(nt.TrainConfig(model=base, data=data, out=out, **settings))
        tiny.load(out)
        assert bool(packed) == (out.name == "miss")
        nt.merge(out, out / "merged")
        record = json.loads((out / "nibbletune.json").read_text())
        del record["progress"]["seconds"]
        adapter = (out / "adapter_model.safetensors").read_bytes()
        made.append([record, adapter, tiny.contents(out / "merged")])
    assert made[0] == made[1]
    assert entry(folder)


def test_each_setting_has_its_own_entry_and_the_compute_dtype_shares_one(base, packed, monkeypatch):
    settings = [
        nt.QuantConfig(),
        nt.QuantConfig("fp4"),
        nt.QuantConfig("int8"),
        nt.QuantConfig("nf3"),
        nt.QuantConfig(block_size=32),
        nt.QuantConfig(double_quant=False),
        nt.QuantConfig(skip_modules=["q_proj", "lm_head"]),
    ]
    for quant in settings:
        tiny.load(base, quant=quant)
    assert len(nt.cache().models) == len(settings)
    packed.clear()
    hits = [described(tiny.load(base, quant=quant, dtype="bfloat16")) for quant in settings]
    assert not packed
    monkeypatch.setenv("NIBBLETUNE_CACHE_SIZE", "0")
    assert hits == [described(tiny.load(base, quant=quant, dtype="bfloat16")) for quant in settings]
    assert packed


@pytest.mark.skipif(sys.platform == "win32", reason="its ctime is when a file was made")
def test_an_edit_that_keeps_the_fingerprint_the_size_and_the_date_is_seen(tmp_path):
    base = aged(tiny.save_model(tmp_path / "base", intermediate_size=256))
    before, file = tiny.load(base, quant="nf4"), base / "model.safetensors"
    last_row = tiny.load(base).model.layers[1].mlp.up_proj.weight[-1].detach().numpy()
    file.write_bytes(file.read_bytes().replace(last_row.tobytes(), (-last_row).tobytes()))
    after = tiny.load(aged(base), quant="nf4")
    assert base_of(after).fingerprint == base_of(before).fingerprint
    assert packed_hash(after) != packed_hash(before)


def test_a_file_that_may_still_be_changing_is_not_cached(base, monkeypatch):
    with monkeypatch.context() as clock:
        clock.setattr(packed_cache, "time", SimpleNamespace(time=lambda: 1e9 + 1))
        tiny.load(base, quant="nf4")
    original = quantizer.quantize_tensor

    def while_edited(*arguments):
        os.utime(base / "model.safetensors", (2e8, 2e8))
        return original(*arguments)

    monkeypatch.setattr(quantizer, "quantize_tensor", while_edited)
    tiny.load(base, quant="nf4")
    assert not nt.cache().models


@pytest.mark.parametrize("name", ["layers.1.mlp.up_proj", "embed_tokens"])
def test_a_model_that_is_refused_is_not_kept(name, base, folder):
    weights = load_file(base / "model.safetensors", backend="pread")
    weights[f"model.{name}.weight"][-1, -1] = torch.nan
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(nt.NibbletuneError, match="NaN"):
        tiny.load(aged(base), quant="nf4")
    assert [path.name for path in folder.iterdir() if "lock" not in path.name] == []
    FileLock(folder / ".nibbletune-lock").acquire(timeout=0)


@changes_a_mapped_file
def test_a_model_in_memory_outlives_its_files(tmp_path):
    base = aged(tiny.save_model(tmp_path / "base", vocab_size=6001))  # more than one piece
    miss, hit = (tiny.load(base, quant="nf4") for _ in range(2))
    (base / "model.safetensors").write_bytes(b"")
    assert nt.cache(clear=True).models[0].bytes > hit.get_input_embeddings().weight.nbytes
    assert torch.equal(tiny.logits(hit), tiny.logits(miss))


def test_a_damaged_entry_is_packed_again(base, folder, caplog):
    expected, whole = packed_hash(tiny.load(base, quant="nf4")), entry(folder).read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    for damaged in (b"", whole[:5], whole[: len(whole) // 2], flipped):
        caplog.clear()
        entry(folder).write_bytes(damaged)
        assert nt.cache().models[0].bytes == len(damaged)
        assert packed_hash(tiny.load(base, quant="nf4")) == expected
        assert "is damaged" in caplog.text
        assert entry(folder).read_bytes() == whole


@changes_a_mapped_file
def test_a_change_in_memory_reaches_neither_the_file_nor_another_model(base, folder):
    expected, whole = packed_hash(tiny.load(base, quant="nf4")), entry(folder).read_bytes()
    changed, other = (tiny.load(base, quant="nf4") for _ in range(2))
    for weight in changed.parameters():
        weight.detach().zero_()
    assert entry(folder).read_bytes() == whole
    nt.cache(clear=True)
    assert packed_hash(other) == expected != packed_hash(changed)


@pytest.mark.parametrize("fault", ["no folder", "fills up", "nearly full", "too large", "busy"])
def test_a_cache_that_cannot_be_written_does_no_harm(fault, base, folder, monkeypatch, caplog):
    def fill_up(_, file, data):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    other = FileLock(folder / ".nibbletune-lock")
    {
        "no folder": folder.touch,
        "fills up": lambda: monkeypatch.setattr(cache.Draft, "_write", fill_up),
        "nearly full": lambda: monkeypatch.setattr(cache, "_LEFT_FREE", 10**18),
        "too large": lambda: monkeypatch.setenv("NIBBLETUNE_CACHE_SIZE", "1KB"),
        "busy": other.acquire,
    }[fault]()
    assert tiny.logits(tiny.load(base, quant="nf4")).isfinite().all()
    other.release()
    assert ("is not kept" in caplog.text) == (fault != "busy")
    assert {path.name for path in folder.glob("*")} <= {".nibbletune-lock"}


def test_the_least_recently_used_goes(folder, monkeypatch):
    monkeypatch.setenv("NIBBLETUNE_CACHE_SIZE", "35KB")
    keys = [cache.key_for(number) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        store(key, 10_000)
        os.utime(folder / f"{key}.packed", (time.time() - 100 + age,) * 2)
    cache.fetch(keys[0])
    (folder / ".nibbletune-partial").write_text("of a process that was killed")
    store(keys[3], 10_000)
    assert [bool(cache.fetch(key)) for key in keys] == [True, False, True, True]
    assert not (folder / ".nibbletune-partial").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the memory of one mapping")
def test_a_part_that_is_dropped_leaves_memory(folder):
    def resident():
        mappings = psutil.Process().memory_maps()
        return sum(each.rss for each in mappings if each.path.startswith(str(folder))) >> 20

    store(key := cache.key_for(0), 8 << 20, 8 << 20)
    tensors = [torch.frombuffer(part, dtype=torch.uint8) for part in cache.fetch(key)[1]]
    assert resident() == 0 and not any(tensor.any() for tensor in tensors) and resident() == 16
    del tensors[0]
    assert resident() <= 8 and not tensors[0].any()


def test_the_command_lists_and_clears_only_its_own_files(base, folder, call, result, monkeypatch):
    assert result("cache")["models"] == []
    tiny.load(base, quant="fp4")
    (mine := folder / "notes.packed").write_text("mine")
    (listed,) = result("cache")["models"]
    assert (listed["model"], listed["quant"]) == (str(base), "fp4")
    assert listed["bytes"] == Path(listed["file"]).stat().st_size
    assert str(base) in call("cache")[1]
    assert "Removed" in call("cache", "--clear")[1]
    assert entry(folder) == mine
    monkeypatch.setenv("NIBBLETUNE_CACHE_SIZE", "lots")
    assert "NIBBLETUNE_CACHE_SIZE is 'lots'" in call("cache")[2]
