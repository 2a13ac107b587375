import json
import shutil
import subprocess
import sys

import processes
import pytest
import tiny
import yaml

# The keys of axolotl's TinyLlama QLoRA example.
EMPTY = """dataset_prepared_path lora_model_dir lora_target_modules lora_fan_in_fan_out
    wandb_project wandb_entity wandb_watch wandb_name wandb_log_model early_stopping_patience
    resume_from_checkpoint local_rank xformers_attention debug deepspeed fsdp fsdp_config
    special_tokens"""
OFF = "load_in_8bit strict train_on_inputs group_by_length fp16 tf32"
ON = """is_llama_derived_model load_in_4bit sample_packing pad_to_sequence_len lora_target_linear
    gradient_checkpointing flash_attention"""
EXAMPLE = {key: v for keys, v in ((EMPTY, None), (OFF, False), (ON, True)) for key in keys.split()}
EXAMPLE |= {"model_type": "LlamaForCausalLM", "tokenizer_type": "LlamaTokenizer", "bf16": "auto"}
EXAMPLE |= {"adapter": "qlora", "lora_r": 32, "lora_alpha": 16, "lora_dropout": 0.05}
EXAMPLE |= {"sequence_len": 4096, "micro_batch_size": 2, "gradient_accumulation_steps": 4}
EXAMPLE |= {"num_epochs": 4, "optimizer": "paged_adamw_32bit", "lr_scheduler": "cosine"}
EXAMPLE |= {"learning_rate": 0.0002, "warmup_steps": 10, "weight_decay": 0.0, "logging_steps": 1}
EXAMPLE |= {"val_set_size": 0.05, "evals_per_epoch": 4, "saves_per_epoch": 1}
ROWS = [
    {"instruction": "Add", "input": f"{n}+1" * (n % 2), "output": f"{n + 1}"} for n in range(20)
]


@pytest.fixture
def recipe(llama, tmp_path):
    def recipe(**changes):
        data = [{"path": str(tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)), "type": "alpaca"}]
        places = {"base_model": str(llama), "datasets": data, "output_dir": str(tmp_path / "run")}
        (tmp_path / "recipe.yml").write_text(yaml.safe_dump(EXAMPLE | places | changes))
        return tmp_path / "recipe.yml"

    return recipe


def settings_of(run):
    return json.loads((run / "nibbletune.json").read_text())["settings"]


def metrics_of(run, key):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def test_the_example_trains_and_says_once_what_is_not_needed(call, result, recipe, tmp_path):
    status, _, notes = call("train", recipe())
    assert status == 0, notes
    (unneeded,) = (line for line in notes.splitlines() if "Not needed" in line)
    assert "flash_attention" in unneeded and "paged_adamw_32bit" in unneeded
    expected = {"quant": "nf4", "rank": 32, "alpha": 16, "dropout": 0.05, "targets": "all-linear"}
    expected |= {"batch_tokens": 32768, "epochs": 4, "schedule": "cosine", "max_length": 256}
    assert expected.items() <= settings_of(tmp_path / "run").items()

    bare, with_input = result(
        "preview", "--model", tmp_path / "run", "--data", tmp_path / "rows.jsonl"
    )[:2]
    assert bare["text"] == (
        "<s>Below is an instruction that describes a task. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\nAdd\n\n### Response:\n1</s>"
    )
    assert "paired with an input" in with_input["text"]
    assert with_input["text"].endswith("Add\n\n### Input:\n1+1\n\n### Response:\n2</s>")
    assert with_input["supervised"] == "2</s>"


@pytest.mark.exhaustive
def test_under_accelerate_a_step_takes_the_rows_of_every_process(recipe, tmp_path):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launcher += ["--num_processes", "2", "--main_process_port", str(processes.free_port())]
    command = ["-m", "nibbletune", "train", recipe(), "--device", "cpu", "--json"]
    done = subprocess.run([*launcher, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "in 2 processes" in done.stderr
    assert settings_of(tmp_path / "run")["batch_tokens"] == 2 * 32768


def test_cadences_go_by_epochs(result, recipe, tmp_path):
    changes = {"sample_packing": False, "micro_batch_size": 1, "gradient_accumulation_steps": 5}
    changes |= {"save_total_limit": 9}
    assert result("train", recipe(num_epochs=2, evals_per_epoch=2, **changes))["steps"] == 8
    assert list(metrics_of(tmp_path / "run", "eval_loss")) == [2, 4, 6, 8]
    saved = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())
    assert {"step-000004", "step-000008"} <= set(saved)


def test_flags_override_and_the_stored_recipe_gives_the_same_run(result, recipe, tmp_path):
    path = recipe(train_on_inputs=True, warmup_steps=None, warmup_ratio=0.5, peft_use_dora=True)
    first = result("train", path, "--batch-size", 2, "--max-steps", 4, "--lr", 0.03)
    assert list(metrics_of(tmp_path / "run", "lr").values())[:3] == pytest.approx(
        [0.01, 0.02, 0.03]
    )
    assert sum(metrics_of(tmp_path / "run", "supervised_tokens").values()) == first["tokens"] - 8
    result("train", tmp_path / "run/recipe.yml", "--out", tmp_path / "again")
    files = [tiny.contents(tmp_path / run)["adapter_model.safetensors"] for run in ("run", "again")]
    assert files[0] == files[1]
    assert b"lora_magnitude_vector" in files[0]


def test_new_special_tokens_are_learnt_and_end_an_answer(result, recipe, tmp_path):
    path = recipe(special_tokens={"eos_token": "<end>", "pad_token": "</s>"}, lora_dropout=0)
    result("train", path, "--max-steps", 60, "--lr", 0.02, "--batch-size", 4)
    answer = result("generate", tmp_path / "run", "--prompt", "Add")
    assert answer["text"].isdigit() and answer["tokens"] == len(answer["text"]) + 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_droput": 0.1}, "lora_droput. Did you mean lora_dropout?"),
        ({"sample_packng": False}, "Did you mean sample_packing?"),
        ({"neftune_noise_alpha": 5}, "does not implement neftune_noise_alpha"),
        ({"rl": "orpo"}, "does not implement rl: orpo"),
        ({"adam_beta2": 0.95}, "adam_beta2 can only be 0.999"),
        ({"optimizer": "lion_8bit"}, "cannot be lion_8bit"),
        ({"adapter": None}, "adapter must be lora or qlora"),
        ({"lora_r": "big"}, "lora_r: Input should be a valid integer"),
        ({"lr_scheduler": "one_cycle"}, "lr_scheduler: Input should be 'linear'"),
        ({"datasets": [{"path": "a/b", "type": "oasst"}]}, "completion, not oasst"),
        ({"datasets": [{"path": ".", "type": "alpaca", "split": "train[:9%]"}]}, "The split"),
        ({"datasets": [{"path": "a/b", "roles": {"user": ["assistant"]}}]}, "roles: only OpenAI's"),
        ({"datasets": [{"path": "a/b", "type": "alpaca", "shards": 4}]}, "a dataset's shards"),
        ({"datasets": "rows.jsonl"}, "is not laid out as axolotl's"),
    ],
    ids=str,
)
def test_what_would_change_the_result_is_refused(call, recipe, tmp_path, changes, message):
    status, _, notes = call("train", recipe(**changes))
    assert status == 1 and message in notes
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"adapter": "lora", "load_in_4bit": False, "load_in_8bit": True}, {"quant": "int8"}),
        ({"peft": {"loftq_config": {"loftq_bits": 2}}}, {"quant": "nf2", "init": "loftq"}),
        ({"lora_target_linear": False, "lora_target_modules": ["v_proj"]}, {"targets": ["v_proj"]}),
        ({"lr_scheduler": "constant"}, {"schedule": "constant", "warmup_steps": 0}),
        ({"lr_scheduler": "constant_with_warmup"}, {"schedule": "constant", "warmup_steps": 10}),
        ({"wandb_project": "a", "wandb_mode": "offline"}, {"report_to": None}),
        ({"activation_checkpointing": True, "evals_per_epoch": 0}, {"evals_per_epoch": None}),
        ({"bnb_config_kwargs": {"bnb_4bit_use_double_quant": False}}, {"double_quant": False}),
        ({"curriculum_sampling": True, "float32": True}, {"shuffle": False, "dtype": "float32"}),
        ({"lora_modules_to_save": ["norm"]}, {"modules_to_save": ["norm"]}),
        ({"type": "completion", "field": "instruction"}, {"text_column": "instruction"}),
        ({"type": "chat_template", "chat_template": "chatml"}, {"template": "chatml"}),
    ],
    ids=str,
)
def test_other_keys(result, recipe, tmp_path, changes, expected):
    if "type" in changes:
        changes = {"datasets": [changes | {"path": str(tmp_path / "rows.jsonl")}]}
    result("train", recipe(**changes), "--max-steps", 0)
    assert expected.items() <= settings_of(tmp_path / "run").items()


def test_ordinary_tokens_show_in_answers_learnt_from_the_named_field(result, recipe, tmp_path):
    def turns(answer):
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}]

    rows = [{"messages": turns("no"), "chosen": turns("<think>a")}]
    tiny.write_jsonl(tmp_path / "part.jsonl", rows)
    named = {"path": str(tmp_path), "data_files": "part.jsonl", "field_messages": "chosen"}
    changes = {"datasets": [named | {"type": "chat_template"}], "val_set_size": 0}
    result("train", recipe(tokens=["<think>"], **changes), "--max-steps", 50, "--lr", 0.02)
    answer = result("generate", tmp_path / "run", "--prompt", "q")
    assert (answer["text"], answer["tokens"]) == ("<think>a", 3)


def test_a_fallback_template_is_for_a_model_without_one(result, recipe, llama, data, tmp_path):
    bare = shutil.copytree(llama, tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    changes = {"chat_template": "tokenizer_default_fallback_chatml", "val_set_size": 0}
    changes["datasets"] = [{"path": str(data), "type": "chat_template"}]
    for base, expected in ((llama, None), (bare, "chatml")):
        result("train", recipe(base_model=str(base), **changes), "--max-steps", 0, "--overwrite")
        assert settings_of(tmp_path / "run")["template"] == expected


def chat_recipe(recipe, data, dataset=(), **changes):
    sets = [{"path": str(data), "type": "chat_template", **dict(dataset)}]
    return recipe(datasets=sets, val_set_size=0, **changes)


TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}CLOSE{% endfor %}"
BY_PLACE = "{{ eos_token if loop.last else '<|im_end|>' }}"


@pytest.mark.parametrize(
    ("closing", "changes", "ends_with"),
    [
        (None, {"eot_tokens": ["<|im_start|>", "<|im_end|>"]}, None),
        (None, {"eot_tokens": ["<end_of_turn>"]}, "<|im_end|>"),
        (None, {"eot_tokens": ["<|im_end|>"], "chat_template": "alpaca"}, "</s>"),
        ("<turn>", {"eot_tokens": ["<turn>"], "tokens": ["<turn>"]}, None),
        ("<turn>", {"eot_tokens": ["<turn>"]}, "</s>"),
        (BY_PLACE, {"eot_tokens": ["<|im_end|>"]}, None),
    ],
    ids=str,
)
def test_eot_tokens_must_name_what_closes_an_answer(
    call, recipe, data, tmp_path, closing, changes, ends_with
):
    if closing:
        (tmp_path / "turns.jinja").write_text(TURNS.replace("CLOSE", closing))
        changes = changes | {"chat_template_jinja": str(tmp_path / "turns.jinja")}
    status, _, notes = call("train", chat_recipe(recipe, data, **changes), "--max-steps", 0)
    assert status == bool(ends_with), notes
    assert (f"an answer ends with {ends_with}" in notes) == bool(ends_with)


@pytest.mark.parametrize(("key", "mark"), [("weight", 0), ("train", False), ("training", False)])
def test_a_turn_marked_by_message_field_training_is_not_learnt(result, recipe, tmp_path, key, mark):
    question = {"role": "user", "content": "q"}
    bad, good = ({"role": "assistant", "content": text} for text in ("wrong", "ok"))
    rows = [{"messages": [question, bad | {key: mark}, question, good]}]
    data = tiny.write_jsonl(tmp_path / "marked.jsonl", rows)
    result("train", chat_recipe(recipe, data, {"message_field_training": key}), "--max-steps", 1)
    assert metrics_of(tmp_path / "run", "supervised_tokens") == {1: len("ok") + 1}


def test_an_adapter_is_trained_further_only_on_the_base_that_is_named(call, recipe, run):
    status, _, notes = call("train", recipe(lora_model_dir=str(run), base_model="a/b"))
    assert status == 1 and "and base_model is a/b" in notes
    status, _, notes = call("train", recipe(lora_model_dir=str(run)), "--max-steps", 1)
    assert status == 0, notes


def test_our_own_as_people_type_it(call, llama, data, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        f"\ufeffModel: {llama}\r\ndata: {data}\r\nLR: 1e-3\r\nmax-steps: 1\r\nrank:\r\n"
    )
    assert call("train", path, "--out", tmp_path / "run")[0] == 0
    assert {"lr": 0.001, "max_steps": 1, "rank": 16}.items() <= settings_of(
        tmp_path / "run"
    ).items()
    for text, message in {"epohcs: 2": "Did you mean epochs?", "a: [": "is not YAML"}.items():
        path.write_text(text)
        assert message in call("train", path)[2]
