"""Checkpoints that other quantizers wrote, for scripts/write_foreign_checkpoints.py."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from families import FAMILIES
from safetensors.torch import load_file, save_file

import nibbletune as nt
from nibbletune.quant.model import packed_layers

WRITTEN = Path(__file__).with_name("foreign")
LAYER, TOKENS = "model.layers.0.self_attn.k_proj", torch.arange(12)[None]
TYPES = {"gptq-4-act-order": "int4_g32", "gptq-3": "int4_g32", "gptq-8": "int8_g32"}
TYPES |= {"awq": "int4_g128", "compressed-int4": "int4_g32", "compressed-int8": "int8_g32"}
TYPES |= {"compressed-mxfp4": "mxfp4", "fp8-rows": "fp8_g32", "fp8-tiles": "fp8_g32"}


@pytest.mark.parametrize(("name", "kind"), TYPES.items())
def test_the_weights_are_those_that_their_own_tool_decodes(name, kind):
    model, theirs = tiny.load(WRITTEN / name), load_file(WRITTEN / name / "decoded.safetensors")
    assert [layer.quant_type for layer in packed_layers(model).values()] == [kind] * 7
    layer = model.get_submodule(LAYER)
    assert (layer.columns is not None) == ("act-order" in name)
    assert torch.equal(layer.weight.to(theirs[LAYER].dtype), theirs[LAYER])
    assert tiny.error(model(TOKENS).logits, theirs["logits"]) < 2e-3  # theirs are in float16


@pytest.mark.parametrize("name", ["gptq-4-act-order", "fp8-tiles"])
def test_an_adapter_on_one_has_the_gradients_of_floats_and_loads_and_merges(name, tmp_path):
    models = [tiny.adapt(tiny.load(WRITTEN / name, quant=quant)) for quant in (None, "none")]
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    grads = ([w.grad.flatten() for w in each.parameters() if w.requires_grad] for each in models)
    assert tiny.error(*map(torch.cat, grads)) < 1e-4
    models[0].save_pretrained(tmp_path / "run")
    nt.merge(tmp_path / "run", tmp_path / "merged", dtype="float32")
    for again in (tiny.load(tmp_path / "run"), tiny.load_stock(tmp_path / "merged")):
        assert tiny.error(again(TOKENS).logits, models[0](TOKENS).logits) < 1e-4


def requantized(folder, family, settings, recode):
    tensors = load_file(FAMILIES[family].save(folder) / "model.safetensors")
    changed = {}
    for key, tensor in tensors.items():
        changed |= recode(key, tensor) or {key: tensor}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def mxfp4(key, weight):
    if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        return {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(120, 124, shape).byte()}
    return None


def fp8(key, weight):
    if key.endswith("_proj.weight"):
        scales = torch.rand(len(weight) // 32, weight.shape[1] // 32) / 100 + 0.002
        codes = (weight.float() * 200).to(torch.float8_e4m3fn)
        return {key: codes, f"{key}_scale_inv": scales}
    return None


@pytest.mark.parametrize(
    ("family", "settings", "recode", "theirs"),
    [
        ("gpt-oss", {"quant_method": "mxfp4"}, mxfp4, "Mxfp4Config"),
        (
            "Qwen3 MoE",
            {"quant_method": "fp8", "weight_block_size": [32, 32]},
            fp8,
            "FineGrainedFP8Config",
        ),
    ],
    ids=["mxfp4", "fp8"],
)
def test_experts_are_what_transformers_decodes_and_train_as_stored(
    tmp_path, data, result, family, settings, recode, theirs
):
    folder = requantized(tmp_path / "base", family, settings, recode)
    decoding = getattr(transformers, theirs)(**settings, dequantize=True)
    stock = tiny.load_stock(folder, quantization_config=decoding, attn_implementation="eager")
    model, tokens = tiny.load(folder), tiny.tokens() % 200
    assert model.model.layers[0].mlp.experts.gate_up.quant_type.startswith(settings["quant_method"])
    assert tiny.error(model(tokens).logits, stock.float()(tokens).logits) < 1e-4
    flags = ["--data", data, "--max-steps", 3, "--lr", 0.01, "--samples", 0]
    result("train", "--model", folder, "--out", tmp_path / "run", *flags)
    scores = result("eval", tmp_path / "run", "--data", data)
    assert scores["loss"] < scores["base"]["loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": "gemv"}, "awq in the layout gemv"), ({"quant_method": "aqlm"}, "with aqlm")],
)
def test_another_layout_is_refused_by_name(tmp_path, changes, message):
    folder = shutil.copytree(WRITTEN / "awq", tmp_path / "awq")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | changes)
    with pytest.raises(nt.NibbletuneError, match=message):
        tiny.load(folder)


@pytest.mark.parametrize("part", ["qzeros", "scales", "qweight", "g_idx"])
def test_a_part_of_the_wrong_size_is_refused_with_its_layer(tmp_path, part):
    folder = shutil.copytree(WRITTEN / "gptq-4-act-order", tmp_path / "gptq")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{LAYER}.{part}"] = tensors[f"{LAYER}.{part}"][1:].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(nt.NibbletuneError, match="k_proj"):
        tiny.load(folder)
