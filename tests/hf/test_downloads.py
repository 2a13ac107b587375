"""A model that is downloaded and current costs one question to the Hub."""

import shutil
from types import SimpleNamespace

import pytest
import tiny
from huggingface_hub import HfApi, constants

import nibbletune as nt
from nibbletune.data.columns import Columns, NoSuchColumns
from nibbletune.hf import downloads
from nibbletune.jobs.early.headers import Headers
from nibbletune.models.sources import resolve

NAME, COMMIT = "us/model", "1" * 40
OFFLINE = {"local_files_only": True}


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """What the Hub would say of a model that is in the cache."""
    stored = tmp_path / "models--us--model"
    shutil.copytree(llama, stored / "snapshots" / COMMIT)
    (stored / "refs").mkdir()
    (stored / "refs" / "main").write_text(COMMIT)
    hub = SimpleNamespace(commit=COMMIT, files=[path.name for path in llama.iterdir()], asked=0)

    def model_info(*_, **__):
        hub.asked += 1
        if not hub.commit:
            raise ConnectionError
        siblings = [SimpleNamespace(rfilename=name) for name in hub.files]
        return SimpleNamespace(sha=hub.commit, siblings=siblings)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(HfApi, "model_info", model_info)
    downloads.ask_again()
    yield hub
    downloads.ask_again()


def test_each_job_asks_once(hub, llama):
    assert tiny.logits(tiny.load(NAME)).equal(tiny.logits(tiny.load(llama)))
    assert hub.asked == 1
    assert resolve(NAME).tokenizer().chat_template == tiny.CHAT_TEMPLATE
    assert downloads.if_downloaded(NAME, COMMIT, ".*") == OFFLINE
    assert hub.asked == 2


def test_the_hub_is_used_for_a_file_that_is_not_downloaded(hub):
    hub.files.append("modules.json")
    assert downloads.if_downloaded(NAME, None, "modules.json") == {}
    assert downloads.if_downloaded(NAME, None, "config.json") == OFFLINE
    assert downloads.if_downloaded(NAME, None, "adapter_config.json") == OFFLINE


def test_a_header_is_checked_early_for_a_model_on_the_hub(hub, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"promt": "a", "completion": "b"}])
    with pytest.raises(NoSuchColumns, match="'prompt' is missing"):
        Headers(NAME, Columns(), None).check([data], None)
    hub.files.append("adapter_config.json")  # which cannot be fetched, so the task is not known
    downloads.ask_again()
    Headers(NAME, Columns(), None).check([data], None)


@pytest.mark.parametrize("commit", ["2" * 40, None], ids=["a newer commit", "no answer"])
def test_a_download_that_may_be_out_of_date_is_left_to_transformers(hub, commit):
    hub.commit = commit
    assert downloads.if_downloaded(NAME, None, "adapter_config.json") == {}
    assert downloads.if_downloaded(NAME, None, "config.json") == {}


def test_a_gguf_file_is_named_by_its_type_with_the_hub_or_without_it(hub, llama, tmp_path):
    snapshot = tmp_path / "models--us--model/snapshots" / COMMIT
    nt.quantize_checkpoint(llama, tmp_path / "out", "q8_0")
    expected = tiny.logits(tiny.load(tmp_path / "out"))
    (tmp_path / "out/model.gguf").rename(snapshot / "M-1B-Q8_0.gguf")
    hub.files += ["M-1B-Q8_0.gguf", "M-1B-UD-Q8_0.gguf", "mmproj-Q8_0.gguf"]
    hub.files += ["M-1B-Q4_0.gguf", "M-7B-Q4_0.gguf"]
    for name in (f"hf.co/{NAME}:M-1B-Q8_0.gguf", f"{NAME}:q8_0"):
        model = tiny.load(name)
        assert tiny.logits(model).equal(expected)
    tiny.adapt(model).save_pretrained(tmp_path / "run")
    assert resolve(tmp_path / "run").revision == COMMIT
    for tag, fault in {"Q4_0": "several GGUF files", "Q5_K_M": "no GGUF files.*M-7B-Q4_0"}.items():
        with pytest.raises(nt.NibbletuneError, match=fault):
            tiny.load(f"{NAME}:{tag}")
    hub.commit = None
    assert tiny.logits(tiny.load(tmp_path / "run")).equal(tiny.logits(model))
