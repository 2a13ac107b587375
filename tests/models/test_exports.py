import subprocess
import sys

import pytest

import nibbletune as nt


def test_exports_are_added_on_purpose_and_never_removed():
    assert [getattr(nt, name).__name__ for name in nt.__all__] == [
        "BOFTConfig",
        "LoftQConfig",
        "LoraConfig",
        "NibbletuneError",
        "OFTConfig",
        "PeftModel",
        "QuantConfig",
        "TaskType",
        "TrainConfig",
        "cache",
        "count_parameters",
        "dequantize_model",
        "doctor",
        "evaluate",
        "generate",
        "get_peft_model",
        "inspect",
        "load_model",
        "merge",
        "predict",
        "prepare_model_for_kbit_training",
        "preview",
        "quantize",
        "quantize_checkpoint",
        "quantize_model",
        "serve",
        "train",
    ]


@pytest.mark.parametrize("installed", ["1.13.1", "2.5.1+cpu"])
def test_an_old_torch_gets_a_message_that_names_the_floor(monkeypatch, installed):
    monkeypatch.setattr(nt, "version", lambda package: installed)
    with pytest.raises(ValueError, match=r"torch 2\.6 or later"):
        _ = nt.load_model


def run_without(modules, code):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    done = subprocess.run([sys.executable, "-c", blocked + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_needs_no_torch():
    code = "from nibbletune.cli import main; main(['train', '--help'])"
    assert "--rank" in run_without(["torch"], code)


def test_the_whole_job_needs_none_of_the_peers(llama, data, tmp_path):
    packed, run, merged = (str(tmp_path / name) for name in ("packed", "run", "merged"))
    commands = [
        ["quantize", str(llama), "--out", packed],
        ["train", "--model", packed, "--data", str(data), "--out", run],
        ["merge", run, "--out", merged],
    ]
    code = f"from nibbletune.cli import app\nfor c in {commands}: app(c, standalone_mode=False)"
    assert run_without(["peft", "bitsandbytes", "trl", "datasets"], code).count("Wrote") == 3
