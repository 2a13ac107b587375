"""A diffusion model learns to draw what a caption says."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
import xxhash

from nibbletune import devices
from nibbletune.adapters.config import AdapterConfig, LoraConfig
from nibbletune.adapters.targeting import is_all_linear
from nibbletune.data import task_columns
from nibbletune.data.buckets import frame_for
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example, Examples
from nibbletune.data.fields import text_of
from nibbletune.data.identity import Sides
from nibbletune.data.media.shelf import key_for
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, RowEncoder, Skip
from nibbletune.decoding.style import Style
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.activations import Activations, activations
from nibbletune.hf.diffusion.denoiser import outside_blocks, save_pipeline
from nibbletune.hf.diffusion.families import Frame
from nibbletune.hf.diffusion.noise import Schedule
from nibbletune.hf.loading import Quant
from nibbletune.hf.media_models import is_pipeline
from nibbletune.hf.media_tuning import tuned_for_media
from nibbletune.hf.preprocessors import NoTokenizer
from nibbletune.kernels import sent
from nibbletune.models.sources import Source
from nibbletune.tasks.drawing import Studio
from nibbletune.tasks.findings import Shown
from nibbletune.tasks.media import MediaEncoder, MediaRunner, media_in, media_of
from nibbletune.tasks.task import Fit, Outcome, Prediction, Predictor, Task

_TIMESTEPS_SCORED = 4
_STEPS_IN_THE_REPORT = 20


class TextToImage(Task):
    name, noun = "text-to-image", "a text-to-image model"
    head, pipeline_tag, objective = None, "text-to-image", "denoising"
    options, has_media, has_words, has_perplexity = ("image_size", "prompt"), True, False, False
    draws = True

    def __init__(self, source: Source) -> None:
        self.config = source.config()
        self.studio, self.schedule = Studio(source.original, self.config), Schedule(self.config)
        self.side: int = self.config.usual_side

    @classmethod
    def takes(cls, config: Any) -> bool:
        return is_pipeline(config)

    @classmethod
    def stored_in(cls, source: Source) -> bool:
        return True

    @classmethod
    def suits(cls, source: Source, data: DataSets) -> Fit:
        return Fit.POSSIBLE

    @classmethod
    def as_stored(cls, source: Source) -> Self:
        return cls(source)

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return task_columns.text_to_image(given)

    def tokenizer(self, source: Source) -> Any:
        return NoTokenizer()

    def completed(self, prompting: Prompting, tokenizer: Any) -> Prompting:
        self.side, step = prompting.image_size or self.side, self.config.side_step
        if self.side % step:
            raise NibbletuneError(
                f"For this model, --image-size is a multiple of {step}, such as "
                f"{max(round(self.side / step), 1) * step}."
            )
        return prompting

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        return _Encoder(tokenizer, max_length, prompting, self)

    def planned(self, skeleton: Any, quant: Quant, adapter: AdapterConfig) -> Quant:
        if is_all_linear(adapter.target_modules):
            adapter.exclude_modules = outside_blocks(skeleton)
        if not isinstance(adapter, LoraConfig) or adapter.modules_to_save:
            log.warning(
                "diffusers' load_lora_weights cannot load this adapter. It can use a merge."
            )
        return quant

    def before_loading(
        self, examples: Iterable[Example], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.studio.prepare(examples, device, dtype)

    def start(self, model: Any, tokenizer: Any, examples: Examples) -> None:
        adapter = model._active
        if adapter.own_base and not adapter.start:
            adapter.start = {k: t.detach().cpu().clone() for k, t in adapter.parameters().items()}

    def activations(self, skeleton: Any, example: Example) -> Activations:
        return activations(skeleton, lambda: _Runner(skeleton, 0, self)([example]))

    @contextmanager
    def runner(self, model: Any) -> Iterator["_Runner"]:
        with tuned_for_media(model):
            yield _Runner(model, devices.tokens_per_pass(model.dtype, model.device), self)

    @contextmanager
    def predictor(self, model: Any, tokenizer: Any, style: Style) -> Iterator[Predictor]:
        def predict(rows: Sequence[Sequence[Example]]) -> Iterator[Prediction]:
            for place, (example,) in enumerate(rows):
                picture = draw(example.extras["prompt"], self.side, style)
                yield Prediction(place, {"prediction": picture}, len(example))

        with tuned_for_media(model), self.studio.drawing(model) as draw:
            yield predict

    @property
    def typical_prediction(self) -> dict[str, Any]:
        return {"prediction": ""}

    def sides(self, example: Example) -> Sides:
        return Sides(example.extras["media"], None, about=example.extras["prompt"])

    def shown_input(self, example: Example, tokenizer: Any) -> str:
        return str(example.extras["prompt"])

    def shown_answer(self, example: Example, tokenizer: Any) -> Shown:
        shown, (height, width) = Shown.of(media_of(example), "image"), example.extras["shape"]
        return Shown.with_pictures(f"{shown}, at {width} x {height} pixels", shown.pictures)

    def samples(
        self, model: Any, tokenizer: Any, examples: Sequence[Example]
    ) -> list[tuple[str, str, str]]:
        """One picture for each prompt, from the same noise before and after."""
        by_prompt = {example.extras["prompt"]: example for example in reversed(examples)}
        style = Style(
            steps=min(self.studio.usual_steps or _STEPS_IN_THE_REPORT, _STEPS_IN_THE_REPORT)
        )
        with self.predictor(model, tokenizer, style) as predict:
            drawn = list(predict([[example] for example in by_prompt.values()]))
        return [
            (
                prompt,
                self.shown_answer(example, None),
                Shown.with_pictures("", [*each.values.values()]),
            )
            for (prompt, example), each in zip(by_prompt.items(), drawn, strict=True)
        ]

    def save_merged(self, model: Any, source: Source, folder: Path) -> None:
        save_pipeline(model, source.original, self.config, folder)


@dataclass(frozen=True)
class _Runner(MediaRunner):
    task: TextToImage

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        model, task = self.model, self.task
        draws = (task.studio.drawn_for(each, _seed_of(each)) for each in examples)
        latents, noise, even = map(torch.cat, zip(*draws, strict=True))
        noisy, times, target = task.schedule.noised(latents, noise, even)
        texts = [task.studio.text(example.extras["prompt"]) for example in examples]
        inputs = self.on_device({name: torch.cat([t[name] for t in texts]) for name in texts[0]})
        noisy, frames = (
            self.on_device({"": noisy})[""],
            [Frame(*e.extras["frame"]) for e in examples],
        )
        found = task.config.family.predict(model, noisy, sent(times, model.device), inputs, frames)
        return (found.float() - sent(target, model.device)).square().flatten(1).mean(1).sum()

    def judge(self, examples: Sequence[Example]) -> tuple[float, list[Outcome]]:
        """At the same few timesteps and with the same noise each time, so that scores compare."""
        places = ((index + 0.5) / _TIMESTEPS_SCORED for index in range(_TIMESTEPS_SCORED))
        passes = ([replace(e, extras={**e.extras, "at": at}) for e in examples] for at in places)
        return fmean(float(self(each)) for each in passes), []


def _seed_of(example: Example) -> int:
    extras = example.extras
    own = extras.get("seed") or [extras["media"], extras.get("at")]
    return xxhash.xxh3_64_intdigest(repr(own).encode()) >> 1


class _Encoder(MediaEncoder):
    def __init__(
        self, tokenizer: Any, max_length: int, prompting: Prompting, task: TextToImage
    ) -> None:
        super().__init__(tokenizer, max_length, prompting)
        self._task, self._shapes, self._small = task, Counter[tuple[int, int]](), 0

    def draft(self, record: Record) -> list[Draft]:
        from nibbletune.data.media.pictures import read_picture

        assert isinstance(record, Fields)
        side, config = self._task.side, self._task.config
        name, caption = [*record.values.items()][-1]
        has_caption = not record.answered or len(record.values) > 1
        prompt = text_of(caption, name).strip() if has_caption else ""
        extras: dict[str, Any] = {"shape": (side, side)}
        if record.answered:
            media, prompt = media_in(record, "image"), prompt or self._prompting.prompt or ""
            if not prompt:
                raise NibbletuneError(
                    "the image has no caption. Put one in a .txt file of the same name, or pass "
                    '--prompt for all that have none, as in --prompt "a photo of sks dog".'
                )
            frame = frame_for(size := read_picture(media).size, side, config.side_step)
            extras = {"media": key_for(media), "frame": frame, "shape": frame[-2:]}
            self._shapes[frame.width, frame.height] += 1
            self._small += max(size) < side
        elif not prompt:
            raise Skip("empty prompt")
        positions = int(np.prod(extras["shape"])) // (2 * config.pixels_of_a_latent) ** 2
        return [Draft("", extras=extras | {"prompt": prompt, "positions": positions})]

    def describe(self, rest: Iterable[Record]) -> list[str]:
        sizes = [f"{count:,} at {w} x {h}" for (w, h), count in self._shapes.most_common()]
        lines = [f"images: {', '.join(sizes)}"]
        if self._small:
            lines.append(f"{self._small:,} are enlarged, which teaches blur (see --image-size)")
        self._shapes, self._small = Counter(), 0
        return lines


TASK = TextToImage
