"""Each objective through what every run can do: resume, share out, report, use any base."""

import math
import shlex
import signal
import sys

import objective_cases as cases
import processes
import pytest
import tiny
from families import FAMILIES
from safetensors.torch import load_file

import nibbletune as nt
from nibbletune.objectives.table import objective_named
from nibbletune.training.memory import Needs

every_objective = pytest.mark.parametrize("name", cases.ROWS)
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")
FOUR_STEPS = {"max_steps": 4, "save_every": 1, "eval_split": 1, "eval_every": 2, "rank": 4}
FOUR_STEPS |= {"device": "cpu", "dtype": "float32", "samples": 1}


def in_turn(variants):
    """`make test` tries each variant with one objective, and `make test-all` with the others."""
    return pytest.mark.parametrize(
        ("name", "variant"),
        [
            pytest.param(n, v, marks=[pytest.mark.exhaustive] * bool((i - j) % 4), id=f"{n}-{v}")
            for i, v in enumerate(variants)
            for j, n in enumerate(cases.ROWS)
        ],
    )


@needs_fork
@every_objective
def test_a_killed_run_resumes_to_the_same_bytes(job, name, tmp_path):
    settings = job(name, **FOUR_STEPS, matmul="int8") | ({"beta": 0.1} if name == "grpo" else {})
    result = cases.train(tmp_path / "unbroken", **settings)
    assert result.objective == name
    command = ["train", *cases.flags(settings), "--out", tmp_path / "run"]
    in_the_second_epoch = {"name": "metrics.jsonl", "at": 6}
    assert processes.run(command, tmp_path / "log", **in_the_second_epoch) == -signal.SIGKILL
    assert (tmp_path / "run/checkpoints/step-000003").exists()
    resumed = cases.train(tmp_path / "run", **settings, resume=True)
    found, expected = (tiny.contents(tmp_path / run) for run in ("run", "unbroken"))
    assert found[cases.ADAPTER] == expected[cases.ADAPTER]
    assert found.get("reference.safetensors") == expected.get("reference.safetensors")
    assert (resumed.train_loss, resumed.eval_loss) == (result.train_loss, result.eval_loss)
    for title in objective_named(name).charts:
        assert f"{title} by step" in found["report.html"].decode()
    assert "Sample answers" in found["report.html"].decode()


@needs_fork
@in_turn(["", "--shard", "--shard", ""])
def test_two_processes_train_what_one_does(job, name, variant, tmp_path):
    settings = job(name, **FOUR_STEPS)
    cases.train(tmp_path / "alone", **settings)
    command = ["train", *cases.flags(settings), "--out", str(tmp_path / "team"), *variant.split()]
    assert processes.run_team(command, tmp_path / "log") == [0, 0], (tmp_path / "log0").read_text()
    found, expected = (load_file(tmp_path / run / cases.ADAPTER) for run in ("team", "alone"))
    assert max(tiny.error(found[key], expected[key]) for key in expected) < 2e-3
    losses = [cases.metrics(tmp_path / run, "eval_loss") for run in ("team", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


WAYS = [
    {"method": "dora", "quant": "int8"},
    {"method": "oft", "rank": 16, "oft_block_size": 8, "quant": "none"},
    {"method": "boft", "rank": 16, "oft_block_size": 8, "dtype": "float16"},
    {"modules_to_save": "lm_head", "quant": "nf3"},
    {"kind": "mamba"},
    {"kind": "lfm2"},
    {"kind": "Qwen3.5"},
    {"kind": "gpt-oss"},
]


@in_turn(WAYS)
def test_any_method_and_base_learns(job, name, variant, tmp_path):
    settings = job(name, max_steps=3, batch_size=6, lr=0.003) | variant
    if (kind := settings.pop("kind", None)) in FAMILIES:
        settings["model"] = FAMILIES[kind].save(tmp_path / "base")
    elif kind:
        settings["model"] = tiny.save_model(tmp_path / "base", kind)
    if name == "distill" and kind:
        settings["teacher"] = settings["model"]
    cases.train(tmp_path / "run", **settings)
    losses, norms = (cases.metrics(tmp_path / "run", key) for key in ("loss", "grad_norm"))
    assert min(norms) > 0
    if name == "grpo":  # advantages add up to 0, so only the decoder's other odds could show here
        lengths = cases.metrics(tmp_path / "run", "answer_length")
        assert max(abs(x) for x, n in zip(losses, lengths, strict=True) if n == 5) < 0.01
    else:
        assert losses[0] == pytest.approx({"dpo": math.log(2), "kto": 0.5}.get(name, losses[0]))
        assert losses[2] < losses[0]


@in_turn([{"quant": "nf4"}, {"quant": "q4_0", "format": "gguf"}])
def test_a_quantized_merge_calibrates_on_the_rows_of_the_run(job, name, variant, tmp_path):
    cases.train(tmp_path / "run", **job(name, max_steps=3))
    merged = nt.merge(tmp_path / "run", tmp_path / "merged", **variant)
    assert 0 < merged.kl_divergence < 1


@every_objective
def test_small_passes_and_recomputing_change_only_rounding(job, name, tmp_path, monkeypatch):
    cases.train(tmp_path / "whole", **job(name, max_steps=2))
    monkeypatch.setattr(Needs, "best_plan", lambda needs, *_: needs.plan(50, 2))
    cases.train(tmp_path / "tight", **job(name, max_steps=2))
    norms = [cases.metrics(tmp_path / run, "grad_norm") for run in ("tight", "whole")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.parametrize("matmul", ["auto", "float"])
def test_grpo_raises_the_reward_and_samples_from_the_live_weights(job, tmp_path, matmul):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    base = tiny.save_model(tmp_path / "base", **wide, tie_word_embeddings=False)
    settings = job("grpo", model=base, matmul=matmul, max_steps=12, generations=8, lr=0.02)
    cases.train(tmp_path / "run", **settings)
    rewards = cases.metrics(tmp_path / "run", "reward")
    assert min(rewards[-2:]) > rewards[0] + 0.2


def test_the_reference_runs_once_for_each_pair(job, tmp_path, monkeypatch):
    from nibbletune.objectives import reference

    asked, measured = [], reference.measured
    monkeypatch.setattr(reference, "measured", lambda *a: asked.extend(a[1]) or measured(*a))
    cases.train(tmp_path / "run", **job("dpo", epochs=3, eval_split=1, eval_every=2))
    assert len(asked) == len(cases.PAIRS)


def test_ctrl_c_in_the_reference_pass_saves_the_trained_weights(job, call, tmp_path, monkeypatch):
    from nibbletune.objectives import reference

    settings = job("dpo", batch_size=2, lr=2e-4, rank=4, dtype="float32", device="cpu", samples=0)
    cases.train(tmp_path / "unbroken", **settings)
    calls, measured = iter([0, 0, 1]), reference.measured

    def interrupted(*arguments):
        if next(calls, 0):
            raise KeyboardInterrupt
        return measured(*arguments)

    monkeypatch.setattr(reference, "measured", interrupted)
    _, _, notes = call("train", *cases.flags(settings), "--out", tmp_path / "run")
    assert call(*shlex.split(notes.partition("To continue:\n")[2].split("\n")[0])[1:])[0] == 0
    found, expected = ((tmp_path / r / cases.ADAPTER).read_bytes() for r in ("run", "unbroken"))
    assert found == expected

    (tmp_path / "run/reference.safetensors").write_bytes(b"cut")
    with pytest.raises(nt.NibbletuneError, match="missing or damaged"):
        nt.evaluate(tmp_path / "run", settings["data"])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dpo", {"generations": 4}, "generations cannot be set here: the objective is dpo"),
        ("dpo", {"beta": 0}, "would learn nothing"),
        ("dpo", {"objective": "dpo", "task": "classify"}, "is for a decoder that writes"),
        ("dpo", {"train_on_inputs": True}, "--train-on-inputs is not for dpo"),
        ("kto", {"batch_size": 1}, "at least 2"),
        ("kto", {"objective": "supervised"}, "use --objective kto"),
        ("kto", {"objective": "dpo"}, "'chosen' is missing"),
        ("grpo", {"objective": "grpo", "reward": None}, "needs a --reward"),
        ("grpo", {"reward": "exactt"}, "Did you mean exact"),
        ("grpo", {"max_new_tokens": 200, "max_memory": "300MB"}, "This run needs about"),
        ("distill", {"objective": "distill", "teacher": None}, "needs a --teacher"),
        ("distill", {"teacher": None, "beta": 0.1}, "the objective is supervised"),
    ],
)
def test_what_cannot_work_is_refused_before_training(job, tmp_path, name, changes, message):
    with pytest.raises(nt.NibbletuneError, match=message):
        cases.train(tmp_path / "run", **job(name) | changes)
    assert not (tmp_path / "run").exists()


def test_a_teacher_may_be_packed_and_must_have_the_same_words(job, llama, tmp_path, caplog):
    cases.train(
        tmp_path / "same", **job("distill", teacher=llama, teacher_quant="nf4", max_steps=1)
    )
    assert cases.metrics(tmp_path / "same", "loss")[0] < 1e-6
    other = tiny.save_model(tmp_path / "other")
    tiny.build_tokenizer(special=[*tiny.SPECIAL_TOKENS, "<x>"]).save_pretrained(other)
    with pytest.raises(nt.NibbletuneError, match=r"another vocabulary.*nibbletune predict"):
        cases.train(tmp_path / "run", **job("distill", teacher=other))
