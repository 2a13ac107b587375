"""train --auto: what it chooses, that the user's flags win, and that it repeats and resumes."""

import json
import math
import signal
import sys
from collections import Counter
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import numpy as np
import objective_cases
import processes
import pytest
import tiny
import torch
import yaml
from pydantic import ValidationError
from safetensors.torch import load_file
from task_cases import CASES, save_bert

import nibbletune as nt
from nibbletune.formats.run import AutoRecord, Progress, ScoreRecord, read_metrics, read_record
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.jobs.train import auto
from nibbletune.jobs.train.inputs import Inputs, objective_and_reader
from nibbletune.models.sources import resolve
from nibbletune.training.auto import budget, rates, sizing
from nibbletune.training.auto.holdout import hold_out
from nibbletune.training.auto.plateau import Plateau
from nibbletune.training.commands import how_to_continue
from nibbletune.training.optimizer import Optimizer

WEIGHTS = "adapter_model.safetensors"
PLAIN = {"device": "cpu", "dtype": "float32", "samples": 0, "rank": 4}


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(auto, "_MOST_STEPS_OF_LITTLE_DATA", 16)
    monkeypatch.setattr(auto, "_MOST_EPOCHS", 1)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    rows = [{"prompt": f"say {n}", "completion": "yes" + "!" * (n % 3)} for n in range(20)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)


def flags_of(settings):
    return objective_cases.flags(settings)


def assert_recipe_repeats(run, result, *flags):
    again = run.with_name("again")
    repeated = result("train", run / "recipe.yml", "--out", again, *flags)
    assert (again / WEIGHTS).read_bytes() == (run / WEIGHTS).read_bytes()
    assert not read_record(again).progress.auto.trials and not repeated["auto"]


def test_it_says_and_records_its_choices_and_the_recipe_repeats_the_run(
    llama, rows, call, result, tmp_path
):
    run = tmp_path / "run"
    settings = {"model": llama, "data": rows, "out": run, **PLAIN}
    status, stdout, stderr = call("train", *flags_of(settings), "--auto", "--json")
    assert status == 0, stderr
    found, recipe = json.loads(stdout), yaml.safe_load((run / "recipe.yml").read_text())
    assert stderr.count("Trial of --lr") >= 2 and f"--lr {found['auto']['lr']}" in stderr
    assert found["auto"].items() <= recipe.items() and recipe["max_steps"] == found["steps"]
    assert "left to" not in (run / "recipe.yml").read_text()

    scores = {m["step"]: m["eval_loss"] for m in read_metrics(run) if "eval_loss" in m}
    assert found["eval_loss"] == min(scores.values()) < found["eval_before"]["loss"]
    assert len([m for m in read_metrics(run) if "loss" in m]) == found["steps"]  # and no trial's
    assert_recipe_repeats(run, result)


def test_the_score_is_that_of_the_adapter_which_is_written(train, rows, data):
    found = train(data=rows, eval_data=data, auto=True)
    scored = nt.evaluate(found.out, data, device="cpu", dtype="float32")
    assert found.eval_loss == pytest.approx(scored.loss, rel=1e-5)
    assert found.eval_before["loss"] == pytest.approx(scored.base["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "given",
    [
        {"lr": 2e-4, "epochs": 1, "batch_size": 8},  # the defaults, spelt out
        {"schedule": "linear", "keep_best": False, "eval_split": 2, "eval_every": 3},
        {"warmup_ratio": 0.5, "batch_tokens": 100, "patience": 1, "evals_per_epoch": 1},
    ],
)
def test_a_flag_that_the_user_gives_wins(train, llama, rows, given, result, tmp_path):
    found = train(data=rows, auto=True, **given)
    record = read_record(tmp_path / "run")
    assert given.items() <= record.settings.items() and not given.keys() & found.auto.keys()
    if "lr" in given:
        assert found.steps == 2 and not record.progress.auto.trials
    if "schedule" in given:
        steps = [m["lr"] for m in read_metrics(tmp_path / "run") if "lr" in m]
        assert steps[-1] < max(steps) / 5
    assert_recipe_repeats(tmp_path / "run", result)
    command = how_to_continue(nt.TrainConfig(model=llama, data=rows, out="o", auto=True, **given))
    assert all(name.replace("_", "-") in command for name in given)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")
def test_a_killed_run_resumes_to_the_same_bytes_and_tries_nothing_again(llama, rows, tmp_path):
    settings = {"model": llama, "data": rows, "epochs": 4, "save_every": 3, **PLAIN}
    command, log = ["train", *flags_of(settings), "--auto"], tmp_path / "log"
    whole, killed = (["--out", tmp_path / name] for name in ("whole", "killed"))
    assert processes.run([*command, *whole], log) == 0, log.read_text()
    assert processes.run([*command, *killed], log, name="metrics.jsonl", at=16) == -signal.SIGKILL
    assert processes.run([*command, *killed, "--resume", "--lr", 0.5], log) == 1
    assert "--lr was" in log.read_text()
    assert processes.run([*command, *killed, "--resume"], log) == 0, log.read_text()
    assert "Resuming from" in log.read_text() and "Trial of" not in log.read_text()
    assert (tmp_path / "killed" / WEIGHTS).read_bytes() == (
        tmp_path / "whole" / WEIGHTS
    ).read_bytes()
    assert processes.run([*command, *killed, "--resume"], log) == 0, log.read_text()
    assert "already finished" in log.read_text() and "Verdict: the model" in log.read_text()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("more", [[], ["--shard"]])
def test_two_processes_choose_and_train_what_one_does(llama, rows, tmp_path, more):
    settings = {"model": llama, "data": rows, "epochs": 3, "time": "9h", "init": "default", **PLAIN}
    command, log = ["train", *flags_of(settings)], tmp_path / "log"
    assert processes.run([*command, "--out", tmp_path / "one"], log) == 0, log.read_text()
    statuses = processes.run_team([*command, *more, "--out", tmp_path / "two"], log)
    assert statuses == [0, 0]
    one, two = (read_record(tmp_path / name).progress.auto.chosen for name in ("one", "two"))
    assert one == two
    one, two = (load_file(tmp_path / name / WEIGHTS) for name in ("one", "two"))
    assert max(tiny.error(two[key], one[key]) for key in one) < 1e-2


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != "classify")) for n in CASES]
)
def test_every_task(name, result, tmp_path):
    case, run = CASES[name], tmp_path / "run"
    base, data = case.save(tmp_path / "base"), tiny.write_jsonl(tmp_path / "rows.jsonl", case.rows)
    settings = {"model": base, "data": data, "out": run, "device": "cpu", "dtype": "float32"}
    found = result("train", *flags_of(settings), *case.flags, "--auto")
    assert "went from" in found["verdict"] and found["auto"]["lr"] > 0
    assert ("head_lr" in found["auto"]) == (case.task in ("classify", "regress", "tag"))
    assert_recipe_repeats(run, result)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != "dpo")) for n in objective_cases.ROWS],
)
def test_every_objective(name, llama, run, result, tmp_path):
    settings = objective_cases.settings_for(name, tmp_path, teacher=run)
    del settings["lr"], settings["batch_size"]
    settings |= {"model": llama, "out": tmp_path / "run", **PLAIN}
    found = result("train", *flags_of(settings), "--auto")
    assert found["objective"] == name and "went from" in found["verdict"]
    assert len(read_record(tmp_path / "run").progress.auto.trials) >= 2
    code = ["--reward", settings["reward"]] if name == "grpo" else []
    assert_recipe_repeats(tmp_path / "run", result, *code)


def held_out_of(model, rows, folder, count, seed=0):
    data = tiny.write_jsonl(folder / "rows.jsonl", rows)
    config, source = nt.TrainConfig(model=model, data=data, out=folder), resolve(model)
    config, objective, reader = objective_and_reader(config, source, None)
    examples = Inputs.read(config, source, reader, None).data.examples
    parts = hold_out(examples, count, seed, reader.task, objective)
    assert sorted(np.concatenate([part.positions for part in parts])) == list(range(len(rows)))
    return ([rows[index] for index in part.positions] for part in parts)


@pytest.mark.parametrize("seed", range(3))
def test_no_input_is_on_both_sides(llama, tmp_path, seed):
    rows = [{"prompt": f"q{n % 15}", "completion": f"a{n % 2}"} for n in range(40)]
    rest, held_out = held_out_of(llama, rows, tmp_path, 8, seed)
    assert 7 <= len(held_out) <= 8
    assert not {row["prompt"] for row in rest} & {row["prompt"] for row in held_out}


def test_each_class_gives_its_share_and_keeps_an_example(tmp_path):
    labels = ["big"] * 60 + ["middle"] * 30 + ["small"] * 10 + ["one", "other"]
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)]
    _, held_out = held_out_of(save_bert(tmp_path / "bert"), rows, tmp_path, 10)
    assert Counter(row["label"] for row in held_out) == {"big": 6, "middle": 3, "small": 1}


def test_a_repeated_answer_gives_its_share_too(llama, tmp_path):
    answers = ["usual"] * 12 + ["rarer"] * 6 + ["x", "y", "z"]
    rows = [{"prompt": f"q{n}", "completion": answer} for n, answer in enumerate(answers)]
    _, held_out = held_out_of(llama, rows, tmp_path, 6)
    assert Counter(row["completion"] for row in held_out) == {"usual": 4, "rarer": 2}


@pytest.mark.parametrize("copies", [1, 9])
def test_one_input_cannot_be_split(train, tmp_path, copies):
    data = tiny.write_jsonl(tmp_path / "one.jsonl", [{"prompt": "q", "completion": "a"}] * copies)
    with pytest.raises(nt.NibbletuneError, match="two different inputs"):
        train(data=data, auto=True)


@pytest.mark.parametrize("best", [2e-5, 1e-4, 5e-4, 1.2e-3])
def test_the_trials_find_the_bottom_of_a_valley(best):
    found = rates.best_rate(3e-4, lambda rate: math.log(rate / best) ** 2)
    assert found == pytest.approx(best, rel=0.1)


def test_the_trials_keep_away_from_a_rate_that_diverges():
    assert 1e-5 < rates.best_rate(3e-4, lambda rate: math.nan if rate > 2e-4 else -rate) < 1.01e-4
    assert rates.best_rate(3e-4, lambda _: 1.0) is rates.best_rate(3e-4, lambda _: None) is None


def test_of_trials_that_tie_the_nearest_to_the_usual_rate_wins():
    assert rates.best_rate(1e-4, lambda rate: float(rate > 2e-4)) > 3e-5


def test_a_short_run_is_not_all_warmup():
    config = nt.TrainConfig(model="m", data="d", out="o")
    assert sizing.cadence(config, np.full(2000, 50), np.full(8, 50), 20)["warmup_steps"] == 5


def test_a_run_that_time_cut_short_is_finished_and_a_dropped_flag_is_a_change(train, rows):
    job = {"data": rows, "time": 0.001, "max_steps": 50, "resume": True}
    assert train(**job, batch_size=8).steps == train(**job, batch_size=8).steps == 1
    with pytest.raises(nt.NibbletuneError, match="--batch-size was 8, and is now left to --auto"):
        train(**job)


def test_a_reward_that_skips_the_untrained_model_costs_only_the_first_score(train, tmp_path):
    def reward(completions, trainer_state, **_):
        share = trainer_state.global_step / trainer_state.max_steps
        return [len(text) + share if share else None for text in completions]

    data = tiny.write_jsonl(tmp_path / "q.jsonl", objective_cases.QUESTIONS)
    found = train(data=data, reward=reward, eval_split=2, max_steps=2, max_new_tokens=3)
    assert not found.eval_before and "nothing to compare" in found.verdict


def stop_of(losses, accuracies=None, held_out=100):
    """The step at which it stops, and the one that it keeps."""
    before = ScoreRecord(step=0, loss=3.0, accuracy=accuracies and 0.1)
    progress = Progress(
        model="", data=[], eval_data=[], machine="", auto=AutoRecord(), before=before
    )
    config = nt.TrainConfig(model="m", data="d", out="o", auto=True)
    headline, kept = accuracies and "accuracy", None
    rule = Plateau(
        config,
        progress,
        budget.Budget(None, 0),
        headline=headline,
        is_open_ended=True,
        closing_seconds=0,
    )
    for index, loss in enumerate(losses):
        progress.step, progress.held_out = progress.step + 10, held_out
        score = ScoreRecord(
            step=progress.step, loss=loss, accuracy=accuracies and accuracies[index]
        )
        kept = progress.step if rule.is_best(score) else kept
        if rule.reason():
            return progress.step, kept
    return None, kept


def test_it_stops_when_neither_the_loss_nor_the_metric_improves():
    assert stop_of([2, 1, 0.9, 1, 1.1, 1.2, 1.3]) == (50, 30)
    assert stop_of([2, 1, 0.9, 1, 1.1, 1.2, 1.3], held_out=8) == (70, 30)
    assert stop_of([2, 1, 0.9], [0.3, 0.6, 0.5])[1] == 20
    assert stop_of([2, 1, 0.9], [0.3, 0.6, 0.59])[1] == 30
    assert stop_of([2, 1, 1.1, 0.8, 0.7]) == (None, 50)
    assert stop_of([2, 1, 0.9999, 0.9998, 0.9997]) == (40, 40)
    assert stop_of([2, None, None, None]) == (30, 10)
    assert stop_of([2, 1, 1.1, 1.2, 1.3, 1.4, 1.5], [0.3, 0.5, 0.6, 0.7, 0.7, 0.6, 0.9]) == (60, 40)
    assert stop_of([2 - n / 20 for n in range(30)] + [1] * 20) == (400, 300)


def test_a_near_tie_on_few_examples_goes_to_the_later_adapter():
    losses = [2, 1, 1.1, 1.004, 1.008, 1.1]
    assert stop_of(losses, held_out=8) == (60, 40)
    assert stop_of(losses) == (40, 20)
    assert stop_of(losses, [0.3, 0.6, 0.5, 0.5, 0.5, 0.5], held_out=8) == (60, 20)


def test_it_ends_within_its_time_and_the_recipe_takes_the_same_steps(
    train, rows, monkeypatch, result, tmp_path
):
    """By a clock on which only steps take time."""
    monkeypatch.setattr(auto, "_MOST_EPOCHS", 100)
    monkeypatch.setattr(Plateau, "_has_levelled", lambda _: False)
    ticks, usual = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda *given: ticks.append(usual(*given)))
    clock = SimpleNamespace(monotonic=lambda: float(len(ticks)))
    for module in (budget, rates, auto, sys.modules[nt.train.__module__]):
        monkeypatch.setattr(module, "time", clock)
    found = train(data=rows, time="1m", init="default")
    assert 55 < len(ticks) <= 60 and 42 <= found.steps < 55
    assert "--time ran out" in found.verdict and "--time 4m" in found.verdict
    assert_recipe_repeats(tmp_path / "run", result)


def test_with_no_time_at_all_there_is_still_a_result(train, rows):
    found = train(data=rows, time=0.001)
    assert found.steps == 1 and found.eval_loss < found.eval_before["loss"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("30m", 1800),
        ("1h30m", 5400),
        (" 1.5 Hours", 5400),
        ("90s", 90),
        ("2 min 5 s", 125),
        (timedelta(days=1), 86400),
        (45, 45),
    ],
)
def test_spans_of_time(given, seconds):
    config = nt.TrainConfig(model="m", data="d", out="o", time=given)
    assert config.time == seconds and config.auto


@pytest.mark.parametrize("given", ["30", "soon", "-5m", "0s", "1:30", "5ms", "", math.inf])
def test_a_span_that_is_unclear_is_refused(given):
    with pytest.raises(ValidationError, match="time"):
        nt.TrainConfig(model="m", data="d", out="o", time=given)


def test_the_average_is_a_mean_that_favours_late_steps():
    layer, seen = torch.nn.Linear(3, 2), []
    optimizer = Optimizer(layer, nt.TrainConfig(model="m", data="d", out="o"), averaged=True)
    for _ in range(12):
        layer(torch.randn(5, 3)).square().sum().backward()
        optimizer.step(0.1)
        optimizer.clear_gradients()
        seen.append(layer.weight.detach().double())
    weights = torch.tensor([math.comb(step + 3, 4) for step in range(1, 13)], dtype=torch.float64)
    expected = torch.tensordot(weights / weights.sum(), torch.stack(seen), 1)
    with optimizer.averaged():
        assert tiny.error(layer.weight.double(), expected) < 1e-6
    assert torch.equal(layer.weight.double(), seen[-1])


def test_the_head_alone_takes_its_own_rate(train, tmp_path):
    rows = [{"text": f"row {n}", "label": "ab"[n % 2]} for n in range(8)]
    job = {"model": save_bert(tmp_path / "b"), "data": tiny.write_jsonl(tmp_path / "d.jsonl", rows)}
    runs = train("start", **job, max_steps=0), train(**job, max_steps=1, lr=1e-3, head_lr=0.05)
    before, after = (load_file(f"{each.out}/{WEIGHTS}") for each in runs)
    moved = {key: float((after[key] - before[key]).abs().max()) for key in before}
    assert moved.pop("base_model.model.classifier.weight") == pytest.approx(0.05, rel=1e-2)
    del moved["base_model.model.classifier.bias"]
    assert max(moved.values()) == pytest.approx(1e-3, rel=1e-2)  # Adam's first step is its rate
    with pytest.raises(nt.NibbletuneError, match="--head-lr is not for a language model"):
        train("other", head_lr=0.1)


@pytest.mark.parametrize(
    ("quant", "weights", "tokens", "time", "pays"),
    [
        ("nf3", 7e9, 10, None, True),
        ("nf4", 1e8, 10_000, None, False),
        ("nf4", 1e8, 1_000_000, None, True),
        ("nf4", 7e9, 1_000_000, None, False),
        ("nf4", 1e8, 10_000, "1h", True),
        ("nf4", 1e8, 1_000_000, "3m", False),
        ("int8", 1e8, 1_000_000, None, False),
    ],
)
def test_when_calibration_pays(quant, weights, tokens, time, pays):
    config = nt.TrainConfig(model="m", data="d", out="o", time=time)
    skeleton = torch.nn.Linear(int(weights), 1, device="meta")
    plan = SimpleNamespace(quant=QuantConfig(quant), skeleton=skeleton)
    limit, place = budget.Budget(config.time, 0), SimpleNamespace(device=torch.device("cpu"))
    assert sizing.calibration_pays(config, plan, tokens, limit, 1000, place) == pays


def test_at_three_bits_it_calibrates_unless_it_is_told_otherwise(train, rows, result, tmp_path):
    names = (f"run{n}" for n in count())
    job = {"data": rows, "quant": "nf3", "auto": True, "max_steps": 2, "lr": 1e-3}
    assert train(**job).auto["init"] == "calibrated" and read_record(tmp_path / "run").own_base
    assert_recipe_repeats(tmp_path / "run", result)
    for other in ({"init": "default"}, {"method": "oft"}):
        assert not read_record(tmp_path / train(next(names), **job, **other).out).own_base
