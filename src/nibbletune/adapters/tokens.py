"""Training a few rows of an embedding, and of an output head."""

import torch
from torch import nn

from nibbletune.adapters.layer import Method
from nibbletune.adapters.views import EmbeddingView, View
from nibbletune.errors import NibbletuneError


class TokenRows(Method):
    """Replaces rows. A head that is tied to the embedding shares its parameter, and stores none."""

    indices: torch.Tensor

    def __init__(self, base: View, indices: list[int], tied_to: "TokenRows | None" = None) -> None:
        super().__init__()
        table = base.turned(base.dense())
        if len(set(indices)) < len(indices) or not all(0 <= i < len(table) for i in indices):
            raise NibbletuneError(
                f"trainable_token_indices must be distinct and below {len(table)}. "
                "Call resize_token_embeddings before adding the adapter."
            )
        self.register_buffer("indices", torch.tensor(indices, device=base.device), persistent=False)
        self.is_tied = tied_to is not None
        self.rows: nn.Parameter = (
            tied_to.rows if tied_to else nn.Parameter(table.detach()[self.indices].float())
        )

    def stored(self) -> dict[str, nn.Parameter]:
        return {} if self.is_tied else {"token_adapter.trainable_tokens_delta": self.rows}

    def forward(self, base: View, x: torch.Tensor) -> torch.Tensor:
        y = base.layer(x)
        if isinstance(base, EmbeddingView):
            replaced, row = (x[..., None] == self.indices).max(-1)
            return base.looked_up(row, self.rows.to(y.dtype), None).where(replaced[..., None], y)
        bias = None if base.bias is None else base.bias[self.indices]
        return y.index_copy(-1, self.indices, nn.functional.linear(x, self.rows.to(x.dtype), bias))

    def adapted_matrix(self, base: View) -> torch.Tensor:
        table = base.turned(base.dense())
        return base.turned(table.index_copy(0, self.indices, self.rows.to(table.dtype)))
