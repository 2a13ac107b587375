"""The tables that have a row for each token, and making room in them for more."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from nibbletune.adapters import whole
from nibbletune.adapters.layer import unwrapped
from nibbletune.hf.loaded_models import record_packed_layers
from nibbletune.hf.towers import text_model
from nibbletune.quant.layers import is_in_blocks
from nibbletune.quant.model import dequantize_layers

_PER_LAYER = "embed_tokens_per_layer"  # Gemma 3n and 4 look a token up again for every layer
_ROWS_AT_ONCE = 4096
_NOISE = 0.25  # of the other rows' spread


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Embeddings, the output head and its bias, under each of their names."""
    if not isinstance(model, PreTrainedModel):
        return {}
    with unwrapped(model):
        tables = _tables(model)
        owners = [name for name, module in model.named_modules() if module in tables]
        own = whole.own_tensors(model)
        return {name: tensor for name, tensor in own.items() if name.rpartition(".")[0] in owners}


def in_blocks(model: nn.Module) -> list[str]:
    """The names of those layers that a GGUF file has quantized."""
    if not isinstance(model, PreTrainedModel):
        return []
    tables = _tables(model)
    return [
        name for name, layer in model.named_modules() if layer in tables and is_in_blocks(layer)
    ]


def unpack(model: nn.Module) -> None:
    """Before they are changed. They go together, since a head may be tied to the embedding."""
    if names := in_blocks(model):
        dequantize_layers(model, names=names)
        record_packed_layers(model)


def _tables(model: Any) -> list[nn.Module | None]:
    with suppress(NotImplementedError):
        tables = [model.get_input_embeddings(), model.get_output_embeddings()]
        return [*tables, getattr(text_model(model).base_model, _PER_LAYER, None)]
    return []


def is_per_layer(name: str) -> bool:
    return name.endswith(f"{_PER_LAYER}.weight")


def stored_rows(name: str, text_config: Any) -> int:
    return int(getattr(text_config, "vocab_size" + "_per_layer_input" * is_per_layer(name)))


def mean_row(table: torch.Tensor) -> torch.Tensor:
    parts = table.detach().split(_ROWS_AT_ONCE)
    return torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(table)


@torch.no_grad()
def grow(model: Any, size: int) -> None:
    """A new row is near the mean of the others, which leaves predictions nearly the same.

    A little noise tells new tokens apart from the first step. transformers would draw it from the
    rows' covariance, which takes minutes for a wide table.
    """
    unpack(model)
    before = {name: (len(table), mean_row(table)) for name, table in tensors(model).items()}
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, table in tensors(model).items():
        rows, mean = before[name]
        spread = (table[: min(rows, _ROWS_AT_ONCE)].float() - mean).std()
        noise = torch.randn(table[rows:].shape, generator=torch.Generator().manual_seed(rows))
        table[rows:] = mean + _NOISE * spread * noise.to(mean.device)
