"""`causal-lm`, for a model that can also see. Rows without images are as for any other."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.examples import Example
from nibbletune.data.image_encoding import ImageEncoder, ImageQuestionEncoder, ImageText
from nibbletune.data.image_turns import images_in
from nibbletune.data.media.shelf import media_at
from nibbletune.data.messages import Message, Tool
from nibbletune.data.records import Captioned, Conversation
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.prompting import Prompting
from nibbletune.hf import image_features, probes
from nibbletune.hf.attention import attending_in_its_own_way, run_packed
from nibbletune.hf.classes import whole_architecture
from nibbletune.hf.image_layout import ImageLayout
from nibbletune.hf.loading import context_length
from nibbletune.hf.media_models import has_vision_tower
from nibbletune.kernels.eight_bit import Weight
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_of
from nibbletune.progress import say
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.findings import Shown
from nibbletune.tasks.packing import Pack, split_into_passes
from nibbletune.tasks.sight import PromptImages, Sight
from nibbletune.tasks.task import Runner
from nibbletune.tasks.token_loss import SummedLoss, summed_loss


class VisionLM(CausalLM):
    options, sees = ("image_size", "prompt"), True

    def __init__(self, source: Source) -> None:
        self._source, self._longest_side = source, 0  # of the training data's first images
        self._image_text = cache(self._new_image_text)

    @classmethod
    def takes(cls, config: Any) -> bool:
        return has_vision_tower(config)

    @classmethod
    def as_stored(cls, source: Source) -> Self:
        return cls(source)

    @classmethod
    def for_training(cls, source: Source, data: DataSets) -> Self:
        task, rows = cls(source), []
        with suppress(NibbletuneError):  # they may be meant for another objective
            rows = data.sample(cls.columns(data.columns)) or []
        images = [image for row in rows if isinstance(row, Captioned) for image in row.images]
        images += [i for r in rows if isinstance(r, Conversation) for i in images_in(r.messages)]
        if images and not prompting_of(source, source.tokenizer()).has_images:
            from nibbletune.data.media.pictures import longest_side

            task._longest_side = max(map(longest_side, images))
        return task

    @classmethod
    def columns(cls, given: Columns, *, legacy: bool = False) -> Columns:
        return replace(super().columns(given), media_kind=None if legacy else "image")

    def completed(self, prompting: Prompting, tokenizer: Any) -> Prompting:
        if prompting.image_size and not self._layout.settings_for(prompting.image_size):
            log.warning("The model takes every image at one size, so --image-size changes nothing.")
        if prompting.image_size or not self._longest_side:
            return prompting
        if size := self._layout.size_for_small_images(self._longest_side):
            say(
                f"The images have at most {self._longest_side:,} pixels a side, so the model takes "
                f"them at {size:,} instead of enlarging them; --image-size chooses another."
            )
        return prompting.model_copy(update={"image_size": size})

    def applied_to(self, source: Source, *, training: bool = False) -> Source:
        return super().applied_to(source, training=training or self.has_media)

    def encoder(
        self, tokenizer: Any, max_length: int, prompting: Prompting, *, on_inputs: bool = False
    ) -> RowEncoder:
        self._image_text.cache_clear()  # the tokenizer may have another template now
        return ImageEncoder(
            tokenizer,
            max_length,
            prompting,
            on_inputs=on_inputs,
            image_text=partial(self._image_text, tokenizer, prompting.image_size),
            context=context_length(self._source.config()) or 2**63,
        )

    def question_encoder(self, tokenizer: Any, max_length: int, prompting: Prompting) -> RowEncoder:
        image_text = partial(self._image_text, tokenizer, prompting.image_size)
        return ImageQuestionEncoder(tokenizer, max_length, prompting, image_text=image_text)

    def prompt_tokens(
        self, turns: list[Message], tools: Sequence[Tool], tokenizer: Any, prompting: Prompting
    ) -> list[int]:
        if not images_in(turns):
            return super().prompt_tokens(turns, tools, tokenizer, prompting)
        return self._image_text(tokenizer, prompting.image_size).prompt(turns, tools, prompting)

    def prompt_extras(
        self, turns: list[Message], tokenizer: Any, prompting: Prompting
    ) -> dict[str, Any]:
        images = images_in(turns)
        return self._image_text(tokenizer, prompting.image_size).extras(images) if images else {}

    def expect_images(self) -> None:
        """The model is then loaded with its towers."""
        self.has_media = bool(self._layout)

    def images_of(
        self, model: Any, extras: Mapping[str, Any], prompt: list[int]
    ) -> PromptImages | None:
        if not extras.get("images"):
            return None
        keys = self._those_in(prompt, sight := self._sight(model), extras)
        return PromptImages(sight, {**extras, "images": keys}) if keys else None

    def _those_in(self, prompt: list[int], sight: Sight, extras: Mapping[str, Any]) -> list[str]:
        """An example's earlier answers come before its later images."""
        keys, wanted = list(extras["images"]), prompt.count(self._layout.image_token)
        if not extras.get("targets") or len(keys) == 1:
            return keys if wanted else []
        counts = [len(image.embeddings) for image in sight.features(extras)]
        return [key for at, key in enumerate(keys) if sum(counts[: at + 1]) <= wanted]

    def placeholders(self) -> set[int]:
        return {self._layout.image_token} if self.has_media else set()

    @contextmanager
    def runner(self, model: Any) -> Iterator[Runner]:
        with summed_loss(model) as plain:
            own = {each.name: getattr(plain, each.name) for each in fields(plain)}
            yield _Runner(**own, sight=self._sight(model)) if self.has_media else plain

    def logits(self, model: Any, example: Example) -> torch.Tensor:
        if "images" not in example.extras:
            return super().logits(model, example)
        sight, tokens = self._sight(model), example.tokens.to(model.device, torch.long)
        inputs = sight.inputs(example.tokens, sight.features(example.extras))
        logits = probes.run_alone(model, tokens, **inputs).logits
        return logits[0, :-1][example.supervised[1:].to(model.device)]

    def shown_prompt(self, prompt: list[int], extras: Mapping[str, Any], tokenizer: Any) -> str:
        text = super().shown_prompt(prompt, extras, tokenizer)
        pictures = list(map(media_at, extras.get("images", ())))
        return Shown.with_pictures(self.shortened(text, tokenizer), pictures)

    def shortened(self, text: str, tokenizer: Any) -> str:
        if not self.has_media:
            return text
        token = tokenizer.convert_ids_to_tokens(self._layout.image_token)
        while token * 2 in text:
            text = text.replace(token * 2, token)
        return text

    def export(self, model: Any, source: Source, tokenizer: Any, folder: Path) -> None:
        super().export(model, source, tokenizer, folder)
        if tokenizer is not None and (size := prompting_of(source, tokenizer).image_size):
            self._layout.write_settings(folder, size)

    @cached_property
    def _layout(self) -> ImageLayout:
        source = self._source
        whole = whole_architecture(config := source.config())
        if source.adapter and source.architecture not in (None, whole):
            raise NibbletuneError(
                f"{source.adapter} is an adapter for the language part alone, and takes no images."
            )
        takes = inspect.signature(getattr(transformers, whole).forward).parameters if whole else ()
        if image_features.ARGUMENT not in takes:
            raise NibbletuneError(f"nibbletune cannot give images to a {config.model_type} model.")
        return ImageLayout(source.original, config, source.tokenizer())

    def _new_image_text(self, tokenizer: Any, size: int | None) -> ImageText:
        self.expect_images()
        return ImageText(self._layout, tokenizer, size)

    def _sight(self, model: Any) -> Sight:
        sight: Sight | None = vars(model).get("_sight")
        if sight is None:
            sight = vars(model)["_sight"] = Sight(model, self._layout)
        return sight


@dataclass(frozen=True, kw_only=True)
class _Runner(SummedLoss):
    """The tokens of all images are alike, so examples with images share no beginning."""

    sight: Sight

    def passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        if not any("images" in example.extras for example in examples):
            return super().passes(examples)
        return split_into_passes(examples, self.tokens_per_pass)

    def for_integers(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        return weights | {name: layer.weight for name, layer in self.sight.frozen_layers().items()}

    def excerpt(self, example: Example, tokens: int) -> Example:
        return example if "images" in example.extras else super().excerpt(example, tokens)

    def _for_each_token(
        self, examples: Sequence[Example], work: Callable[[Pack], torch.Tensor]
    ) -> torch.Tensor:
        images = [self.sight.features(example.extras) for example in examples]
        if not any(images):
            return super()._for_each_token(examples, work)
        with attending_in_its_own_way(self.unpacked):
            packs = self.sight.shows("is_causal", next(filter(None, images))[0])
        if packs and self.tokens_per_pass:
            pack = Pack.of(examples, self.model.device, share=False)
            inputs = self.sight.packed_inputs([each.tokens for each in examples], images)
            run = partial(run_packed, self.model, pack.tokens, pack.lengths, **inputs)
            return work(replace(pack, run=run))
        values = []
        for example, own in zip(examples, images, strict=True):
            pack = Pack.of([example], self.model.device, share=False)
            inputs = self.sight.inputs(example.tokens, own) if own else {}
            with attending_in_its_own_way(self.unpacked):
                run = partial(probes.run_alone, self.model, pack.tokens, **inputs)
                values.append(work(replace(pack, run=run)))
        return torch.cat(values)


TASKS = (VisionLM,)
