"""The language-model loss of some examples, by the fastest route that is right for the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nibbletune import devices, kernels
from nibbletune.adapters.tokens import TokenRows
from nibbletune.data.examples import Example
from nibbletune.errors import log
from nibbletune.hf import probes
from nibbletune.hf.attention import packed_attention, run_packed
from nibbletune.hf.delta_net import no_advice_to_install_kernels
from nibbletune.hf.swaps import dropout_in_frozen_attention, fused_modules
from nibbletune.hf.whole_blocks import whole_blocks
from nibbletune.kernels.reference import widened
from nibbletune.kernels.sharing import rows_at
from nibbletune.quant.layers import PackedLinear
from nibbletune.tasks.packing import Pack, split_into_passes, split_sharing
from nibbletune.tasks.task import Runner

_TOKENS_AT_ONCE = 128


@dataclass(frozen=True)
class SummedLoss(Runner):
    """Called on examples, gives the sum of their supervised tokens' losses.

    `tokens_per_pass` is 0 for a model that must see one example at a time.
    """

    transform: kernels.LogitTransform | None
    shares: bool = False  # whether a beginning that examples have in common can run once
    unpacked: Callable[[], AbstractContextManager[object]] = nullcontext  # to decode in

    def passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        return (split_sharing if self.shares else split_into_passes)(examples, self.tokens_per_pass)

    def limited_to(self, tokens: int, shared: int) -> Self:
        shared *= self.shares and not probes.longest_shared_row(self.model)
        return replace(self, tokens_per_pass=min(self.tokens_per_pass, tokens) + shared)

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        return self.token_losses(examples).sum()

    def token_losses(self, examples: Sequence[Example], temperature: float = 1) -> torch.Tensor:
        """Of each supervised token of each part of each example, in order."""
        return self._for_each_token(examples, partial(self._losses, temperature))

    def head_inputs(self, examples: Sequence[Example]) -> torch.Tensor:
        """A row for each of those tokens, which `logits` takes."""
        return self._for_each_token(examples, self._head_inputs)

    def logits(self, head_inputs: torch.Tensor) -> torch.Tensor:
        head = self.model.get_output_embeddings()
        if self.transform is None:
            return widened(head_inputs)
        if (matrix := _frozen_matrix(head)) is not None:
            return self.transform(kernels.wide_logits(head_inputs, matrix, head.bias))
        return self.transform(widened(head(head_inputs)))

    def _for_each_token(
        self, examples: Sequence[Example], work: Callable[[Pack], torch.Tensor]
    ) -> torch.Tensor:
        parts = [part for example in examples for part in example.parts()]
        rows = [parts] if self.tokens_per_pass else [[part] for part in parts]
        packs = (Pack.of(row, self.model.device, share=self.shares) for row in rows)
        values = [pack.for_each_token(work(pack)) for pack in packs]
        return torch.cat(values) if len(values) > 1 else values[0]

    def _head_inputs(self, pack: Pack) -> torch.Tensor:
        """Or the logits themselves, if the model changes them in its own way."""
        if pack.run:
            run = pack.run
        elif self.tokens_per_pass:
            run = partial(run_packed, self.model, pack.tokens, pack.lengths, pack.shared)
        else:
            run = partial(probes.run_alone, self.model, pack.tokens)
        rows = run().logits[0] if self.transform is None else probes.head_input(self.model, run)
        return rows_at(rows, pack.predictors) if pack.shared else rows[pack.predictors]

    def _losses(self, temperature: float, pack: Pack) -> torch.Tensor:
        inputs, head = self._head_inputs(pack), self.model.get_output_embeddings()
        if self.transform is None:
            return cross_entropies(widened(inputs) / temperature, pack.targets)
        return head_losses(head, inputs, pack.targets, self.transform.divided_by(temperature))

    def excerpt(self, example: Example, tokens: int) -> Example:
        if len(example) <= tokens:
            return example
        return Example(example.tokens[:tokens], torch.arange(tokens) > 0)

    def run_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        return self([Example(tokens, torch.arange(len(tokens)) == 1)])


def head_losses(
    head: Any, hidden: torch.Tensor, targets: torch.Tensor, transform: kernels.LogitTransform
) -> torch.Tensor:
    """Each token's loss under the head's logits, which are never all in memory."""
    if (matrix := _frozen_matrix(head)) is not None:
        return kernels.linear_cross_entropy(hidden, matrix, head.bias, targets, transform)
    rows = getattr(head, "method", None)
    if isinstance(rows, TokenRows) and _is_frozen_linear(head.base_layer):
        return rows.losses(head.base_layer, hidden, targets, transform)

    def losses(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropies(transform(widened(head(hidden))), targets)

    chunks = zip(hidden.split(_TOKENS_AT_ONCE), targets.split(_TOKENS_AT_ONCE), strict=True)
    return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])


def _frozen_matrix(head: Any) -> torch.Tensor | kernels.Packed | None:
    """If it can be read a slice of the vocabulary at a time."""
    if type(head) is PackedLinear and head.packed.block_type:
        return head.packed if head.bias is None or not head.bias.requires_grad else None
    return head.weight if _is_frozen_linear(head) else None


def _is_frozen_linear(head: nn.Module) -> bool:
    return type(head) is nn.Linear and not any(p.requires_grad for p in head.parameters())


def cross_entropies(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(widened(logits), targets, reduction="none")


@contextmanager
def summed_loss(model: Any) -> Iterator[SummedLoss]:
    """Tunes the model for as long as this is open, and puts it in eval mode."""
    model.eval()
    name = type(model).__name__
    with ExitStack() as tuning:
        tuning.enter_context(dropout_in_frozen_attention())
        tuning.enter_context(no_advice_to_install_kernels(model))
        tuning.enter_context(fused_modules(model))
        transform = probes.logit_transform(model)
        if transform is None:
            log.warning(f"{name} changes its logits in its own way, so they are computed in full.")
        if reason := probes.why_not_packed(model):
            log.warning(f"{name} runs one example at a time, which is slower: {reason}.")
            yield SummedLoss(model, 0, transform)
            return
        unpacked = tuning.enter_context(packed_attention(model))
        tuning.enter_context(whole_blocks(model))
        budget = devices.tokens_per_pass(model.dtype, model.device)
        budget = min(budget, probes.longest_shared_row(model) or budget)
        yield SummedLoss(model, budget, transform, probes.shares_beginnings(model), unpacked)
