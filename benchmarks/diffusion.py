"""Time and memory of training a pipeline that has SDXL's shape, and random weights.

docs/text-to-image.md has the current figures. Run nothing else meanwhile.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
import work
from accelerate import init_empty_weights
from objectives import run
from tokenizers import pre_tokenizers


def filled(build: Callable[[], Any]) -> Any:
    with init_empty_weights(include_buffers=False):
        model = build()

    def drawn(name: str, shape: torch.Size) -> torch.Tensor:
        if len(shape) > 1:
            return torch.randn(shape).mul_(shape[1:].numel() ** -0.5).half()
        return torch.full(shape, float(name.endswith("weight")), dtype=torch.float16)

    weights = {name: drawn(name, weight.shape) for name, weight in model.named_parameters()}
    model.load_state_dict(weights, strict=False, assign=True)
    return model


def text_encoder(kind: Any, width: int, layers: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": width // 64}
    return filled(lambda: kind(transformers.CLIPTextConfig(**sizes)))


def write_pipeline(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    torch.manual_seed(0)
    unet = filled(
        lambda: diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
    )
    vae = filled(
        lambda: diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
        )
    )
    diffusers.StableDiffusionXLPipeline(
        vae=vae,
        text_encoder=text_encoder(transformers.CLIPTextModel, 768, 12),
        text_encoder_2=text_encoder(transformers.CLIPTextModelWithProjection, 1280, 32),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear"),
    ).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of photographs")
    args, others = parser.parse_known_args()  # the others go to `train`
    if not ((model := work.MODELS / "sdxl") / "model_index.json").exists():
        write_pipeline(model)
    with tempfile.TemporaryDirectory() as out:
        flags = ["--model", model, "--data", args.images, "--prompt", "a photo", "--out", out]
        flags += ["--image-size", 512, "--batch-size", 1, "--max-steps", 3, "--samples", 0]
        figures = run("-m", "nibbletune", "train", *flags, *others, "--json")
    seconds, peak = figures["seconds"] / figures["steps"], figures["peak_memory_mb"] * 2**20 / 1e9
    print(f"{seconds:.1f} s a step in {figures['dtype']}, and {peak:.2f} GB at most")


if __name__ == "__main__":
    main()
