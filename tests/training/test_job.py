import json

import datasets
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import nibbletune as nt
from nibbletune.jobs.train.inputs import Inputs, objective_and_reader
from nibbletune.models.sources import resolve
from nibbletune.training import loop


def weights(folder):
    tensors = load_file(f"{folder}/adapter_model.safetensors")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def test_training_equals_a_plain_loop_over_padded_batches(train, data, tmp_path):
    start = train("start", max_steps=0).out
    settings = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5, "batch_size": 4}
    result = train(shuffle=False, **settings)

    model = tiny.load(start).train()
    factors = [p.requires_grad_() for name, p in model.named_parameters() if "lora_" in name]
    optimizer = torch.optim.AdamW(factors, lr=0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=3)
    examples, losses = tiny.read_examples(data, tiny.build_tokenizer())[0], []
    for batch in (examples[:4], examples[4:8], examples[8:]):
        rows = torch.nn.utils.rnn.pad_sequence([e.tokens.long() for e in batch], True)
        mask = torch.nn.utils.rnn.pad_sequence([e.supervised for e in batch], True)
        loss = model(rows, labels=rows.masked_fill(~mask, -100)).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(factors, 0.5) > 0.5
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(tmp_path / "plain")

    moved = [weights(folder) - weights(start) for folder in (result.out, tmp_path / "plain")]
    assert tiny.error(*moved) < 2e-3
    metrics = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in metrics] == pytest.approx(losses, rel=1e-4)
    assert (result.steps, result.tokens) == (3, sum(map(len, examples)))


def test_a_seed_repeats_a_run_exactly_dropout_included(train):
    first, again, other = (
        weights(train(name, seed=seed, dropout=0.2).out)
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("setting", [{"dropout": 0.5}, {"rslora": True}, {"init": "gaussian"}])
def test_each_adapter_setting_takes_effect(train, setting):
    plain, changed = train("plain", lr=0.01), train("changed", lr=0.01, **setting)
    assert changed.train_loss != pytest.approx(plain.train_loss, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dora"},
        {"method": "oft", "oft_block_size": 8},
        {"method": "boft", "oft_block_size": 4, "butterfly_factor": 2, "dropout": 0.1},
        {"init": "loftq", "loftq_iters": 2},
        {"init": "loftq", "quant": "nf2", "method": "dora"},
    ],
)
def test_every_method_learns_and_its_run_reloads_and_merges(train, data, tmp_path, settings):
    before = train("start", max_steps=0, eval_data=data, **settings)
    for _ in range(2):
        after = train(max_steps=8, lr=0.01, eval_data=data, overwrite=True, **settings)
    assert after.eval_loss < 0.9 * before.eval_loss
    again = train("again", model=after.out, max_steps=0, eval_data=data)
    assert again.eval_loss == after.eval_loss
    model = tiny.load(again.out)
    adapted = tiny.logits(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert tiny.error(tiny.logits(tiny.load_stock(tmp_path / "merged")), adapted) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_tokens_that_the_model_lacks_are_added_trained_and_saved(train, tmp_path, kind):
    base, tokenizer = tiny.save_model(tmp_path / "base", kind), tiny.build_tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(15)])
    tokenizer.save_pretrained(base)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "<new14>"}])
    settings = {"data": data, "eval_data": data}
    result = train(model=base, max_steps=30, lr=0.03, **settings)
    assert result.eval_loss < 0.5
    assert train("again", model=result.out, max_steps=0, **settings).eval_loss == result.eval_loss


def test_a_tokenizer_with_more_words_of_its_own_than_the_model_is_refused(train, tmp_path):
    base = tiny.save_model(tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"vocab_size": 20}))
    with pytest.raises(nt.NibbletuneError, match="embeddings for only 20 tokens"):
        train(model=base)


def test_a_tokenizer_that_saves_a_folder_can_be_overwritten(train, tmp_path):
    templates = {"default": tiny.CHAT_TEMPLATE, "tool_use": "unused"}
    base = tiny.save_model(tmp_path / "base", template=templates)
    train(model=base)
    assert tiny.load(train(model=base, rank=2, overwrite=True).out).peft_config["default"].r == 2


@pytest.mark.parametrize("quant", ["nf4", "fp4", "int8", "none"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_loss_falls_and_the_stored_run_is_the_trained_model(train, data, quant, dtype):
    settings = {"eval_data": data, "dtype": dtype}
    before = train("start", quant=quant, max_steps=0, **settings)
    after = train(quant=quant, max_steps=8, lr=0.01, **settings)
    assert after.eval_loss < 0.8 * before.eval_loss
    assert train("again", model=after.out, max_steps=0, **settings).eval_loss == after.eval_loss


def test_several_data_sets_train_as_their_rows_would_together(train, data, tmp_path):
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    (tmp_path / "a.csv").write_text("question;answer\n{prompt};{completion}".format(**rows[0]))
    parts = [tmp_path / "a.csv", datasets.Dataset.from_list(rows[1:])]
    assert torch.equal(weights(train("parts", data=parts).out), weights(train().out))


def test_a_validation_split_is_never_trained_on(train, data):
    def lengths(seed):
        config = nt.TrainConfig(
            model=result.out, data=data, out=result.out, eval_split=0.3, seed=seed
        )
        source = resolve(result.out)
        *_, reader = objective_and_reader(config, source, None)
        inputs = Inputs.read(config, source, reader, None)
        return [
            part.lengths.tolist()
            for part in inputs.split(config.eval_split, lambda e, n: e.split(n, config.seed))
        ]

    result = train(eval_split=0.3)
    trained, held_out = lengths(seed=0)
    assert (len(trained), len(held_out)) == (7, 3)
    assert result.tokens == sum(trained) == train("all").tokens - sum(held_out)
    assert lengths(seed=1)[1] != held_out


def test_a_base_model_learns_to_stop_in_the_default_template(train, gpt2, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "Hi", "output": "Yo"}])
    run = train(model=gpt2, data=data, max_steps=40, lr=0.02).out
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    turn = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    (answer,) = tokenizer.batch_decode(tiny.load(run).generate(**prompt, max_new_tokens=9))
    assert answer == "<s>User:\nHi\n\nAssistant:\nYo</s>"


def test_a_packed_checkpoint_trains_as_its_original_does(train, llama, tmp_path):
    tiny.load(llama, quant="nf4").save_pretrained(tmp_path / "packed")
    tiny.build_tokenizer().save_pretrained(tmp_path / "packed")
    result = train(model=tmp_path / "packed")
    assert torch.equal(weights(result.out), weights(train("original").out))
    assert torch.equal(*(tiny.logits(tiny.load(tmp_path / name)) for name in ("run", "original")))


def test_a_result_is_replaced_only_when_asked_and_only_by_a_whole_one(train, tmp_path, monkeypatch):
    train()
    (tmp_path / "run/notes.txt").write_text("mine")
    before = tiny.contents(tmp_path / "run")
    with pytest.raises(nt.NibbletuneError, match="--overwrite"):
        train(seed=1)
    with monkeypatch.context() as patch, pytest.raises(nt.NibbletuneError, match="not finite"):
        patch.setattr(loop, "learning_rate", lambda *arguments: float("inf"))
        train(overwrite=True)
    assert tiny.contents(tmp_path / "run") == before

    train(seed=1, overwrite=True)
    after = tiny.contents(tmp_path / "run")
    assert after.keys() == before.keys()
    assert after["adapter_model.safetensors"] != before["adapter_model.safetensors"]


def test_a_last_step_that_breaks_the_adapter_is_not_saved(train, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda *arguments: float("inf"))
    with pytest.raises(nt.NibbletuneError, match="not finite"):
        train(max_steps=1)
    assert not (tmp_path / "run").exists()


def test_the_base_model_is_never_the_output(train, llama):
    with pytest.raises(nt.NibbletuneError, match="is an input"):
        train(llama, overwrite=True)


def test_settings_that_cannot_apply_are_refused(train, run):
    with pytest.raises(nt.NibbletuneError, match=r"rank cannot be set.*already has an adapter"):
        train(model=run, rank=4)
    with pytest.raises(nt.NibbletuneError, match="nothing is quantized"):
        train(quant="none", quant_block_size=128)
    with pytest.raises(nt.NibbletuneError, match="the method is oft"):
        train(method="oft", rank=4)
    with pytest.raises(nt.NibbletuneError, match="256 positions"):
        train(max_length=300)
