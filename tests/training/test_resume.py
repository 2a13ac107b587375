import json
import math
import shutil
from contextlib import contextmanager
from datetime import date
from types import SimpleNamespace

import datasets
import pytest
import tiny
import torch
from safetensors.torch import load_file

import nibbletune as nt
from nibbletune.formats import atomic, checkpoints
from nibbletune.jobs.train import inputs
from nibbletune.jobs.train import model as work
from nibbletune.objectives import supervised
from nibbletune.training import loop

ADAPTER = "adapter_model.safetensors"
SHORT = {"max_steps": 6, "batch_size": 3, "lr": 0.01}


@contextmanager
def in_steps(steps, trouble):
    """`trouble` gets the model and the loss of those steps, and returns a loss."""
    original, count = supervised.accumulate_gradients, iter(range(1, 999))

    def troubled(runner, *others):
        loss = original(runner, *others)
        return trouble(runner.model, loss) if next(count) in steps else loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervised.Supervised, "accumulate_gradients", staticmethod(troubled))
        yield


@contextmanager
def stopped_in_step(step, error=KeyboardInterrupt):
    def stop(model, loss):
        raise error

    with in_steps([step], stop), pytest.raises(error):
        yield


def nan_gradient(model, loss):
    next(p for p in model.parameters() if p.requires_grad).grad[0] = math.nan
    return loss


def saved_steps(folder):
    return sorted(checkpoint.step for checkpoint in checkpoints.stored_in(folder))


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_resumes_exactly(train, tmp_path, **settings):
    expected = train("unbroken", **settings)
    with stopped_in_step(3):
        train(**settings)
    with stopped_in_step(2, MemoryError):
        train(resume=True, **settings)
    assert saved_steps(tmp_path / "run")[-2:] == [2, 3]
    found = train(resume=True, **settings)
    for name in (ADAPTER, "tokenizer.json"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    for name in ("steps", "tokens", "train_loss", "eval_loss"):
        assert getattr(found, name) == getattr(expected, name)
    assert torch.equal(*(tiny.logits(tiny.load(result.out)) for result in (found, expected)))


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dora", "dropout": 0.2, "dtype": "bfloat16"},
        {"method": "boft", "oft_block_size": 4, "butterfly_factor": 2, "dropout": 0.2},
        {"method": "oft", "oft_block_size": 8, "quant": "none"},
        {"init": "loftq", "loftq_iters": 2},
        {
            "max_steps": None,
            "epochs": 2.5,
            "batch_size": None,
            "batch_tokens": 120,
            "eval_split": 2,
        },
    ],
)
def test_every_method_resumes_exactly(train, tmp_path, settings):
    assert_resumes_exactly(train, tmp_path, **SHORT | settings)


def test_so_does_a_classifier_whose_head_has_16_bits(train, tmp_path):
    rows = [{"text": "ab"[n % 2] * n, "label": n % 2} for n in range(1, 9)]
    base, data = tiny.save_backbone(tmp_path / "base", "bert"), datasets.Dataset.from_list(rows)
    assert_resumes_exactly(train, tmp_path, model=base, data=data, dtype="bfloat16", **SHORT)


def test_so_does_a_run_that_adds_tokens(train, tmp_path):
    base, tokenizer = tiny.save_model(tmp_path / "base", "qwen2"), tiny.build_tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(15)])
    tokenizer.save_pretrained(base)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "<new14>"}])
    assert_resumes_exactly(train, tmp_path, model=base, data=data, **SHORT)


def test_so_does_a_run_that_continues_another(train, run, tmp_path):
    assert_resumes_exactly(train, tmp_path, model=run, **SHORT)


def test_a_template_that_prints_the_date_resumes_on_a_later_day(train, tmp_path, monkeypatch):
    template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE
    base = tiny.save_model(tmp_path / "base", template=template)
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "date", SimpleNamespace(today=lambda: date(2001, 2, 3)))
        expected = train("unbroken", model=base, **SHORT)
        with stopped_in_step(3):
            train(model=base, **SHORT)
    assert train(model=base, resume=True, **SHORT).train_loss == expected.train_loss
    assert train("today", model=base, **SHORT).train_loss != expected.train_loss


def test_a_change_is_refused_by_name_and_changes_nothing(train, llama, data, tmp_path):
    rows = shutil.copy(data, tmp_path / "rows.jsonl")
    with stopped_in_step(3):
        train(data=rows, **SHORT)
    before = tiny.contents(tmp_path / "run")
    rows.write_text(data.read_text().replace("yes", "no", 1))
    for change, message in [
        ({"lr": 0.5, "seed": 1}, r"--lr was 0\.01, and is now 0\.5; --seed was 0, and is now 1"),
        ({"dtype": "bf16"}, "--dtype was float32, and is now bfloat16"),
        ({"model": tiny.save_model(tmp_path / "other", seed=1)}, f"--model was {llama}"),
        ({"data": rows}, r"--data .*rows\.jsonl has changed"),
        ({"data": [data, data]}, "--data was"),
        ({"eval_data": data}, "--eval-data was not set"),
        ({"resume": False}, "unfinished run.*--resume"),
    ]:
        with pytest.raises(nt.NibbletuneError, match=message):
            train(**SHORT | {"resume": True} | change)
    assert tiny.contents(tmp_path / "run") == before
    same = {"save_every": 1, "quant": "nf4", "alpha": 32, "data": data}  # the rows in another place
    assert train(resume=True, **same, **SHORT).steps == 6


def test_a_base_that_has_changed_in_place_is_refused(train, tmp_path):
    with stopped_in_step(2):
        train(model=tiny.save_model(tmp_path / "base"))
    with pytest.raises(nt.NibbletuneError, match="does not hold the weights"):
        train(model=tiny.save_model(tmp_path / "base", seed=1), resume=True)


def test_a_damaged_checkpoint_is_passed_over(train, tmp_path, caplog):
    with stopped_in_step(5):
        train(save_every=2, **SHORT)
    newer, older = (each.folder for each in checkpoints.stored_in(tmp_path / "run"))
    state = newer / "optimizer.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + bytes(4))
    shutil.copytree(tmp_path / "run", tmp_path / "worse")
    assert train(resume=True, **SHORT).train_loss == train("unbroken", **SHORT).train_loss
    assert f"{newer} is damaged" in caplog.text

    (tmp_path / "worse/checkpoints" / older.name / ADAPTER).unlink()
    with pytest.raises(nt.NibbletuneError, match=r"Every checkpoint .* is damaged"):
        train("worse", resume=True, **SHORT)


def test_resuming_a_finished_run_does_nothing(train, tmp_path):
    first, before = train(resume=True), tiny.contents(tmp_path / "run")
    assert train(resume=True).train_loss == first.train_loss
    with pytest.raises(nt.NibbletuneError, match="--epochs was 1"):
        train(resume=True, epochs=2)
    assert tiny.contents(tmp_path / "run") == before


def test_an_old_run_survives_until_the_one_that_replaces_it_is_whole(train, tmp_path):
    train(save_every=2, **SHORT)
    before, new = tiny.contents(tmp_path / "run"), SHORT | {"rank": 2, "save_every": 2}
    with stopped_in_step(6):
        train(overwrite=True, **new)
    assert before.items() < tiny.contents(tmp_path / "run").items()
    train(resume=True, **new)
    assert tiny.load(tmp_path / "run").peft_config["default"].r == 2
    left = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())
    assert left == ["step-000005-attempt-2", "step-000006-attempt-2"]


def test_a_checkpoint_is_a_run_and_an_unfinished_run_points_to_it(train, tmp_path):
    settings = SHORT | {"schedule": "constant", "init": "loftq"}
    with stopped_in_step(4):
        train(save_every=1, **settings)
    newest, older = (each.folder for each in checkpoints.stored_in(tmp_path / "run"))
    with pytest.raises(nt.NibbletuneError, match=f"unfinished run.*{newest.name}"):
        tiny.load(tmp_path / "run")
    with pytest.raises(nt.NibbletuneError, match="is an input"):
        train(model=newest, overwrite=True)
    expected = train("short", **settings | {"max_steps": 3}).out
    assert torch.equal(tiny.logits(tiny.load(newest)), tiny.logits(tiny.load(expected)))
    assert (newest / "base/model.safetensors").samefile(older / "base/model.safetensors")


def test_checkpoints_are_taken_by_time_and_the_newest_are_kept(train, tmp_path):
    assert nt.TrainConfig(model="m", data="d", out="o").save_minutes == 10
    train(save_minutes=1e-9, keep_checkpoints=3, **SHORT)
    assert saved_steps(tmp_path / "run") == [4, 5, 6]


def test_two_runs_cannot_share_a_folder(train, run, tmp_path):
    with atomic.claimed(tmp_path / "run"):
        with pytest.raises(nt.NibbletuneError, match="Another process is writing"):
            train(overwrite=True)
        with pytest.raises(nt.NibbletuneError, match="Another process is writing"):
            tiny.load(run).save_pretrained(tmp_path / "run")


@pytest.mark.parametrize("trouble", [nan_gradient, lambda model, loss: math.inf])
def test_a_step_that_is_not_finite_is_skipped_and_reported(train, tmp_path, caplog, trouble):
    with in_steps([2, 3, 5], trouble):
        result = train(save_every=1, keep_checkpoints=6, **SHORT)
    saved = [each.folder for each in sorted(checkpoints.stored_in(tmp_path / "run"))]
    for name in (ADAPTER, "optimizer.safetensors"):
        first, second, third, fourth = ((folder / name).read_bytes() for folder in saved[:4])
        assert first == second == third != fourth
    assert (result.skipped_steps, math.isfinite(result.train_loss)) == (3, True)
    assert [line["step"] for line in metrics(tmp_path / "run") if "skipped" in line] == [2, 3, 5]
    assert "Step 5 is skipped" in caplog.text


def test_a_run_stops_if_that_repeats_and_keeps_its_last_good_weights(train, tmp_path):
    settings = SHORT | {"schedule": "constant"}
    with in_steps([3, 4, 5], nan_gradient), pytest.raises(nt.NibbletuneError, match="3 steps in a"):
        train(**settings)
    (kept,) = checkpoints.stored_in(tmp_path / "run")
    train("short", **settings | {"max_steps": 2})
    assert (kept.folder / ADAPTER).read_bytes() == (tmp_path / "short" / ADAPTER).read_bytes()


@pytest.mark.parametrize("save_every", [1, 2])
def test_finite_weights_that_overflow_the_model_replace_no_checkpoint(
    train, tmp_path, monkeypatch, save_every
):
    monkeypatch.setattr(loop, "learning_rate", lambda _, step, steps: 1e15 if step == 2 else 0.01)
    with pytest.raises(nt.NibbletuneError, match=r"last good checkpoint is .*step-000002"):
        train(save_every=save_every, keep_checkpoints=1, **SHORT)
    assert saved_steps(tmp_path / "run") == [2]
    assert not (tmp_path / "run" / ADAPTER).exists()


@pytest.fixture
def overfitting(tmp_path):
    """The held-out loss falls while the model learns the alphabet, and then rises."""
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "q?", "completion": "sey"}])
    return {"eval_data": held_out, "eval_every": 2, "max_steps": 30, "lr": 0.02}


def test_the_best_checkpoint_is_kept_and_can_be_the_result(train, tmp_path, overfitting):
    last, best = train("last", save_every=5, **overfitting), train(keep_best=True, **overfitting)
    scores = {m["step"]: m["eval_loss"] for m in metrics(tmp_path / "run") if "eval_loss" in m}
    assert list(scores) == list(range(2, 31, 2))
    assert last.best_step == best.best_step == min(scores, key=scores.get) < 20
    assert (last.eval_loss, best.eval_loss) == (scores[30], min(scores.values()))
    assert saved_steps(tmp_path / "last") == [best.best_step, 25, 30]
    again = train("again", model=best.out, max_steps=0, eval_data=overfitting["eval_data"])
    assert again.eval_loss == best.eval_loss

    train("unscored", **overfitting | {"eval_data": None, "eval_every": None})
    trained = [load_file(tmp_path / name / ADAPTER) for name in ("last", "unscored")]
    assert all(torch.equal(trained[0][key], trained[1][key]) for key in trained[0])


def test_losing_the_best_checkpoint_does_not_lose_the_run(train, tmp_path, overfitting, caplog):
    with stopped_in_step(22):
        train(keep_best=True, **overfitting)
    shutil.rmtree(checkpoints.stored_in(tmp_path / "run")[1].folder)
    assert train(keep_best=True, resume=True, **overfitting).best_step > 21
    assert "is lost" in caplog.text


def test_patience_stops_a_run_at_the_same_step_after_a_resume(train, tmp_path, overfitting):
    expected = train("unbroken", patience=2, **overfitting)
    assert expected.steps == expected.best_step + 4 < 30
    with stopped_in_step(expected.steps):
        train(patience=2, **overfitting)
    found = train(patience=2, resume=True, **overfitting)
    assert (found.steps, found.eval_loss) == (expected.steps, expected.eval_loss)
    assert (tmp_path / "run" / ADAPTER).read_bytes() == (
        tmp_path / "unbroken" / ADAPTER
    ).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": "nope"}, "select no layer"),
        ({"method": "boft"}, "BOFT cannot cut"),
        ({"method": "dora", "targets": "norm"}, "Cannot adapt"),
        ({"eval_split": 10}, "leaves none"),
        ({"eval_data": "missing.csv"}, "no data file"),
        ({"template": "chatlm"}, "--template is alpaca, chatml"),
        ({"max_length": 4}, "Nothing to learn"),
    ],
)
def test_mistakes_are_found_before_any_weight_is_loaded(train, monkeypatch, settings, message):
    monkeypatch.delattr(work, "load_source")
    with pytest.raises(nt.NibbletuneError, match=message):
        train(**settings)
