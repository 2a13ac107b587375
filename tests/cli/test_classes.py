"""What the commands say about a classifier's labels, and about the text that they quote."""

import pytest
import tiny

import nibbletune as nt
from nibbletune.jobs import preview

CLEAR = "\x1b[2J"


@pytest.fixture
def previewed(call, llama, tmp_path):
    def previewed(counts):
        rows = [{"text": "a", "label": label} for label, n in counts.items() for _ in range(n)]
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        status, _, stderr = call("preview", "--model", llama, "--data", data, "--task", "classify")
        return status, stderr

    return previewed


@pytest.mark.parametrize("stray", ["good.", "good!", "go od", "goods", "godo", "goood"])
def test_classes_are_listed_and_a_near_twin_is_pointed_out(previewed, stray):
    _, said = previewed({"good": 8, "Good": 1, "bad": 7, stray: 1})
    assert "3 classes: 'bad' (7), " in said
    assert f"'{stray}' (1) looks like 'good' (9)" in said and said.count("looks like") == 1


@pytest.mark.parametrize(
    "counts",
    [
        {"A": 9, "A+": 1, "A-": 1},
        {"-1": 9, "1": 1, "11": 1},
        {"cat": 5, "bat": 4},
        {1.0: 2, 2.0: 2},
    ],
)
def test_classes_that_only_look_alike_are_left_in_peace(previewed, counts):
    status, said = previewed(counts)
    assert (status, "looks like" in said) == (0, False)


def test_preview_counts_the_classes_of_the_rows_that_it_does_not_check(previewed, monkeypatch):
    monkeypatch.setattr(preview, "_ROWS_CHECKED", 1)
    _, said = previewed({"first": 9000, "last": 2})
    assert "the first" in said and "'first' (9,000), 'last' (2)" in said


@pytest.mark.parametrize("scores", [[0.25, 3, 1.5], ["0,5", "1,5"], [-0.5, "1e-3", "N/A"]])
def test_scores_are_refused(previewed, scores):
    status, said = previewed(dict.fromkeys(scores, 3))
    assert status == 1 and "are scores" in said and "regression" in said


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_classifier_is_not_asked_for_text(call, llama, tmp_path, command):
    rows = [{"text": "a", "label": label} for label in "xy"]
    data, run = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    train = ("train", "--model", llama, "--data", data, "--out", run, "--max-steps", 0)
    assert "2 classes: 'x' (1), 'y' (1)" in call(*train, "--task", "classify")[2]
    call("merge", run, "--out", tmp_path / "merged")
    for model in (run, tmp_path / "merged"):
        status, _, said = call(command, model, "--prompt", "a")
        assert status == 1 and "is a classifier" in said


def test_escape_codes_are_spelt_out_in_summaries_notes_and_errors(
    call, previewed, llama, tmp_path, caplog
):
    said = [previewed({"a": 1, CLEAR: 1})[1]]
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / f"{CLEAR}.png").touch()
    tiny.write_jsonl(folder / "a.jsonl", [{"messages": [{"role": CLEAR, "content": "a"}]}])
    said.append(call("preview", "--model", llama, "--data", folder)[2])
    with pytest.raises(nt.NibbletuneError) as refusal:
        tiny.read_examples(folder, tiny.build_tokenizer())
    notes = [note for note in caplog.messages if "different answers" not in note]  # it quotes none
    for text in (*said, *notes, str(refusal.value)):
        assert "\x1b" not in text and r"\x1b[2" in text
