"""What a new adapter does with the towers of a model that also takes images or sound."""

import re
from dataclasses import replace
from typing import Any

from nibbletune.adapters.config import AdapterConfig
from nibbletune.adapters.targeting import is_all_linear, matches
from nibbletune.adapters.whole import is_inside
from nibbletune.hf.loading import Quant
from nibbletune.hf.quant_config import QuantConfig
from nibbletune.hf.towers import tower_names


def sparing_towers(
    skeleton: Any, quant: Quant, adapter: AdapterConfig, *, has_images: bool
) -> Quant:
    """They stay in float, so a merge gives back exactly those that have no adapter."""
    if not (towers := tower_names(skeleton)):
        return quant
    asked = _asked_for(skeleton, towers, adapter) if has_images else []
    but = f"(?!(?:{'|'.join(map(re.escape, asked))})$)" * bool(asked)
    adapter.exclude_modules = rf"{but}({'|'.join(map(re.escape, towers))})(\..*)?"
    if not isinstance(quant, QuantConfig):
        return quant
    head = skeleton.get_output_embeddings() or getattr(skeleton, "score", None)
    heads = [name for name, module in skeleton.named_modules() if module is head]
    return replace(quant, skip_modules=[*towers, *heads])


def _asked_for(skeleton: Any, towers: list[str], adapter: AdapterConfig) -> list[str]:
    """By a regex, or by a name that the language model does not have too."""
    targets, names = adapter.target_modules, [name for name, _ in skeleton.named_modules()]
    if not targets or is_all_linear(targets):
        return []
    if not isinstance(targets, str):
        outside = [name for name in names if not is_inside(name, towers)]
        targets = [t for t in targets if not any(matches(name, [t]) for name in outside)]
    return [name for name in names if is_inside(name, towers) and matches(name, targets)]
