"""A pipeline's folder: an index, and a subfolder for each of its parts."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.file_names import PIPELINE_INDEX
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.diffusion.families import FAMILIES, StableDiffusion
from nibbletune.hf.media_models import PIPELINE_TYPE
from nibbletune.hf.weight_files import stored_file


def library() -> Any:
    try:
        import diffusers
    except ImportError:
        raise NibbletuneError(
            "Text-to-image needs diffusers: pip install 'nibbletune[diffusers]'"
        ) from None
    return diffusers


class PipelineConfig(PreTrainedConfig):
    """Takes the place of a model's config, so that any job can ask what the model is."""

    model_type, has_no_defaults_at_init = PIPELINE_TYPE, True
    pipeline_index: dict[str, Any]
    part_settings: dict[str, dict[str, Any]]  # of the denoiser, the VAE and the scheduler

    @property
    def family(self) -> StableDiffusion:
        return FAMILIES[self.pipeline_index["_class_name"]]

    @property
    def parts(self) -> list[str]:
        listed = self.pipeline_index.items()
        return [name for name, kind in listed if isinstance(kind, list) and all(kind)]

    @property
    def denoiser_settings(self) -> dict[str, Any]:
        return self.part_settings[self.family.denoiser]

    @property
    def pixels_of_a_latent(self) -> int:
        """Along one side."""
        return int(2 ** (len(self.part_settings["vae"]["block_out_channels"]) - 1))

    @property
    def usual_side(self) -> int:
        return (self.denoiser_settings.get("sample_size") or 128) * self.pixels_of_a_latent

    @property
    def side_step(self) -> int:
        """Both sides of an image are multiples of this, so that the denoiser can halve them."""
        levels = len(self.denoiser_settings.get("block_out_channels", ()))
        return int(self.pixels_of_a_latent * 2 ** max(levels - 1, 1))

    def built(self) -> Any:
        kind = getattr(library(), self.pipeline_index[self.family.denoiser][1])
        return kind.from_config(self.denoiser_settings)

    def skeleton(self) -> Any:
        library()
        with torch.device("meta"):
            return self.built()


def read_config(source: str, revision: str | None) -> PipelineConfig | None:
    """None if the model is no pipeline."""
    base = BaseRecord(source=source, revision=revision)
    if not stored_file(base, PIPELINE_INDEX):
        return None
    index = _json(base, PIPELINE_INDEX)
    if str(name := index.get("_class_name")) not in FAMILIES:
        raise NibbletuneError(
            f"{source} is a {name!s:.60}. Of diffusers' pipelines, nibbletune trains "
            f"{some_of(FAMILIES)}."
        )
    config = PipelineConfig(pipeline_index=index, part_settings={})
    config.name_or_path = source
    denoiser = config.family.denoiser
    config.part_settings = {part: _json(base, f"{part}/config.json") for part in (denoiser, "vae")}
    config.part_settings["scheduler"] = _json(base, "scheduler/scheduler_config.json")
    if config.denoiser_settings.get("quantization_config"):
        raise NibbletuneError(f"The {denoiser} of {source} is quantized. Use its float original.")
    return config


def _json(base: BaseRecord, name: str) -> dict[str, Any]:
    if not (file := stored_file(base, name)):
        raise NibbletuneError(f"{base.source} has no {name}. Download or copy it again.")
    try:
        return dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError) as error:
        raise NibbletuneError(f"{file} is damaged: {error}") from None
