"""What training would teach a model to write is read back as the message that it came from."""

import pytest
import real_templates
import tiny

from nibbletune.data.answers import Answers
from nibbletune.data.chat import QUESTION, ChatFormat, stop_token_ids
from nibbletune.data.templates import template_for
from nibbletune.errors import NibbletuneError
from nibbletune.server import markup
from nibbletune.server.calls import Call
from nibbletune.server.replies import Reading, Reply, ReplyFormat

KINDS = {"city": "string", "zip": "string", "from": "integer", "hot": "boolean"}
KINDS |= {"hours": "array", "more": "object", "share": "number"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "-"} for name, kind in KINDS.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "-", "parameters": PARAMETERS}}
    for name in ("get", "get_time")
]
ARGUMENTS = {"city": 'Bø, "the (old) town"}\n  a < b', "zip": "150", "from": -2, "hot": False}
ARGUMENTS |= {"hours": [1, "a"], "more": {"k": True}, "share": 1.5e-7}
WEATHER, TIME = Call("get", ARGUMENTS), Call("get_time", {})
# One for each way of writing a call or a thought.
USUAL = ["qwen3", "qwen3_6", "llama3_2", "mistral_large_4", "gemma4_v5", "glm4_7", "gptoss"]
USUAL += ["olmo3_instruct", "deepseekv4_1_flash"]
FAMILIES = [
    pytest.param(family, marks=[pytest.mark.exhaustive] * (family not in USUAL))
    for family in real_templates.FAMILIES
    if not family.endswith("_training")
]


class Model:
    def __init__(self, tokenizer):
        self.tokenizer, self.answers = tokenizer, Answers(ChatFormat(tokenizer))
        self.form = ReplyFormat(tokenizer, self.answers)

    def writes(self, reply, tools):
        """None if the template has no way to."""
        message = {"content": reply.content}
        if reply.thought:
            message["reasoning_content"] = reply.thought
        if reply.calls:
            message["tool_calls"] = [
                {"id": f"call0000{place}", "type": "function", "function": call._asdict()}
                for place, call in enumerate(reply.calls)
            ]
        try:
            text = markup.taught(self.answers, message, tools)
        except NibbletuneError:
            return None
        for stop in self.tokenizer.convert_ids_to_tokens(stop_token_ids(self.tokenizer)):
            text = text.removesuffix(stop)
        return text

    def read(self, text, tools=TOOLS):
        """Also checks that a stream would never have to take anything back."""
        lead = self.answers.lead([QUESTION], tools)
        after_lead = bool(lead.strip()) and text.startswith(lead)
        text, reading = text.removeprefix(lead * after_lead), Reading(self.form, tools)
        whole = reading.reply(text, after_lead=after_lead, is_whole=True)
        for end in range(len(text) + 1):
            part = reading.reply(text[:end], after_lead=after_lead, is_whole=False)
            assert whole.thought.startswith(part.thought), text[:end]
            assert whole.content.startswith(part.content), text[:end]
        return whole


def is_beyond_us(family, reply):
    if family == "lfm2_2_5_vl_v2":  # it does not escape the quotes in a text
        return WEATHER in reply.calls
    return family.startswith("muse_spark") and reply.content and reply.calls  # in a channel


@pytest.mark.parametrize("family", FAMILIES)
def test_real_templates(family):
    model = Model(real_templates.tokenizer_of(family))
    replies = [
        Reply(content="Sun, to=day <3 [or] {so}"),
        Reply("Let me see.", "Sun."),
        Reply(calls=[WEATHER]),
        Reply(calls=[TIME]),
        Reply(calls=[WEATHER, TIME]),
        Reply(content="I will look.", calls=[TIME, WEATHER]),
        Reply("Let me see.", calls=[WEATHER]),
    ]
    tools = TOOLS if model.writes(Reply(calls=[TIME]), TOOLS) else []
    assert tools or family not in USUAL
    for reply in replies:
        if (reply.calls and not tools) or is_beyond_us(family, reply):
            continue
        if (text := model.writes(reply, tools)) is not None:
            found = model.read(text, tools)
            assert (found.thought, found.content.strip(), found.calls) == (
                reply.thought,
                reply.content,
                list(reply.calls),
            ), text


@pytest.fixture(scope="module")
def chatml():
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = template_for("chatml", tokenizer)
    return Model(tokenizer)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "get", "arguments": {"city": "Os',
        '<tool_call>\n{"name": "get_rich", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "get", "arguments": {"from": NaN}}\n</tool_call>',
        '<tool_call>\n{"name": "get", "arguments": [1]}\n</tool_call>',
        "Write <tool_call> to call one.",
    ],
)
def test_a_malformed_call_or_an_unknown_tool_stays_text(chatml, text):
    assert chatml.read(text) == ("", text, [])


def test_a_call_may_differ_from_the_template_in_its_spaces(chatml):
    text = 'So: <tool_call>{"name":"get_time","arguments":{ }}</tool_call> Done.'
    assert chatml.read(text) == ("", "So: Done.", [TIME])


def test_text_before_a_call_is_not_held_back(chatml):
    reading = Reading(chatml.form, TOOLS)
    part = reading.reply("<think>\nHm\n</think>\n\nWait.\n<tool_", after_lead=False, is_whole=False)
    assert part == ("Hm", "Wait.", [])


def test_tagged_arguments_that_are_cut_short_make_no_call():
    model = Model(real_templates.tokenizer_of("qwen3_coder"))
    text = model.writes(Reply(calls=[WEATHER]), TOOLS)
    assert model.read(text).calls == [WEATHER]
    assert model.read(text.partition("<parameter=hot")[0]).calls == []
