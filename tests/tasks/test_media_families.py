"""Each family of models for images and sound, quantized, against stock transformers and peft."""

from functools import partial

import media_files
import media_models
import peft
import pytest
import tiny
import torch
import transformers
import vision_models
from task_cases import CASES, Case, assert_stock_gradients, our_loss

import nibbletune as nt
from nibbletune import devices
from nibbletune.quant.model import packed_layers

FAMILIES = {
    name: Case(
        "causal-lm", each.save, vision_models.ROWS, each.architecture, each.loss, each.answers, ""
    )
    for name, each in vision_models.VISIONS.items()
}
FAMILIES |= {
    name: Case(
        "classify",
        partial(media_models.save_classifier, name),
        media_files.SOUNDS if name == "wav2vec2" else media_files.PICTURES,
        f"AutoModelFor{'Audio' if name == 'wav2vec2' else 'Image'}Classification",
        media_models.class_loss,
        media_models.best_label,
        "",
    )
    for name in media_models.CLASSIFIERS
}
FAMILIES["Whisper"] = CASES["transcribe"]
_QUICK = ("SmolVLM", "Qwen3-VL", "Gemma 3", "ResNet", "wav2vec2", "Whisper")


def compare_with_stock(case, base, run, data, tmp_path):
    loss, model, tokenizer = our_loss(run, data)
    assert packed_layers(model)
    floats = nt.dequantize_model(tiny.load(run).unload())
    stock = getattr(transformers, case.stock_class).from_pretrained(
        base, config=floats.config, dtype=torch.float32, ignore_mismatched_sizes=True
    )
    stock.load_state_dict(floats.state_dict())
    stock.name_or_path = str(base)
    stock = peft.PeftModel.from_pretrained(stock, run, is_trainable=True).eval()
    expected = case.stock_loss(stock, tokenizer, case.rows)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_stock_gradients(model, stock)

    nt.merge(run, merged := tmp_path / "merged", dtype="float32")
    stock = getattr(transformers, case.stock_class).from_pretrained(merged)
    assert case.stock_loss(stock, tokenizer, case.rows).item() == pytest.approx(loss, rel=1e-4)
    return model, merged


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in _QUICK)) for n in FAMILIES]
)
def test_the_loss_the_gradients_and_the_merge_are_the_stock_ones(
    name, trained, predicted, rows_file, tmp_path, caplog
):
    case = FAMILIES[name]
    base, data = case.save(tmp_path / "base"), rows_file(case.rows)
    run = trained(base, data, lr=0.005, language="French" if name == "Whisper" else None)
    assert "one example at a time" not in caplog.text and "no memory plan" not in caplog.text
    model, merged = compare_with_stock(case, base, run, data, tmp_path)
    kinds = {layer.quant_type for layer in packed_layers(model).values()}
    assert kinds == {"int8" if name == "ResNet" else "nf4"}
    asked = rows_file(case.questions, "asked.jsonl")
    assert predicted(run, asked, max_new_tokens=6) == case.stock_predictions(merged, case.questions)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_small_passes_that_run_again_change_nothing(
    name, trained, rows_file, tmp_path, monkeypatch
):
    case = FAMILIES[name]
    base, data = case.save(tmp_path / "base"), rows_file(case.rows)
    run = trained(base, data, lr=0.005, language="fr" if name == "Whisper" else None)
    monkeypatch.setattr(devices, "tokens_per_pass", lambda *_: 40)
    results = [our_loss(run, data, recomputed=count) for count in (0, 99)]
    assert results[0][0] == results[1][0]
    for first, second in zip(*(model.parameters() for _, model, _ in results), strict=True):
        assert first.grad is None or tiny.error(second.grad, first.grad) < 1e-6


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("SmolVLM", "q_proj,fc1,modality_projection.proj"),
        pytest.param("Qwen3-VL", r".*\.(qkv|q_proj|linear_fc2)", marks=pytest.mark.exhaustive),
        pytest.param("Gemma 3", r".*\.q_proj", marks=pytest.mark.exhaustive),
    ],
)
def test_a_tower_that_is_targeted_is_trained(name, targets, trained, rows_file, tmp_path):
    case = FAMILIES[name]
    base, data = case.save(tmp_path / "base"), rows_file(case.rows)
    model, _ = compare_with_stock(case, base, trained(base, data, targets=targets), data, tmp_path)
    in_tower = [layer for layer in model._active.methods if "vis" in layer]
    assert in_tower and all(model._active.methods[n].lora_B.weight.any() for n in in_tower)
    assert name != "SmolVLM" or not any(layer.endswith("q_proj") for layer in in_tower)
