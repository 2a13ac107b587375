"""How each family's denoiser is asked. To add a family, add its class to FAMILIES."""

from typing import Any, NamedTuple

import torch

Text = dict[str, torch.Tensor]  # by the names under which the pipeline takes embeddings


class Frame(NamedTuple):
    """Where a training image lies in its original, in pixels."""

    original_height: int
    original_width: int
    top: int
    left: int
    height: int
    width: int


class StableDiffusion:
    denoiser = "unet"
    embeddings: tuple[str, ...] = ("prompt_embeds", "negative_prompt_embeds")  # as it encodes them
    is_flow = False

    def spread(self, even: torch.Tensor) -> torch.Tensor:
        """From draws between 0 and 1, to the places in the schedule at which it is trained."""
        return even

    def predict(
        self, model: Any, noisy: torch.Tensor, times: torch.Tensor, text: Text, frames: list[Frame]
    ) -> torch.Tensor:
        return model(noisy, times, text["prompt_embeds"], return_dict=False)[0]


class StableDiffusionXL(StableDiffusion):
    embeddings = (
        *StableDiffusion.embeddings,
        "pooled_prompt_embeds",
        "negative_pooled_prompt_embeds",
    )

    def predict(
        self, model: Any, noisy: torch.Tensor, times: torch.Tensor, text: Text, frames: list[Frame]
    ) -> torch.Tensor:
        sizes = torch.tensor(frames, dtype=torch.float32).to(noisy.device)
        more = {"text_embeds": text["pooled_prompt_embeds"], "time_ids": sizes}
        return model(noisy, times, text["prompt_embeds"], added_cond_kwargs=more).sample


class StableDiffusion3(StableDiffusionXL):
    denoiser, is_flow = "transformer", True

    def spread(self, even: torch.Tensor) -> torch.Tensor:
        return torch.special.ndtri(even).sigmoid()  # most often the middle, as it was pretrained

    def predict(
        self, model: Any, noisy: torch.Tensor, times: torch.Tensor, text: Text, frames: list[Frame]
    ) -> torch.Tensor:
        return model(noisy, text["prompt_embeds"], text["pooled_prompt_embeds"], times).sample


class Flux(StableDiffusion):
    denoiser, is_flow = "transformer", True
    embeddings = ("prompt_embeds", "pooled_prompt_embeds")

    def predict(
        self, model: Any, noisy: torch.Tensor, times: torch.Tensor, text: Text, frames: list[Frame]
    ) -> torch.Tensor:
        """A token is a square of four latents. Real images have had no guidance, which is 1."""
        squares, words = torch.pixel_unshuffle(noisy, 2), text["prompt_embeds"]
        places = torch.cartesian_prod(*map(torch.arange, (1, *squares.shape[2:])))
        result = model(
            squares.flatten(2).mT,
            words,
            text["pooled_prompt_embeds"],
            times / 1000,
            img_ids=places.to(noisy.device, torch.float32),
            txt_ids=times.new_zeros(words.shape[1], 3),
            guidance=torch.ones_like(times) if model.config.guidance_embeds else None,
        )
        return torch.pixel_shuffle(result.sample.mT.reshape(squares.shape), 2)


FAMILIES = {
    "StableDiffusionPipeline": StableDiffusion(),
    "StableDiffusionXLPipeline": StableDiffusionXL(),
    "StableDiffusion3Pipeline": StableDiffusion3(),
    "FluxPipeline": Flux(),
}
