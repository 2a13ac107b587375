import pytest

import nibbletune as nt
from nibbletune.data.records import Columns, Conversation, Exchange, Text, read_records

CLEAN = '{"prompt": "é?", "completion": "007"}\n{"text": "a\u2028b"}\n'


def read(tmp_path, content, name="rows.jsonl", **columns):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [record for _, record in read_records(path, Columns(**columns))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n \n" + CLEAN.replace("\n", " \n\n"),
        CLEAN.rstrip(),
        CLEAN.replace("prompt", "Prompt").replace("text", "TEXT "),
        CLEAN.replace("{", '{"id": 3, "messages": null, '),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content, "ROWS.JSONL") == [Exchange("é?", "007"), Text("a\u2028b")]


def test_numbers_stay_as_written(tmp_path):
    assert read(tmp_path, '{"prompt": 1e3, "completion": 1.50}') == [Exchange("1e3", "1.50")]


def test_roles_may_have_any_case(tmp_path):
    (record,) = read(tmp_path, '{"messages": [{"Role": "User", "Content": "Hi"}]}')
    assert record == Conversation([{"role": "user", "content": "Hi"}])


def test_columns_can_be_named(tmp_path):
    row = '{"Q": "a", "A": "b", "text": "c"}'
    assert read(tmp_path, row, prompt="q", completion="A") == [Exchange("a", "b")]
    assert read(tmp_path, row, text="Q") == [Text("a")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", ', "not valid JSON"),
        ('["a"]', "must be a JSON object"),
        ('{"q": "a"}', "found: q.*--prompt-column"),
        ('{"prompt": "a"}', "'completion' is missing"),
        ('{"prompt": "a", "completion": null}', "must be text, not null"),
        ('{"text": "a", "Text": "b"}', "differ only in case"),
        ('{"text": "\\ud800"}', "half of an escaped"),
        ('{"system": "a", "prompt": "b", "completion": "c"}', "'system' column"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', "'weight'"),
        ('{"messages": "hi"}', "must be a list"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "role 'robot'"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "function calls"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, message):
    with pytest.raises(nt.NibbletuneError, match=rf"rows\.jsonl, line 4.*{message}"):
        read(tmp_path, CLEAN + "\n" + line)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(nt.NibbletuneError, match="not UTF-8"):
        read(tmp_path, "café".encode(encoding), "notes.txt")


def test_another_kind_of_file_is_named(tmp_path):
    with pytest.raises(nt.NibbletuneError, match=r"\.jsonl or \.txt"):
        read(tmp_path, "a,b", "rows.csv")
