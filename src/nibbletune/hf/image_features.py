"""What a vision tower makes of an image, and how the language model takes that."""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors.torch import load, save
from torch.utils._pytree import tree_map
from transformers.modeling_outputs import BaseModelOutputWithPooling

from nibbletune.adapters.layer import adapted_layers
from nibbletune.adapters.whole import is_inside
from nibbletune.hf import probes
from nibbletune.hf.media_tuning import own_attention
from nibbletune.hf.towers import tower_names
from nibbletune.kernels import sent

ARGUMENT = "mm_encoder_outputs"
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")
_GRID = "image_grid_thw"
_ROWS_PROBED = 4


class Features(NamedTuple):
    """Of one image."""

    fields: dict[str, Any]  # of the tower's result: tensors, perhaps in lists
    grid: torch.Tensor | None = None  # Qwen's, from which it gives the tokens their positions

    @classmethod
    def of(cls, model: Any, inputs: dict[str, Any]) -> "Features":
        def placed(values: torch.Tensor) -> torch.Tensor:
            wanted = model.dtype if values.is_floating_point() else values.dtype
            return sent(values.to(wanted), model.device)

        encode = model.base_model.get_image_features
        takes = inspect.signature(encode).parameters
        with own_attention():
            found = encode(**{n: placed(inputs[n]) for n in inputs if n in takes}, return_dict=True)
        fields = {name: _listed(found[name]) for name in found if name not in _UNUSED}
        return cls(fields, inputs.get(_GRID))

    @classmethod
    def from_bytes(cls, stored: bytes, device: torch.device) -> "Features":
        tensors = load(stored)
        names, grid = json.loads(bytes(tensors["names"].tolist())), tensors.get("grid")
        return cls(tree_map(lambda name: sent(tensors[name], device), names), grid)

    def to_bytes(self) -> bytes:
        tensors = {} if self.grid is None else {"grid": self.grid}

        def named(values: torch.Tensor) -> str:
            tensors[name := str(len(tensors))] = values.cpu().contiguous().clone()
            return name

        names = json.dumps(tree_map(named, self.fields)).encode()
        return save(tensors | {"names": torch.tensor(list(names), dtype=torch.uint8)})

    @property
    def embeddings(self) -> torch.Tensor:
        """One for each image token."""
        return torch.cat([part.flatten(0, -2) for part in self.fields["pooler_output"]])


def _listed(value: Any) -> Any:
    return value if torch.is_tensor(value) else list(map(_listed, value))


def model_inputs(
    images: Sequence[Features], marks: torch.Tensor, type_names: Sequence[str]
) -> dict[str, Any]:
    """`marks` are true at the image tokens of a row."""
    result = BaseModelOutputWithPooling()
    for name in images[0].fields:
        result[name] = _joined([image.fields[name] for image in images])
    return {ARGUMENT: {"image": result}} | dict.fromkeys(type_names, marks.long()[None])


def _joined(values: list[Any]) -> Any:
    if torch.is_tensor(values[0]):
        return torch.cat(values)
    if torch.is_tensor(values[0][0]):
        return [part for value in values for part in value]
    return [_joined(list(layer)) for layer in zip(*values, strict=True)]  # a list for each depth


def grids_of(images: Sequence[Features]) -> dict[str, torch.Tensor]:
    grids = [image.grid for image in images if image.grid is not None]
    return {_GRID: torch.cat(grids)} if grids else {}


def has_own_positions(model: Any) -> bool:
    """Whether an image's tokens have a row and a column."""
    return hasattr(model.base_model, "get_rope_index")


def positions(
    model: Any, tokens: torch.Tensor, marks: torch.Tensor, images: Sequence[Features]
) -> torch.Tensor:
    """Of one example, for such a model."""
    if not images:
        return torch.arange(len(tokens)).expand(3, 1, -1)
    types = {"mm_token_type_ids": marks.int()[None], **grids_of(images)}
    return model.base_model.get_rope_index(input_ids=tokens.long()[None], **types)[0]


def towers_are_trained(model: Any) -> bool:
    whole = [name for each in getattr(model, "_adapters", {}).values() for name in each.kept_whole]
    towers = tower_names(model)
    return any(is_inside(name, towers) for name in (*adapted_layers(model), *whole))


class Probe:
    """A few tokens of an image, between some of text."""

    def __init__(self, model: Any, image: Features, token: int, type_names: Sequence[str]) -> None:
        def few(values: torch.Tensor) -> torch.Tensor:
            return values.detach()[(0,) * (values.dim() - 2)][:_ROWS_PROBED][
                (None,) * (values.dim() - 2)
            ]

        self._model, self._image = model, Features(tree_map(few, image.fields))
        text, count = probes.probe_tokens(model), len(self._image.embeddings)
        self._tokens = torch.cat([text[:1], text.new_full((count,), token), text[1:2]])
        self._inputs = partial(model_inputs, marks=self._tokens == token, type_names=type_names)

    @torch.no_grad()
    def is_causal(self) -> bool:
        """In Gemma 3, the first token of an image sees its last."""

        def changed(values: torch.Tensor) -> torch.Tensor:
            return torch.cat([values[..., :-1, :], -values[..., -1:, :]], -2)

        other = Features(tree_map(changed, self._image.fields))
        return torch.equal(self._with(self._image)[1], self._with(other)[1])

    @torch.no_grad()
    def is_only_embeddings(self) -> bool:
        """Whether the language model takes an image just as it takes the embeddings of words."""
        model = self._model
        if has_own_positions(model) or len(self._image.fields) > 1 or not self.is_causal():
            return False
        rows = model.get_input_embeddings()(self._tokens)
        rows[1:-1] = self._image.embeddings
        found = self._hidden(partial(model, inputs_embeds=rows[None], use_cache=False))
        return probes.close(found, self._with(self._image), model.dtype)

    def _with(self, image: Features) -> torch.Tensor:
        return self._hidden(
            partial(probes.run_alone, self._model, self._tokens, **self._inputs([image]))
        )

    def _hidden(self, run: Callable[[], object]) -> torch.Tensor:
        return probes.head_input(self._model, run)
