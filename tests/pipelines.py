"""A tiny diffusers pipeline of each family, in the Hub's layout."""

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

SIDE = 32
_WIDTH = 32


def _clip(kind=transformers.CLIPTextModel):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    ids = {word: index for index, word in enumerate(words)}
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 32, "projection_dim": _WIDTH}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(ids)}
    config = transformers.CLIPTextConfig(**sizes, bos_token_id=512, eos_token_id=513)
    return kind(config), transformers.CLIPTokenizer(vocab=ids, merges=[], model_max_length=77)


def _t5(width):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=32, **sizes)), tokenizer


def _vae(**changes):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8, 8),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        **{"scaling_factor": 0.6} | changes,
    )


def _unet(**changes):
    return diffusers.UNet2DConditionModel(
        sample_size=SIDE // 4,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        **changes,
    )


def _named(*encoders):
    ends = ("", "_2", "_3")
    return {
        f"{name}{end}": part
        for end, pair in zip(ends, encoders, strict=False)
        for name, part in zip(("text_encoder", "tokenizer"), pair, strict=True)
    }


_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_PROJECTED = transformers.CLIPTextModelWithProjection


def stable_diffusion(prediction_type="epsilon"):
    return diffusers.StableDiffusionPipeline(
        vae=_vae(),
        unet=_unet(cross_attention_dim=_WIDTH),
        scheduler=diffusers.PNDMScheduler(
            **_BETAS, skip_prk_steps=True, steps_offset=1, prediction_type=prediction_type
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **_named(_clip()),
    )


def stable_diffusion_xl():
    sizes = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 48 + _WIDTH}
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(),
        unet=_unet(
            cross_attention_dim=2 * _WIDTH,
            addition_embed_type="text_time",
            use_linear_projection=True,
            **sizes,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(**_BETAS, steps_offset=1),
        **_named(_clip(), _clip(_PROJECTED)),
    )


_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 2}


def stable_diffusion_3():
    widths = {"joint_attention_dim": 64, "caption_projection_dim": 64, "pooled_projection_dim": 64}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            SIDE // 4, in_channels=4, out_channels=4, pos_embed_max_size=8, **_HEADS, **widths
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_vae(shift_factor=0.06),
        **_named(_clip(_PROJECTED), _clip(_PROJECTED), _t5(64)),
    )


def flux():
    widths = {"joint_attention_dim": 32, "pooled_projection_dim": _WIDTH, "in_channels": 16}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            num_single_layers=1,
            guidance_embeds=True,
            axes_dims_rope=(8, 12, 12),
            **_HEADS,
            **widths,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=_vae(shift_factor=0.11),
        **_named(_clip(), _t5(32)),
    )


PIPELINES = {
    "SD 1.5": stable_diffusion,
    "SDXL": stable_diffusion_xl,
    "SD3": stable_diffusion_3,
    "Flux": flux,
    "SD 2": lambda: stable_diffusion("v_prediction"),
}


def save(name, folder, **options):
    torch.manual_seed(0)
    PIPELINES[name]().save_pretrained(folder, **options)
    return folder


def load(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
