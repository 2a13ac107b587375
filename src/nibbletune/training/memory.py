"""The memory plan: how many tokens a pass takes, and how many layers run twice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nibbletune import devices
from nibbletune.adapters.targeting import output_head
from nibbletune.data.examples import Example
from nibbletune.hf import vocabulary
from nibbletune.hf.activations import Activations
from nibbletune.hf.recomputation import repeated_layers
from nibbletune.quant.experts import OpenExperts, fused_parameters
from nibbletune.quant.layers import is_linear, weight_of
from nibbletune.quant.model import float_layers
from nibbletune.tasks.task import Runner

_FEWEST_TOKENS = 128
_UNPACKING_IN_TOKENS = 40  # a pass costs as much as this many more tokens would
_FORWARD_SHARE = 0.48  # of a step's time
_LAYERS_AT_WORK = 1.5  # gradients and temporaries, in units of what one layer keeps
_AT_WORK = 3.5  # times the largest block, where they differ: memory of one size serves no other
_UNCOUNTED = 1.25  # a block also keeps results that are no layer's, such as those of a gate
_HEAD_BYTES_PER_TOKEN = 40_000  # slices of the logits
_SLACK = 200 << 20  # the allocator's, and code that a step is the first to load
_MARGIN = 1.03  # the gaps in the heap and the kernels' own buffers grow with the model
_PROBE_LENGTHS = (8, 24)


@dataclass(frozen=True)
class Plan:
    tokens_per_pass: int
    recomputed: int  # layers
    layers: int
    peak: float  # bytes

    def describe(self, limit: int) -> str:
        estimate = f"Memory: about {in_gb(self.peak)} of the {in_gb(limit)} allowed"
        if not self.recomputed:
            return estimate
        return (
            f"{estimate}. To fit, {self.recomputed} of {self.layers} layers are recomputed, "
            f"{self.tokens_per_pass:,} tokens at a time, which is slower."
        )

    @property
    def slowness(self) -> float:
        again = _FORWARD_SHARE * self.recomputed / max(self.layers, 1)
        return (1 + _UNPACKING_IN_TOKENS / self.tokens_per_pass) * (1 + again)


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    fixed: float  # this process, the weights, the adapter and its optimizer
    layers: int
    kept: float  # for each token, by a layer that is not recomputed
    boundary: float  # and by one that is
    longest: int  # example, in tokens. It is a pass of its own if need be.
    largest_step: int  # in tokens
    loading: float = 0  # the most that is held before training starts
    shared: int = 0  # tokens that a pass may have beyond its size
    cache: float = 0  # that sampling would use, in turns with the passes
    least_cache: float = 0  # and that it must have
    sizes: Sequence[float] = ()  # of the layers in units of `kept`, if they differ

    @classmethod
    def estimate(
        cls,
        skeleton: Any,
        *,
        in_use: int,
        dtype: torch.dtype,
        bits: float | None,
        trainable: int,
        longest: int,
        largest_step: int,
        on_disk: int = 0,
        packed_tables: bool = False,
        activations: Activations | None = None,
    ) -> "Needs":
        """From a model with no weights, whose linear layers and experts will have `bits` each.

        `on_disk` counts the weights that leave memory once they are loaded. With `packed_tables`,
        the embeddings and the head have those bits too. `activations` are of the longest example.
        """
        head = output_head(skeleton)
        linear = [layer for layer in float_layers(skeleton).values() if layer is not head]
        stacks = [weight_of(layer) for layer in float_layers(skeleton, ["experts"]).values()]
        weights = [*map(weight_of, linear), *stacks, *fused_parameters(skeleton).values()]
        if packed_tables and bits:
            weights, on_disk = [*weights, *set(vocabulary.tensors(skeleton).values())], 0
        packed = sum(weight.shape.numel() for weight in weights) if bits else 0
        floats = sum(weight.numel() for weight in skeleton.parameters()) - packed
        loaded = in_use + packed * (bits or 0) / 8 + floats * dtype.itemsize + 4 * trainable
        # An adapter's weight has a gradient and two moments, all in float32.
        fixed = loaded + 12 * trainable - on_disk * dtype.itemsize

        layers = repeated_layers(skeleton) or [skeleton]
        if activations:
            blocks, between, largest = activations
            fixed += _AT_WORK * (max(blocks) + largest) * dtype.itemsize
            mean, unit = sum(blocks) / len(layers), dtype.itemsize / longest
            each = (_UNCOUNTED * mean * unit, between / len(layers) * unit)
            needs = cls(fixed, len(layers), *each, longest, largest_step, loaded)
            return replace(needs, sizes=[size / mean for size in blocks])
        width = _table_shape(skeleton)[1]
        outputs = sum(_output_width(module) for layer in layers for module in layer.modules())
        chosen = getattr(skeleton.config, "num_experts_per_tok", 1)
        for module in skeleton.modules():
            if hasattr(module, "_apply_gate") or isinstance(module, OpenExperts):
                outputs += chosen * sum(sum(weight.shape[1:]) for weight in module.parameters())
        kept = (outputs / len(layers) + width) * dtype.itemsize
        return cls(fixed, len(layers), kept, width * dtype.itemsize, longest, largest_step, loaded)

    def measured(self, runner: Runner, example: Example) -> "Needs":
        """Methods, dropout and a model's own code keep more than its shapes tell."""
        model = runner.model
        short, long = (_bytes_kept(runner, example, length) for length in _PROBE_LENGTHS)
        per_token = (long - short) / (_PROBE_LENGTHS[1] - _PROBE_LENGTHS[0])
        moments = 8 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        devices.release_freed_memory()
        fixed = devices.memory_in_use(model.device) + moments
        return replace(self, fixed=fixed, kept=per_token / self.layers)

    def plan(self, tokens_per_pass: int, recomputed: int) -> Plan:
        tokens = max(self.longest, min(tokens_per_pass + self.shared, self.largest_step))
        left = sum(self.sizes[recomputed:]) if self.sizes else self.layers - recomputed
        whole = max(left, 1) + _LAYERS_AT_WORK
        per_token = whole * self.kept + recomputed * self.boundary + _HEAD_BYTES_PER_TOKEN
        working = max(tokens * per_token, self.least_cache)
        peak = max(self.loading, self.fixed + working) * _MARGIN + _SLACK
        return Plan(tokens_per_pass, recomputed, self.layers, peak)

    def room_for_cache(self, limit: int) -> float:
        return max((limit - _SLACK) / _MARGIN - self.fixed, self.least_cache)

    def sampling(self, skeleton: Any, dtype: torch.dtype, rows: int, tokens: int) -> "Needs":
        """With a decoder for so many sequences, which has a copy of the head in bytes."""
        config, (words, width) = skeleton.config.get_text_config(), _table_shape(skeleton)
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or width // heads
        keys = head_width * (getattr(config, "num_key_value_heads", None) or heads)
        each = 2 * self.layers * keys * dtype.itemsize * tokens + 4 * words
        fixed = self.fixed + words * width
        return replace(self, fixed=fixed, cache=rows * each, least_cache=2 * each)

    def best_plan(self, limit: int, sizes: list[int]) -> Plan:
        """The fastest that fits, or else the smallest."""
        counts = range(self.layers + 1 if self.layers > 1 else 1)
        plans = [self.plan(size, recomputed) for size in sizes for recomputed in counts]
        if fitting := [plan for plan in plans if plan.peak <= limit]:
            plan = min(fitting, key=lambda plan: plan.slowness)
            sampling = (self.fixed + self.cache) * _MARGIN + _SLACK
            return replace(plan, peak=max(plan.peak, min(sampling, limit)))
        return min(plans, key=lambda plan: (plan.peak, plan.slowness))


def pass_sizes(usual: int) -> list[int]:
    return [size for halvings in range(8) if (size := usual >> halvings) >= _FEWEST_TOKENS] or [
        usual
    ]


def in_gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def _table_shape(skeleton: Any) -> torch.Size:
    return torch.Size(skeleton.get_input_embeddings().weight.shape)


def _output_width(module: nn.Module) -> int:
    return weight_of(module).shape[0] if is_linear(module) else 0


def _bytes_kept(runner: Runner, example: Example, length: int) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        runner.model.train()
        runner.run_tokens(example.tokens[:1].repeat(length))
    return sum(storage.nbytes() for storage in storages.values())
