"""An embedding on disk and a 16-bit head save memory, and change no result."""

import pytest
import tiny
import torch

import nibbletune as nt
from nibbletune.training import word_tables

pytestmark = pytest.mark.skipif(
    nt.kernels.backend_for(torch.empty(0)).name == "reference", reason="it takes the C++ kernels"
)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(word_tables, "_SMALLEST", 0)


@pytest.mark.parametrize(
    ("kind", "tied", "stored", "moved", "head"),
    [
        ("llama", False, torch.bfloat16, True, torch.bfloat16),
        ("llama", False, torch.float16, True, torch.float16),
        ("llama", False, torch.float32, True, torch.float32),
        ("llama", True, torch.bfloat16, False, torch.float32),
        ("mamba", False, torch.bfloat16, True, torch.float32),  # casts to the head's dtype
    ],
)
def test_only_what_loses_nothing_is_moved_or_narrowed(tmp_path, kind, tied, stored, moved, head):
    model = tiny.build_model(kind, tie_word_embeddings=tied).to(stored).float().eval()
    tokens, table = tiny.tokens(1, 9), model.requires_grad_(False).get_input_embeddings()
    expected, address = model(tokens).logits, table.weight.data_ptr()
    word_tables.shrink(model, tmp_path)
    assert (table.weight.data_ptr() != address, model.lm_head.weight.dtype) == (moved, head)
    assert tiny.error(model(tokens).logits, expected) < 1e-6
    assert not list(tmp_path.iterdir())


def test_tables_that_are_trained_stay_as_they_are(tmp_path):
    model = tiny.build_model(tie_word_embeddings=False).bfloat16().float()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    word_tables.shrink(model, tmp_path)
    assert addresses == [weight.data_ptr() for weight in model.parameters()]


def test_a_run_gives_the_same_adapter(tmp_path, monkeypatch):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=False)
    tiny.load(base).bfloat16().save_pretrained(base)
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "some words"}, {"text": "and more"}])
    heads, shrink = [], word_tables.shrink

    def noted(model, folder):
        shrink(model, folder)
        heads.append(model.lm_head.weight.dtype)

    def adapter(out):
        settings = {"max_steps": 3, "dtype": "float32", "samples": 1}
        nt.train(nt.TrainConfig(model=str(base), data=data, out=tmp_path / out, **settings))
        return (tmp_path / out / "adapter_model.safetensors").read_bytes()

    monkeypatch.setattr(word_tables, "shrink", noted)
    small = adapter("small")
    monkeypatch.setattr(word_tables, "_SMALLEST", 1 << 40)
    assert adapter("whole") == small
    assert heads == [torch.bfloat16, torch.float32]
