"""A run, and a model that is merged from it, are asked as they were taught."""

import json
import shutil
from datetime import date

import pytest
import tiny
import torch
from modelfiles import prompt_from
from real_templates import FOLDER

import nibbletune as nt
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.style import Style
from nibbletune.formats.run import read_record
from nibbletune.jobs.generate import Dialogue
from nibbletune.jobs.train.inputs import Inputs, objective_and_reader
from nibbletune.models.sources import resolve

EXACT = ("--device", "cpu", "--dtype", "float32")
OPENS_A_THOUGHT = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n").replace(
    "m.content", "m.content.split('</think>')[-1]"
)


@pytest.fixture
def train(result, tmp_path):
    def train(model, rows, *flags, steps=0):
        data, out = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
        flags = ("--max-steps", steps, "--samples", 0, "--overwrite", *EXACT, *flags)
        result("train", "--model", model, "--data", data, "--out", out, *flags)
        return out

    return train


@pytest.fixture
def asked(result, monkeypatch):
    """The text that `generate` gives to a model."""

    def asked(model, *flags):
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "add", lambda _, a: seen.append(a.prompt) or a.finish("stop"))
            result("generate", model, "--prompt", "Hi", *flags)
        return tiny.build_tokenizer().decode(seen[0])

    return asked


def as_an_older_run(run):
    record = json.loads((run / "nibbletune.json").read_text())
    del record["prompting"]
    (run / "nibbletune.json").write_text(json.dumps(record))
    tiny.edit_json(run / "tokenizer_config.json", nibbletune_prompting=None)


def test_a_shared_system_prompt_and_the_columns_are_remembered(
    train, result, asked, llama, tmp_path
):
    rows = [{"system": "Be ```brief```", "q": f"Hi{n}", "a": "Yo"} for n in range(2)]
    run = train(llama, rows, "--prompt-column", "q", "--completion-column", "a")
    result("merge", run, "--out", tmp_path / "merged")
    result("merge", run, "--out", tmp_path / "gguf", "--format", "gguf")
    turn = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    expected = "<|im_start|>system\nBe ```brief```<|im_end|>\n" + turn
    assert asked(run) == asked(tmp_path / "merged") == expected
    assert asked(run, "--system", "") == turn
    assert "brief" not in asked(run, "--system", "Other")
    modelfile = (tmp_path / "gguf/Modelfile").read_text()
    assert prompt_from(modelfile, [{"role": "user", "content": "Hi"}]) == expected
    assert "````text\nBe ```brief```\n````" in (run / "README.md").read_text()

    def loss(model, rows):
        data = tiny.write_jsonl(tmp_path / "held-out.jsonl", rows)
        return result("eval", model, "--data", data, *EXACT)["loss"]

    whole = loss(run, rows)
    assert loss(run, [{"q": row["q"], "a": "Yo"} for row in rows]) == whole
    assert loss(run, [{"question": row["q"], "answer": "Yo"} for row in rows]) == whole
    assert loss(tmp_path / "merged", rows) == pytest.approx(whole, rel=1e-4)
    assert loss(run, [row | {"system": "Other"} for row in rows]) != whole


@pytest.mark.parametrize("other", [{"system": "B"}, {"system": None}])
def test_a_system_prompt_that_some_rows_lack_is_not_remembered(train, asked, llama, other):
    row = {"system": "A", "prompt": "Hi", "completion": "Yo"}
    assert "system" not in asked(train(llama, [row, row | other]))


def test_the_line_break_after_a_question_is_remembered(train, result, asked, tmp_path):
    base = tiny.save_model(tmp_path / "base", template=None)
    assert asked(base) == asked(train(base, [{"text": "ab"}])) == "Hi"
    assert asked(train(base, [{"prompt": "a", "completion": "b"}])) == "Hi"
    run = train(base, [{"question": "a", "answer": "b"}])
    result("merge", run, "--out", tmp_path / "merged")
    result("merge", run, "--out", tmp_path / "gguf", "--format", "gguf")
    modelfile = (tmp_path / "gguf/Modelfile").read_text()
    assert asked(run) == asked(tmp_path / "merged") == "Hi\n"
    assert prompt_from(modelfile, [{"role": "user", "content": "Hi"}]) == "Hi\n"

    as_an_older_run(run)
    assert asked(run) == "Hi"
    (row,) = result("preview", "--model", run, "--data", tmp_path / "rows.jsonl")
    assert row["text"] == "ab</s>"


def test_a_template_that_prints_the_date_keeps_the_day_of_training(train, asked, tmp_path):
    dated = "{{ strftime_now('%Y') }}" + tiny.CHAT_TEMPLATE
    run = train(tiny.save_model(tmp_path / "base", template=dated), [{"text": "ab"}])
    assert read_record(run).prompting.today <= date.today()
    tiny.edit_json(run / "nibbletune.json", prompting={"today": "1999-01-02"})
    assert asked(run).startswith("1999<|im_start|>")


CALL = json.dumps({"name": "f", "arguments": {"a": 1}})
SHAREGPT = [("human", "a"), ("gpt", "b"), ("function_call", CALL)]
TURNS = [{"role": role, "content": "c"} for role in ("user", "assistant") * 2]
CHANGED_ROWS = [
    {"question": "a", "answer": "b", "label": False},
    {"prompt": "", "completion": "b"},
    {"conversations": [{"from": who, "value": what} for who, what in SHAREGPT]},
    {"messages": [TURNS[0], TURNS[1] | {"train": False}, *TURNS[2:]]},
    {"messages": [TURNS[0], TURNS[1] | {"thinking": "d"}, *TURNS[2:]]},
    {"messages": TURNS, "tools": [{"name": "f", "description": None}]},
]


@pytest.mark.parametrize(
    ("family", "rows", "digest"),
    [
        (None, CHANGED_ROWS[:2], "e243f2c405bf1a1b"),
        ("qwen3_5_think", CHANGED_ROWS, "671c954b738d90d7"),
    ],
)
def test_an_older_run_resumes_on_the_tokens_that_its_release_made(
    run, tmp_path, family, rows, digest
):
    """The digests are those that the release without a record of prompting wrote."""
    template = family and (FOLDER / f"{family}.jinja").read_text(encoding="utf-8")
    base = tiny.save_model(tmp_path / "base", template=template, max_position_embeddings=2048)
    as_an_older_run(older := shutil.copytree(run, tmp_path / "older"))
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    config = nt.TrainConfig(model=base, data=data, out=older, resume=True, max_length=2048)
    *_, reader = objective_and_reader(config, resolve(base), read_record(older))
    read = Inputs.read(config, resolve(base), reader, None).data
    assert read.tallies[0].digest.startswith(digest)
    assert read.prompting.legacy


def test_an_empty_thought_is_not_shown_and_a_real_one_leaves_the_history(train, tmp_path):
    base = tiny.save_model(tmp_path / "base", template=OPENS_A_THOUGHT)
    rows = [{"prompt": "A", "completion": "no"}, {"prompt": "B", "completion": "hm</think>so"}]
    run = train(base, rows, "--lr", 0.02, steps=120)
    talk, pieces = Dialogue(str(run), None, None, Style(30), None, "cpu", "float32"), []
    assert talk.answer("A", pieces.append).text == "no" == "".join(pieces).rstrip()
    talk.turns.clear()
    assert talk.answer("B").text == "hm\n</think>\n\nso"
    assert talk.turns[1] == {"role": "assistant", "content": "so", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    "stored",
    [
        {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1},
        {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": True},
        {"suppress_tokens": list(range(4, 200)), "min_new_tokens": 30, "forced_eos_token_id": 1},
    ],
)
def test_a_temperature_of_zero_takes_the_likeliest_token_whatever_is_stored(llama, stored):
    model, tokens = tiny.load(llama), [10, 11, 10, 11]
    with torch.no_grad():
        for _ in range(25):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    model.generation_config.update(**stored)
    engines = [Engine(model), Engine(model)]
    engines[1].stepper = None  # which leaves the answer to transformers' loop
    for engine in engines:
        (answer,) = engine.run([Answer(tokens[:4], 25, [])])
        assert answer.tokens == tokens[4:]
    assert model.generation_config.to_dict().items() >= stored.items()


def test_the_encoding_reaches_each_command(call, result, llama, tmp_path):
    data, run = tmp_path / "a.csv", tmp_path / "run"
    data.write_bytes("Questions;Answers\nWhere?;Café\n".encode("cp1252"))
    given = ("--data", data, "--encoding", "cp1252")
    assert "--encoding" in call("preview", "--model", llama, "--data", data)[2]
    assert result("preview", "--model", llama, *given)[0]["supervised"] == "Café<|im_end|>"
    result("train", "--model", llama, *given, "--eval-data", data, "--out", run, "--max-steps", 0)
    assert result("eval", run, *given)["tokens"] == len("Café".encode()) + 1
    result("quantize", llama, "--calibration", *given[1:], "--out", tmp_path / "packed")
    result("merge", run, "--quant", "nf4", "--out", tmp_path / "merged")
