"""A pipeline's work around its denoiser: embeddings and latents beforehand, and pictures after."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from nibbletune.data.buckets import framed
from nibbletune.data.examples import Example
from nibbletune.data.media.shelf import Shelf, media_at
from nibbletune.decoding.style import Style
from nibbletune.errors import log
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.diffusion.families import Frame, Text
from nibbletune.hf.diffusion.layout import PipelineConfig
from nibbletune.hf.diffusion.parts import Parts
from nibbletune.progress import progress_bar

_NEGATIVE = "negative"
_STEPS_OF_A_FAST_MODEL = 4


class Studio:
    def __init__(self, base: BaseRecord, config: PipelineConfig) -> None:
        self._parts, self._shelf = Parts(base, config), Shelf()
        is_schnell = config.denoiser_settings.get("guidance_embeds") is False
        self.usual_steps = _STEPS_OF_A_FAST_MODEL if is_schnell else None  # or the pipeline's own

    def prepare(
        self, examples: Iterable[Example], device: torch.device, dtype: torch.dtype
    ) -> None:
        """The text encoders have left memory before the VAE comes, and that before the denoiser."""
        wanted = [example.extras for example in examples]
        prompts = list(dict.fromkeys(each["prompt"] for each in wanted))
        with (
            self._parts.text_encoders(device, dtype) as embed,
            progress_bar("captions", len(prompts)) as bar,
        ):
            negative = {k: t for k, t in embed("", True).items() if k.startswith(_NEGATIVE)}
            self._shelf.put(_NEGATIVE, save(negative))
            for prompt in prompts:
                self._shelf.put(f"text {prompt}", save(embed(prompt, False)))
                bar.advance()
        if frames := {each["media"]: Frame(*each["frame"]) for each in wanted if "media" in each}:
            self._encode_images(frames, device)

    def _encode_images(self, frames: dict[str, Frame], device: torch.device) -> None:
        from nibbletune.data.media.pictures import read_picture

        with (
            self._parts.image_encoder(device) as encode,
            progress_bar("images", len(frames)) as bar,
        ):
            for key, frame in frames.items():
                picture = np.array(framed(read_picture(media_at(key)), frame))
                pixels = torch.from_numpy(picture).permute(2, 0, 1) / 127.5 - 1
                self._shelf.put(key, save({k: t.contiguous() for k, t in encode(pixels).items()}))
                bar.advance()

    def text(self, prompt: str) -> Text:
        return self._stored(f"text {prompt}")

    def drawn_for(self, example: Example, seed: int) -> tuple[torch.Tensor, ...]:
        """Its latents, noise, and a number between 0 and 1. They are the same on every device."""
        stored, draws = self._stored(example.extras["media"]), torch.Generator().manual_seed(seed)
        within, noise = torch.randn(2, *stored["mean"].shape, generator=draws)
        at = example.extras.get("at")
        even = torch.rand(1, generator=draws) if at is None else torch.tensor([at])
        return stored["mean"] + stored["spread"] * within, noise, even

    @contextmanager
    def drawing(self, model: Any) -> Iterator[Callable[[str, int, Style], Any]]:
        def draw(prompt: str, side: int, style: Style) -> Any:
            embeddings = self.text(prompt) | self._stored(_NEGATIVE)
            given: dict[str, Any] = {"num_inference_steps": style.steps or self.usual_steps}
            given |= {"guidance_scale": style.guidance}
            result = pipeline(
                **{name: t.to(model.device, model.dtype) for name, t in embeddings.items()},
                **{name: value for name, value in given.items() if value is not None},
                height=side,
                width=side,
                generator=torch.Generator().manual_seed((style.sampling.seed or 0) % 2**63),
            )
            if any(getattr(result, "nsfw_content_detected", None) or ()):
                log.warning("The pipeline's safety checker has blacked out a picture.")
            return result.images[0]

        with self._parts.around(model) as pipeline:
            pipeline.progress_bar = _steps_shown
            yield draw

    def _stored(self, key: str) -> dict[str, torch.Tensor]:
        stored = self._shelf.get(key)
        assert isinstance(stored, bytes)
        return load(stored)


@contextmanager
def _steps_shown(total: int) -> Iterator[Any]:
    """In place of the pipeline's own bar."""
    with progress_bar("draw", total) as bar:
        yield SimpleNamespace(update=bar.advance)
