"""Through OpenAI's client, which checks each response against its types."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import serving
import task_cases
import tiny
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import BaseModel
from serving import MARKUP, PLACE, SYSTEM, TOOLS, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import nibbletune as nt


def generated(model, prompt, **options):
    return nt.generate(model, prompt, matmul="float", **PLACE, **options)


def essence(completion):
    return completion.usage.total_tokens, [
        (
            choice.finish_reason,
            choice.message.content or "",
            choice.message.model_extra.get("reasoning_content"),
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
        )
        for choice in sorted(completion.choices, key=lambda choice: choice.index)
    ]


@pytest.fixture
def chat(server):
    """Also asks for a stream, which must add up to the same."""

    def chat(message, **options):
        whole, state = server.chat(message, **options), ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in server.chat(message, stream=True, stream_options=usage, **options):
            state.handle_chunk(chunk)
        assert essence(state.current_completion_snapshot) == essence(whole)
        return whole

    return chat


def test_a_run_is_listed_before_its_base(server, tuned):
    assert [model.id for model in server.client.models.list()] == ["tuned", "base"]
    assert server.client.models.retrieve("base").id == "base"
    assert server.chat("Hi", model=str(tuned), max_tokens=1).model == "tuned"
    with pytest.raises(openai.NotFoundError, match="tuned, base"):
        server.chat("Hi", model="gpt-4")


def test_a_run_answers_as_it_was_taught_with_its_thought_apart(chat):
    answer = chat("Hi")
    (choice,) = answer.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm", MARKUP)
    assert choice.finish_reason == "stop"
    prompt = tiny.build_tokenizer().apply_chat_template(
        [{"role": "system", "content": SYSTEM}, user("Hi")], add_generation_prompt=True
    )
    assert answer.usage.prompt_tokens == len(prompt["input_ids"])
    assert answer.usage.completion_tokens == len(f"<think>\nHm\n</think>\n\n{MARKUP}".encode()) + 1


@pytest.mark.parametrize("system", ["", "Shout."])
def test_a_conversation_is_answered_as_generate_does(chat, tuned, system):
    turns = [
        user("a"),
        {"role": "assistant", "content": "b"},
        user([{"type": "text", "text": "c"}]),
    ]
    expected = generated(tuned, turns, system=system, max_new_tokens=12)
    answer = chat([{"role": "developer", "content": system}, *turns], max_completion_tokens=12)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.completion_tokens == expected.tokens


def test_the_base_answers_as_it_does_alone(chat, base):
    (choice,) = chat("Hi", model="base", max_tokens=4).choices
    assert choice.message.content == generated(base, "Hi", quant="nf4", max_new_tokens=4).text
    assert choice.finish_reason == "length"


def test_a_stop_text_is_left_out_and_the_context_ends_an_answer(chat):
    (choice,) = chat("Hi", stop=["never", "><b"]).choices
    assert (choice.message.content, choice.finish_reason) == ("<img src=x", "stop")
    assert chat("x" * 485, model="base", max_tokens=10**9).usage.total_tokens == 512


def test_seeded_answers_differ_and_repeat_whatever_else_is_asked(server, chat):
    options = {"model": "base", "temperature": 1, "max_tokens": 10}
    texts = [choice.message.content for choice in chat("Hi", n=3, seed=5, **options).choices]
    assert len(set(texts)) == 3
    requests = [options | {"seed": seed} for seed in (5, 6, 7)] + [{}]
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda request: server.chat("Hi", **request), requests * 3)
    assert [answer.choices[0].message.content for answer in answers] == [*texts, MARKUP] * 3


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_sampling_can_be_narrowed_to_the_likeliest_token(server, narrow):
    options = {"model": "base", "max_tokens": 10}
    narrowed = server.chat("Hi", temperature=2, extra_body=narrow, **options)
    assert narrowed.choices == server.chat("Hi", **options).choices


def test_a_call_comes_back_as_a_tool_call_and_can_be_answered(chat, tuned):
    (choice,) = chat("Rain?", tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("sky", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "Wet"}
    asked = chat([user("Rain?"), choice.message, result], tools=TOOLS, max_tokens=1)
    turns = [{"role": "system", "content": SYSTEM}, user("Rain?"), choice.message.to_dict(), result]
    prompt = AutoTokenizer.from_pretrained(tuned).apply_chat_template(
        turns, TOOLS, add_generation_prompt=True
    )
    assert asked.usage.prompt_tokens == len(prompt["input_ids"])


def test_tool_choice_forbids_or_forces_a_call(chat):
    assert chat("Hi", tools=TOOLS, tool_choice="none").choices[0].message.content == MARKUP
    parameters = {"properties": {"up": {"$ref": "#/$defs/up"}}, "required": ["up"]}
    parameters["$defs"] = {"up": {"const": 7}}
    go = {"type": "function", "function": {"name": "go", "parameters": parameters}}
    sky, named = {"type": "function", "function": {"name": "sky"}}, {"function": {"name": "go"}}
    for offered, wanted in (([go], "required"), ([sky, go], {"type": "function"} | named)):
        (choice,) = chat("Rain?", tools=offered, tool_choice=wanted).choices
        calls = [
            (call.function.name, call.function.arguments) for call in choice.message.tool_calls
        ]
        assert calls == [("go", '{"up": 7}')]


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    is_sure: bool


def test_an_answer_is_held_to_its_format(server, chat):
    parsed = server.client.chat.completions.parse(
        model="base", messages=[user("Hi")], response_format=Verdict
    )
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    (choice,) = chat("Hi", response_format={"type": "json_object"}, max_tokens=2).choices
    assert choice.message.content in ('{"', "{}")


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring the route
def test_a_completion_continues_the_bare_text(server, base):
    model, tokenizer = tiny.load(base, quant="nf4"), tiny.build_tokenizer()

    def continued(prompt):
        tokens = torch.tensor([tokenizer(prompt).input_ids])
        output = model.generate(tokens, max_new_tokens=16, do_sample=False, eos_token_id=[1, 3])
        return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)

    def complete(prompt, **options):
        options = {"model": "base", "temperature": 0} | options
        return server.client.completions.create(prompt=prompt, **options)

    one, two = continued("one"), continued("two")
    answer = complete(["one", "two"], n=2)
    assert [choice.text for choice in answer.choices] == [one, one, two, two]
    assert answer.usage.prompt_tokens == 6
    assert complete(tokenizer("two").input_ids, echo=True).choices[0].text == "two" + two
    # The client's type lacks the null that the unfinished chunks of this route have.
    lenient = openai.OpenAI(base_url=server.client.base_url, api_key=serving.KEY)
    chunks = lenient.completions.create(model="base", prompt="one", temperature=0, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == one
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]


def test_a_completion_keeps_the_space_that_its_tokenizer_would_drop(gpt2, tmp_path):
    core = Tokenizer(models.WordLevel({f"▁w{n}": n for n in range(tiny.VOCABULARY)}, "▁w2"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    folder = shutil.copytree(gpt2, tmp_path / "words")
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    with serving.running(folder) as server:
        assert server.models == ["words"]
        body = {"prompt": "w7 w8", "echo": True, "max_tokens": 2, "temperature": 0}
        assert len(server.ask("/v1/completions", body)[1]["choices"][0]["text"].split()) == 4
        status, error = server.ask("/v1/chat/completions", {"messages": [user("w7")] * 2})
        assert status == 400 and "no chat template" in error["message"]


def test_a_lead_is_no_part_of_the_answer(tmp_path):
    """This template opens a thought in the prompt, so a plain answer starts by closing it."""
    template = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>").replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}",
    )
    base, out = tiny.save_model(tmp_path / "base", template=template), tmp_path / "run"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "yes"}])
    nt.train(nt.TrainConfig(model=base, data=data, out=out, max_steps=40, lr=0.02, **PLACE))
    with serving.running(out) as server:
        plain = server.chat("Hi")
        assert essence(plain)[1] == [("stop", "yes", None, [])]
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 1}}}
        held = server.chat("Hi", response_format=schema)
        assert held.choices[0].message.content == "1"
        assert held.usage.prompt_tokens == plain.usage.prompt_tokens + len("</think>")


def test_predict_gives_the_rows_that_the_command_writes(server, tuned, tmp_path):
    rows = [{"prompt": "Hi", "id": 1}, {"prompt": " "}, {"prompt": "x" * 600}]
    rows += [
        {"messages": [user("Rain?")], "tools": TOOLS},
        *({"prompt": f"{n}"} for n in range(33)),
    ]
    data, out = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    nt.predict(tuned, data, out, max_new_tokens=9, matmul="float", **PLACE)
    _, answer = server.ask("/predict", {"rows": rows, "max_new_tokens": 9})
    assert answer["rows"] == task_cases.read_jsonl(out)
    assert answer["notes"][:2] == ["row 1: the answer stopped at the limit", "row 2: empty prompt"]
