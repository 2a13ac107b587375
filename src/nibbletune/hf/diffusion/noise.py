"""Mixing latents with noise, and what the denoiser is then to predict."""

from typing import NamedTuple

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.hf.diffusion.layout import PipelineConfig, library


class Noised(NamedTuple):
    noisy: torch.Tensor
    times: torch.Tensor
    target: torch.Tensor


class Schedule:
    def __init__(self, config: PipelineConfig) -> None:
        settings, self._family = config.part_settings["scheduler"], config.family
        self._predicts = "flow" if self._family.is_flow else settings.get("prediction_type")
        if "sigma_data" in settings or self._predicts not in (
            None,
            "flow",
            "epsilon",
            "v_prediction",
        ):
            raise NibbletuneError(
                f"{config.name_or_path} has a noise schedule that nibbletune cannot train with "
                f"({settings.get('_class_name')})."
            )
        if self._family.is_flow:
            flow = library().FlowMatchEulerDiscreteScheduler.from_config(settings)
            self._times, self._noise, self._signal = flow.timesteps, flow.sigmas, 1 - flow.sigmas
        else:
            kept = library().DDPMScheduler.from_config(settings).alphas_cumprod
            self._times = torch.arange(len(kept))
            self._noise, self._signal = (1 - kept).sqrt(), kept.sqrt()

    def noised(self, latents: torch.Tensor, noise: torch.Tensor, even: torch.Tensor) -> Noised:
        """`even` has a draw between 0 and 1 for each example, which chooses its timestep."""
        count = len(self._times)
        places = (self._family.spread(even) * count).long().clamp(max=count - 1)
        of_signal, of_noise = (
            each[places].view(-1, 1, 1, 1) for each in (self._signal, self._noise)
        )
        targets = {"flow": noise - latents, "v_prediction": of_signal * noise - of_noise * latents}
        noisy = of_signal * latents + of_noise * noise
        return Noised(noisy, self._times[places], targets.get(str(self._predicts), noise))
