import io
import json
import re

import pytest
import tiny

from nibbletune.decoding.style import Style
from nibbletune.jobs.generate import Dialogue

SHORT = ("--max-new-tokens", 8, "--device", "cpu", "--dtype", "float32")


def test_preview_shows_rows_as_the_model_sees_them(call, result, llama, tmp_path, monkeypatch):
    turns = [("user", "a\x1b[2J[red]"), ("assistant", "é1"), ("user", "b"), ("assistant", "2")]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    command = (
        "preview",
        "--model",
        llama,
        "--data",
        tiny.write_jsonl(tmp_path / "a.jsonl", [row] * 4),
    )
    first, _ = result(*command, "--rows", 2)
    stock = tiny.build_tokenizer().apply_chat_template(row["messages"], tokenize=False)
    assert (first["text"], first["supervised"]) == (stock.rstrip(), "é1<|im_end|>2<|im_end|>")

    _, stdout, stderr = call(*command)
    assert stdout.count("assistant\n[[é1<|im_end|>]]") == stdout.count(r"a\x1b[2J[red]") == 3
    assert "4 rows read" in stderr
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = re.findall("\x1b\\[1;32m(.*?)\x1b\\[0m", call(*command, "--rows", 1)[1])
    assert coloured == ["é1<|im_end|>", "2<|im_end|>"]


def test_labels_are_learnt_by_an_encoder_and_pointed_out_to_a_language_model(
    call, result, llama, tmp_path
):
    (tmp_path / "a.csv").write_text("Text,Label\ngood,yes\nbad,no\n")
    command = ("preview", "--data", tmp_path / "a.csv", "--model")
    for model in ([tiny.save_backbone(tmp_path / "bert", "bert")], [llama, "--task", "classify"]):
        assert [row["supervised"] for row in result(*command, *model)] == ["yes", "no"]
    assert "--task classify" in call(*command, llama)[2]


def test_chat_answers_each_line_and_remembers_until_cleared(call, result, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("qq?\n/clear\nqqq?\n\nq?\n/exit\nunread\n"))
    said = [turn["content"] for turn in result("chat", run, *SHORT)["messages"]]
    assert said[::2] == ["qqq?", "q?"]
    assert said[1] == result("generate", run, "--prompt", "qqq?", *SHORT)["text"]
    monkeypatch.setattr("sys.stdin", io.StringIO("q?\n"))
    assert call("chat", run, "--prompt", "qqq?", *SHORT)[:2] == (0, f"{said[1]}\n{said[3]}\n")


@pytest.fixture
def dialogue():
    def dialogue(model, system=None, tools=None):
        return Dialogue(str(model), system, tools, Style(30), None, "cpu", "float32")

    return dialogue


def prompts_of(dialogue):
    seen, add = [], dialogue.engine.add
    dialogue.engine.add = lambda a: seen.append(tiny.build_tokenizer().decode(a.prompt)) or add(a)
    return seen


def test_an_answer_is_passed_on_while_it_is_made(result, dialogue, llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "a b c"}])
    options = ("--max-steps", 40, "--lr", 0.02, "--out", tmp_path / "run")
    result("train", "--model", llama, "--data", data, *options)
    talk, pieces = dialogue(tmp_path / "run"), []
    passes = []
    talk.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    talk.answer("Hi", lambda text: pieces.append((text, len(passes))))
    assert "".join(text for text, _ in pieces) == "a b c\n"
    assert "".join(text for text, made in pieces if made < len(passes) - 1).startswith("a b")


def test_the_oldest_turns_make_way_and_the_system_message_stays(dialogue, run, caplog):
    talk = dialogue(run, system="Be brief")
    seen = prompts_of(talk)
    for letter in "ABC":
        talk.answer(letter * 50)
    second, third = (text for text in seen if "B" * 50 in text)
    assert "A" * 50 in second and "A" * 50 not in third
    assert third.startswith("<|im_start|>system\nBe brief")
    assert "no longer fit" in caplog.text


def test_tools_reach_the_prompt_or_are_refused(call, dialogue, llama, tmp_path):
    tools = tmp_path / "tools.json"
    tools.write_text(json.dumps([{"name": "add", "parameters": {"n": 1}}]))
    assert "drops the tools" in call("generate", llama, "--prompt", "a", "--tools", tools)[2]
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}])
    call(
        "train", "--model", llama, "--data", data, "--out", tmp_path / "run", "--template", "chatml"
    )
    talk = dialogue(tmp_path / "run", tools=tools)
    seen = prompts_of(talk)
    talk.answer("a")
    assert '{"name": "add", "parameters": {"n": 1}}' in seen[0]
