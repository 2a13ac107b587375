"""What a run says before it starts and when it ends."""

import shlex
import sys

import objective_cases
import pytest
import tiny
from task_cases import save_bert

import nibbletune as nt
from nibbletune import shell
from nibbletune.formats.run import AutoRecord, DataRecord, Progress, ScoreRecord
from nibbletune.jobs.report.recital import Recital
from nibbletune.jobs.train.verdict import Judge
from nibbletune.objectives.table import own_objective
from nibbletune.tasks.causal_lm import CausalLM


def test_a_short_run_says_so_first_and_last_and_its_next_command_runs(llama, data, call, tmp_path):
    out = tmp_path / "my run"
    status, stdout, stderr = call("train", "--model", llama, "--data", data, "--out", out)
    assert status == 0
    assert stderr.index("too short to learn much: 2 steps") < stderr.index("trainable")
    assert "nothing was held out" in stdout and "Underfitting" in stdout
    assert "word for word to 0 of 10 training questions" in stdout
    assert "nothing was held out" in (out / "report.html").read_text()
    if sys.platform != "win32":
        program, *words = shlex.split(stdout.splitlines()[-1])
        status, stdout, stderr = call(*words, "--max-steps", 30, "--lr", 0.02, "--samples", 0)
        assert (program, status) == ("nibbletune", 0) and "too short" not in stderr
        assert "my run-2" in stdout and "Verdict: the model improved" in stdout


def test_before_and_after_are_what_eval_measures(train, data, tmp_path):
    rows = [{"prompt": f"other {n}?", "completion": "yes"} for n in range(3)]
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", rows)
    found = train(eval_data=held_out, max_steps=40, lr=0.02, samples=1)
    scored = nt.evaluate(found.out, held_out, generate=True, max_new_tokens=5, dtype="float32")
    assert f"from {scored.base['loss']:.3f} to {scored.loss:.3g}"[:-1] in found.verdict
    assert f"word for word to {round(3 * scored.exact_match)} of 3 held-out" in found.verdict


def verdict_of(training, held_out, *, before=3.0, auto=None, recital=None, **settings):
    """Of a run of 100 steps whose training loss falls evenly to `training`."""
    config = nt.TrainConfig(
        model="m", data="d", out="o", eval_split=50, auto=bool(auto), **{"lr": 1e-3} | settings
    )
    scores = {100 * (n + 1) // len(held_out): loss for n, loss in enumerate(held_out)}
    metrics = [{"step": n, "loss": max(3 - n / 10, training)} for n in range(1, 101)]
    metrics += [{"step": step, "eval_loss": loss} for step, loss in scores.items()]
    progress = Progress(
        model="m",
        data=[DataRecord(name="d", examples=500, digest="")],
        eval_data=[],
        machine="",
        step=100,
        held_out=50,
        before=ScoreRecord(step=0, loss=before),
        auto=auto and AutoRecord(ended=auto, chosen={"lr": 1e-3, "max_steps": 100}),
    )
    after, task = ScoreRecord(step=100, loss=held_out[-1]), CausalLM()
    judge = Judge(config, config, progress, after, metrics, task, own_objective(task), recital)
    return str(judge.verdict())


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"training": 1, "held_out": [1.1]}, ["improved.", "no sign", "nibbletune chat o"]),
        ({"training": 0.1, "held_out": [1.5]}, ["sign of overfitting", "--auto"]),
        ({"training": 0.1, "held_out": [1.5], "auto": "plateau"}, ["overfitting", "chat o"]),
        ({"training": 1, "held_out": [2, 1, 1.5, 1.6]}, ["better at step 50", "--keep-best"]),
        ({"training": 1, "held_out": [2.5, 2, 1.5, 1]}, ["more to learn", "Underfit", "--auto"]),
        ({"training": 1, "held_out": [2.5, 2, 1], "auto": "limit"}, ["--max-steps 200"]),
        ({"training": 3, "held_out": [4]}, ["got worse", "--auto"]),
        ({"training": 3, "held_out": [4], "auto": "plateau"}, ["worse", "preview --model m"]),
        ({"training": 3, "held_out": [2.99]}, ["hardly changed"]),
        ({"training": 1, "held_out": [None]}, ["not usable", "--lr 0.00025", "--dtype float32"]),
        ({"training": 2, "held_out": [2], "lr": 1e-5}, ["100 steps at --lr 1e-05"]),
        (
            {"training": 1, "held_out": [2], "auto": "plateau", "recital": Recital((1, 9), (0, 9))},
            ["by heart", "--out o-2 --epochs 20"],
        ),
    ],
)
def test_the_signs_and_the_advice(run, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verdict = verdict_of(**run)
    assert all(each in verdict for each in expected), verdict


@pytest.fixture
def notes(train, tmp_path, caplog):
    def notes(rows, held_out=None, **settings):
        files = {"data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
        files |= {"eval_data": held_out and tiny.write_jsonl(tmp_path / "held.jsonl", held_out)}
        caplog.clear()
        train(**files, max_steps=0, overwrite=True, **settings)
        return caplog.text.replace(str(tmp_path / "_")[:-1], "")

    return notes


def exchanges(*pairs):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]


def test_duplicates_contradictions_and_leaks_are_named_with_their_lines(notes, tmp_path):
    rows = exchanges("a1", "b2", "a1", "c3", "b4", "a1")
    said = notes(rows, exchanges("z1", "c9"))
    assert "2 duplicates" in said and "line 3, which repeats rows.jsonl, line 1" in said
    assert "answers to 1 input, as in rows.jsonl, line 2 and rows.jsonl, line 5" in said
    assert (
        "1 of the 2 examples" in said
        and "held.jsonl, line 2, which equals rows.jsonl, line 4" in said
    )
    assert "2 duplicates" in (tmp_path / "run/report.html").read_text()
    assert "also trained on" in notes(exchanges(*["a1"] * 6), eval_split=2)
    assert not notes(exchanges("a1", "b1", "c2"), exchanges("d1"))


def test_conversations_that_only_begin_alike_are_no_fault(notes):
    def conversation(*texts):
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    assert not notes([conversation(*"ab"), conversation(*"abcd"), conversation(*"abef")])
    assert "different answers" in notes([conversation(*"abcd"), conversation(*"abce")])


def test_a_prompt_may_have_many_judged_answers_but_one_judgement_of_each(notes):
    def pair(chosen, rejected):
        return {"prompt": "q", "chosen": chosen, "rejected": rejected}

    def rated(answer, label):
        return {"prompt": "q", "completion": answer, "label": label}

    assert not notes([pair(*"ab"), pair(*"ac")]) and not notes(
        [rated("a", True), rated("b", False)]
    )
    assert "different answers" in notes([pair(*"ab"), pair(*"ba")])
    assert "different answers" in notes([rated("a", True), rated("a", False)])


def test_rare_classes_and_two_labels_for_a_text(notes, tmp_path):
    rows = [{"text": f"row {n}", "label": "usual"} for n in range(5)]
    rows += [{"text": "row 0", "label": "odd"}, {"text": "row 9", "label": "odd"}]
    said = notes(rows, model=save_bert(tmp_path / "bert"))
    assert "1 rare class, with fewer than 5 examples: 'odd' (2)" in said
    assert "different answers to 1 input" in said


def test_a_cut_answer_is_named_and_cut_text_is_not(notes):
    said = notes(exchanges("ab", ("c", "long " * 40)), max_length=64)
    assert "cut off in 1 row, first at rows.jsonl, line 2" in said and "above 64" in said
    assert "cut off" not in notes([{"text": "long " * 40}], max_length=64)
    pairs = [objective_cases.PAIRS[0] | {"rejected": "long " * 40}]
    assert "cut off in 1 row" in notes(pairs, max_length=96)


def test_preview_finds_the_same_faults(llama, call, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", exchanges("a1", "a1"))
    assert "1 duplicate," in call("preview", "--model", llama, "--data", data)[2]


def test_eval_against_the_base_shows_what_was_forgotten(run, llama, call, result, tmp_path):
    (text := tmp_path / "general.txt").write_text("Rivers run down to the sea. " * 6)
    command = ["eval", run, "--data", text, "--against", llama, "--dtype", "float32"]
    found = result(*command)
    original, packed = (
        result("eval", llama, "--data", text, "--dtype", "float32", "--quant", quant)
        for quant in ("none", "nf4")
    )
    assert found["against"]["loss"] == pytest.approx(original["loss"], rel=1e-5)
    rise = found["perplexity"] / packed["perplexity"] - 1
    assert found["forgotten"] == pytest.approx(rise, rel=1e-3) and rise > 0.2
    assert "raised the perplexity" in (said := call(*command)[1]) and "forgotten much" in said
    assert result("eval", llama, "--quant", "nf4", *command[2:])["forgotten"] is None


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\mine", r"C:\runs\mine"),
        (r"C:\My runs\it's", '"C:\\My runs\\it\'s"'),
        ("q_proj,v_proj", '"q_proj,v_proj"'),
        ("a&b", '"a&b"'),
        ("$(rm it's)", "'$(rm it''s)'"),
        ('{"a": 1}', "'{\"a\": 1}'"),
        ("", '""'),
    ],
)
def test_on_windows_a_command_is_quoted_for_its_shells(word, quoted, monkeypatch):
    monkeypatch.setattr(shell, "sys", type("System", (), {"platform": "win32"}))
    assert shell.command_line(["x", word]) == f"x {quoted}"
