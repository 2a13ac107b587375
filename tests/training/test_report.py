import json
import os
import shutil
import subprocess
import threading
from base64 import b64decode
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
from huggingface_hub import ModelCard, constants
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nibbletune as nt
from nibbletune.jobs.report import charts
from nibbletune.objectives.supervised import Supervised
from nibbletune.settings import ObjectiveSettings

MARKUP = "</pre><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_it_shows_the_curves_the_data_and_answers_before_and_after(run):
    page = Page((run / "report.html").read_text(encoding="utf-8"))
    assert page.tags.count("polyline") == 4
    assert any("10 rows read" in text for text in page.texts)
    before, after = (page.texts[page.texts.index(title) + 1] for title in ("Before", "After"))
    assert after.startswith("yes") and not before.startswith("yes")


def test_a_browser_displays_markup_and_runs_none(train, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    rows = [{"prompt": MARKUP, "completion": "<b>no</b>"}]
    data = tiny.write_jsonl(tmp_path / "<i>rows.jsonl", rows)
    report = Path(train("<u>run", data=data, max_steps=1, samples=1).out, "report.html")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'user'}",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.check_output([browser, *flags, "--dump-dom", report.as_uri()], text=True)
    page = Page(shown)
    assert not {"script", "img", "b", "i", "u"} & set(page.tags)
    assert "<u>run: training report" in page.texts
    assert any(MARKUP in text for text in page.texts)


def test_a_chart_puts_values_at_their_labels_and_thins_a_long_run():
    objective = Supervised(ObjectiveSettings())
    (chart,) = charts.charts_of([{"step": 5, "loss": 3.0}, {"step": 10, "loss": 1.0}], objective)
    across, up = ({label: at for at, label in axis} for axis in (chart.steps, chart.levels))
    assert chart.lines["training"] == [
        ((across["4"] + across["6"]) / 2, up["3"]),
        (across["10"], up["1"]),
    ]
    (flat,) = charts.charts_of([{"step": step, "lr": 0.0} for step in range(1, 5000)], objective)
    assert len(flat.lines[""]) == 300


def test_the_card_keeps_names_as_text_and_a_readme_of_ones_own_stays(train, data, tmp_path, caplog):
    odd = shutil.copy(data, tmp_path / "`[a](b)<i>.jsonl")
    card = ModelCard.load(Path(train(data=odd, max_steps=1).out, "README.md"))
    assert card.data.library_name == "peft"
    assert "`` `[a](b)<i>.jsonl ``" in card.text and str(tmp_path) not in card.content
    (tmp_path / "run/README.md").write_text("mine")
    train(max_steps=2, overwrite=True)
    assert (tmp_path / "run/README.md").read_text() == "mine" and "is yours" in caplog.text
    assert "max_steps: 2" in (tmp_path / "run/recipe.yml").read_text()


def test_tensorboard_gets_the_metrics(train, tmp_path):
    result = train(max_steps=3, eval_split=2, report_to="tensorboard")
    events = EventAccumulator(str(tmp_path / "run/logs/nibbletune")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]
    assert events.Scalars("eval_loss")[0].value == pytest.approx(result.eval_loss)
    with pytest.raises(nt.NibbletuneError, match="Choose from: aim"):
        train("other", report_to="tensorbored")


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        answer = {"url": f"{constants.ENDPOINT}/us/model"}
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
        elif "/preupload/" in self.path:
            each = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [file | each for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path and hub.refuses not in self.path:
            files = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            hub.files |= {file["path"]: b64decode(file["content"]) for file in files}
            answer = {"commitUrl": f"{answer['url']}/commit/1", "commitOid": "1"}
        self.send_response(403 if hub.refuses in self.path else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.refuses = {}, "nothing"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server
        server.shutdown()


def test_a_push_holds_the_result_alone_and_can_be_tried_again(train, hub, tmp_path):
    settings = {"max_steps": 2, "save_every": 1, "init": "loftq", "push_to_hub": "us/model"}
    hub.refuses = "/create"
    with pytest.raises(nt.NibbletuneError, match=r"Cannot push to us/model: .* log in"):
        train(**settings)
    assert not (tmp_path / "run").exists()
    hub.refuses = "/commit/"
    with pytest.raises(nt.NibbletuneError, match="The run is whole"):
        train(**settings)
    hub.refuses = "nothing"
    (tmp_path / "run/private.txt").write_text("mine")
    train(resume=True, **settings)
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    stays = ("checkpoints/", "report.html", "recipe.yml", "private.txt")
    everything = tiny.contents(tmp_path / "run")
    assert hub.files == {
        name: everything[name] for name in everything if not name.startswith(stays)
    }
    assert {"README.md", "adapter_model.safetensors", "base/config.json"} <= hub.files.keys()
