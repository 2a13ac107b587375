"""One loaded model's view of the images that examples name."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
import xxhash

from nibbletune.data.image_encoding import lay_out
from nibbletune.data.media.shelf import Shelf, is_inline, media_at
from nibbletune.hf import image_features
from nibbletune.hf.image_features import Features, Probe
from nibbletune.hf.image_layout import ImageLayout
from nibbletune.hf.media_tuning import frozen_towers
from nibbletune.hf.towers import tower_names
from nibbletune.kernels import eight_bit, eight_bit_trial, sent

_BITS_OF_A_PLACE = 20  # in an image's stand-in token. The bits above tell images apart.


class Sight:
    def __init__(self, model: Any, layout: ImageLayout) -> None:
        self.model, self.layout, self._shelf = model, layout, Shelf()
        self._towers = [model.get_submodule(name) for name in tower_names(model)]
        self._is_frozen = not image_features.towers_are_trained(model)
        self._probed: dict[str, bool] = {}

    def frozen_layers(self) -> dict[str, torch.nn.Linear]:
        """The towers' linear layers, unless any part of them is trained."""
        inside = {layer for tower in self._towers for layer in tower.modules()}
        layers = self.model.named_modules() if self._is_frozen else ()
        return {
            n: layer for n, layer in layers if layer in inside and type(layer) is torch.nn.Linear
        }

    def features(self, extras: Mapping[str, Any]) -> list[Features]:
        return [self.features_of(key, extras["image_size"]) for key in extras.get("images", ())]

    def features_of(self, key: str, size: int | None) -> Features:
        """A frozen tower sees each image once, and alone, so that a pass has no bearing on it."""
        from nibbletune.data.media.pictures import read_picture

        is_kept = self._is_frozen and not is_inline(key) and not eight_bit_trial.current.get()
        name = f"{key} {size} {eight_bit.is_chosen()}"  # a score does not use training's products
        if is_kept and isinstance(stored := self._shelf.get(name), bytes):
            return Features.from_bytes(stored, self.model.device)
        inputs = lay_out(self.layout, read_picture(media_at(key)), size).inputs
        with frozen_towers(self._towers) if self._is_frozen else nullcontext():
            found = Features.of(self.model, inputs)
        if is_kept:
            self._shelf.put(name, found.to_bytes())
        return found

    def inputs(self, tokens: torch.Tensor, images: Sequence[Features]) -> dict[str, Any]:
        """For the model's own forward pass on one example."""
        marks = sent(tokens == self.layout.image_token, self.model.device)
        grids = {n: sent(t, self.model.device) for n, t in image_features.grids_of(images).items()}
        return image_features.model_inputs(images, marks, self.layout.type_names) | grids

    def packed_inputs(
        self, rows: Sequence[torch.Tensor], images: Sequence[Sequence[Features]]
    ) -> dict[str, Any]:
        """For examples that lie end to end."""
        marks = [row == self.layout.image_token for row in rows]
        inputs = image_features.model_inputs([e for own in images for e in own], marks[0], ())
        if image_features.has_own_positions(self.model):
            each = zip(rows, marks, images, strict=True)
            places = [image_features.positions(self.model, *example) for example in each]
            inputs["position_ids"] = sent(torch.cat(places, -1), self.model.device)
        return inputs

    def shows(self, question: str, image: Features) -> bool:
        """The answer to one of a Probe's questions."""
        if question not in self._probed:
            was_training, layout = self.model.training, self.layout
            probe = Probe(self.model.eval(), image, layout.image_token, layout.type_names)
            with torch.random.fork_rng([]):
                self._probed[question] = getattr(probe, question)()
            self.model.train(was_training)
        return self._probed[question]


class PromptImages:
    """What the decoder needs of a prompt's images. They are encoded when it first asks."""

    def __init__(self, sight: Sight, extras: Mapping[str, Any]) -> None:
        self._sight, self._extras = sight, extras

    @cached_property
    def _features(self) -> list[Features]:
        return self._sight.features(self._extras)

    def inputs(self, tokens: list[int]) -> dict[str, Any]:
        return self._sight.inputs(torch.tensor(tokens), self._features)

    def as_embeddings(self, prompt: list[int]) -> tuple[list[int], dict[int, torch.Tensor]] | None:
        if not self._sight.shows("is_only_embeddings", self._features[0]):
            return None
        stand_ins, rows = list[int](), dict[int, torch.Tensor]()
        for key, image in zip(self._extras["images"], self._features, strict=True):
            name = xxhash.xxh3_64_intdigest(f"{key} {self._extras['image_size']}".encode())
            for place, row in enumerate(image.embeddings):
                stand_ins.append(~((name << _BITS_OF_A_PLACE) + place))
                rows[stand_ins[-1]] = row
        token, waiting = self._sight.layout.image_token, iter(stand_ins)
        if prompt.count(token) != len(stand_ins):
            return None
        return [next(waiting) if each == token else each for each in prompt], rows
