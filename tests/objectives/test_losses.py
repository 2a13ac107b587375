"""A run's second step, when the model has left its reference, against TRL or a float64 formula."""

import math

import objective_cases as cases
import pytest
import tiny
import torch
import trl
from datasets import Dataset
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoTokenizer, TrainerCallback

from nibbletune.decoding.answer import Answer

TWO_STEPS = {"max_steps": 2, "batch_size": 6, "shuffle": False, "save_every": 1, "max_grad_norm": 0}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A trained adapter on a float model with no chat template, which TRL would not apply."""
    base = tiny.save_model(tmp_path_factory.mktemp("base"), template=None)
    tiny.adapt(tiny.load(base)).save_pretrained(folder := tmp_path_factory.mktemp("start"))
    return base, folder


def second_step(run):
    """Its loss, its gradients as Adam's first moment shows them, and the adapter before it."""
    steps = [run / f"checkpoints/step-00000{n}" for n in (1, 2)]
    first, second = (load_file(step / "optimizer.safetensors") for step in steps)
    grads = {
        key.removesuffix(".exp_avg").replace("adapters.default.", ""): 10 * value - 9 * first[key]
        for key, value in second.items()
        if key.endswith(".exp_avg")
    }
    return cases.metrics(run, "loss")[1], grads, steps[0] / cases.ADAPTER


def named_grads(model):
    return {
        name.removeprefix("base_model.model.").replace("default.", ""): weight.grad.clone()
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    assert max(tiny.error(found[key], expected[key]) for key in found) < 1e-3


def check_with_trl(kind, start, run, rows, parts=None, **settings):
    loss, grads, adapter = second_step(run)
    seen, tokenizer = {}, AutoTokenizer.from_pretrained(start[0], pad_token="</s>")
    model = PeftModel.from_pretrained(tiny.load_stock(start[0]), start[1], is_trainable=True)

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.update(named_grads(model))

    settings = {"per_device_train_batch_size": len(rows), "max_steps": 1, "bf16": False} | settings
    settings |= {"max_grad_norm": 0, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(run / "trl", gradient_checkpointing=False, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Watch()],
        **parts or {},
    )
    set_peft_model_state_dict(model, load_file(adapter))  # TRL has copied its reference by now
    assert loss == pytest.approx(trainer.train().training_loss, rel=1e-3, abs=1e-6)
    assert_same_gradients(grads, seen)
    return trainer.state.log_history[-1]


def test_dpo_equals_trl(job, start, tmp_path):
    cases.train(tmp_path / "run", **job("dpo", model=start[1], quant="none", **TWO_STEPS))
    logged = check_with_trl("DPO", start, tmp_path / "run", cases.PAIRS)
    margin = cases.metrics(tmp_path / "run", "reward_margin")[1]
    assert margin == pytest.approx(logged["rewards/margins"], rel=1e-3) and margin > 0.1


def test_kto_equals_trl(job, start, tmp_path, monkeypatch):
    monkeypatch.setattr(Dataset, "shuffle", lambda self, **_: self)  # neighbours swap answers
    rows = [row | {"label": n != 1} for n, row in enumerate(cases.RATED)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = job("kto", model=start[1], data=data, quant="none", beta=0.3, **TWO_STEPS)
    cases.train(tmp_path / "run", **settings)
    assert check_with_trl("KTO", start, tmp_path / "run", rows, beta=0.3)["kl"] > 0.1


@pytest.mark.parametrize(
    ("beta", "temperature"), [(0.2, 0.7), pytest.param(0, 1, marks=pytest.mark.exhaustive)]
)
def test_grpo_equals_trl_on_the_same_samples(job, start, tmp_path, beta, temperature):
    calls = []

    def first(prompts, completions, completion_ids, answer, **_):
        calls.append((prompts, completions, completion_ids, answer))
        return [
            1.0 if a == "2" else ids[0] / 100 for a, ids in zip(answer, completion_ids, strict=True)
        ]

    def second(completion_ids, answer, **_):
        return [
            None if a == "2" or ids[0] % 2 else 1.0
            for a, ids in zip(answer, completion_ids, strict=True)
        ]

    def rollouts(prompts, trainer):
        tokens = trainer.processing_class(prompts).input_ids
        return {"prompt_ids": tokens, "completion_ids": calls[1][2], "logprobs": None}

    both = {"beta": beta, "temperature": temperature}
    settings = job(
        "grpo", model=start[1], quant="none", reward=[first, second], **TWO_STEPS, **both
    )
    cases.train(tmp_path / "run", **settings)
    assert cases.metrics(tmp_path / "run", "even_groups")[1] == 1 / 6
    parts = {"reward_funcs": [first, second], "rollout_func": rollouts}
    both |= {"num_generations": 3, "per_device_train_batch_size": 18, "shuffle_dataset": False}
    check_with_trl("GRPO", start, tmp_path / "run", cases.QUESTIONS, parts, **both)
    assert calls[2] == calls[1]


def test_grpo_corrects_for_the_odds_that_the_decoder_drew_from(job, tmp_path, monkeypatch):
    def norm(shift):
        shifted = property(lambda self: [odds + shift for odds in self._sampler.log_odds])
        monkeypatch.setattr(Answer, "log_odds", shifted)
        cases.train(run := tmp_path / str(shift), **job("grpo", max_steps=1))
        return cases.metrics(run, "grad_norm")[0]

    assert [norm(math.log(2)), norm(-5)] == pytest.approx(
        [(plain := norm(0)) / 2, 3 * plain], rel=1e-3
    )


@pytest.mark.parametrize("temperature", [1, 2])
def test_distillation_equals_a_float64_formula(job, start, teacher, tmp_path, temperature):
    settings = job("distill", model=start[1], quant="none", temperature=temperature, **TWO_STEPS)
    cases.train(tmp_path / "run", **settings)
    loss, grads, adapter = second_step(tmp_path / "run")
    exact = {"dtype": torch.float64, "attn_implementation": "eager"}
    model = PeftModel.from_pretrained(
        tiny.load_stock(start[0], **exact), start[1], is_trainable=True
    )
    set_peft_model_state_dict(model.double(), load_file(adapter))
    wise, tokenizer, terms = tiny.load_stock(teacher, **exact), tiny.build_tokenizer(), []
    for row in cases.ROWS["distill"]:
        tokens = torch.tensor([tokenizer.encode(row["prompt"] + row["completion"])])
        own, true = (
            (
                each(tokens).logits[0, len(row["prompt"]) - 1 :, : tiny.VOCABULARY] / temperature
            ).softmax(1)
            for each in (model, wise)
        )
        terms.append((true * (true / own).log()).sum(1))
    (expected := torch.cat(terms).mean()).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(grads, named_grads(model))


STARTS = {
    "fresh": {},
    "continued": {},
    "loftq": {"init": "loftq"},
    "integers": {"matmul": "int8", "dtype": "bfloat16", "dropout": 0.3},
    "with the model's own dropout": {},
    "calibrated": {"init": "calibrated"},
}


@pytest.mark.parametrize("how", STARTS)
def test_the_first_dpo_loss_is_ln_2_and_eval_finds_the_same_reference(
    job, run, tmp_path, result, how
):
    settings = job("dpo", max_steps=3, **STARTS[how])
    if how == "continued":
        settings["model"] = run
    elif "dropout" in how:
        settings["model"] = tiny.save_model(tmp_path / "base", "gpt2", resid_pdrop=0.3)
    trained = cases.train(tmp_path / "run", **settings, eval_data=settings["data"])
    assert cases.metrics(tmp_path / "run", "loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    scored = result("eval", tmp_path / "run", "--data", settings["data"], "--dtype", trained.dtype)
    assert scored["reward_accuracy"] == 1
    assert scored["reward_margin"] == pytest.approx(trained.eval_metrics["reward_margin"], rel=1e-3)
    assert scored["base"]["loss"] == pytest.approx(math.log(2))
