"""What a command does before it imports torch, and what it never imports."""

import json
import os
import subprocess
import sys
from importlib import import_module
from itertools import product

import pytest
import tiny
import transformers
from families import FAMILIES
from task_cases import CASES

import nibbletune as nt
from nibbletune.cli.deferred_imports import DEFERRED_NAMES
from nibbletune.jobs.early import flags

# Each command as the shell would start it, one after another in one process.
RUNNER = """
import contextlib, io, json, sys
from nibbletune import cli
commands, after, outputs = json.loads(sys.argv[1]), sys.argv[2], []
for sys.argv[1:] in commands:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            cli.main()
        except SystemExit as stop:
            outputs.append([stop.code, out.getvalue(), err.getvalue()])
print(json.dumps([outputs, list(sys.modules)]), flush=True)
exec(after)
"""
SELDOM_USED = {
    "torch._dynamo",
    "torch.distributed.tensor",
    "accelerate",
    "scipy",
    "sympy",
    "datasets",
}


def from_shell(commands, after="", **variables):
    listed = json.dumps([list(map(str, command)) for command in commands])
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, listed, after],
        capture_output=True,
        text=True,
        env=os.environ | variables,
    )
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr
    outputs, modules = json.loads(done.stdout.splitlines()[-1])
    return outputs, set(modules)


@pytest.fixture
def late(call, monkeypatch):
    """A command without the early checks."""

    def late(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(flags, "check_flags", lambda *_: None)
            patch.setattr(flags, "check_training", lambda *_: None)
            return call(*arguments)

    return late


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tiny.save_backbone(tmp_path_factory.mktemp("bert"), "bert")
    tiny.edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    return folder


def test_a_mistake_gets_the_jobs_own_message_without_torch(
    llama, encoder, run, data, tmp_path, late
):
    def file(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    misspelt = file("misspelt.csv", b"prompt,completon\na,b\n")
    unknown = file("unknown.jsonl", b'{"frage": "a", "antwort": "b"}\n')
    out, absent = tmp_path / "out", tmp_path / "absent.jsonl"
    train, ask = ["train", "--model", llama, "--out", out, "--data"], ["--prompt", "a"]
    commands = [
        [*train, absent],
        [*train, misspelt],
        [*train, unknown],
        [*train, file("twice.csv", b"prompt,completion,prompt\na,b,c\n")],
        [*train, file("latin.csv", b"prompt,completion\ncaf\xe9,b\n")],
        [*train, file("broken.jsonl", b'{"prompt": \n')],
        [*train, file("rows.docx", b"")],
        [*train, file("for-t5.csv", b"article,summary\na,b\n")],
        [*train, data, "--data", misspelt],
        [*train, data, "--eval-data", misspelt],
        [*train, data, "--prompt-column", "asked"],
        [*train, data, "--label-column", "kind"],
        [*train, data, "--task", "tag"],
        [*train, data, "--encoding", "klingon"],
        [*train, data, "--template", "fancy"],
        [*train, data, "--dtype", "float8"],
        [*train, data, "--rank", "0"],
        [*train, data, "--method", "oft", "--rank", "4"],
        [*train, data, "--out", run],
        [*train, unknown, "--model", encoder],
        [*train, data, "--model", tmp_path / "no" / "model"],
        ["train", file("recipe.yaml", b"rnak: 4\n")],
        ["eval", run, "--data", misspelt],
        ["eval", llama, "--data", data, "--task", "guess"],
        ["preview", "--model", llama, "--data", unknown],
        ["predict", run, "--data", unknown, "--out", tmp_path / "a.csv"],
        ["predict", run, "--data", data, "--out", tmp_path / "a.doc"],
        ["generate", llama, *ask, "--quant", "nf5"],
        ["generate", llama, *ask, "--tools", absent],
        ["generate", llama, *ask, "--json-schema", absent],
        ["chat", data],
        ["merge", run, "--out", out, "--dtype", "float8"],
        ["quantize", llama, "--out", out, "--quant-block-size", "48"],
        ["quantize", llama, "--out", out, "--calibration", absent],
    ]
    outputs, modules = from_shell(commands)
    assert not modules & {"torch", "transformers"}
    assert not out.exists()
    for command, (status, _, said) in zip(commands, outputs, strict=True):
        opening, error = said.splitlines()
        assert opening.startswith("nibbletune ") and opening.endswith(command[0])
        assert (status, error) == (1, late(*command)[2].splitlines()[-1])


def test_columns_that_a_model_remembers_are_not_refused(llama, tmp_path, call, late):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"frage": "a", "antwort": "b"}])
    names = {"prompt_column": "frage", "completion_column": "antwort"}
    nt.train(nt.TrainConfig(model=llama, data=data, out=tmp_path / "run", samples=0, **names))
    nt.merge(tmp_path / "run", tmp_path / "merged")
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"frage": "a"}])
    for model in (tmp_path / "run", tmp_path / "merged"):
        assert call("eval", model, "--data", data)[0] == 0
        assert call("eval", model, "--data", other) == late("eval", model, "--data", other)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["llama", "encoder", "run"])
def test_no_header_is_judged_otherwise_than_the_job_judges_it(model, request, tmp_path, call, late):
    model, file = request.getfixturevalue(model), tmp_path / "rows.csv"
    first = ("text", "prompt", "query", "article", "tokens", "other")
    second = ("label", "completion", "positive", "summary", "score", "text", "else")
    options = ([], ["--label-column", "else"], ["--pair-column", "else"], ["--task", "classify"])
    for one, two, more in product(first, second, options):
        file.write_text(f"{one},{two}\na,1\nb,2\n")
        command = ["preview", "--model", model, "--data", file, *more]
        found, expected = call(*command), late(*command)
        assert found[0] == expected[0]
        assert found[2].splitlines()[-1] == expected[2].splitlines()[-1], command


def work(model, data, out, *more):
    return [
        ["train", "--model", model, "--data", data, "--out", out, "--max-steps", "2", *more],
        ["eval", out, "--data", data, "--json"],
        ["predict", out, "--data", data, "--out", out / "said.jsonl", "--max-new-tokens", "3"],
    ]


def results_in(out):
    files = ("adapter_model.safetensors", "said.jsonl", "merged/model.safetensors")
    return [(out / file).read_bytes() for file in files[: 2 + (out / "merged").exists()]]


def test_commands_import_only_what_they_use_and_give_the_same(llama, data, tmp_path, call):
    outputs, modules = from_shell(work(llama, data, tmp_path / "quick"))
    assert [status for status, *_ in outputs] == [0] * 3
    assert not modules & SELDOM_USED
    assert [call(*each)[0] for each in work(llama, data, tmp_path / "plain")] == [0] * 3
    assert results_in(tmp_path / "quick") == results_in(tmp_path / "plain")


@pytest.mark.exhaustive
def test_what_was_put_off_works_when_it_is_used(llama):
    after = """
import torch
from transformers import masking_utils
from transformers.distributed import utils
from transformers.loss.loss_for_object_detection import linear_sum_assignment
assert not utils.is_dtensor(torch.ones(1)) and "torch.distributed.tensor" not in sys.modules
assert linear_sum_assignment([[2, 1], [1, 2]])[1].tolist() == [1, 0]
calls, traced = [], torch.compiler.disable(lambda: calls.append(torch.compiler.is_compiling()))
marked = torch.compiler.assume_constant_result(lambda: 1)
assert torch.compile(lambda x: (traced(), x + 1)[1], backend="eager")(torch.ones(1)) == 2
assert calls == [False] and marked._dynamo_marked_constant
assert torch._dynamo is sys.modules["torch._dynamo"]
"""
    after += f"assert len(sys.modules['transformers'].__all__) == {len(transformers.__all__)}"
    from_shell([["inspect", llama]], after)


def test_every_name_that_is_put_off_exists():
    for module, names in DEFERRED_NAMES.items():
        assert all(callable(getattr(import_module(module), name)) for name in names)


@pytest.mark.exhaustive
def test_every_task_gives_the_same_with_imports_put_off(tmp_path, call):
    def commands(way):
        for case, base in zip(CASES.values(), bases, strict=True):
            asked = tiny.write_jsonl(base / "asked.jsonl", case.questions)
            train, evaluate, predict = work(base, base / "rows.jsonl", base / way, *case.flags)
            yield from (train, evaluate, [*predict[:3], asked, *predict[4:]])
        yield from (["merge", base / way, "--out", base / way / "merged"] for base in bases)

    bases = [tmp_path / f"base-{number}" for number in range(len(CASES))]
    for case, base in zip(CASES.values(), bases, strict=True):
        case.save(base)
        tiny.write_jsonl(base / "rows.jsonl", case.rows)
    assert [said for status, _, said in from_shell(commands("quick"))[0] if status] == []
    assert not any(call(*command)[0] for command in commands("plain"))
    assert all(results_in(base / "quick") == results_in(base / "plain") for base in bases)


@pytest.mark.exhaustive
def test_every_family_gives_the_same_with_imports_put_off(data, tmp_path):
    bases = [family.save(tmp_path / f"base-{n}") for n, family in enumerate(FAMILIES.values())]
    for way, plain in (("quick", ""), ("plain", "1")):
        commands = [
            [*each, "--dtype", "float32"] for base in bases for each in work(base, data, base / way)
        ]
        outputs, _ = from_shell(commands, NIBBLETUNE_PLAIN_IMPORTS=plain)
        assert [said for status, _, said in outputs if status] == []
    assert all(results_in(base / "quick") == results_in(base / "plain") for base in bases)
