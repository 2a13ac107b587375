"""What cannot be done yet is refused, and what trains will load."""

import json

import pytest
import tiny
import torch
import transformers
from families import FAMILIES
from safetensors.torch import load_file, save_file

import nibbletune as nt
from nibbletune.models import provenance

TWO_HALVES = {"vocab_size": tiny.VOCABULARY, "d_model": 32, "pad_token_id": 1, "eos_token_id": 1}
TWO_HALVES |= {"bos_token_id": 0, "decoder_start_token_id": 0}
BART = TWO_HALVES | {"encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


@pytest.mark.parametrize(
    ("architecture", "settings", "kind"),
    [
        ("BartForConditionalGeneration", BART, "an encoder-decoder"),
        ("MarianMTModel", BART, "an encoder-decoder"),
        ("T5ForConditionalGeneration", TWO_HALVES | {"num_layers": 1}, "an encoder-decoder"),
        ("WhisperForConditionalGeneration", BART, "a speech"),
    ],
)
def test_a_model_with_an_encoder_is_not_cut_down_to_its_decoder(
    tmp_path, call, data, architecture, settings, kind
):
    cls, base = getattr(transformers, architecture), tmp_path / "base"
    cls(cls.config_class(**settings)).save_pretrained(base)
    tiny.build_tokenizer().save_pretrained(base)
    tiny.adapt(tiny.load(base)).save_pretrained(tmp_path / "own")  # a loop of one's own still works
    assert isinstance(tiny.load(tmp_path / "own"), cls)
    for model in (base, tmp_path / "own"):
        for command in (
            [
                "train",
                "--model",
                model,
                "--data",
                data,
                "--out",
                tmp_path / "run",
                "--task",
                "causal-lm",
            ],
            ["eval", model, "--data", data, "--task", "causal-lm"],
            *[["generate", model, "--prompt", "a"]] * (kind == "a speech"),
        ):
            status, _, said = call(*command)
            assert status == 1
            assert f"is {kind} model" in said
    assert not (tmp_path / "run").exists()


def recoded(folder, recode):
    tiny.save_model(folder)
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if key.endswith("proj.weight")]:
        weights |= {key + ending: values for ending, values in recode(weights[key]).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def scaled(weight, largest, dtype):
    return (weight * largest / weight.abs().max()).to(dtype)


@pytest.mark.parametrize(
    "recode",
    [
        lambda w: {"": scaled(w, 448, torch.float8_e4m3fn), "_scale": torch.ones(1)},
        lambda w: {"": scaled(w, 448, torch.bfloat16), "_scale_inv": torch.ones(1, 1)},
        lambda w: {"": scaled(w, 448, torch.float8_e4m3fn)},
        lambda w: {"": scaled(w, 127, torch.int8)},
    ],
    ids=["FP8", "widened", "scales in another file", "int8"],
)
@pytest.mark.parametrize("quant", ["nf4", "none"])
def test_weights_whose_scales_are_not_declared_are_refused(tmp_path, recode, quant):
    with pytest.raises(nt.NibbletuneError, match="does not say how to scale them"):
        tiny.load(recoded(tmp_path, recode), quant=quant)


def test_plain_fp8_weights_need_no_scales(tmp_path, llama):
    folder = recoded(tmp_path, lambda weight: {"": weight.to(torch.float8_e4m3fn)})
    found, expected = (tiny.load(f).model.layers[0].mlp.up_proj.weight for f in (folder, llama))
    assert tiny.error(found, expected) < 0.05


def test_quantization_that_only_the_text_part_declares_is_refused(tmp_path):
    config = FAMILIES["Gemma 3"].save(tmp_path) / "config.json"
    text = json.loads(config.read_text())["text_config"]
    tiny.edit_json(config, text_config=text | {"quantization_config": {"quant_method": "hqq"}})
    with pytest.raises(nt.NibbletuneError, match="quantized with hqq"):
        tiny.load(tmp_path)


def test_a_run_that_would_not_load_is_not_started(llama, data, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_changes", lambda *_: {"num_hidden_layers": 1})
    with pytest.raises(nt.NibbletuneError, match=r"could not be loaded again.*Unused"):
        nt.train(nt.TrainConfig(model=llama, data=data, out=tmp_path / "run", device="cpu"))
    assert not (tmp_path / "run").exists()
