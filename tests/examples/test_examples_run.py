"""Each script in examples/, in a process that can import neither peft nor bitsandbytes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import load_model

import nibbletune as nt
from nibbletune.kernels import dispatch

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_PEERS = (
    "import runpy, sys; sys.modules.update(peft=None, bitsandbytes=None); "
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def run_example(name, *arguments):
    command = [sys.executable, "-c", WITHOUT_PEERS, EXAMPLES / f"{name}.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.exhaustive
def test_a_loftq_unet_loads_in_stock_diffusers(tmp_path):
    original = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
    )
    original.save_pretrained(tmp_path / "original")
    printed = run_example("loftq_unet", tmp_path / "original", tmp_path, "--steps", 8)
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert losses[-1] < 0.9 * losses[0]

    inputs = (torch.randn(1, 4, 8, 8), 300, torch.randn(1, 5, 16))
    trained = nt.PeftModel.from_pretrained(original, tmp_path / "lora")(*inputs).sample
    stock = UNet2DConditionModel.from_pretrained(tmp_path / "unet")
    assert tiny.error(stock(*inputs).sample, trained) > 0.05
    absent = (
        "vae",
        "text_encoder",
        "tokenizer",
        "scheduler",
        "safety_checker",
        "feature_extractor",
    )
    pipeline = StableDiffusionPipeline(
        unet=stock, requires_safety_checker=False, **dict.fromkeys(absent)
    )
    pipeline.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert tiny.error(pipeline.unet(*inputs).sample, trained) < 1e-5


@pytest.mark.exhaustive
def test_a_cast_model_merges_up_to_rounding(tmp_path):
    printed = run_example("merge_in_any_dtype", tiny.save_model(tmp_path, "opt"))
    errors = list(map(float, re.findall(r"within (\S+)", printed)))
    for error, limit in zip(errors, (1e-5, 4e-3, 3e-2), strict=True):
        assert 0 < error < limit


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_classifier_has_equal_logits_in_a_new_process(tmp_path, kind):
    base, tokenizer = tiny.save_backbone(tmp_path / "base", kind), tiny.build_tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(base)
    trained, reloaded = (
        json.loads(run_example("classifier", action, base, tmp_path / "run", "--steps", 60))
        for action in ("train", "predict")
    )
    assert trained == reloaded
    assert trained["labels"][::2] == ["complaint", "praise", "question"]


@pytest.mark.exhaustive
def test_counts_do_not_depend_on_storage(llama):
    counts = re.findall(r" (\d+)", run_example("count_parameters", llama))
    assert counts == [str(tiny.load_stock(llama).num_parameters())] * 13


@pytest.mark.parametrize(
    ("method", "factor"),
    [("oft", 1), *(pytest.param("boft", n, marks=pytest.mark.exhaustive) for n in (1, 2))],
)
def test_rotations_train_in_trl_and_merge(data, tmp_path, method, factor):
    base = tiny.save_model(tmp_path / "base", **tiny.WHOLE_BLOCKS)
    options = ("--method", method, "--butterfly-factor", factor, "--steps", 5)
    run_example("orthogonal_with_trl", base, data, tmp_path, *options)

    trained = tiny.logits(tiny.load(tmp_path / "adapter"))
    assert tiny.error(tiny.logits(tiny.load(base, quant="nf4")), trained) > 0.1
    merged = [tiny.load_stock(folder) for folder in (tmp_path / "merged", base, base)]
    load_model(merged[1], tmp_path / "merged.safetensors")
    merged[2].load_state_dict(torch.load(tmp_path / "merged.pt", weights_only=True))
    tolerance = 5e-2 if dispatch.cpu_multiplies_bfloat16() else 1e-5
    assert all(tiny.error(tiny.logits(model), trained) < tolerance for model in merged)


@pytest.mark.exhaustive
def test_the_grpo_task_has_right_answers_and_holds_its_test_out(llama, tmp_path):
    printed = run_example("grpo_largest", tmp_path, "--model", llama, "--steps", 1, "--held-out", 4)
    train, test = ((tmp_path / f"{n}.jsonl").read_text().splitlines() for n in ("train", "test"))
    assert (len(train), len(test), len({*train, *test})) == (8, 4, 12)
    for row in map(json.loads, train + test):
        assert row["answer"] == max(map(int, re.findall(r"\d+", row["question"])))
    assert re.search(r"Held-out reward: \d\.\d\d before, and \d\.\d\d after", printed)
