"""What the tasks share whose model takes an image or a sound in place of tokens.

An example's tokens are then zeros, one for each position that the model makes of its input. So
passes, steps and speeds are measured as for text.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nibbletune.data.examples import Example
from nibbletune.data.media import Media
from nibbletune.data.media.shelf import media_at
from nibbletune.data.records import Fields, Record
from nibbletune.data.row_encoder import Draft, Encoded, RowEncoder, Skip
from nibbletune.kernels import sent
from nibbletune.tasks.padded import PaddedRunner


def media_in(record: Record, noun: str) -> Media:
    assert isinstance(record, Fields)
    if not isinstance(media := next(iter(record.values.values())), Media):
        raise Skip(f"no {noun}")
    return media


def media_of(example: Example) -> Media:
    return media_at(example.extras["media"])


class MediaEncoder(RowEncoder):
    """A draft's extras are its example's, and also hold its "positions" and any "tokens"."""

    def encode(self, rows: list[list[Draft]]) -> Iterator[list[Encoded]]:
        for (draft,) in rows:
            extras = dict(draft.extras or {})
            tokens = [0] * extras.pop("positions") + extras.pop("tokens", [])
            yield [Encoded(tokens, [], extras=extras)]


@dataclass(frozen=True)
class MediaRunner(PaddedRunner):
    def shape_of(self, example: Example) -> Hashable:
        """Only inputs of one shape go into a pass together."""
        return example.extras.get("shape") and tuple(example.extras["shape"])

    def passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        return list(alike(examples, self.shape_of, self.tokens_per_pass))

    def on_device(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return on_device(self.model, inputs)


def alike(
    examples: Sequence[Example], key: Callable[[Example], Hashable], budget: int
) -> Iterator[list[Example]]:
    groups: dict[Hashable, list[Example]] = {}
    for example in examples:
        groups.setdefault(key(example), []).append(example)
    for group in groups.values():
        size = max(budget // max(map(len, group)), 1)
        yield from (group[start : start + size] for start in range(0, len(group), size))


def on_device(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: sent(values.to(model.dtype) if values.is_floating_point() else values, model.device)
        for name, values in inputs.items()
    }
