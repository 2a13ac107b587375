"""Finding the special tokens that a model was never trained on, as a base model's <|im_end|>.

Rows that no text ever used drift together, so that the head cannot tell one from another. In an
embedding of its own, weight decay shrinks them to nothing.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from nibbletune.hf import vocabulary
from nibbletune.quant.layers import is_in_blocks
from nibbletune.quant.tensor import PackedTensor

# Cosines with the nearest other row. SmolLM2's <|im_end|> has 0.9999 in the base model, and still
# 0.99 in the instruction-tuned one, which uses it well.
_SAME, _ALIKE = 0.999, 0.97
_CLEAR_LEAD = 1.0  # of a token's logit over those of the rows like it
_EMPTY = 0.02  # of a typical row's length
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def untrained_tokens(
    model: Any, tokens: Collection[int], contexts: Mapping[int, torch.Tensor]
) -> set[int]:
    """`contexts` has, for those of `tokens` that the model must write, a text that precedes one."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = vocabulary.tensors(model)
    inputs, outputs = (_table_of(layer, model, tables) for layer in (embedding, head))
    if inputs is None or not (tokens := sorted(t for t in tokens if t < len(inputs))):
        return set()
    nearest = dict(zip(tokens, _cosines(inputs, tokens).amax(1).tolist(), strict=True))
    untrained = set(empty_rows(inputs, tokens)) - {getattr(embedding, "padding_idx", None)}
    # Of a token that the model must write, the head tells more than the embedding does.
    written = [token for token in tokens if token in contexts and outputs is not None]
    untrained |= {token for token in tokens if token not in written and nearest[token] > _SAME}
    if outputs is not None and written:
        for token, cosines in zip(written, _cosines(outputs, written), strict=True):
            alike = cosines > _ALIKE
            if alike.any() and (
                cosines.max() > _SAME or not _leads(model, contexts[token], token, alike)
            ):
                untrained.add(token)
    # The tokens that frame a turn come together: if some are untrained, so are the doubtful ones.
    return untrained | {token for token in tokens if untrained and nearest[token] > _ALIKE}


def empty_rows(table: torch.Tensor, tokens: Collection[int]) -> list[int]:
    typical = table[:: max(len(table) // _ROWS_AT_ONCE, 1)].float().norm(dim=1).median()
    return [token for token in tokens if table[token].float().norm() < _EMPTY * typical]


@dataclass(frozen=True)
class _Decoded:
    """A packed table, read as a float one is, and never whole."""

    packed: PackedTensor

    def __len__(self) -> int:
        return self.packed.shape[0]

    def __getitem__(self, rows: int | slice | list[int]) -> torch.Tensor:
        places = torch.arange(len(self), device=self.packed.device)[rows]
        return (
            self.packed.picked(places.flatten()).dequantize(torch.float32).view(*places.shape, -1)
        )

    def split(self, size: int) -> Iterator[torch.Tensor]:
        return (self[start : start + size] for start in range(0, len(self), size))


def _table_of(layer: Any, model: Any, tables: Mapping[str, torch.Tensor]) -> Any:
    """None for one that is packed in our own types. The model may have an adapter on it."""
    if is_in_blocks(layer):
        return _Decoded(layer.packed)
    name = next((name for name, module in model.named_modules() if module is layer), None)
    return tables.get(f"{name}.weight")


def _cosines(table: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    """Of each token's row with every other row."""
    rows = functional.normalize(table[tokens].float(), dim=1)
    parts = (functional.normalize(part.float(), dim=1) for part in table.split(_ROWS_AT_ONCE))
    cosines = torch.cat([(rows @ part.T).cpu() for part in parts], 1)
    cosines[range(len(tokens)), tokens] = 0
    return cosines


def _leads(model: Any, context: torch.Tensor, token: int, alike: torch.Tensor) -> bool:
    row = context[None].to(model.device, torch.long)
    logits = model(input_ids=row, use_cache=False).logits[0, -1].float().cpu()
    return bool(logits[token] - logits[: len(alike)][alike].max() > _CLEAR_LEAD)
