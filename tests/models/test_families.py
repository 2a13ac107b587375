"""Each family through train, load, generate, merge and stock transformers."""

import json
import re
from pathlib import Path

import pytest
import tiny
import torch
from families import FAMILIES, PROCESSOR, WORDS
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoTokenizer

import nibbletune as nt

NEW = "<|plum|>"
CASES = [
    pytest.param(name, marks=[] if family.most_used else [pytest.mark.exhaustive])
    for name, family in FAMILIES.items()
]


@pytest.fixture(scope="module", params=CASES)
def stored(request, tmp_path_factory):
    family = FAMILIES[request.param]
    return family, family.save(tmp_path_factory.mktemp("base"))


def train(base, folder, word, **settings):
    rows = [{"prompt": "q" * n + "?", "completion": word + "!" * (n % 3)} for n in (1, 5, 18)]
    data = tiny.write_jsonl(folder / "rows.jsonl", rows)
    common = {"rank": 4, "lr": 0.01, "device": "cpu", "dtype": "float32", "samples": 0}
    nt.train(nt.TrainConfig(model=base, data=data, out=folder / "run", **common | settings))
    return folder / "run", data


def weights_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def stock_loss(model, examples):
    """One example at a time, with nothing of ours."""
    losses = []
    for example in examples:
        row = example.tokens.long()
        logits = model(input_ids=row[None], use_cache=False).logits[0, :-1]
        losses.append(
            functional.cross_entropy(logits, row[1:], reduction="none")[example.supervised[1:]]
        )
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("word", ["yes", NEW], ids=["as it is", "with an added token"])
def test_what_trains_can_be_loaded_asked_and_merged(stored, tmp_path, result, caplog, word):
    family, base = stored
    tokens = {"additional_tokens": [NEW]} if word == NEW else None
    if tokens and not family.takes_added_tokens:
        with pytest.raises(nt.NibbletuneError, match=r"as images or sound.*unused"):
            train(base, tmp_path, word, special_tokens=tokens)
        return
    run, data = train(base, tmp_path, word, special_tokens=tokens, max_steps=4, save_every=3)
    assert not re.search("one example|in full|stay in float|no gradient", caplog.text)

    # The fourth step's loss, on the fast path, is that of the weights after the third.
    checkpoint = run / "checkpoints" / "step-000003"
    result("merge", checkpoint, "--out", tmp_path / "merged", "--dtype", "float32")
    merged, tokenizer = family.load(tmp_path / "merged"), AutoTokenizer.from_pretrained(run)
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    examples, _ = tiny.read_examples(data, tokenizer)
    assert losses[3] == pytest.approx(stock_loss(merged, examples), rel=1e-4)
    assert losses[3] < losses[0] - 0.1

    loaded, row = tiny.load(checkpoint), examples[1].tokens.long()[None]
    assert isinstance(loaded, family.cls)
    with torch.no_grad():
        assert tiny.error(loaded(input_ids=row).logits, merged(input_ids=row).logits) < 1e-4

    options = ("--max-new-tokens", 4, "--device", "cpu", "--dtype", "float32")
    answer = result("generate", checkpoint, "--prompt", "q?", *options)["text"]
    turn = [{"role": "user", "content": "q?"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    written = merged.generate(**prompt, max_new_tokens=4, do_sample=False)
    assert answer == tokenizer.decode(written[0, prompt.input_ids.shape[1] :], True)

    before, after = weights_in(base), weights_in(tmp_path / "merged")
    assert after.keys() == before.keys()
    for key in before:
        if re.search(r"mtp|vis(ion|ual)|audio|multi_modal|connector|\.(router|gate)\.weight", key):
            assert torch.equal(after[key].float(), before[key].float()), key
    grown = [name for name, table in merged.named_parameters() if len(table) == WORDS + 1]
    assert bool(grown) == bool(tokens)
    later = tiny.load(run).merge_and_unload() if grown else None
    for name in grown:  # the fourth step has moved the new row, and no other
        moved = (later.get_parameter(name) - merged.get_parameter(name)).abs().amax(1)
        assert moved.nonzero().tolist() == [[WORDS]], name
    assert len(tokenizer) <= len(merged.get_input_embeddings().weight)
    for name in PROCESSOR if family.has_towers else ():
        assert (tmp_path / "merged" / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("init", tiny.some_of(["calibrated", "loftq"], 2))
def test_a_repaired_start_is_nearer_to_the_float_model(stored, tmp_path, result, init):
    family, base = stored
    run, data = train(base, tmp_path, "yes", init=init, rank=16, max_steps=0)
    result("merge", run, "--out", tmp_path / "merged", "--dtype", "float32")
    assert weights_in(tmp_path / "merged").keys() == weights_in(base).keys()
    row = tiny.read_examples(data, AutoTokenizer.from_pretrained(run))[0][2].tokens.long()[None]
    with torch.no_grad():
        models = (family.load(base), tiny.load(base, quant="nf4"), family.load(tmp_path / "merged"))
        exact, plain, repaired = (model(input_ids=row).logits for model in models)
        assert tiny.error(tiny.load(run)(input_ids=row).logits, repaired) < 1e-4
    assert tiny.error(repaired, exact) < tiny.error(plain, exact)


def test_the_docs_list_these_families():
    page = Path(__file__).parents[2] / "docs" / "models.md"
    listed = re.findall(r"^\| ([^|]+) \| `(\w+)` \|", page.read_text(), re.MULTILINE)
    assert listed == [(name, family.architecture) for name, family in FAMILIES.items()]
    assert sum(family.most_used for family in FAMILIES.values()) == 10
