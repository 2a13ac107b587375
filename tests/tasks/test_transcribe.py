import random

import jiwer
import media_files
import media_models
import numpy as np
import pytest
import transformers
from media_files import RATE, inline, tone, wav
from media_models import TRANSCRIPTS

import nibbletune as nt
from nibbletune.tasks.word_errors import error_rates


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return media_models.save_whisper(tmp_path_factory.mktemp("whisper"))


def test_the_error_rates_are_jiwers():
    draws = random.Random(0)

    def text(least):
        return " ".join(draws.choices(["a", "bb", "ab", "c"], k=draws.randint(least, 9)))

    right, written = zip(*((text(1), text(0)) for _ in range(60)), strict=True)
    found = error_rates(list(zip(right, written, strict=True)))
    assert found["wer"] == pytest.approx(jiwer.wer(list(right), list(written)))
    assert found["cer"] == pytest.approx(jiwer.cer(list(right), list(written)))
    same = [("Don't stop—now!", " dont Stop, now."), ("Straße", "STRASSE"), ("4", "four")]
    assert error_rates(same)["exact_match"] == 2 / 3


def test_a_long_sound_is_refused_in_training_and_cut_in_predicting(
    whisper, trained, predicted, rows_file
):
    def clip(pitch):
        return np.concatenate([tone(pitch, 0.7), np.zeros(RATE // 5, np.float32)])

    rows = [{"audio": inline(wav(clip(pitch))), "text": pitch} for pitch in ("low", "high")]
    long = {"audio": inline(wav(np.concatenate([clip("high"), clip("low")]))), "text": "high low"}
    with pytest.raises(
        nt.NibbletuneError, match=r"line 3: .* 1\.80 seconds, over the limit of 1\."
    ):
        trained(whisper, rows_file([*rows, long]))
    run = trained(whisper, rows_file(rows), language="en", max_steps=70, lr=0.005)
    assert predicted(run, rows_file([rows[0], long, rows[1]])) == ["low", "high low", "high"]
    assert nt.evaluate(run, rows_file(rows), base=False).wer == 0


@pytest.mark.parametrize("multilingual", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_with_no_language_it_writes_as_stock_whisper_does(
    trained, predicted, rows_file, tmp_path, multilingual
):
    base = media_models.save_whisper(tmp_path / "base", multilingual=multilingual)
    run = trained(base, rows_file(TRANSCRIPTS))
    nt.merge(run, tmp_path / "merged")
    expected = media_models.transcripts(tmp_path / "merged", TRANSCRIPTS)
    assert predicted(run, rows_file(TRANSCRIPTS), max_new_tokens=6) == expected
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "merged").feature_extractor
    if not multilingual:
        with pytest.raises(nt.NibbletuneError, match="knows only English"):
            nt.preview(base, rows_file(TRANSCRIPTS), language="fr")


def test_languages_and_text_that_spells_a_token(whisper, rows_file):
    data = rows_file([TRANSCRIPTS[0] | {"text": " two\n lines <|en|>"}])
    for name in ("fr", "FR", "French", "fr-CA", "<|fr|>"):
        (shown,) = nt.preview(whisper, data, language=name)
        assert (
            shown.supervised == "<|fr|><|transcribe|><|notimestamps|> two lines <|en|><|endoftext|>"
        )
    assert shown.tokens == 50 + 5 + len(" two lines <|en|>")
    with pytest.raises(nt.NibbletuneError, match="no language 'klingon'"):
        nt.preview(whisper, data, language="Klingon")


def test_the_task_follows_from_the_columns(whisper, rows_file, call, llama):
    for rows, task in ((TRANSCRIPTS, "transcribe"), (media_files.SOUNDS, "classify")):
        assert (
            f"The task is {task}"
            in call("preview", "--model", whisper, "--data", rows_file(rows))[2]
        )
    with pytest.raises(nt.NibbletuneError, match="To transcribe, use Whisper"):
        nt.preview(llama, rows_file(TRANSCRIPTS), task="transcribe")
