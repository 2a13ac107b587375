"""Steps through the model's own forward pass, for any device and any plain key/value cache."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import cache_utils

from nibbletune import devices, kernels
from nibbletune.decoding.stepper import Reading
from nibbletune.hf import probes
from nibbletune.hf.swaps import Fusions

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


@dataclass(eq=False)
class _Cache:
    """Each layer's keys and then its values, as [1, heads, tokens, width].

    While the sequence is a row of the batch, they are in the batch's cache instead.
    """

    parts: list[torch.Tensor] = field(default_factory=list)
    length: int = 0


class ForwardStepper:
    """Prompts of like length are read together. Each last token then goes into one batch, which
    is padded on the left and lasts until a sequence joins or leaves."""

    takes_embeddings = False

    def __init__(self, model: Any, fusions: Fusions) -> None:
        self._model, self._fusions, self._device = model, fusions, model.device
        self._rows: list[_Cache] = []
        self._batch: Any = None
        takes = inspect.signature(type(model).forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"
        self._options = {"use_cache": True} | (
            {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        )
        self.tokens_per_pass = devices.tokens_per_pass(model.dtype, model.device)
        self.bytes_per_token = 0

    @classmethod
    def probed(cls, model: Any, fusions: Fusions) -> "ForwardStepper | None":
        """None unless two sequences of unlike length come out as they do with no cache."""
        if model.config.is_encoder_decoder:
            return None
        stepper, tokens = cls(model, fusions), probes.probe_tokens(model)
        try:
            layers = cache_utils.DynamicCache(config=model.config).layers
            if any(type(layer).__name__ not in _PLAIN_LAYERS for layer in layers):
                return None
            with fusions.applied():
                expected = probes.run_alone(model, tokens).logits[0, [1, -1]].cpu()
            long, short = _Cache(), _Cache()
            rows = [Reading(short, tokens[:2].tolist(), True), Reading(long, tokens.tolist(), True)]
            found = torch.from_numpy(stepper.read(rows))
            stepper._regroup([])
        except Exception:  # any model may trip over a cache that it did not make
            return None
        # Twice, since a batch that is regrouped is copied.
        stepper.bytes_per_token = 2 * sum(part.nbytes for part in long.parts) // long.length
        is_right = all(
            probes.close(*pair, model.dtype) for pair in zip(found, expected, strict=True)
        )
        return stepper if is_right and stepper.bytes_per_token else None

    def held(self, lengths: Sequence[int]) -> int:
        return len(lengths) * max(lengths, default=0)

    def new_cache(self, donor: Any = None, length: int = 0) -> _Cache:
        parts = self._parts_of(donor) if length else []
        return _Cache([part[..., :length, :].clone() for part in parts], length)

    def read(self, readings: Sequence[Reading]) -> np.ndarray:
        def likeness(pair: tuple[_Cache, list[int]]) -> tuple[int, int]:
            return pair[0].length, round(4 * math.log2(len(pair[1])))

        starts = [(r.cache, r.tokens[: len(r.tokens) - r.wants_logits]) for r in readings]
        last = [reading for reading in readings if reading.wants_logits]
        with self._fusions.applied():
            ordered = sorted((pair for pair in starts if pair[1]), key=likeness)
            for group in [list(alike) for _, alike in groupby(ordered, key=likeness)]:
                self._read_starts([cache for cache, _ in group], [tokens for _, tokens in group])
            if not last:
                return np.empty((0, 0), np.float32)
            self._regroup([reading.cache for reading in last])
            return self._read_last([reading.tokens[-1] for reading in last])

    def forget(self) -> None:
        self._rows, self._batch = [], None

    def follow_weights(self) -> None:
        self.forget()  # the model's own forward pass reads them

    def _read_starts(self, caches: list[_Cache], rows: list[list[int]]) -> None:
        """Padded on the right, where no real token looks."""
        if any(cache in self._rows for cache in caches):
            self._regroup([])
        batch, tokens = _joined(caches), pad_sequence(list(map(torch.tensor, rows)), True)
        positions = (caches[0].length + torch.arange(tokens.shape[1])).expand_as(tokens)
        mask = tokens.new_ones(len(rows), caches[0].length + tokens.shape[1])
        self._run(batch, tokens, positions, mask)
        for row, (cache, read) in enumerate(zip(caches, rows, strict=True)):
            cache.length += len(read)
            cache.parts = [part[row : row + 1, :, : cache.length] for part in _parts(batch)]

    def _read_last(self, tokens: list[int]) -> np.ndarray:
        positions = torch.tensor([cache.length for cache in self._rows])[:, None]
        mask = (torch.arange(int(positions.max()), -1, -1) <= positions).long()
        logits = self._run(self._batch, torch.tensor(tokens)[:, None], positions, mask)
        for cache in self._rows:
            cache.length += 1
        return logits[:, -1].float().cpu().numpy()

    def _run(self, batch: Any, *inputs: torch.Tensor) -> torch.Tensor:
        names = ("input_ids", "position_ids", "attention_mask")
        sent = {name: kernels.sent(t, self._device) for name, t in zip(names, inputs, strict=True)}
        return self._model(**sent, **{self._cache_name: batch}, **self._options).logits

    def _regroup(self, rows: list[_Cache]) -> None:
        if rows == self._rows:
            return
        for cache in self._rows:  # a view that left would keep the whole batch alive
            cache.parts = [p if cache in rows else p.clone() for p in self._parts_of(cache)]
        self._rows, self._batch = rows, _joined(rows)
        for cache in rows:
            cache.parts = []

    def _parts_of(self, cache: _Cache) -> list[torch.Tensor]:
        if cache not in self._rows:
            return cache.parts
        row = self._rows.index(cache)
        return [part[row : row + 1, :, -cache.length :] for part in _parts(self._batch)]


def _parts(batch: Any) -> list[torch.Tensor]:
    return [part for layer in batch.layers for part in (layer.keys, layer.values)]


def _joined(caches: list[_Cache]) -> Any:
    """Made without the config, it keeps every token. A sliding window is left to the mask."""
    longest = max(caches, key=lambda cache: cache.length, default=_Cache())

    def stacked(index: int) -> torch.Tensor:
        none = longest.parts[index][..., :0, :]
        rows = (cache.parts[index] if cache.length else none for cache in caches)
        return torch.cat([functional.pad(r, (0, 0, longest.length - r.shape[-2], 0)) for r in rows])

    pairs = ((stacked(index), stacked(index + 1)) for index in range(0, len(longest.parts), 2))
    return cache_utils.DynamicCache(pairs if longest.length else None)
