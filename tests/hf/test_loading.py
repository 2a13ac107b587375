import json
import shutil
import weakref

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import nibbletune as nt
from nibbletune.hf import quantizer
from nibbletune.quant.model import packed_hash, packed_layers

CONFIGS = {
    "nf4": nt.QuantConfig(),
    "fp4": nt.QuantConfig("fp4", 128, double_quant=False, storage_dtype=torch.bfloat16),
    "int8": nt.QuantConfig("int8"),
    "nf3": nt.QuantConfig("nf3", 32),
    "nf2": nt.QuantConfig("nf2", double_quant=False),
    "skips": nt.QuantConfig(skip_modules=["lm_head", "mlp.down_proj", "mlp.c_proj"]),
}


def edit_weights(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("base", ["llama", "gpt2"])
def test_a_packed_model_is_the_stock_one_with_decoded_weights(request, tmp_path, base, config):
    folder, config = request.getfixturevalue(base), CONFIGS[config]
    model, stock = tiny.load(folder, quant=config), tiny.load_stock(folder)
    per_block = {"llama": 7, "gpt2": 4}[base] - bool(config.skip_modules)
    assert len(packed_layers(model)) == 2 * per_block
    for name in packed_layers(model):
        weight = stock.get_submodule(name).weight.data
        weight = weight.T if base == "gpt2" else weight
        weight.copy_(nt.quantize(weight, config).dequantize())
    assert tiny.error(tiny.logits(model), tiny.logits(stock)) < 1e-5

    model.save_pretrained(tmp_path)
    again = tiny.load(tmp_path)
    assert packed_hash(again) == packed_hash(model)
    assert torch.equal(tiny.logits(again), tiny.logits(model))
    assert tiny.error(tiny.logits(tiny.load(tmp_path, quant="none")), tiny.logits(stock)) < 1e-5


def test_every_route_gives_the_same_bytes_whatever_the_compute_dtype(llama):
    peers_config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    models = [
        tiny.load(llama, quant="nf4"),
        tiny.load(llama, quant="NF4", dtype="bfloat16"),
        tiny.load(llama, quant=peers_config),
        tiny.load_stock(llama, quantization_config=nt.QuantConfig(), dtype=torch.float16),
        nt.quantize_model(tiny.load_stock(llama)),
        tiny.load(llama, quant="nf4").to(torch.bfloat16),
    ]
    assert all(packed_layers(model) for model in models)
    assert len({packed_hash(model) for model in models}) == 1


def test_weights_stored_without_the_models_prefix_are_not_cast_first(gpt2, tmp_path):
    def drop_prefix(weights):
        for key in list(weights):
            weights[key.removeprefix("transformer.")] = weights.pop(key)

    model = tiny.load(edit_weights(gpt2, tmp_path, drop_prefix), quant="nf4", dtype="bfloat16")
    assert packed_hash(model) == packed_hash(tiny.load(gpt2, quant="nf4"))


def test_what_bitsandbytes_cannot_load_is_marked_as_our_own_layout(gpt2, tmp_path):
    config = nt.QuantConfig(layer_types=["linear", "embedding"])
    model = tiny.load(gpt2, quant=config)
    assert {"transformer.wpe", "transformer.wte"} & packed_layers(model).keys() == {
        "transformer.wpe"
    }
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(tiny.load(tmp_path)), tiny.logits(model))
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (stored["quant_method"], stored["format_version"]) == ("nibbletune", 1)
    tiny.edit_json(tmp_path / "config.json", quantization_config=stored | {"format_version": 2})
    with pytest.raises(nt.NibbletuneError, match="Upgrade"):
        tiny.load(tmp_path)


def test_a_skip_list_leaves_a_tied_head_in_float_and_reports_a_typo(gpt2, caplog):
    config = nt.QuantConfig(skip_modules=["c_proj", "c_prj"])
    models = tiny.load(gpt2, quant=config), nt.quantize_model(tiny.load(gpt2), config)
    assert packed_hash(models[0]) == packed_hash(models[1])
    assert models[1].lm_head.weight is models[1].transformer.wte.weight
    assert caplog.text.count("no layer is named c_prj") == 2


def test_weights_are_read_instead_of_mapped(llama, monkeypatch):
    backends, safe_open = [], transformers.modeling_utils.safe_open

    def watch(*arguments, **options):
        backends.append(options.get("backend"))
        return safe_open(*arguments, **options)

    monkeypatch.setattr(transformers.modeling_utils, "safe_open", watch)
    tiny.load(llama, quant="nf4")
    assert set(backends) == {"pread"}


def test_a_sharded_checkpoint_loads(llama, tmp_path):
    model = tiny.load(llama, quant="nf4")
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert torch.equal(tiny.logits(tiny.load(tmp_path)), tiny.logits(model))


def test_float_weights_are_dropped_as_they_are_packed(llama, monkeypatch):
    seen, alive, quantize_tensor = [], [], quantizer.quantize_tensor

    def watch(weight, *arguments):
        seen.append(weakref.ref(weight))
        alive.append(sum(reference() is not None for reference in seen))
        return quantize_tensor(weight, *arguments)

    monkeypatch.setattr(quantizer, "quantize_tensor", watch)
    tiny.load(llama, quant="nf4")
    assert alive == [1] * 14


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("quant", [None, "nf4", "int8"])
def test_a_nan_weight_is_named(llama, tmp_path, quant, name):
    folder = edit_weights(llama, tmp_path, lambda weights: weights[name][0].fill_(torch.nan))
    with pytest.raises(nt.NibbletuneError, match=rf"{name}.* NaN or infinite"):
        tiny.load(folder, quant=quant)


@pytest.mark.parametrize("quant", [None, "nf4"])
def test_a_missing_or_misshapen_weight_is_named(llama, tmp_path, quant):
    name = "model.layers.1.mlp.up_proj.weight"
    for edit in (lambda w: w.pop(name), lambda w: w.update({name: w[name][1:].clone()})):
        with pytest.raises(nt.NibbletuneError, match=name):
            tiny.load(edit_weights(llama, tmp_path, edit), quant=quant)


@pytest.mark.parametrize("part", ["", ".absmax", ".nested_absmax", ".nested_quant_map"])
def test_a_packed_layer_with_a_misshapen_or_missing_part_is_named(llama, tmp_path, part):
    tiny.load(llama, quant="nf4").save_pretrained(tmp_path / "packed")
    name = f"model.layers.1.mlp.up_proj.weight{part}"
    for edit in (lambda w: w.pop(name), lambda w: w.update({name: torch.cat([w[name]] * 2)})):
        with pytest.raises(nt.NibbletuneError, match=r"layers\.1\.mlp\.up_proj"):
            tiny.load(edit_weights(tmp_path / "packed", tmp_path / "edited", edit))


def test_a_cut_file_is_called_damaged(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes((llama / "model.safetensors").read_bytes()[:-99])
    with pytest.raises(nt.NibbletuneError, match="damaged"):
        tiny.load(tmp_path, quant="nf4")


def test_a_pickle_is_loaded_only_when_asked_for(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    torch.save(load_file(llama / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with pytest.raises(nt.NibbletuneError, match="Pickled"):
        tiny.load(tmp_path)
    assert torch.equal(
        tiny.logits(tiny.load(tmp_path, use_safetensors=False)), tiny.logits(tiny.load(llama))
    )


def test_a_models_own_code_is_not_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(nt.NibbletuneError, match="trust_remote_code"):
        tiny.load(tmp_path)


def test_a_packed_checkpoint_is_not_quantized_again(llama, tmp_path):
    tiny.load(llama, quant="int8").save_pretrained(tmp_path)
    with pytest.raises(nt.NibbletuneError, match="already quantized to int8"):
        tiny.load(tmp_path, quant="nf4")


def test_other_options_reach_transformers(llama):
    model = tiny.load(llama, quant="nf4", attn_implementation="eager", attention_dropout=0.25)
    assert (model.config._attn_implementation, model.config.attention_dropout) == ("eager", 0.25)
