"""The manual's commands and the notebook, on a tiny model; and that its links and flags exist."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path

import llama_cpp
import pytest
import typer.main

from nibbletune import cli
from nibbletune.jobs.train import auto

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """In a folder that is laid out as a clone is."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(auto, "_MOST_STEPS_OF_LITTLE_DATA", 1)
    monkeypatch.setattr(auto, "_MOST_EPOCHS", 1)
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    return str(llama_cpp.save_family("Llama 3", tmp_path / "model"))


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_run(page, model, call):
    said = ""
    for program, *words in commands_in(ROOT / page):
        if program == "nibbletune":
            status, stdout, stderr = call(*(word.replace(MODEL, model) for word in words))
            assert status == 0, stderr
            said += stdout
        elif program == "make":
            assert f"def {words[0]}(" in (ROOT / "scripts/dev.py").read_text(encoding="utf-8")
        for word in words if program in ("ollama", "llama-cli") else ():
            assert not word.startswith("runs/") or Path(word).is_file()
    assert "Verdict: the model improved" in said and Path("runs/shop/report.html").exists()


@pytest.mark.exhaustive
def test_the_notebook_runs(model, monkeypatch, capsys):
    monkeypatch.chdir("examples")
    cells, names = json.loads(Path("tutorial.ipynb").read_bytes())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]).replace(f'"{MODEL}"', repr(model)), names)
    assert names["result"].eval_loss < names["result"].eval_before["loss"]
    assert Path(re.search(r'-f "(.*)"', capsys.readouterr().out)[1]).is_file()


def test_each_flag_in_a_command_exists():
    known = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in typer.main.get_command(cli.app).commands.items()
    }
    for page in PAGES:
        inline = re.findall(r"`(nibbletune [a-z]+ [^`]*)`", page.read_text(encoding="utf-8"))
        for program, *words in [*commands_in(page), *map(shlex.split, inline)]:
            if program == "nibbletune":
                flags = {word for word in words if word.startswith("--")} - {"--help"}
                assert flags <= known[words[0]], page.name


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_each_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        assert (target := page.parent / path if path else page).exists(), link
        assert not anchor or anchor in anchors_of(target), link
