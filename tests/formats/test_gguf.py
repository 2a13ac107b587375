"""A GGUF file as a model. tests/interop/test_llama_cpp.py compares with llama.cpp itself."""

import hashlib
import json
import random
import shutil
import struct
from pathlib import Path

import gguf
import pytest
import tiny
import torch

import nibbletune as nt
from nibbletune.formats.gguf.header import read_header
from nibbletune.hf.loading import load_tokenizer
from nibbletune.quant.model import packed_layers
from nibbletune.tasks.token_loss import summed_loss

QUICK = ["--max-steps", 12, "--lr", 0.01, "--samples", 0, "--dtype", "float32"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "tie_word_embeddings": True}
    return tiny.save_model(tmp_path_factory.mktemp("original"), **sizes)


@pytest.fixture(scope="module")
def file(tmp_path_factory, original):
    """Shared, so never written to."""
    nt.quantize_checkpoint(original, out := tmp_path_factory.mktemp("gguf"), "q4_k_m")
    return out / "model.gguf"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, file, data):
    settings = {"max_steps": 40, "lr": 0.01, "dtype": "float32", "export_format": "gguf-adapter"}
    out = tmp_path_factory.mktemp("trained")
    nt.train(nt.TrainConfig(model=file, data=data, out=out, **settings))
    return out


def rewritten(source, target, values=(), tensors=lambda found: found, **split):
    """By the gguf package. A value of None is left out."""
    reader, values = gguf.GGUFReader(source), dict(values)
    architecture = values.pop(
        "general.architecture", reader.fields["general.architecture"].contents()
    )
    writer = gguf.GGUFWriter(target, architecture, **split)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.arch")) and key not in values:
            writer.add_key_value(key, field.contents(), field.types[0])
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors(
        {t.name: (t.data, t.tensor_type) for t in reader.tensors}
    ).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def test_the_weights_stay_in_their_blocks_and_in_the_file(file, original):
    model, maps = tiny.load(file), Path("/proc/self/maps")
    layers = packed_layers(model)
    assert {layer.quant_type for layer in layers.values()} == {"q5_0", "q8_0", "q4_k", "q6_k"}
    assert all(weight.dim() == 1 for weight in model.parameters())
    assert model.lm_head.codes is model.model.embed_tokens.codes
    assert 0 < tiny.error(tiny.logits(model), tiny.logits(tiny.load(original))) < 0.5
    assert tiny.error(tiny.logits(model), tiny.logits(tiny.load(file, quant="none"))) < 1e-5
    if maps.exists():
        lines = (line.split()[0] for line in maps.read_text().splitlines() if str(file) in line)
        spans = [range(*(int(end, 16) for end in line.split("-"))) for line in lines]
        copied = {n for n, x in layers.items() if not any(x.codes.data_ptr() in s for s in spans)}
        assert {name.rpartition(".")[2] for name in copied} == {"q_proj", "k_proj"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_it_takes_every_fast_path_with_an_adapter(file, dtype):
    model = tiny.adapt(tiny.load(file, dtype=dtype))
    assert model.dtype == dtype
    with summed_loss(model) as loss:
        assert loss.tokens_per_pass and loss.shares and loss.transform


def test_a_run_on_it_answers_scores_and_merges_for_transformers(trained, data, tmp_path, result):
    for matmul in ("float", "int8"):
        answer = result("generate", trained, "--prompt", "qqq?", "--matmul", matmul)
        assert "yes" in json.dumps(answer)
    scores = result("eval", trained, "--data", data)
    assert scores["loss"] < scores["base"]["loss"] / 4
    result("merge", trained, "--out", tmp_path, "--dtype", "float32")
    assert (
        tiny.error(tiny.logits(tiny.load_stock(tmp_path)), tiny.logits(tiny.load(trained))) < 1e-4
    )


def test_a_merge_into_the_same_mix_keeps_the_types_and_the_fine_tune(
    trained, file, tmp_path, result
):
    merged = result("merge", trained, "--out", tmp_path, "--format", "gguf", "--quant", "Q4_K_M")
    before, after = (
        {t.name: t for t in gguf.GGUFReader(f).tensors} for f in (file, tmp_path / "model.gguf")
    )
    assert [t.tensor_type for t in before.values()] == [t.tensor_type for t in after.values()]
    assert (before["token_embd.weight"].data == after["token_embd.weight"].data).all()
    assert (tmp_path / "model.gguf").stat().st_size <= file.stat().st_size
    assert "nibbletune_prompting" in load_tokenizer(str(tmp_path)).init_kwargs
    assert merged["kept"] > 0.9 and merged["dtype"] == "q4_k_m"


def test_calibration_rounds_closer_to_the_float_model(original, file, data, tmp_path, result):
    rows = [{"text": "".join(random.Random(n).choices("abcdef ", k=100))} for n in range(40)]
    text = tiny.write_jsonl(tmp_path / "text.jsonl", rows)
    result(
        "quantize", original, "--format", "gguf", "--calibration", text, "--out", tmp_path / "out"
    )
    plain, calibrated = (
        result("eval", each, "--data", text, "--against", original)["kl_divergence"]
        for each in (file, tmp_path / "out")
    )
    assert calibrated < plain / 2


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--method", "dora"], "DoRA"),
        (["--special-tokens", '{"additional_special_tokens": ["qqq"]}'], "rows of tokens"),
        pytest.param(["--method", "oft"], "OFT", marks=pytest.mark.exhaustive),
        pytest.param(
            ["--modules-to-save", "lm_head"], "trained whole", marks=pytest.mark.exhaustive
        ),
        pytest.param(["--targets", "embed_tokens"], "embed_tokens", marks=pytest.mark.exhaustive),
    ],
)
def test_what_an_adapter_file_cannot_hold_is_refused_and_a_whole_file_holds_it(
    file, data, tmp_path, call, result, flags, named
):
    train = ["train", "--model", file, "--data", data, "--out", tmp_path / "run", *QUICK, *flags]
    status, _, said = call(*train, "--export-format", "gguf-adapter")
    assert status and named in said and "--format gguf" in said and "step" not in said
    result(*train, "--export-format", "gguf")
    status, _, said = call(
        "merge", tmp_path / "run", "--format", "gguf-adapter", "--out", tmp_path / "a"
    )
    assert status and named in said and not (tmp_path / "a").exists()
    nt.merge(tmp_path / "run", tmp_path / "whole", format="gguf", dtype="float32")
    found, expected = (tiny.logits(tiny.load(tmp_path / name)) for name in ("whole", "run"))
    assert tiny.error(found, expected) < 1e-4


def test_a_family_that_cannot_be_exported_is_refused_before_it_trains(gpt2, data, tmp_path, call):
    flags = ["--data", data, "--out", tmp_path / "run", "--export-format", "gguf"]
    status, _, said = call("train", "--model", gpt2, *flags)
    assert status and "not for gpt2" in said and not (tmp_path / "run").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--init", "loftq"], ["--init", "calibrated"]], ids=str)
def test_a_float_file_is_quantized_as_its_original_is(original, data, tmp_path, call, flags):
    model = nt.get_peft_model(tiny.load(original), nt.LoraConfig(target_modules="all-linear"))
    model.save_pretrained(tmp_path / "identity")
    nt.merge(tmp_path / "identity", tmp_path / "f32", format="gguf", dtype="float32")
    for name, base in (("a", original), ("b", tmp_path / "f32/model.gguf")):
        train = ["train", "--model", base, "--data", data, "--out", tmp_path / name]
        status, _, said = call(*train, *QUICK, *flags)
        assert status == 0 and said.count("add --quant none") == (name == "b"), said
    assert tiny.error(*(tiny.logits(tiny.load(tmp_path / name)) for name in "ab")) < 1e-4


@pytest.mark.exhaustive
def test_it_trains_as_a_classifier_and_with_another_objective(file, tmp_path, result):
    rows = [{"text": "ab"[n % 2] * (n + 3), "label": "ab"[n % 2]} for n in range(16)]
    pairs = [{"prompt": "q" * n, "chosen": "yes", "rejected": "no"} for n in range(1, 9)]
    for name, given, figure in (("rows", rows, "accuracy"), ("pairs", pairs, "reward_accuracy")):
        data = tiny.write_jsonl(tmp_path / f"{name}.jsonl", given)
        flags = [*QUICK, *["--task", "classify"] * (name == "rows")]
        result("train", "--model", file, "--data", data, "--out", tmp_path / name, *flags)
        scores = result("eval", tmp_path / name, "--data", data)
        assert scores[figure] == 1, scores


def test_a_run_finds_its_file_when_both_move_and_refuses_another(file, original, tmp_path):
    (tmp_path / "old").mkdir()
    model = tiny.adapt(tiny.load(shutil.copy(file, tmp_path / "old/base.gguf")))
    model.save_pretrained(tmp_path / "old/run")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert torch.equal(tiny.logits(tiny.load(moved / "run")), tiny.logits(model))
    nt.quantize_checkpoint(original, tmp_path / "other", "q4_0")
    (tmp_path / "other/model.gguf").replace(moved / "base.gguf")
    with pytest.raises(nt.NibbletuneError, match="does not hold the weights"):
        tiny.load(moved / "run")


def test_the_file_is_never_replaced_or_quantized_again(file, tmp_path):
    shutil.copy(file, base := tmp_path / "model.gguf")
    tiny.adapt(tiny.load(base)).save_pretrained(tmp_path / "run")
    with pytest.raises(nt.NibbletuneError, match="is an input"):
        nt.merge(tmp_path / "run", tmp_path, format="gguf-adapter", overwrite=True)
    with pytest.raises(nt.NibbletuneError, match="already quantized to q4_k_m"):
        tiny.load(base, quant="nf4")
    with pytest.raises(nt.NibbletuneError, match="another tool's blocks"):
        tiny.load(base).save_pretrained(tmp_path / "copy")


def test_any_part_of_a_split_file_names_the_whole(file, tmp_path, caplog):
    rewritten(file, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert torch.equal(tiny.logits(tiny.load(second)), tiny.logits(tiny.load(file)))
    tiny.adapt(tiny.load(second)).save_pretrained(tmp_path / "run")
    nt.merge(tmp_path / "run", tmp_path / "out", format="gguf-adapter")
    assert "Ollama cannot run a split file" in caplog.text
    with pytest.raises(nt.NibbletuneError, match=f"not its folder: .*{first.name}"):
        tiny.load(tmp_path)
    third.unlink()
    with pytest.raises(nt.NibbletuneError, match=r"00003-of-00003\.gguf is missing"):
        tiny.load(first)
    with pytest.raises(nt.NibbletuneError, match="one of 3 parts"):
        tiny.load(first.rename(tmp_path / "renamed.gguf"))


def test_a_model_in_ollamas_store(file, tmp_path, monkeypatch):
    digest, store = hashlib.sha256(file.read_bytes()).hexdigest(), tmp_path / "store"
    (store / "blobs").mkdir(parents=True)
    shutil.copy(file, store / f"blobs/sha256-{digest}")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    for name in ("registry.ollama.ai/library/tiny/latest", "hf.co/Some/One-GGUF/Q4_K_M"):
        (manifest := store / "manifests" / name).parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": [layer]}))
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    for name in ("tiny:latest", "hf.co/some/one-gguf:q4_k_m", "tiny"):
        model = tiny.load(f"ollama:{name}")
        assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(file)))
    tiny.adapt(model).save_pretrained(tmp_path / "run")
    nt.merge(tmp_path / "run", tmp_path / "out", format="gguf-adapter")
    # By its name, the result would get that model's system prompt.
    assert (
        f"\nFROM {store}/blobs/sha256-{digest}\nADAPTER ./adapter.gguf\n"
        in (tmp_path / "out/Modelfile").read_text()
    )
    for name in ("tiny:7b", "../tiny", ""):
        with pytest.raises(nt.NibbletuneError, match=r"no model named .* tiny:latest"):
            tiny.load(f"ollama:{name}")
    shutil.rmtree(store / "blobs")
    with pytest.raises(nt.NibbletuneError, match="ollama pull"):
        tiny.load("ollama:tiny")


def test_inspect_names_the_mix(file):
    assert nt.inspect(file).quantization["type"] == "q4_k_m"


def test_a_run_on_it_merges_onto_the_float_original_and_no_other(trained, original, tmp_path):
    nt.merge(trained, tmp_path / "out", onto="original", base=original, dtype="float32")
    expected = nt.PeftModel.from_pretrained(tiny.load(original), trained)
    assert tiny.error(tiny.logits(tiny.load(tmp_path / "out")), tiny.logits(expected)) < 1e-4
    other = tiny.load_stock(original)
    for weight in other.parameters():
        torch.nn.init.normal_(weight)
    other.save_pretrained(shutil.copytree(original, tmp_path / "other"))
    with pytest.raises(nt.NibbletuneError, match="does not hold the weights"):
        nt.merge(trained, tmp_path / "no", onto="original", base=tmp_path / "other")


def test_another_end_token_gets_a_note_with_an_adapter_file(file, trained, data, tmp_path, call):
    flags = ["--max-steps", 0, "--samples", 0, "--special-tokens", '{"eos_token": "~"}']
    assert not call("train", "--model", file, "--data", data, "--out", tmp_path / "run", *flags)[0]
    for run, noted in ((tmp_path / "run", True), (trained, False)):
        said = call("merge", run, "--format", "gguf-adapter", "--out", tmp_path / str(noted))[2]
        assert ("another token than its base" in said) == noted, said


def test_a_download_that_was_not_filled_in_is_refused(file, tmp_path):
    whole, start = file.read_bytes(), read_header(file).tensors["blk.1.attn_norm.weight"].start
    (tmp_path / "m.gguf").write_bytes(whole[:start].ljust(len(whole), b"\0"))
    with pytest.raises(nt.NibbletuneError, match="is all zeros"):
        tiny.load(tmp_path / "m.gguf")


def without(name):
    return lambda tensors: {key: tensors[key] for key in tensors if key != name}


def in_another_type(tensors):
    data = torch.zeros(64, 66, dtype=torch.uint8).numpy()
    return tensors | {"blk.0.ffn_down.weight": (data, gguf.GGMLQuantizationType.IQ2_XXS)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": {"general.architecture": "rwkv6"}}, "architecture rwkv6"),
        ({"values": {"general.type": "adapter"}}, "is a LoRA adapter"),
        ({"values": {"llama.block_count": 2**30}}, "cannot hold 1,073,741,824 blocks"),
        ({"values": {"llama.block_count": 1}}, r"blk\.1\..*no place"),
        ({"values": {"llama.embedding_length": 2**30}}, r"token_embd\.weight is \[272, 64\]"),
        ({"values": {"llama.attention.head_count": 0}}, "settings are wrong"),
        ({"values": {"llama.attention.head_count": "four"}}, "settings are wrong"),
        ({"values": {"llama.context_length": None}}, "has no context_length"),
        ({"values": {"llama.attention.layer_norm_rms_epsilon": None}}, "has no attention.layer"),
        ({"tensors": without("blk.1.attn_v.weight")}, r"has no blk\.1\.attn_v"),
        ({"tensors": in_another_type}, "weights in IQ2_XXS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_it_says_is_refused(file, tmp_path, changes, message):
    with pytest.raises(nt.NibbletuneError, match=message):
        tiny.load(rewritten(file, tmp_path / "bad.gguf", **changes))


def test_a_cut_or_scrambled_header_is_an_error_of_ours_or_still_loads(file, tmp_path):
    whole, chance = file.read_bytes(), random.Random(0)
    end = min(tensor.start for tensor in read_header(file).tensors.values())
    for index, size in enumerate([0, 3, 20, *chance.sample(range(end), 20), len(whole) - 40]):
        (cut := tmp_path / f"cut{index}.gguf").write_bytes(whole[:size])
        with pytest.raises(nt.NibbletuneError, match=r"cut short|not a GGUF file"):
            tiny.load(cut)
    refused = 0
    for index, at in enumerate([8, 16, *chance.sample(range(24, end - 8), 40)]):
        huge = struct.pack("<Q", chance.choice([2**63, 2**40, 2**20]))
        (bad := tmp_path / f"bad{index}.gguf").write_bytes(whole[:at] + huge + whole[at + 8 :])
        try:
            load_tokenizer(str(bad))
            tiny.load(bad)
        except nt.NibbletuneError:
            refused += 1
    assert refused > 20


def test_a_template_in_the_file_is_rendered_in_the_sandbox(file, tmp_path, call):
    mark = tmp_path / "reached"
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir('{mark}') }}}}"
    bad = rewritten(file, tmp_path / "bad.gguf", {"tokenizer.chat_template": template})
    status, _, said = call("chat", bad, "--prompt", "hello")
    assert status and "unsafe" in said and not mark.exists()
