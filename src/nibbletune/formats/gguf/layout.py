"""Where each of a model's parameters is in a GGUF file, and in what order its values are there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch

from nibbletune.formats.gguf.families import Family, Order, Rule, Shapes

_IN_A_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.*)")
_BOTH_HALVES = "ffn_gate_up_exps.weight"


@dataclass(frozen=True)
class Place:
    key: str  # of the parameter, in the language model alone
    shape: torch.Size  # likewise
    names: tuple[str, ...]
    rule: Rule
    config: Any

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """In the file, with the tensors of all its names joined."""
        shape = tuple(self.shape)
        if self.rule.transposed:
            return (*shape[:-2], shape[-1], shape[-2])
        return (shape[0], shape[2]) if "conv1d" in self.key else shape

    @property
    def row_axis(self) -> int:
        return -2 if self.names[0].endswith(".weight") and len(self.shape) > 1 else -1

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shape = list(self.whole_shape)
        shape[self.row_axis] //= len(self.names)
        return dict.fromkeys(self.names, tuple(shape))

    @property
    def columns(self) -> torch.Tensor | None:
        """Which of ours each stored column is, if they are not in order."""
        return self._order(self.rule.columns, -1)

    def within(self, stored: Shapes) -> "Place":
        """A file may have the experts' gates and ups as one tensor or as two."""
        prefix, _, part = self.names[0].removesuffix(".weight").rpartition(".")
        halves = tuple(f"{prefix}.ffn_{half}_exps.weight" for half in ("gate", "up"))
        if part not in ("ffn_gate_exps", "ffn_gate_up_exps"):
            return self
        joined = f"{prefix}.{_BOTH_HALVES}"
        return replace(self, names=(joined,) if joined in stored else halves)

    def split(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """A row may be floats or the bytes of blocks."""
        if (order := self._order(self.rule.rows, self.row_axis)) is not None:
            rows = rows.index_select(self.row_axis, order)
        return dict(zip(self.names, rows.chunk(len(self.names), self.row_axis), strict=True))

    def joined(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The inverse of `split`. It copies only if it must."""
        rows = torch.cat([*parts], self.row_axis) if len(parts) > 1 else parts[0]
        order = self._order(self.rule.rows, self.row_axis)
        return rows if order is None else rows.index_select(self.row_axis, order.argsort())

    def to_file(self, parameter: torch.Tensor) -> torch.Tensor:
        """Floats, ready for `split`."""
        values = parameter.mT if self.rule.transposed else parameter.reshape(self.whole_shape)
        values = self.rule.changes[0](values.float()) if self.rule.changes else values
        return values if (order := self.columns) is None else values[..., order]

    def from_file(self, values: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_file`."""
        values = values if (order := self.columns) is None else values[..., order.argsort()]
        values = self.rule.changes[1](values.float()) if self.rule.changes else values
        return values.mT.contiguous() if self.rule.transposed else values.view(self.shape)

    def _order(self, order: Order | None, axis: int) -> torch.Tensor | None:
        if not order:
            return None
        places = order(self.config, self.whole_shape[axis])
        return None if bool((places.diff() == 1).all()) else places


def places_of(
    shapes: Mapping[str, torch.Size], config: Any, family: Family
) -> tuple[list[Place], list[str]]:
    """With the parameters that have no place."""
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    known = gguf.get_tensor_name_map(architectures[family.architecture], 1)
    places, unknown = list[Place](), list[str]()
    for key, shape in shapes.items():
        rule = next((r for r in family.rules if re.search(f"(?:{r.pattern})$", key)), Rule(""))
        block = _IN_A_BLOCK.fullmatch(key)
        name = known.get_name(f"model.layers.0.{block[2]}" if block else key, (".weight", ".bias"))
        if not (name or rule.names):
            unknown.append(key)
            continue
        suffix = "" if not name or name.endswith((".weight", ".bias")) else ".weight"
        names = rule.names or (f"{name}{suffix}".removeprefix("blk.0."),)
        prefix = f"blk.{block[1]}." if block else ""
        places.append(Place(key, shape, tuple(prefix + each for each in names), rule, config))
    return places, unknown


def text_parameters(model: Any) -> dict[str, tuple[str, torch.Tensor]]:
    """By their keys in the language model alone, with their own. A tied head is left out."""
    found, seen = {}, set()
    has_towers = hasattr(model.base_model, "language_model")
    for name, tensor in model.state_dict(keep_vars=True).items():
        key = text_key(name)
        if id(tensor) not in seen and (key != name or not has_towers or "lm_head" in name):
            found[key] = name, tensor
        seen.add(id(tensor))
    return found


def text_key(name: str) -> str:
    return name.replace("model.language_model.", "model.")
