"""Under every real template, the text before a trained answer is the prompt that asks for it."""

import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pytest
import tiny
from modelfiles import prompt_from
from real_templates import FAMILIES, tokenizer_of

import nibbletune as nt
from nibbletune.data.answers import Answers
from nibbletune.data.chat import ChatFormat, stop_token_ids
from nibbletune.data.encoding import encode_prompt
from nibbletune.data.templates import template_for
from nibbletune.formats import ollama
from nibbletune.formats.gguf import vocabulary
from nibbletune.formats.prompting import Prompting

MOST_USED = {"llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "gemma3"}
MOST_USED |= {"gemma4_v10", "gptoss", "mistral", "deepseek_r1_distill", "glm4_7", "phi4"}
MOST_USED |= {"nemotron_3_nano", "olmo3_think", "smollm2", "smolvlm", "deepseekv3_v2"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(port, text="", **more):
    function = {"name": "tide", "arguments": {"port": port}}
    call = {"id": f"call{port}0", "type": "function", "function": function}
    result = {"role": "tool", "content": "4 m", "name": "tide", "tool_call_id": call["id"]}
    return [assistant(text, tool_calls=[call], **more), result]


PORT = {"type": "string", "description": "A harbour"}
SCHEMA = {"type": "object", "properties": {"port": PORT}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The next high water", "parameters": SCHEMA}
TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2 é"), user("Q3"), assistant("A3")]
ROWS = {
    "plain": {"messages": TURNS[:2]},
    "turns": {"messages": TURNS},
    "system": {"messages": [{"role": "system", "content": "Be brief"}, *TURNS[:4]]},
    "thinking": {
        "messages": [
            *(user("Q1"), assistant("A1", reasoning_content="T1")),
            *(user("Q2"), assistant("A2", reasoning_content="T2")),
        ]
    },
    "inline": {"messages": [user("Q1"), assistant("<think>\nT1\n</think>\n\nA1"), *TURNS[2:4]]},
    "tools": {
        "messages": [user("Q1"), *calling("Oban"), *TURNS[1:3], *calling("Wick"), assistant("A2")],
        "tools": [{"type": "function", "function": TIDE}],
    },
    "announced": {
        "messages": [user("Q1"), *calling("Oban", "A0"), assistant("A1")],
        "tools": [{"type": "function", "function": TIDE}],
    },
}
LISTED = Path(__file__).with_name("refused_rows.txt").read_text().splitlines()
REFUSED = {family: kinds for family, *kinds in map(str.split, LISTED) if family != "#"}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(family, marks=() if family in MOST_USED else pytest.mark.exhaustive)
        for family in FAMILIES
    ],
)
def family(request):
    return request.param


def trained_answers(examples):
    """Each with the tokens before it."""
    for example in examples:
        tokens, done = example.tokens.tolist(), 0
        for is_trained, run in groupby(example.supervised.tolist()):
            start, done = done, done + len(list(run))
            if is_trained:
                yield tokens[:start], tokens[start:done]


def read(row, tokenizer, folder):
    """With the fix that a refusal names, if there is one."""
    path = tiny.write_jsonl(folder / "row.jsonl", [row])
    try:
        return tiny.read_examples(path, tokenizer)[0], None
    except nt.NibbletuneError as error:
        fix = re.search(r"Train with --template (\w+)", str(error))[1]
    tokenizer.chat_template = template_for(fix, tokenizer)
    return tiny.read_examples(path, tokenizer)[0], fix


@pytest.mark.parametrize("kind", ROWS)
def test_each_answer_is_trained_once_after_the_prompt_for_its_history(
    family, kind, tmp_path, caplog
):
    tokenizer, messages = tokenizer_of(family), ROWS[kind]["messages"]
    tools = ROWS[kind].get("tools", [])
    examples, fix = read(ROWS[kind], tokenizer, tmp_path)
    refused = REFUSED.get(family, REFUSED.get(family.removesuffix("_training")))
    if refused is not None:  # a later TRL may have more templates
        assert (bool(fix), fix == "thinking") == (
            kind in refused or f"{kind}*" in refused,
            f"{kind}*" in refused,
        )

    caplog.clear()
    stops = stop_token_ids(tokenizer)
    modelfile = ollama.modelfile(tokenizer, stops, Prompting(), ChatFormat(tokenizer).prompt)
    bos = tokenizer.bos_token * vocabulary.adds_bos(tokenizer)
    answered = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    found = sorted(trained_answers(examples), key=lambda pair: len(pair[0]))
    for index, (before, answer) in zip(answered, found, strict=True):
        history, prompt = messages[:index], tokenizer.decode(before)
        assert before == encode_prompt(history, tools, tokenizer)
        assert prompt == (stock_prompt(tokenizer, history, tools) or prompt)
        if "TEMPLATE" not in modelfile:
            assert "no simple form for Ollama" in caplog.text
        elif bos + prompt_from(modelfile, history) != prompt:
            limit = "tools" if tools else "thoughts"
            assert kind not in ("plain", "turns", "system")
            assert re.search(f"the Modelfile's does not .*{limit}", caplog.text)

        written = tokenizer.decode(answer)
        words = r"[AT]\d|Oban|Wick"
        assert sorted(re.findall(words, written)) == sorted(
            re.findall(words, re.sub(r"call\w+0", "", str(messages[index])))
            + re.findall(r"call(\w+)0", written)
        )
        assert answer[-1] in stops or not ChatFormat(tokenizer).closing_token


@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5", "qwen3", "gemma3", "mistral", "glm4moe"])
def test_a_template_that_leaves_earlier_turns_alone_takes_one_example_and_one_rendering(
    name, tmp_path, monkeypatch
):
    tokenizer, counts = tokenizer_of(name), []
    render, calls = tokenizer.apply_chat_template, []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k)
    )
    for rows in (1, 11):
        calls.clear()
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", [ROWS["turns"]] * rows)
        assert len(tiny.read_examples(path, tokenizer)[0]) == rows
        counts.append(len(calls))
    assert counts[1] - counts[0] == 10


SYSTEM_LAST = (
    "{% set own = messages[0].role == 'system' %}{% for m in messages[own | int:] %}"
    "{% if m.role == 'user' %}({{ messages[0].content ~ ': ' if own and loop.last else '' }}"
    "{{ m.content }}){% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def test_a_system_prompt_that_is_written_only_before_the_last_question(tmp_path):
    tokenizer = tiny.build_tokenizer(SYSTEM_LAST)
    examples, _ = read(ROWS["system"], tokenizer, tmp_path)
    assert [tiny.shown(example, tokenizer) for example in examples] == [
        "(Be brief: Q1)[A1</s>]",
        "(Q1)A1</s>(Be brief: Q2)[A2 é</s>]",
    ]
    modelfile = ollama.modelfile(tokenizer, [], Prompting(), ChatFormat(tokenizer).prompt)
    assert prompt_from(modelfile, ROWS["system"]["messages"][:4]) == "(Q1)A1</s>(Be brief: Q2)"
    assert prompt_from(modelfile, TURNS[:3]) == "(Q1)A1</s>(Q2)"


@pytest.mark.parametrize("system", ["Be\nbrief", '"a" """ {{ .b }} \\ \u00a0\t"'])
def test_the_modelfile_has_the_system_prompt_of_the_run(system):
    tokenizer = tiny.build_tokenizer()
    modelfile = ollama.modelfile(
        tokenizer, [], Prompting(system=system), ChatFormat(tokenizer).prompt
    )
    for given in (system, "Another"):
        history = [{"role": "system", "content": given}, *TURNS[:3]]
        asked = history[given == system :]
        assert prompt_from(modelfile, asked) == stock_prompt(tokenizer, history, [])


def test_a_template_that_go_cannot_follow_is_left_out_with_a_note(caplog):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    tokenizer = tiny.build_tokenizer(numbered)
    modelfile = ollama.modelfile(tokenizer, [], Prompting(), ChatFormat(tokenizer).prompt)
    assert "TEMPLATE" not in modelfile and "no simple form" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen2_5"])
def test_an_answer_never_changes_the_last_token_of_its_prompt(name, tmp_path):
    """Two line breaks are one token, and each prompt ends in one line break."""
    tokenizer = tokenizer_of(name)
    tokenizer.add_tokens(["\n\n"])
    messages = [TURNS[0], assistant("\nA1"), *TURNS[2:4]]
    examples, _ = read({"messages": messages}, tokenizer, tmp_path)
    assert sorted((before for before, _ in trained_answers(examples)), key=len) == [
        encode_prompt(messages[:index], [], tokenizer) for index in (1, 3)
    ]


def test_a_row_whose_later_answers_do_not_fit_counts_as_truncated_once(tmp_path):
    tokenizer, messages = tokenizer_of("qwen3_5_think"), TURNS * 20
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    examples, summary = tiny.read_examples(path, tokenizer, max_length=150)
    prompts = [encode_prompt(messages[:index], [], tokenizer) for index in range(1, 21, 2)]
    assert [before for before, _ in trained_answers(examples)] == [
        prompt for prompt in prompts if len(prompt) < 150
    ]
    assert "1 rows read (messages), 1 truncated, 0 skipped" in summary


def stock_prompt(tokenizer, history, tools):
    """None if the template wants the messages in another form than the usual one."""
    with suppress(Exception):
        options = {"tokenize": False, "add_generation_prompt": True}
        text = tokenizer.apply_chat_template(history, tools or None, **options)
        return text if "Q1" in text and ("Oban" in text) == ("Oban" in str(history)) else None
    return None


@pytest.mark.parametrize(
    ("family", "lead"),
    [("glm4_7", "</think>"), ("nemotron_3_nano", "\n</think>\n"), ("llama3_2", "")],
)
def test_what_is_taught_before_every_answer_is_known_to_be_no_part_of_it(family, lead):
    assert Answers(ChatFormat(tokenizer_of(family), None)).lead([user("Hi")], []) == lead
