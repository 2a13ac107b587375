"""Each task, against the stock tools and through a user's whole job."""

import peft
import processes
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from task_cases import CASES, assert_stock_gradients, open_sentence_model, our_loss, read_jsonl

from nibbletune import devices
from nibbletune.models.sources import resolve
from nibbletune.settings import TASKS

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


@pytest.fixture
def train(case, tmp_path, device):
    """The command, without its --out."""
    base, data = case.save(tmp_path / "base"), tiny.write_jsonl(tmp_path / "rows.jsonl", case.rows)
    steps = ["--lr", 0.01, "--batch-size", 5, "--max-steps", 6, "--dtype", "float32"]
    return ["train", "--model", base, "--data", data, *case.flags, *steps, "--device", device]


def test_every_task_has_a_case():
    drawing = "text-to-image"  # its results are no rows, so it has a file of its own
    assert {drawing, *(case.task for case in CASES.values())} == set(TASKS)


def stock_model(case, base, run):
    """With peft's own layers. Returns what the loss takes, and what has the adapter."""
    if not case.stock_class:
        model = open_sentence_model(base)
        return model, peft.PeftModel.from_pretrained(model[0].auto_model, run, is_trainable=True)
    changes = resolve(run).config_changes
    model = getattr(transformers, case.stock_class).from_pretrained(
        base, dtype=torch.float32, ignore_mismatched_sizes=True, **changes
    )
    adapted = peft.PeftModel.from_pretrained(model, run, is_trainable=True)
    return adapted, adapted


@pytest.mark.parametrize("tokens_per_pass", [40, 4096])
def test_the_loss_and_the_gradients_are_the_stock_ones(
    case, train, result, tmp_path, monkeypatch, device, tokens_per_pass
):
    run = tmp_path / "run"
    result(*train, "--out", run, "--quant", "none", "--samples", 0)
    monkeypatch.setattr(devices, "tokens_per_pass", lambda *_: tokens_per_pass)
    loss, model, tokenizer = our_loss(run, tmp_path / "rows.jsonl", device)

    stock, adapted = stock_model(case, tmp_path / "base", run)
    expected = case.stock_loss(stock.eval(), tokenizer, case.rows)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_stock_gradients(model, adapted)


def assert_same(found, expected):
    if isinstance(expected[0], float) or (expected[0] and isinstance(expected[0][0], float)):
        assert tiny.error(torch.tensor(found), torch.tensor(expected)) < 1e-4
    else:
        assert found == expected


def test_the_whole_job(case, train, result, tmp_path, device):
    whole, killed, shared, data = (
        tmp_path / n for n in ("whole", "killed", "shared", "rows.jsonl")
    )
    train += ["--eval-data", data, "--save-every", 2]
    log, place = tmp_path / "log", ["--dtype", "float32", "--device", device]
    assert processes.run([*train, "--out", whole], log) == 0, log.read_text()
    assert "--task" in case.flags or f"The task is {case.task}" in log.read_text()
    assert "no sample answers" not in log.read_text()

    trouble = {"events": ("os.mkdir",), "name": "checkpoints/", "at": 6}
    assert processes.run([*train, "--out", killed], log, **trouble) == -9
    assert processes.run([*train, "--out", killed, "--resume"], log) == 0, log.read_text()
    assert "Resuming from" in log.read_text()
    assert (killed / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()

    logged = read_jsonl(whole / "metrics.jsonl")[-1]
    scored = result("eval", whole, "--data", data, *place)
    assert scored["task"] == case.task
    for name in ("loss", case.metric):
        assert scored[name] == pytest.approx(logged[f"eval_{name}"], rel=1e-4)
    assert scored["loss"] < scored["base"]["loss"]
    assert case.metric in scored["base"]

    asked = tiny.write_jsonl(tmp_path / "asked.jsonl", case.questions)
    result("merge", whole, "--out", tmp_path / "merged", *["--dtype", "float32"] * case.has_media)
    expected = case.stock_predictions(tmp_path / "merged", case.questions)
    for model in (whole, tmp_path / "merged"):
        out = tmp_path / f"{model.name}.jsonl"
        summary = result(
            "predict", model, "--data", asked, "--out", out, "--max-new-tokens", 6, *place
        )
        assert summary["rows"] == len(case.rows) and summary["tokens_per_second"] > 0
        rows = read_jsonl(out)
        assert_same([row.pop("prediction") for row in rows], expected)
        assert [{k: row[k] for k in row if k != "probability"} for row in rows] == case.questions

    if device == "cpu":
        assert processes.run_team([*map(str, train), "--out", str(shared)], log) == [0, 0]
        in_two = read_jsonl(shared / "metrics.jsonl")[-1]
        assert in_two["eval_loss"] == pytest.approx(logged["eval_loss"], rel=1e-2)
        found, wanted = (
            torch.cat([t.flatten() for k, t in load_file(run / WEIGHTS).items() if "lora_B" in k])
            for run in (shared, whole)
        )
        assert tiny.error(found, wanted) < 0.02


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        "--method dora",
        "--method oft --oft-block-size 8",
        "--method boft --oft-block-size 8",
        "--init loftq --rank 4",
        "--quant int8",
        "--dtype bfloat16",
        "--dtype float16",
        "--eval-split 3 --keep-best",
        '--special-tokens {"additional_tokens":["left"]}',
    ],
)
def test_every_way_of_training_suits_every_task(case, train, result, call, tmp_path, options):
    run, merged, data = (tmp_path / name for name in ("run", "merged", "rows.jsonl"))
    status, _, said = call(*train, "--out", run, *options.split())
    if case.task == "regress" and options == "--dtype float16":
        assert status == 1 and "float16 cannot hold numbers around" in said
        return
    if "--special-tokens" in options and case.has_media and case.task != "causal-lm":
        assert status == 1 and "--special-tokens is not for" in said
        return
    assert status == 0 and "no sample answers" not in said, said
    result(*train[:1], "--model", run, "--data", data, "--out", tmp_path / "more", "--max-steps", 1)
    result("merge", run, "--out", merged, "--dtype", "float32")
    before, after = (result("eval", m, "--data", data, "--dtype", "float32") for m in (run, merged))
    assert after["loss"] == pytest.approx(before["loss"], rel=1e-3) and before["base"]


@pytest.mark.exhaustive
def test_every_task_can_be_sharded(case, train, result, tmp_path):
    train += ["--eval-data", tmp_path / "rows.jsonl", "--device", "cpu"]
    if case.has_media:
        command = [*map(str, train), "--out", str(tmp_path / "run"), "--shard"]
        assert processes.run_team(command, tmp_path / "log") == [1, 1]
        assert "--shard is for text" in (tmp_path / "log0").read_text()
        return
    expected = result(*train, "--out", tmp_path / "whole")["eval_loss"]
    command = [*map(str, train), "--out", str(tmp_path / "run"), "--shard"]
    assert processes.run_team(command, tmp_path / "log") == [0, 0], (tmp_path / "log0").read_text()
    found = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["eval_loss"]
    assert found == pytest.approx(expected, rel=1e-2)
