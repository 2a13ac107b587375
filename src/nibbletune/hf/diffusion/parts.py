"""The parts of a pipeline around its denoiser. Each is in memory only while it is needed."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

from nibbletune import devices
from nibbletune.errors import NibbletuneError
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.diffusion.families import Text
from nibbletune.hf.diffusion.layout import PipelineConfig, library
from nibbletune.hf.hub import why_not_served
from nibbletune.hf.preprocessors import only_errors
from nibbletune.hf.weight_files import weight_files


class Parts:
    def __init__(self, base: BaseRecord, config: PipelineConfig) -> None:
        self._base, self._config = base, config
        self._for_text = [name for name in config.parts if name.startswith(("text_enc", "token"))]

    @contextmanager
    def text_encoders(
        self, device: torch.device, dtype: torch.dtype
    ) -> Iterator[Callable[[str, bool], Text]]:
        """Yields a function of a prompt, and of whether the negative embeddings are wanted too."""

        @torch.no_grad()
        def embed(prompt: str, with_negative: bool) -> Text:
            given: dict[str, Any] = {
                "prompt": prompt,
                "prompt_2": None,
                "prompt_3": None,
                "device": device,
            }
            given |= {"num_images_per_prompt": 1, "do_classifier_free_guidance": with_negative}
            takes = inspect.signature(pipeline.encode_prompt).parameters
            found = pipeline.encode_prompt(**{name: given[name] for name in given if name in takes})
            pairs = zip(self._config.family.embeddings, found, strict=False)
            return {name: values.cpu().clone() for name, values in pairs if values is not None}

        with self._only([*self._for_text, "scheduler"], device, dtype) as pipeline:
            yield embed

    @contextmanager
    def image_encoder(self, device: torch.device) -> Iterator[Callable[[torch.Tensor], Text]]:
        """Yields a function of pixels from -1 to 1. It gives the latents' mean and spread."""

        @torch.no_grad()
        def encode(pixels: torch.Tensor) -> dict[str, torch.Tensor]:
            vae = pipeline.vae
            found, scale = (
                vae.encode(pixels[None].to(device)).latent_dist,
                vae.config.scaling_factor,
            )
            mean = (found.mean - (vae.config.shift_factor or 0)) * scale
            return {"mean": mean.cpu(), "spread": (found.std * scale).cpu()}

        with self._only(["vae", "scheduler"], device, torch.float32) as pipeline:
            yield encode

    @contextmanager
    def around(self, denoiser: Any) -> Iterator[Any]:
        """A pipeline that draws from embeddings."""
        name = self._config.family.denoiser
        wanted = [part for part in self._config.parts if part not in (name, *self._for_text)]
        with self._only(wanted, denoiser.device, denoiser.dtype) as pipeline:
            vars(pipeline)[name] = denoiser
            try:
                yield pipeline
            finally:
                vars(pipeline)[name] = None

    @contextmanager
    def _only(self, wanted: list[str], device: torch.device, dtype: torch.dtype) -> Iterator[Any]:
        with _quiet():
            kind = getattr(library(), self._config.pipeline_index["_class_name"])
        takes = inspect.signature(kind.__init__).parameters
        listed = [name for name, v in self._config.pipeline_index.items() if isinstance(v, list)]
        absent = dict.fromkeys(name for name in listed if name in takes and name not in wanted)
        is_half = any(".fp16" in file for file in weight_files(self._base))
        try:
            with _quiet():
                pipeline = kind.from_pretrained(
                    self._base.source,
                    revision=self._base.revision,
                    dtype=dtype,
                    variant="fp16" if is_half else None,
                    use_safetensors=True,
                    **absent,
                ).to(device)
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can raise any kind
            raise NibbletuneError(
                f"Cannot load the {wanted[0]} of {self._base.source}: {why_not_served(error)}"
            ) from error
        pipeline.set_progress_bar_config(disable=True)
        try:
            yield pipeline
        finally:
            vars(pipeline).update(dict.fromkeys(wanted))
            gc.collect()
            devices.release_freed_memory()
            if devices.has_own_memory(device):
                getattr(torch, device.type).empty_cache()


@contextmanager
def _quiet() -> Iterator[None]:
    """There would be a bar for each part, and warnings of those that are left out."""
    logging = library().utils.logging
    with only_errors(logging), only_errors(transformers.logging), ExitStack() as undo:
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
