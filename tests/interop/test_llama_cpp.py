"""Exported GGUF files, read by the real llama.cpp."""

import json

import gguf
import llama_cpp
import pytest
import tiny
import transformers
from llama_cpp import TEXT, served, trained_tokenizer

import nibbletune as nt
from nibbletune.hf.loading import load_tokenizer
from nibbletune.jobs.merge.gguf import merge_to_gguf
from nibbletune.settings import GGUF_UNADAPTED

OPTIONS = {"base": None, "base_quant": None, "onto_original": False, "overwrite": False}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 512}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TOKENS = list(range(40, 240, 9))


def adapter_on(folder, kind="llama", words="gpt-2", **settings):
    tiny.build_model(kind, **SIZES | settings).save_pretrained(folder / "base")
    trained_tokenizer(words).save_pretrained(folder / "base")
    model = tiny.adapt(tiny.load(folder / "base", quant="nf4"))
    model.save_pretrained(folder / "run")
    return model


@pytest.mark.parametrize(
    ("kind", "words", "settings", "written", "tolerance"),
    [
        ("llama", "smollm", {"attention_bias": True, "head_dim": 32}, "float16", 0.02),
        ("llama", "llama-bpe", {"rope_parameters": LLAMA3}, "float32", 0.02),
        ("llama", "gpt-2", {"rope_parameters": LINEAR}, "q8_0", 0.2),
        ("mistral", "sentencepiece", {"sliding_window": None}, "bfloat16", 0.1),
        ("mistral", "tekken", {"sliding_window": 256}, "float16", 0.02),
        ("qwen2", "qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}, "float16", 0.02),
        ("qwen3", "qwen2", {"head_dim": 32}, "float16", 0.02),
    ],
    ids=str,
)
def test_it_has_the_tokens_and_the_odds_of_the_adapted_model(
    tmp_path, kind, words, settings, written, tolerance
):
    model = adapter_on(tmp_path, kind, words, **settings)
    quant, dtype = (written, "auto") if written == "q8_0" else ("none", written)
    merge_to_gguf(str(tmp_path / "run"), tmp_path / "out", quant, dtype=dtype, **OPTIONS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    text = f"<|im_start|>{TEXT} 54321 1234<|im_end|>returns<|im_end|>"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    with served(tmp_path / "out/model.gguf") as ask:
        assert ask("tokenize", content=text, add_special=True)["tokens"] == tokens
        assert llama_cpp.gap(ask, model, tokens) < tolerance
    again = load_tokenizer(str(tmp_path / "out/model.gguf"))
    assert again.encode(text, add_special_tokens=False) == tokens
    assert tiny.error(tiny.logits(tiny.load(tmp_path / "out")), tiny.logits(model)) < tolerance / 4


def test_a_trained_model_answers_through_its_template_and_stops(run, tmp_path):
    merge_to_gguf(str(run), tmp_path / "out", "none", dtype="auto", **OPTIONS)
    with served(tmp_path / "out/model.gguf") as ask:
        turn = {"role": "user", "content": "qqq?"}
        answer = ask("v1/chat/completions", messages=[turn], temperature=0, max_tokens=20)
    (choice,) = answer["choices"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_tensors="pt")
    reply = tiny.load(run).generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    expected = tokenizer.decode(reply).partition("<|im_end|>")[0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
    modelfile = (tmp_path / "out/Modelfile").read_text()
    assert "FROM ./model.gguf" in modelfile and 'PARAMETER stop "<|im_end|>"' in modelfile
    assert r'{{ .Content }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in modelfile


def test_the_name_of_the_output_changes_nothing_in_the_file(run, tmp_path):
    """llama.cpp changes its tokenizer for a model whose name holds "phi3" or "modern-bert"."""
    folders = [tmp_path / "out", tmp_path / "delphi3-modern-bert"]
    for out in folders:
        merge_to_gguf(str(run), out, "none", dtype="auto", **OPTIONS)
    assert tiny.contents(folders[0]) == tiny.contents(folders[1])


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [("gpt2", {}, "gpt2"), ("llama", {"hidden_act": "gelu"}, "hidden_act = gelu")],
)
def test_another_architecture_is_refused_with_the_route_that_works(tmp_path, kind, settings, named):
    adapter_on(tmp_path, kind, **settings)
    with pytest.raises(nt.NibbletuneError, match=rf"not for {named}\. llama.cpp's convert_hf"):
        merge_to_gguf(str(tmp_path / "run"), tmp_path / "out", "none", dtype="auto", **OPTIONS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (index > 3))
        for index, name in enumerate(llama_cpp.FAMILIES)
    ],
)
def test_a_family_has_the_same_odds_going_out_coming_in_and_with_an_adapter(tmp_path, name):
    base = llama_cpp.save_family(name, tmp_path / "base")
    has_experts = "MoE" in name or name in ("Mixtral", "gpt-oss")
    options = {"target_parameters": ["gate_up_proj", "down_proj"]} if has_experts else {}
    model = tiny.adapt(tiny.load(base), **options)
    model.save_pretrained(tmp_path / "run")
    nt.merge(tmp_path / "run", tmp_path / "out", format="gguf", dtype="float32")
    with served(tmp_path / "out/model.gguf") as ask:
        assert llama_cpp.gap(ask, model, TOKENS) < 0.03

    file = llama_cpp.quantized(tmp_path / "out/model.gguf", tmp_path / "q5.gguf", "Q5_1")
    model, options["exclude_modules"] = tiny.load(file), GGUF_UNADAPTED
    # Decoded, since llama.cpp rounds its activations when it multiplies by blocks.
    floats = llama_cpp.quantized(file, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    with served(floats) as ask:
        assert llama_cpp.gap(ask, model, TOKENS) < 0.03
        assert llama_cpp.gap(ask, tiny.adapt(model, **options), TOKENS) > 0.1
    model.save_pretrained(tmp_path / "second")
    nt.merge(tmp_path / "second", tmp_path / "lora", format="gguf-adapter")
    with served(floats, "--lora", tmp_path / "lora/adapter.gguf") as ask:
        assert llama_cpp.gap(ask, model, TOKENS) < 0.03


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("Llama 3", "q4_k_m"),
        *(
            pytest.param(name, mix, marks=pytest.mark.exhaustive)
            for name, mixes in {
                "Qwen2.5": ("q4_0", "q5_k_m", "q6_k", "q8_0", "iq4_nl"),
                "Mixtral": ("q4_k_m", "iq4_nl"),
                "Phi-3 and Phi-4": ("q4_k_m",),
                "Gemma 4": ("q4_k_m",),
            }.items()
            for mix in mixes
        ),
    ],
)
def test_a_mix_has_the_types_of_llama_cpp_and_rounds_as_well(tmp_path, name, mix):
    sizes = {"hidden_size": 256, "num_attention_heads": 16, "num_hidden_layers": 8}
    sizes |= {"num_local_experts": 8} if name == "Mixtral" else {}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 4} if "Gemma" in name else {}
    base = llama_cpp.save_family(name, tmp_path / "base", **sizes)
    tiny.adapt(tiny.load(base)).save_pretrained(tmp_path / "run")
    nt.merge(tmp_path / "run", tmp_path / "float", format="gguf", dtype="float32")
    theirs = llama_cpp.quantized(tmp_path / "float/model.gguf", tmp_path / "theirs.gguf", mix)
    nt.quantize_checkpoint(tmp_path / "float", tmp_path / "ours", mix)
    files = (tmp_path / "float/model.gguf", theirs, tmp_path / "ours/model.gguf")
    exact, *both = ({t.name: t for t in gguf.GGUFReader(file).tensors} for file in files)
    types = [{key: tensor.tensor_type.name for key, tensor in each.items()} for each in both]
    for key in ["per_layer_model_proj.weight"] * ("Gemma" in name):  # it stays as it came
        assert [each.pop(key) for each in types] == ["F32", "F16"]
    assert types[0] == types[1]
    errors = [
        sum(
            ((gguf.dequantize(t.data, t.tensor_type) - exact[k].data) ** 2).sum()
            for k, t in each.items()
        )
        for each in both
    ]
    assert errors[1] < 1.01 * errors[0]


def test_the_check_passes_for_both_files_and_fails_for_a_changed_one(
    run, data, tmp_path, result, call, monkeypatch
):
    monkeypatch.setenv("PATH", str(llama_cpp.program("llama-server").parent), prepend=":")
    check = result("merge", run, "--format", "gguf", "--out", tmp_path / "out", "--check")["check"]
    assert check["passed"] and check["same_prompt"] and check["kl_divergence"] < 1e-3
    flags = ["--data", data, "--out", tmp_path / "run", "--lr", 0.02, "--max-steps", 8]
    result("train", "--model", tmp_path / "out/model.gguf", "--quant", "none", *flags)
    merge = ["merge", tmp_path / "run", "--format", "gguf-adapter", "--check", "--overwrite"]
    assert result(*merge, "--out", tmp_path / "a, b")["check"]["passed"]

    add = gguf.GGUFWriter.add_float32  # for the adapter's alpha
    monkeypatch.setattr(gguf.GGUFWriter, "add_float32", lambda self, key, v: add(self, key, -v))
    status, printed, _ = call(*merge, "--out", tmp_path / "a, b", "--json")
    check = json.loads(printed)["check"]
    assert (
        status == 1
        and check["same_tokens"]
        and not check["passed"]
        and check["kl_divergence"] > 0.02
    )
