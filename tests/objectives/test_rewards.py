import json
import math
import shutil

import objective_cases as cases
import pytest
import tiny
import yaml

import nibbletune as nt
from nibbletune.objectives.rewards import reward_for
from nibbletune.tasks.token_loss import SummedLoss


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        (
            "exact",
            "Paris",
            [" Paris\n", "<think>Rome?</think>Paris"],
            ["paris", "Paris.", "<think>Paris"],
        ),
        ("exact", '["Paris", "paris"]', ["paris"], ["Rome"]),
        ("contains", "Москва", ["в москва"], ["Москвабад"]),
        ("number", "-5", ["-$5"], ["$5", "<think>-5"]),
        ("json", '{"a": 1}', ['```JSON\n{"a": 1.0}```'], ['{"a": true}']),
        ("contains", "12", ["It is 12.", "(12)"], ["112", "-12", "is -12", "12.5", "3.12", ""]),
        ("contains", "New York", ["in new york!"], ["New Yorker"]),
        ("contains", "東京", ["それは東京です"], ["京都"]),
        (
            "number",
            "3 + 4\n#### 1,200",
            ["5, so $1200.", "1,200.0"],
            ["1200 or 5", "-1200", "none"],
        ),
        ("number", "-0.5", ["-.5", "it is \u22120.50"], ["3-0.5"]),
        ("number", "3", ["1,2,3", "pages 1-3"], ["1.3"]),
        ("json", '{"a": 1, "b": 2}', ['```json\n{"b":2,"a":1}\n```'], ['{"a": 1}', "{"]),
        ("json", None, ["[1]", "{}"], ["NaN", "yes", "", "[" * 5000, "7"]),
        ("regex", r"^\d+ km$", ["12 km"], ["12 miles"]),
        ("Regex:^[A-C]$", None, ["B"], ["b", "AB"]),
        ("regex:</think>", None, ["<think>a</think>b"], ["b"]),
    ],
)
def test_a_built_in_reward(name, answer, right, wrong):
    scores = reward_for(name)([{"text": text, "answer": answer} for text in right + wrong], None)
    assert scores == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("reward", "answer", "message"),
    [
        ("number", "x", "no number"),
        ("regex", "(", "not a regular"),
    ],
)
def test_an_answer_that_a_reward_cannot_use_is_found_before_training(
    job, tmp_path, reward, answer, message
):
    data = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [*cases.QUESTIONS, {"prompt": "?", "answer": answer}]
    )
    with pytest.raises(nt.NibbletuneError, match=f"line 7: .*{message}"):
        cases.train(tmp_path / "run", **job("grpo", data=data, reward=reward))


@pytest.mark.parametrize(
    ("row", "fault", "message"),
    [
        (0, lambda: [1 / 0], "raised ZeroDivisionError"),
        (5, lambda: [math.nan], "returned nan"),
        (5, lambda: ["1"], "returned '1'"),
        (4, list, "returned 0 scores for 3 completions"),
    ],
)
def test_a_faulty_reward_stops_the_run_at_its_row_and_can_be_mended(
    job, tmp_path, row, fault, message
):
    def faulty(completion_ids, answer):
        scores = zip(cases.low_tokens(completion_ids), answer, strict=True)
        return [x for score, a in scores for x in (fault() if a == str(row) else [score])]

    settings = job("grpo", shuffle=False)
    with pytest.raises(nt.NibbletuneError, match=f"line {row + 1}: the reward <faulty> {message}"):
        cases.train(tmp_path / "run", **settings | {"reward": faulty})
    assert (tmp_path / f"run/checkpoints/step-00000{row // 4}").is_dir()
    for run in ("run", "unbroken"):
        cases.train(tmp_path / run, **settings, resume=True)
    assert len({(tmp_path / run / cases.ADAPTER).read_bytes() for run in ("run", "unbroken")}) == 1


def test_turns_reach_a_reward_as_turns_and_samples_reach_the_report_as_text(job, tmp_path):
    asked = [{"role": "user", "content": "<script>Hi"}]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": asked, "Level": 2.5}])
    seen = {}

    async def reward(**arguments):
        seen.update(arguments)
        return [0, None, 7]

    cases.train(tmp_path / "run", **job("grpo", data=data, reward=reward, samples=1))
    assert (seen["prompts"], seen["Level"]) == ([asked] * 3, [2.5] * 3)
    assert [turn["role"] for (turn,) in seen["completions"]] == ["assistant"] * 3
    report = (tmp_path / "run/report.html").read_text()
    assert "Worst sample" in report and "<td>7</td>" in report and "<script>" not in report


def test_equal_rewards_cost_no_backward_pass_and_are_reported(job, tmp_path, caplog, monkeypatch):
    original = SummedLoss.token_losses

    def without_gradients(*arguments):
        losses = original(*arguments)
        assert not losses.requires_grad
        return losses

    monkeypatch.setattr(SummedLoss, "token_losses", without_gradients)
    cases.train(tmp_path / "run", **job("grpo", reward="exact", max_steps=4))
    assert caplog.text.count("For 10 of 10 prompts, all the samples had equal rewards") == 1


def test_a_run_never_brings_its_own_code(job, call, result, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "def long(completions, **_): return [len(text) for text in completions]\n"
    )
    settings = job("grpo", reward=[f"{file}:long", "number"], max_steps=1)
    cases.train(tmp_path / "run", **settings)
    (tmp_path / "ran").unlink()
    scoring = ["eval", tmp_path / "run", "--data", settings["data"], "--max-new-tokens", 3]
    status, _, notes = call(*scoring)
    assert status and "name them with --reward" in notes
    status, _, notes = call("train", tmp_path / "run/recipe.yml", "--out", tmp_path / "again")
    assert status and "runs only if you name it" in notes
    alone = shutil.copy(tmp_path / "run/recipe.yml", tmp_path / "downloaded.yml")
    assert "runs only if you name it" in call("train", alone, "--out", tmp_path / "again")[2]
    assert not (tmp_path / "ran").exists()
    assert result(*scoring, "--reward", f"{file}:long")["base"]["reward"] > 0


def test_axolotls_rl_recipes(llama, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text("def one(prompts, **_): return list(range(len(prompts)))")
    renamed = [{"q": r["prompt"], "good": r["chosen"], "bad": r["rejected"]} for r in cases.PAIRS]
    fields = {"field_prompt": "q", "field_chosen": "good", "field_rejected": "bad"}
    grpo = {"reward_funcs": ["rewards.one"], "num_generations": 2, "max_completion_length": 3}
    recipes = {
        "dpo": (renamed, fields | {"chosen_format": "{chosen}"}, {"rl_beta": 0.3}, 2),
        "kto": (cases.RATED, "chatml.prompt_pairs", {"rl_beta": 0.3, "kto_desirable_weight": 1}, 2),
        "grpo": (cases.QUESTIONS, None, {"trl": grpo | {"beta": 0.3, "use_vllm": True}}, 3),
    }
    for name, (rows, kind, more, steps) in recipes.items():
        data = [{"path": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "type": kind}]
        keys = {"base_model": str(llama), "datasets": data, "rl": name, "output_dir": name}
        keys |= {"adapter": "qlora", "lora_target_linear": True, "micro_batch_size": 4}
        (tmp_path / "recipe.yml").write_text(yaml.safe_dump(keys | more | {"lora_dropout": 0.05}))
        found = result("train", "recipe.yml", "--samples", 0)
        assert (found["objective"], found["steps"]) == (name, steps)
        assert yaml.safe_load((tmp_path / name / "recipe.yml").read_text())["beta"] == 0.3


def test_a_thought_that_the_template_opens_must_end_before_an_answer_counts(job, tmp_path):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    template = template.replace(
        "{{ m.content }}", "{{ '<think></think>' * (m.role == 'assistant') }}{{ m.content }}"
    )
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Hi", "answer": ".*"}])
    thinking = tiny.save_model(tmp_path / "thinking", template=template)
    models = (job("grpo")["model"], thinking)
    assert [nt.evaluate(m, data, reward="regex", max_new_tokens=3).reward for m in models] == [1, 0]


def test_a_grpo_run_is_asked_and_scored_as_it_was_trained(job, gpt2, tmp_path):
    rows = [{"question": f"{n}+1?", "reply": str(n + 1) * (n < 3)} for n in range(4)]
    plain = tiny.write_jsonl(tmp_path / "plain.jsonl", rows)
    told = tiny.write_jsonl(
        tmp_path / "told.jsonl", [row | {"system": "Be brief."} for row in rows]
    )
    for data, remembered in ((plain, {"separator": "\n"}), (told, {"system": "Be brief."})):
        settings = job("grpo", model=gpt2, data=data, reward="number", completion_column="reply")
        cases.train(run := tmp_path / data.stem, **settings)
        record = json.loads((run / "nibbletune.json").read_text())
        assert remembered.items() <= record["prompting"].items()
    score = nt.evaluate(run, plain)
    assert (score.objective, score.examples, score.answer_length) == ("grpo", 3, 5)
    (tmp_path / "text.txt").write_text("Any text at all.")
    assert nt.evaluate(run, tmp_path / "text.txt").objective == "supervised"
