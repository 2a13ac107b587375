from itertools import groupby

import pytest
import tiny

import nibbletune as nt
from nibbletune.data.examples import encode_prompt, load_dataset
from nibbletune.data.records import Columns

EXCHANGE = {"prompt": "Hi", "completion": "Yo"}
# The answers also appear in other turns, where a search for their text would find them.
CONVERSATION = {
    "messages": [
        {"role": role, "content": content}
        for role, content in [
            ("system", "one"),
            ("user", "one or two?"),
            ("assistant", "one"),
            ("user", "two"),
            ("assistant", "two é"),
            ("user", "unanswered"),
            ("assistant", ""),
        ]
    ]
}


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer, max_length=999):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return load_dataset(path, tokenizer, max_length, Columns())

    return load


def shown(example, tokenizer):
    """The example's text, with what is trained on in brackets."""
    pairs = zip(example.supervised.tolist(), example.tokens.tolist(), strict=True)
    return "".join(
        ("[{}]" if trained else "{}").format(tokenizer.decode([token for _, token in part]))
        for trained, part in groupby(pairs, key=lambda pair: pair[0])
    )


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        (EXCHANGE, None, "<s>Hi[Yo</s>]"),
        ({"prompt": "Hi", "completion": "Yo</s>"}, None, "<s>Hi[Yo</s>]"),
        ({"text": "Hi"}, tiny.CHAT_TEMPLATE, "<s>[Hi</s>]"),
        (
            EXCHANGE,
            tiny.CHAT_TEMPLATE,
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Yo<|im_end|>]",
        ),
        (
            CONVERSATION,
            None,
            "<s>System:\none\n\nUser:\none or two?\n\nAssistant:\n[one</s>]\n\n"
            "User:\ntwo\n\nAssistant:\n[two é</s>]",
        ),
        (
            CONVERSATION,
            "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}</s>"
            "{% else %}({{ m.content }}){% endif %}{% endfor %}",
            "<s>(one)(one or two?)[ one</s>](two)[ two é</s>]",
        ),
        (EXCHANGE, "{% for m in messages %}{{ m.content }};{% endfor %}", "Hi;[Yo</s>]"),
    ],
)
def test_loss_falls_on_answers_and_their_end_tokens(load, row, template, expected):
    tokenizer = tiny.build_tokenizer(template, adds_bos=True)
    (example,) = load([row], tokenizer).examples
    assert shown(example, tokenizer) == expected


@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE])
def test_generation_starts_from_the_prompt_that_training_saw(load, template):
    tokenizer = tiny.build_tokenizer(template, adds_bos=True)
    (example,) = load([EXCHANGE], tokenizer).examples
    assert encode_prompt("Hi", tokenizer) == example.tokens[~example.supervised].tolist()


def test_so_it_does_when_a_token_would_span_the_join(load):
    tokenizer = tiny.build_tokenizer(None)
    tokenizer.add_tokens([" Yo"])
    (example,) = load([{"prompt": "Hi ", "completion": "Yo"}], tokenizer).examples
    assert shown(example, tokenizer) == "Hi [Yo</s>]"


def test_a_text_file_is_cut_into_windows(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"abcd\r\n\r\nefgh")
    tokenizer = tiny.build_tokenizer()
    examples = load_dataset(tmp_path / "notes.txt", tokenizer, 4, Columns()).examples
    assert [shown(example, tokenizer) for example in examples] == ["a[bcd]", "\n[\nef]", "g[h]"]


def test_rows_that_are_cut_or_skipped_are_counted(load):
    rows = [
        EXCHANGE,
        {"prompt": "Hi", "completion": "far too long"},
        {"prompt": "far too long", "completion": "Yo"},
        {"prompt": "Hi", "completion": " "},
    ]
    summary = load(rows, tiny.build_tokenizer(None), max_length=6).summary()
    assert "2 examples, 11 tokens, 7 supervised" in summary
    assert "1 skipped (no answer within --max-length 6)" in summary
    assert "1 skipped (empty completion)" in summary
    assert "1 cut short" in summary


@pytest.mark.parametrize("rows", [[], [{"messages": [{"role": "user", "content": "Hi"}]}]])
def test_nothing_to_learn_is_an_error(load, rows):
    with pytest.raises(nt.NibbletuneError, match="Nothing to learn"):
        load(rows, tiny.build_tokenizer())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages[1:] %}{{ m.content }}{% endfor %}", "drops the system message"),
        ("{{ raise_exception('No system turns') }}", "refuses this: No system turns"),
    ],
)
def test_a_template_that_drops_or_refuses_a_turn_is_an_error(load, template, message):
    with pytest.raises(nt.NibbletuneError, match=f"line 1: .*{message}"):
        load([CONVERSATION], tiny.build_tokenizer(template))
