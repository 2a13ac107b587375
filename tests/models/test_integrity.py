"""What comes back is what was trained, or a message says that it is not."""

import json
import os
import shlex
import shutil
import stat
import sys
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import nibbletune as nt
from nibbletune.jobs.train import job
from nibbletune.training import commands, resuming

SETTINGS = {"max_steps": 4, "lr": 0.02, "device": "cpu", "dtype": "float32", "samples": 0}
ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def base(tmp_path):
    return tiny.save_model(tmp_path / "base", tie_word_embeddings=False)


@pytest.fixture
def train(base, data, tmp_path):
    def train(**settings):
        settings = {"model": base, "data": data, "out": tmp_path / "run"} | SETTINGS | settings
        nt.train(nt.TrainConfig(**settings))
        return tmp_path / "run"

    return train


def change_weight(file, key):
    weights = load_file(file)
    weights[key][-1] += 0.5  # beyond the first rows, which are all that a fingerprint reads
    save_file(weights, file, {"format": "pt"})


def as_the_first_release_wrote(run):
    record = json.loads((run / "nibbletune.json").read_text())
    base = {key: record["base"][key] for key in record["base"].keys() - {"checksums", "config"}}
    tiny.edit_json(run / "nibbletune.json", base=base, adapter_checksum=None, end_tokens=None)
    save_file(load_file(run / ADAPTER), run / ADAPTER, {"format": "pt"})


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("lm_head.weight", {}),
        ("model.embed_tokens.weight", {"quant": "none"}),
        ("model.layers.1.input_layernorm.weight", {}),
        ("model.layers.1.mlp.up_proj.weight", {"quant": "none"}),
    ],
)
def test_a_changed_float_weight_is_named(base, train, key, settings):
    run = train(**settings)
    change_weight(base / "model.safetensors", key)
    with pytest.raises(nt.NibbletuneError, match=f"other values in {key}|does not hold"):
        tiny.load(run)
    stock = tiny.load(base, quant=settings.get("quant", "nf4"))
    assert nt.PeftModel.from_pretrained(stock, run, allow_different_base=True).active_adapter


def test_so_is_one_in_a_runs_own_base(train):
    run = train(init="loftq")
    change_weight(run / "base" / "model.safetensors", "model.norm.weight")
    with pytest.raises(nt.NibbletuneError, match=r"other values in model\.norm\.weight"):
        tiny.load(run)


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}], ids=str)
def test_a_changed_configuration_is_named(base, train, caplog, change):
    run = train()
    tiny.edit_json(base / "config.json", **change)
    tiny.load(run)
    assert "{} is {}, not".format(*change, *change.values()) in caplog.text


@pytest.mark.parametrize("trained_in", ["float32", "bfloat16", "float16"])
def test_an_unchanged_base_gets_no_note_in_any_dtype(base, train, caplog, trained_in):
    run = train(dtype=trained_in, max_steps=1)
    tiny.load_stock(base).save_pretrained(base, max_shard_size="50KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    for dtype in ("float32", "bfloat16", "float16"):
        tiny.load(run, dtype=dtype)
    assert not [record for record in caplog.records if record.name == "nibbletune"]


def test_an_older_run_opens_and_still_notices_other_files(base, train, caplog):
    run = train()
    expected = tiny.logits(tiny.load(run))
    as_the_first_release_wrote(run)
    model = tiny.load(run)
    assert torch.equal(tiny.logits(model), expected)
    assert model.generation_config.eos_token_id == [1, 3]
    assert not caplog.text
    change_weight(base / "model.safetensors", "model.norm.weight")
    tiny.load(run)
    assert "have changed since" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-5000].ljust(len(whole), b"\0"),
        lambda whole: whole[:-7] + bytes([whole[-7] ^ 1]) + whole[-6:],
    ],
    ids=["zeros", "one bit"],
)
def test_a_damaged_adapter_is_refused_and_resume_mends_it(train, damage):
    run = train(save_every=2)
    whole = (run / ADAPTER).read_bytes()
    (run / ADAPTER).write_bytes(damage(whole))
    with pytest.raises(nt.NibbletuneError, match="is damaged"):
        tiny.load(run)
    assert (train(save_every=2, resume=True) / ADAPTER).read_bytes() == whole


def test_an_older_checkpoint_is_checked_by_its_own_list(tmp_path):
    stored = Path(__file__).parents[1] / "formats" / "format_1"
    checkpoint = shutil.copytree(stored, tmp_path / "old") / "unfinished/checkpoints/step-000002"
    tiny.load(checkpoint)
    whole = (checkpoint / ADAPTER).read_bytes()
    (checkpoint / ADAPTER).write_bytes(whole[:-64] + bytes(64))
    with pytest.raises(nt.NibbletuneError, match="is damaged"):
        tiny.load(checkpoint)


def test_an_adapter_that_was_edited_on_purpose_loads_with_a_note(train, caplog):
    run = train()
    change_weight(run / ADAPTER, next(iter(load_file(run / ADAPTER))))
    tiny.load(run)
    assert "replaced or edited" in caplog.text


@pytest.mark.parametrize(
    ("save_every", "advice"), [(2, "--resume --overwrite"), (None, "--overwrite")]
)
def test_the_advice_for_a_result_beyond_repair_works(train, save_every, advice):
    run = train(save_every=save_every)
    whole = (run / ADAPTER).read_bytes()
    (run / ("nibbletune.json" if save_every else ADAPTER)).write_text("{")
    with pytest.raises(nt.NibbletuneError, match=f"damaged.*{advice}"):
        train(save_every=save_every, resume=True)
    run = train(save_every=save_every, resume="resume" in advice, overwrite=True)
    assert (run / ADAPTER).read_bytes() == whole


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": ["q_proj", "v_proj"], "modules_to_save": ["norm"], "shuffle": False},
        {"targets": [], "target_parameters": ["down_proj"], "double_quant": False},
        {"targets": r".*\.(q|v)_proj", "max_memory": "90MB", "eval_split": 2, "lr": 1e-7},
        {"special_tokens": {"eos_token": "<'a b\">"}, "text_column": "-a 'b'", "alpha": 3},
    ],
    ids=str,
)
def test_the_printed_command_has_the_runs_settings(
    base, data, tmp_path, call, monkeypatch, settings
):
    config, parsed = nt.TrainConfig(model=base, data=data, out=tmp_path, **settings), []
    monkeypatch.setattr(job, "train_since", lambda _, config: parsed.append(config) or sys.exit())
    call(*shlex.split(commands.how_to_continue(config).partition("\n")[2])[1:])
    before, after = (each.model_dump(mode="json", exclude={"resume"}) for each in (config, *parsed))
    assert resuming.settings_that_matter(after) == resuming.settings_that_matter(before)
    assert after["max_memory"] == before["max_memory"]


def test_running_statistics_belong_to_the_adapter(tmp_path):
    shape = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(shape).save_pretrained(tmp_path / "base")

    def base():
        return transformers.ResNetForImageClassification.from_pretrained(tmp_path / "base")

    images, model = (
        torch.randn(4, 3, 32, 32) + 1,
        tiny.adapt(base(), target_modules=["convolution"]),
    )
    model.train()(images)
    trained = model.eval()(images).logits
    model.save_pretrained(tmp_path / "run")
    for loader in (nt.PeftModel, peft.PeftModel):
        found = loader.from_pretrained(base(), tmp_path / "run").eval()(images).logits
        assert tiny.error(found, trained) < 1e-5
    with model.disable_adapter():
        assert torch.equal(model(images).logits, base()(images).logits)
    assert tiny.error(model.merge_and_unload()(images).logits, trained) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"quant": "none"}, {"init": "loftq"}], ids=str)
def test_a_float32_merge_rounds_nothing(data, tmp_path, result, settings):
    base, run = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "run"
    weights, wide = load_file(base / "model.safetensors"), "model.layers.0.input_layernorm.weight"
    weights[wide] = torch.rand(48) + 0.5  # as Qwen3.5 stores its decay rates
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    settings = SETTINGS | settings | {"modules_to_save": "norm,lm_head", "lr": 1e-4}
    nt.train(nt.TrainConfig(model=base, data=data, out=run, **settings))
    result("merge", run, "--out", tmp_path / "merged", "--dtype", "float32")
    merged, trained = load_file(tmp_path / "merged/model.safetensors"), load_file(run / ADAPTER)
    assert torch.equal(merged[wide], weights[wide])
    for key in ("model.norm.weight", "model.embed_tokens.weight"):
        assert torch.equal(merged[key], trained[f"base_model.model.{key}"])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_get_the_users_umask(base, train, tmp_path, result, umask):
    before = os.umask(umask)
    try:
        result("merge", train(init="loftq", save_every=4), "--out", tmp_path / "run" / "merged")
        tiny.load(base, quant="nf4").save_pretrained(tmp_path / "run" / "packed")
    finally:
        os.umask(before)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o666 & ~umask}


@pytest.mark.parametrize(
    "make",
    [
        lambda base: tiny.load(base),
        lambda base: nt.quantize_model(tiny.load_stock(base)),
        lambda base: tiny.adapt(tiny.load_stock(base)).merge_and_unload(),
    ],
    ids=["loaded", "quantized", "merged"],
)
def test_a_plain_save_that_fails_leaves_the_old_model(base, tmp_path, monkeypatch, make):
    model, folder = make(base), tmp_path / "out"
    tiny.build_model(seed=3).save_pretrained(folder, max_shard_size="50KB")
    before = tiny.contents(folder)
    with monkeypatch.context() as patch:
        patch.setattr(transformers.modeling_utils, "safe_save_file", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.save_pretrained(folder)
    assert tiny.contents(folder) == before
    model.save_pretrained(folder)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert tiny.error(tiny.logits(tiny.load(folder)), tiny.logits(model)) < 1e-5
