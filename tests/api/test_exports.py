import subprocess
import sys

import nibbletune as nt


def test_exports_are_added_on_purpose_and_never_removed():
    assert [getattr(nt, name).__name__ for name in nt.__all__] == [
        "LoraConfig",
        "NibbletuneError",
        "PeftModel",
        "QuantConfig",
        "TaskType",
        "TrainConfig",
        "count_parameters",
        "get_peft_model",
        "load_model",
        "quantize",
        "quantize_model",
        "train",
    ]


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
