"""The rows of each objective, as people write them, through `preview`."""

import json
import shutil

import objective_cases as cases
import pandas as pd
import pytest
import tiny

import nibbletune as nt

ASKED = [{"role": "user", "content": "Hi"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("Yes", "No"))
TEXTS = {"chosen": "Yes", "rejected": "No"}


def preview(llama, tmp_path, rows, **options):
    shown = nt.preview(llama, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), **options)
    return [(each.caption, each.text, each.supervised) for each in shown]


def turn(answer):
    return f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi"} | TEXTS,
        {"Instruction": "Hi", "input": "", "CHOSEN": "Yes", "Rejected": "No"},
        {"prompt": None, "question": "Hi", "chosen_response": "Yes", "rejected_response": "No"},
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"prompt": ASKED} | TEXTS,
        {"prompt": "Hi", "chosen": YES, "rejected": json.dumps(NO)},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Hi", "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"conversations": [{"from": "human", "value": "Hi"}]}
        | {key: {"from": "gpt", "value": text} for key, text in TEXTS.items()},
        {"prompt": "Hi", "chosen": ASKED + YES, "rejected": "No"},
        {"prompts": "Hi", "chosen": json.dumps(YES[0]), "rejected": ASKED + NO},
        {"messages": ASKED, "chosen": YES[0], "rejected": NO[0]},
    ],
    ids=str,
)
def test_a_pair_in_any_spelling_implies_dpo(llama, tmp_path, row):
    found = [(a, text.rstrip(), b) for a, text, b in preview(llama, tmp_path, [row])]
    assert found == [(key, turn(text), f"{text}<|im_end|>") for key, text in TEXTS.items()]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("name", ["dpo", "kto", "grpo"])
def test_a_table_gives_what_json_does(llama, result, tmp_path, name, suffix):
    rows = [row | {"prompt": row["prompt"].strip()} for row in cases.ROWS[name]]
    table, path = pd.DataFrame(rows).rename(columns=str.title), tmp_path / f"rows.{suffix}"
    getattr(table, {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}"))(path, index=False)
    flags = ["--model", llama, *["--objective", name] * (name == "grpo"), "--data"]
    expected = result("preview", *flags, tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert result("preview", *flags, path) == expected and expected[0]["caption"]


def test_only_what_follows_a_shared_beginning_is_judged(llama, tmp_path):
    rows = [{"chosen": "Q: Hi A: Nice one", "rejected": "Q: Hi A: No"}]
    rows.append({"chosen": ASKED + NO + ASKED + YES, "rejected": ASKED + NO + ASKED + NO})
    judged = [part for *_, part in preview(llama, tmp_path, rows)]
    assert judged == [" Nice one</s>", " No</s>", "Yes<|im_end|>", "No<|im_end|>"]
    for rejected in ("No", "Yeah", "Yes no"):
        with pytest.raises(nt.NibbletuneError, match=r"line 1: .*no prompt.*--prompt-column"):
            preview(llama, tmp_path, [{"ask": "Is it so?"} | TEXTS | {"rejected": rejected}])


def test_pairs_that_cannot_teach_are_skipped_and_counted(llama, tmp_path, capsys):
    changes = [{}, {"rejected": "Yes"}, {"chosen": " "}, {"prompt": "Hi" * 40}]
    changes.append({key: "a" * 40 + text for key, text in TEXTS.items()})
    assert (
        len(
            preview(llama, tmp_path, [{"prompt": "Hi"} | TEXTS | c for c in changes], max_length=40)
        )
        == 2
    )
    notes = capsys.readouterr().err
    assert "1 skipped (the answers are the same)" in notes and "1 skipped (empty chosen)" in notes
    assert "2 skipped (no answer within --max-length 40)" in notes


def test_a_file_that_trains_as_supervised_still_does(llama, tmp_path, caplog):
    rows = [{"instruction": "Hi", "output": "Maybe"} | TEXTS]
    assert [(a, b) for a, _, b in preview(llama, tmp_path, rows)] == [("", "Maybe<|im_end|>")]
    assert "pass --objective dpo" in caplog.text
    assert len(preview(llama, tmp_path, rows, objective="DPO")) == 2


def test_a_rating_is_of_the_last_answer(llama, tmp_path):
    rows = [{"messages": ASKED + NO + ASKED + YES, "vote": v} for v in ("👍", "Thumbs down", None)]
    found = preview(llama, tmp_path, rows, objective="kto", label_column="Vote")
    assert [(a, b) for a, _, b in found] == [("good", "Yes<|im_end|>"), ("bad", "Yes<|im_end|>")]
    with pytest.raises(nt.NibbletuneError, match="line 1: 'label' must be true or false, not 3"):
        preview(llama, tmp_path, [{"messages": ASKED + YES, "label": 3}], objective="kto")


def test_pairs_score_any_run_against_its_base_and_a_plain_model_by_likelihood(llama, run, tmp_path):
    rows = [{"prompt": "q" * n + "?", "chosen": "yes", "rejected": "no"} for n in (3, 6)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    score = nt.evaluate(run, data, generate=True, max_new_tokens=5)
    assert (score.reward_accuracy, score.likelihood_accuracy) == (
        1,
        1,
    ) and "exact_match" in score.metrics
    assert nt.evaluate(llama, data).metrics.keys() == {"likelihood_accuracy"}


def test_a_system_prompt_stays_beside_whole_conversations(llama, tmp_path):
    row = {
        "prompt": [{"role": "system", "content": "Be kind"}],
        "chosen": ASKED + YES,
        "rejected": ASKED + NO,
    }
    assert all("Be kind" in text for _, text, _ in preview(llama, tmp_path, [row]))


def test_thumbs_get_a_note(llama, tmp_path, caplog):
    preview(llama, tmp_path, [{"prompt": "Hi", "completion": "No", "label": "down"}])
    assert "pass --objective kto" in caplog.text


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_run_remembers_its_columns_for_data_that_has_them(job, tmp_path, name):
    names = {key: f"my_{key}" for key in cases.ROWS[name][0]}
    rows = [{names[key]: value for key, value in row.items()} for row in cases.ROWS[name]]
    data, usual = tiny.write_jsonl(tmp_path / "mine.jsonl", rows), job(name)
    flags = {f"{key}_column": own for key, own in names.items()}
    cases.train(tmp_path / "run", **usual | flags | {"data": data, "objective": name})
    scores = [nt.evaluate(tmp_path / "run", each) for each in (data, usual["data"])]
    assert scores[0] == scores[1] and scores[0].objective == name
    assert cases.train(tmp_path / "more", model=tmp_path / "run", data=data).objective == name


def test_a_run_of_the_first_release_still_takes_labels_for_nothing(run, tmp_path):
    old = shutil.copytree(run, tmp_path / "old")
    tiny.edit_json(old / "nibbletune.json", prompting=None)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", cases.RATED)
    assert [nt.evaluate(each, data).objective for each in (old, run)] == ["supervised", "kto"]
