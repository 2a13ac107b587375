import json
import math
import shutil

import pytest
import tiny
import torch
import transformers

import nibbletune as nt
from nibbletune.quant.model import packed_hash

EXACT = ("--device", "cpu", "--dtype", "float32")


def test_train_shows_progress_and_passes_its_flags_on(call, llama, data, tmp_path):
    status, stdout, stderr = call(
        *("train", "--model", llama, "--data", data, "--out", tmp_path, "--json", "--quant", "FP4"),
        *("--quant-block-size", 32, "--no-double-quant", "--rank", 2, "--batch-size", 5),
        *("--targets", "q_proj, v_proj"),
    )
    assert status == 0
    for part in ("10 examples", "step 2/2", "loss", "tokens/s", "left"):
        assert part in stderr
    figures = json.loads(stdout)
    assert figures.keys() >= {"peak_memory_mb", "train_loss", "backend"}
    assert figures["tokens_per_second"] == figures["tokens"] / figures["seconds"]
    adapter = json.loads((tmp_path / "adapter_config.json").read_text())
    assert [adapter[key] for key in ("r", "lora_alpha")] == [2, 4]
    assert adapter["target_modules"] == ["q_proj", "v_proj"]
    expected = tiny.load(llama, quant=nt.QuantConfig("fp4", 32, double_quant=False))
    assert packed_hash(tiny.load(tmp_path)) == packed_hash(expected)


def test_eval_gives_stock_transformers_loss(result, llama, tmp_path):
    text = "a short text of forty-one characters, yes"
    (tmp_path / "text.txt").write_text(text)
    row = tiny.build_tokenizer()(text, return_tensors="pt").input_ids
    expected = tiny.load_stock(llama)(row, labels=row).loss.item()
    figures = result("eval", llama, "--data", tmp_path / "text.txt", *EXACT)
    assert figures["tokens"] == 40
    assert figures["loss"] == pytest.approx(expected, rel=1e-5)
    assert figures["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


def test_the_taught_answer_survives_the_merge(result, llama, run, data, tmp_path):
    def answer(model):
        return result("generate", model, "--prompt", "qqq?", "--max-new-tokens", 8, *EXACT)["text"]

    assert result("merge", run, "--out", tmp_path)["max_error"] < 1e-5
    assert not answer(llama).startswith("yes")
    assert answer(run).rstrip("!") == "yes"
    assert answer(tmp_path) == answer(run)
    losses = [result("eval", model, "--data", data, *EXACT)["loss"] for model in (run, tmp_path)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    stock = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    (reply,) = stock([{"role": "user", "content": "qqq?"}], do_sample=False, max_new_tokens=8)
    assert reply["generated_text"][-1]["content"] == answer(run)


def test_sampling_follows_the_seed(result, llama):
    options = ("--prompt", "hi", "--temperature", 1.5, "--max-new-tokens", 20, "--seed")
    first, again, other = (result("generate", llama, *options, n)["text"] for n in (1, 1, 2))
    assert first == again != other


def test_merge_onto_the_original_uses_the_float_base(result, run, tmp_path):
    result("merge", run, "--out", tmp_path, "--onto", "original")
    merged = tiny.logits(tiny.load_stock(tmp_path))
    assert tiny.error(merged, tiny.logits(tiny.load(run, quant="none"))) < 1e-5
    assert tiny.error(merged, tiny.logits(tiny.load(run))) > 1e-2


def test_so_it_does_for_a_run_on_a_packed_checkpoint(call, llama, data, tmp_path):
    packed, run, other = (
        tmp_path / "packed",
        tmp_path / "run",
        tiny.save_model(tmp_path / "other", seed=1),
    )
    call("quantize", llama, "--out", packed)
    call("train", "--model", packed, "--data", data, "--out", run)
    merge = ("merge", run, "--out", tmp_path / "merged", "--onto", "original")
    assert "--base" in call(*merge)[2]
    assert "does not hold the weights" in call(*merge, "--base", other)[2]
    assert call(*merge, "--base", llama)[0] == 0
    assert "is an input" in call("merge", run, "--base", llama, "--out", packed, "--overwrite")[2]


@pytest.mark.parametrize(
    ("kind", "dtype"), [("bert", "float32"), ("distilbert", "bf16"), ("llama", "float32")]
)
def test_a_classifier_is_trained_scored_and_merged(result, tmp_path, kind, dtype):
    base, run, merged = (
        tiny.save_backbone(tmp_path / "base", kind),
        tmp_path / "run",
        tmp_path / "merged",
    )
    words = {"cat": "aaa", "Dog": "zz", "emu": "mmmm"}
    rows = [{"Body": word * n, "kind": label} for label, word in words.items() for n in range(1, 5)]
    columns = ("--text-column", "body", "--label-column", "kind")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [*rows, {"body": "zz", "kind": "dog "}])
    options = ("--task", "classify", "--max-steps", 40, "--lr", 0.01, "--dtype", dtype)
    result("train", "--model", base, "--data", data, "--out", run, *columns, *options)
    result("merge", run, "--out", merged)
    stock = transformers.pipeline("text-classification", str(merged), device="cpu")
    assert [stock(word * 2)[0]["label"] for word in words.values()] == list(words)

    # Two cats are called emus, so the F1 scores are 2/3, 1 and 4/5.
    rows[0]["kind"] = rows[1]["kind"] = "emu"
    for model in (run, merged):
        figures = result("eval", model, "--data", tiny.write_jsonl(data, rows), *columns)
        assert figures["accuracy"] == pytest.approx(10 / 12)
        assert figures["macro_f1"] == pytest.approx((2 / 3 + 1 + 4 / 5) / 3)


def test_a_loftq_run_is_merged_only_onto_its_own_base(call, llama, data, tmp_path):
    call("train", "--model", llama, "--data", data, "--out", tmp_path / "run", "--init", "loftq")
    merge = ("merge", tmp_path / "run", "--out", tmp_path / "merged")
    assert "right on no other" in call(*merge, "--onto", "original")[2]
    assert call(*merge)[0] == 0


def test_merge_writes_the_dtype_asked_for_and_reports_its_error(result, run, tmp_path):
    assert 1e-4 < result("merge", run, "--out", tmp_path, "--dtype", "bf16")["max_error"] < 4e-3
    assert tiny.load_stock(tmp_path, dtype="auto").dtype == torch.bfloat16


def test_a_bfloat16_base_merges_exactly_into_float32(result, tmp_path):
    model = tiny.load(tiny.save_model(tmp_path / "base", dtype=torch.bfloat16), quant="nf4")
    tiny.adapt(model, target_modules=["q_proj"]).save_pretrained(tmp_path / "run")
    result("merge", tmp_path / "run", "--out", tmp_path / "merged", "--dtype", "float32")
    merged = tiny.load_stock(tmp_path / "merged", dtype="auto")
    assert tiny.error(tiny.logits(merged), tiny.logits(model)) < 1e-5


def test_another_tools_adapter_is_merged_onto_the_base_that_is_named(call, llama, run, tmp_path):
    foreign = tmp_path / "foreign"
    shutil.copytree(run, foreign, ignore=shutil.ignore_patterns("nibbletune.json"))
    tiny.edit_json(foreign / "adapter_config.json", base_model_name_or_path=None)
    assert "--base" in call("merge", foreign, "--out", tmp_path / "a")[2]
    assert "--base-quant" in call("merge", foreign, "--out", tmp_path / "b", "--base", llama)[2]

    trained_on = tiny.load(llama, quant="int8")
    expected = tiny.logits(nt.PeftModel.from_pretrained(trained_on, foreign))
    call("merge", foreign, "--out", tmp_path / "c", "--base", llama, "--base-quant", "int8")
    assert tiny.error(tiny.logits(tiny.load_stock(tmp_path / "c")), expected) < 1e-5


def test_quantize_and_inspect(result, call, llama, run, tmp_path):
    written = result("quantize", llama, "--out", tmp_path, "--no-double-quant")
    assert written["bits_per_weight"] == 4.5
    plain, packed, trained = (result("inspect", model) for model in (llama, tmp_path, run))
    assert plain["parameters"] == packed["parameters"] == tiny.load_stock(llama).num_parameters()
    assert plain["quantized"] == 0 < packed["quantized"] == trained["quantized"]
    assert plain["bytes"] - packed["bytes"] == packed["quantized"] * (32 - 4.5) / 8
    assert trained["trainable"] == trained["parameters"] - plain["parameters"] > 0
    assert "nf4" in call("inspect", run)[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --model {llama} --data missing.jsonl --out {out}", "no data file at missing.jsonl"),
        ("train --model ./missing --data {data} --out {out}", "neither a folder nor"),
        ("train --model {llama} --data {data} --out {data}", "is a file"),
        ("train --model {llama} --data {data} --out {out} --rank 0", "--rank: "),
        ("train --model {llama} --data {data} --out {out} --lr nan", "--lr: "),
        ("train --model {llama} --data {data} --out {out} --quant nf5", "--quant: "),
        ("train --model {llama} --data {data} --out {out} --targets nope", "q_proj"),
        ("train --model {llama} --data {data} --out {out} --batch-size 2 --batch-tokens 9", "both"),
        ("train --model {llama} --data {data} --out {out} --task classify", "'label' is missing"),
        ("train --model {llama} --data {data} --out {out} --method boft", "BOFT cannot cut"),
        ("train --model {llama} --data {data} --out {out} --rank 100000000000000", "Out of memory"),
        ("train --model {llama} --data {data} --out {out} --patience 2", "need --eval-data"),
        ("train --model {data} --data {data} --out {out}", "is a file, and not a GGUF file"),
        ("eval {llama} --data {data} --device abacus", "Unknown device"),
        ("eval {llama} --data {data} --dtype int3", "Unknown dtype"),
        ("generate {llama} --prompt " + "x" * 300, "the model takes 256"),
        ("merge {llama} --out {out}", "not an adapter"),
        ("merge {run} --out {run}", "is an input"),
        ("quantize {run} --out {out}", "is an adapter"),
        ("quantize {llama} --out {out} --quant-block-size 7", "power of two"),
        ("inspect {data.parent}", "config.json"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(
    call, llama, data, run, tmp_path, command, message
):
    paths = {"llama": llama, "data": data, "run": run, "out": tmp_path / "out"}
    status, stdout, stderr = call(*(word.format(**paths) for word in command.split()))
    assert (status, stdout) == (1, "")
    assert message in stderr.partition("error: ")[2]
    assert not list(tmp_path.iterdir())
