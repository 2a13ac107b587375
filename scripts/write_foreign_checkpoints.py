"""Has each quantizer write a tiny checkpoint and decode it, for tests/formats/test_foreign.py.

It needs gptqmodel, autoawq and compressed-tensors, in an environment of their own. gptqmodel does
not start with fewer than three cores.
"""

import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

OUT = Path(__file__).parents[1] / "tests/formats/foreign"
LAYER = "model.layers.0.self_attn.k_proj"


def new_model(folder: Path, width: int = 64) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    model = tiny.build_model(**sizes, vocab_size=32, tie_word_embeddings=True).half()
    model.save_pretrained(folder)
    tiny.build_tokenizer().save_pretrained(folder)
    return model


def keep(name: str, written: Path, decoded: dict[str, torch.Tensor], tool: str) -> None:
    """With the logits of stock transformers on the weights that the tool itself decodes."""
    (folder := OUT / name).mkdir(exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(written / file, folder / file)
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"].pop("meta", None)  # it has paths
    (folder / "config.json").write_text(json.dumps(settings, indent=1) + "\n")
    model = new_model(written / "again", settings["hidden_size"]).float()
    stored = load_file(folder / "model.safetensors")  # a tool may round what it does not quantize
    model.load_state_dict({k: t for k, t in stored.items() if "_proj" not in k}, strict=False)
    for layer, weight in decoded.items():
        model.get_submodule(layer).weight.data = weight.float()
    with torch.no_grad():
        logits = model.eval()(torch.arange(12)[None]).logits
    expected = {"logits": logits, LAYER: decoded[LAYER].contiguous()}
    save_file(expected, folder / "decoded.safetensors", {"tool": f"{tool} {version(tool)}"})


def gptq(name: str, scratch: Path, **settings: Any) -> None:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    new_model(scratch / "float")
    config = QuantizeConfig(group_size=32, offload_to_disk=False, device="cpu", **settings)
    model = GPTQModel.load(str(scratch / "float"), config)
    rows = [
        {"input_ids": torch.randint(32, (64,)).tolist(), "attention_mask": [1] * 64}
        for _ in range(8)
    ]
    model.quantize(rows)
    model.save(str(scratch / "out"))
    again = GPTQModel.load(
        str(scratch / "out"), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16
    ).model
    layers = {n: m for n, m in again.named_modules() if hasattr(m, "qweight")}
    keep(
        name, scratch / "out", {n: m.dequantize_weight().T for n, m in layers.items()}, "gptqmodel"
    )


def awq(name: str, scratch: Path) -> None:
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, decoded = new_model(scratch / "float", 128), {}
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    vars(quantizer).update(group_size=128, w_bit=4, zero_point=True)
    for layer, linear in list(model.model.named_modules(prefix="model")):
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
            packed = WQLinear_GEMM.from_linear(
                linear, 4, 128, False, scales.T.contiguous(), zeros.T.contiguous()
            )
            model.set_submodule(layer, packed)
            decoded[layer] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T
    model.config.quantization_config = AwqConfig().to_transformers_dict()
    model.save_pretrained(scratch / "out")
    keep(name, scratch / "out", decoded, "autoawq")


def compressed(name: str, scratch: Path, preset: str, **changes: Any) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as theirs

    model = new_model(scratch / "float")
    scheme = theirs.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    theirs.apply_quantization_config(
        model, theirs.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        rows, cols = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        tiles = layer.weight.data.unflatten(1, (cols, -1)).unflatten(0, (rows, -1))
        found = theirs.utils.calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
        for part, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, part):
                getattr(layer, part).data.copy_(values.reshape(getattr(layer, part).shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(scratch / "out")
    compressor.update_config(str(scratch / "out"))
    compressor.decompress_model(model)
    keep(name, scratch / "out", {n: m.weight.data for n, m in layers.items()}, "compressed-tensors")


CHECKPOINTS: dict[str, Any] = {
    "gptq-4-act-order": (
        gptq,
        {"bits": 4, "desc_act": True, "sym": False, "act_group_aware": False},
    ),
    "gptq-3": (gptq, {"bits": 3}),
    "gptq-8": (gptq, {"bits": 8}),
    "awq": (awq, {}),
    "compressed-int4": (compressed, {"preset": "W4A16_ASYM", "group_size": 32}),
    "compressed-int8": (compressed, {"preset": "W8A8"}),
    "compressed-mxfp4": (compressed, {"preset": "MXFP4A16"}),
    "fp8-rows": (compressed, {"preset": "FP8_DYNAMIC"}),
    "fp8-tiles": (compressed, {"preset": "FP8_BLOCK", "block_structure": [32, 32]}),
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for chosen in sys.argv[1:] or CHECKPOINTS:
        write, options = CHECKPOINTS[chosen]
        with tempfile.TemporaryDirectory() as temporary:
            write(chosen, Path(temporary), **options)
