"""Sampling against transformers' own processors, and an answer's text piece by piece."""

import json
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given, strategies
from real_templates import tokenizer_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import nibbletune as nt
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.sampling import Sampler, Sampling
from nibbletune.decoding.text import Text

LOGITS = np.random.default_rng(0).normal(0, 2, 300).astype(np.float32)
SCHEMA = {"type": "object", "required": ["n", "ok"], "additionalProperties": False}
SCHEMA["properties"] = {
    "n": {"type": "integer", "minimum": 3, "maximum": 40},
    "ok": {"enum": ["é"]},
}


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.7, 20, 1, 0),
        (1.3, 0, 0.8, 0),
        (2.0, 999, 1, 0.1),
        (0.9, 40, 0.6, 0.3),
        (1, 0, 0, 0),
    ],
)
def test_the_odds_are_those_of_transformers(temperature, top_k, top_p, min_p):
    steps = [
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or 300),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(None, torch.tensor(LOGITS).double()[None])
    expected = scores[0].softmax(0).numpy()
    sampler = Sampler(Sampling(temperature, top_p, top_k, min_p, seed=0), [])
    tokens, odds = sampler.candidates(LOGITS)
    assert tokens.tolist() == expected.nonzero()[0].tolist()
    assert np.allclose(odds / odds.sum(), expected[tokens])
    drawn = Counter(sampler.choose(LOGITS) for _ in range(2000))
    assert max(abs(drawn[token] / 2000 - share) for token, share in enumerate(expected)) < 0.035


def test_penalties_count_the_prompt_or_only_the_answer():
    prompt = np.argsort(-LOGITS)[[0, 2, 299]].tolist()
    sampler, seen = Sampler(Sampling(repetition_penalty=1.4), prompt), list(prompt)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.4)
    for _ in range(30):
        seen.append(int(penalty(torch.tensor([seen]), torch.tensor(LOGITS)[None]).argmax()))
        assert sampler.choose(LOGITS) == seen[-1]

    sampler = Sampler(Sampling(presence_penalty=0.5, frequency_penalty=1), [0])
    assert [sampler.choose(np.array([3, 1.2, 0.1])) for _ in range(5)] == [0, 0, 1, 0, 2]


def test_stored_settings_apply_only_when_sampling_and_only_if_none_is_given():
    stored = transformers.GenerationConfig(do_sample=True, top_p=0.8, repetition_penalty=1.2)
    assert Sampling(1, min_p=0.1).completed_from(stored) == Sampling(1, 0.8, 50, 0.1, 1.2)
    assert Sampling(1, top_p=1).completed_from(stored).top_p == 1
    assert Sampling().completed_from(stored).repetition_penalty == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"min_p": -1},
        {"repetition_penalty": 0},
    ],
)
def test_a_bad_setting_is_named_before_anything_is_loaded(bad):
    with pytest.raises(nt.NibbletuneError, match=f"{next(iter(bad))} must be"):
        nt.generate("no such model", "Hi", **bad)


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(nt.NibbletuneError, match="not a finite number"):
        Sampler(Sampling(), []).choose(np.array([1, np.nan, 2]))


def like_sentencepiece():
    words = ["<unk>", "</s>", "▁", "▁a", "b", "▁ab", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


BYTES, PIECES = tiny.build_tokenizer(), like_sentencepiece()
STOPS = strategies.lists(strategies.text("abé ", min_size=1, max_size=3), max_size=2)


def check_pieces(tokenizer, tokens, stop):
    text, shown = Text(tokenizer, stop), ""
    for count, token in enumerate(tokens, 1):
        shown += text.push(token)
        whole = tokenizer.decode(tokens[:count], skip_special_tokens=True)
        assert text.stopped == any(each in whole for each in stop)
        if text.stopped:
            break
        assert len(whole) - len(shown) <= max(map(len, stop), default=0) + 4 * ("\ufffd" in whole)
    first = min((whole.index(each) for each in stop if each in whole), default=None)
    assert shown + text.finish() == whole[:first] == text.whole


@given(strategies.text("abé 🙂", min_size=1, max_size=12), STOPS)
def test_pieces_add_up_to_the_text_before_the_first_stop(text, stop):
    check_pieces(BYTES, BYTES.encode(text), stop)


@given(
    strategies.lists(strategies.sampled_from([[1], [2], [3], [4], [5], [6, 7]]), min_size=1), STOPS
)
def test_a_space_that_belongs_to_a_word_is_kept(words, stop):
    check_pieces(
        PIECES, [token for word in words for token in word], [s for s in stop if "é" not in s]
    )


def test_spaces_that_a_tokenizer_tidies_away_are_not_shown_early():
    words = ["[UNK]", "it", "'", "s", "a", "."]
    core = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, clean_up_tokenization_spaces=True
    )
    text = Text(tokenizer)
    shown = "".join(map(text.push, [1, 2, 3, 4, 5, 4, 4, 4]))
    assert shown.startswith("it's a.") and shown + text.finish() == "it's a. a a a"


def test_a_schema_follows_the_end_of_a_thought_that_the_prompt_opens(tmp_path, monkeypatch):
    base, asked, add = tiny.save_model(tmp_path / "base"), [], Engine.add
    tiny.build_tokenizer(tokenizer_of("glm4_7").chat_template).save_pretrained(base)
    monkeypatch.setattr(Engine, "add", lambda self, a: asked.append(a.prompt) or add(self, a))
    wrapped = {"name": "answer", "schema": {"const": 7}}
    assert nt.generate(base, "Hi", json_schema=wrapped).text == "7"
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    nt.predict(base, data, tmp_path / "out.jsonl", json_schema=wrapped)
    assert asked[0] == asked[1] and BYTES.decode(asked[0]).endswith("<think></think>")


@pytest.mark.parametrize(("written", "expected"), [("<t>yes", "yes"), ("<tea", "<tea"), ("<", "<")])
def test_the_lead_is_left_out_only_if_it_is_whole(written, expected):
    text = Text(BYTES, lead="<t>")
    assert "".join(map(text.push, BYTES.encode(written))) + text.finish() == expected


def test_the_flags_reach_generate_chat_and_predict(result, run, tmp_path):
    data, out = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q?"}] * 2), tmp_path / "b.jsonl"

    def answers(*flags):
        result("predict", run, "--data", data, "--out", out, "--overwrite", *flags)
        texts = {json.loads(line)["prediction"] for line in out.read_text().splitlines()}
        texts |= {
            result(name, run, "--prompt", "q?", *flags)["text"] for name in ("generate", "chat")
        }
        (text,) = texts
        return text

    assert answers("--stop", "zz", "--stop", "s") == "ye"
    hot = ("--temperature", 9, "--seed", 4, "--max-new-tokens", 9, "--top-k", 99, "--top-p", 0.9)
    assert not answers(*hot, "--repetition-penalty", 1.1).startswith("yes")
    assert answers(*hot, "--min-p", 1).startswith("yes")
    (tmp_path / "schema.json").write_text(json.dumps({"json_schema": {"schema": SCHEMA}}))
    found = json.loads(
        answers("--json-schema", tmp_path / "schema.json", "--temperature", 2, "--seed", 1)
    )
    assert found.keys() == {"n", "ok"} and 3 <= found["n"] <= 40 and found["ok"] == "é"


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "is not JSON"), ("[]", "must be an object"), ('{"type": "word"}', "cannot be followed")],
)
def test_a_bad_schema_is_refused_before_the_model_is_looked_for(call, tmp_path, content, cause):
    (tmp_path / "schema.json").write_text(content)
    status, _, said = call(
        "generate", "a/b", "--prompt", "a", "--json-schema", tmp_path / "schema.json"
    )
    assert status == 1 and cause in said
