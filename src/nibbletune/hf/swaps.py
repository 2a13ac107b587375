"""Fused norms, gates, rotations and projections, attached only where they compute the same."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import nn
from torch.nn import functional

from nibbletune import kernels
from nibbletune.adapters.siblings import Siblings
from nibbletune.quant.layers import dtype_of

Forward = Callable[[torch.Tensor], torch.Tensor]

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SIBLINGS = (
    "query key value",
    "q_lin k_lin v_lin",
    "q_proj k_proj v_proj",
    "in_proj_qkv in_proj_z in_proj_b in_proj_a",
    "gate_proj up_proj",
    "o_proj",
    "down_proj",
    "lm_head",
    "to_q to_k to_v",
    "add_q_proj add_k_proj add_v_proj",
)
_CROSS_ATTENTION = ("encoder_attn", "attn2")  # its queries have another input than its keys
_ROTARY = "apply_rotary_pos_emb"
_ATTENTION = "scaled_dot_product_attention"


class Fusions:
    """Probed once, and quick to apply. They hold the tensors of the adapter that is active now."""

    def __init__(self, model: nn.Module) -> None:
        self._swaps: list[tuple[dict[str, Any], str, Any]] = []
        with self.applied() as undo:
            for owner, name, value in _fusions(model):  # later probes see the earlier swaps
                self._swaps.append((vars(owner), name, value))
                _swap(undo, *self._swaps[-1])

    @contextmanager
    def applied(self) -> Iterator[ExitStack]:
        with ExitStack() as undo:
            for swap in self._swaps:
                _swap(undo, *swap)
            yield undo


def _swap(undo: ExitStack, attributes: dict[str, Any], name: str, value: Any) -> None:
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


@contextmanager
def fused_modules(model: nn.Module) -> Iterator[None]:
    with Fusions(model).applied():
        yield


def _fusions(model: nn.Module) -> Iterator[tuple[object, str, Any]]:
    for module, forward in _left_packed(model):
        yield module, "forward", forward
    for name, parent in list(model.named_modules()):
        siblings = _fused_siblings(parent, name.endswith(_CROSS_ATTENTION))
        for module, fused in [(parent, _fused_forward(parent)), *siblings]:
            if fused:
                yield module, "forward", fused
    # Not a module but a function, which each model's source file defines.
    for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        original = getattr(source, _ROTARY, None)
        if original and (rotary := _fused_rotary(original)):
            yield source, _ROTARY, rotary


@contextmanager
def weights_left_packed(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in _left_packed(model):
            _swap(undo, vars(module), "forward", forward)
        yield


def _left_packed(model: nn.Module) -> Iterator[tuple[nn.Module, Forward]]:
    """T5 asks a weight for its dtype in every pass, and each time it would be unpacked whole."""
    for module in model.modules():
        if type(module).__name__.endswith("ActDense") and "forward" not in vars(module):
            layer: Any = partial(module.get_submodule("wo"))
            base = getattr(layer.func, "base_layer", layer.func)
            layer.weight = torch.empty(0, dtype=dtype_of(base))
            stand_in = SimpleNamespace(**vars(module) | module._modules | {"wo": layer})
            yield module, partial(type(module).forward, stand_in)


@contextmanager
def dropout_in_frozen_attention() -> Iterator[None]:
    """Apple's GPU refuses attention dropout unless an input needs a gradient, and none does below
    the first adapter. Models call torch's function themselves, so that is what is wrapped."""
    original = functional.scaled_dot_product_attention

    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        *more: Any,
        **named: Any,
    ) -> torch.Tensor:
        others: tuple[Any, ...] = (key, value, attn_mask, dropout_p, *more)
        tracked = torch.is_grad_enabled()
        if not dropout_p or (tracked and any(t.requires_grad for t in (query, key, value))):
            return original(query, *others, **named)
        with torch.enable_grad():
            result = original(query.detach().requires_grad_(), *others, **named)
        learns_a_bias = tracked and attn_mask is not None and attn_mask.requires_grad
        return result if learns_a_bias else result.detach()

    vars(functional)[_ATTENTION] = attention
    try:
        yield
    finally:
        vars(functional)[_ATTENTION] = original


@torch.no_grad()
def _fused_forward(module: nn.Module) -> Forward | None:
    if "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    children = {name for name, _ in module.named_children()}
    own = [name for name, _ in module.named_parameters(recurse=False)]
    if type(module).__name__.endswith("RMSNorm") and own == ["weight"] and not children:
        return _fused_norm(module)
    if children == {*_PROJECTIONS, "act_fn"} and not own:
        return _fused_mlp(module)
    return None


def _fused_siblings(parent: nn.Module, is_cross: bool) -> Iterator[tuple[nn.Module, Forward]]:
    children = dict(parent.named_children())
    for names in (group.split()[is_cross:] for group in _SIBLINGS):
        layers = [children[name] for name in names if name in children]
        if len(layers) == len(names) > 0 and (siblings := Siblings.of(layers)):
            for index, layer in enumerate(layers):
                yield layer, partial(siblings.forward, index)


def _fused_norm(norm: Any) -> Forward | None:
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if eps is None or norm.weight.dim() != 1 or norm.weight.requires_grad:
        return None

    def with_gain(gain: torch.Tensor) -> Forward:
        def forward(x: torch.Tensor) -> torch.Tensor:
            if x.dtype != norm.weight.dtype:  # each model has its own rule for the result's dtype
                return type(norm).forward(norm, x)
            normalise = partial(kernels.backend_for(x).rms_norm, weight=gain, eps=eps)
            return kernels.recomputable(normalise, x)

        return forward

    x = _probe(len(norm.weight), norm.weight.device).to(norm.weight.dtype)
    gains = (norm.weight.float(), norm.weight.float() + 1)  # Gemma stores the gain less one
    return _first_equal(map(with_gain, gains), x, norm.forward(x))


def _fused_mlp(mlp: Any) -> Forward | None:
    def with_activation(activation: kernels.Activation) -> Forward:
        def forward(x: torch.Tensor) -> torch.Tensor:
            gate = partial(kernels.backend_for(x).gate, activation=activation)
            return mlp.down_proj(kernels.recomputable(gate, mlp.gate_proj(x), mlp.up_proj(x)))

        return forward

    # Stand-ins leave only the module's own arithmetic, and reach values where a clamp would show.
    stand_ins = (nn.Identity(), nn.ZeroPad1d((1, -1)), nn.ZeroPad1d((2, -2)))
    projections = {name: getattr(mlp, name) for name in _PROJECTIONS}
    x = _probe(64, next(mlp.parameters()).device)
    mlp._modules.update(zip(_PROJECTIONS, stand_ins, strict=True))
    was_training, mlp.training = mlp.training, True  # so that any dropout shows
    try:
        candidates = map(with_activation, get_args(kernels.Activation))
        return _first_equal(candidates, x, mlp.forward(x))
    except Exception:  # it does something with its projections other than call them
        return None
    finally:
        mlp._modules.update(projections)
        mlp.training = was_training


def _fused_rotary(original: Callable[..., Any]) -> Callable[..., Any] | None:
    def fused(*tensors: torch.Tensor, **options: Any) -> Any:
        if options or not _is_one_row_of_whole_heads(tensors):
            return original(*tensors, **options)
        query, key, (cos,), (sin,) = tensors
        rotary = kernels.backend_for(query).rotary
        turned = (rotary(part.squeeze(0).transpose(0, 1), cos, sin) for part in (query, key))
        return tuple(part.transpose(0, 1).unsqueeze(0) for part in turned)

    noise = torch.randn(8, 5, 8, generator=torch.Generator().manual_seed(0))
    probe = (noise[None, :4], noise[None, 4:6], noise[6:7], noise[7:])
    try:
        pairs = list(zip(fused(*probe), original(*probe), strict=True))
        return fused if all(torch.allclose(a, b, atol=1e-5) for a, b in pairs) else None
    except Exception:  # it takes other arguments
        return None


def _is_one_row_of_whole_heads(tensors: tuple[Any, ...]) -> bool:
    if len(tensors) != 4 or tensors[0].dim() != 4:
        return False
    query, key, cos, sin = tensors
    if len({part.dtype for part in tensors}) > 1:  # each model has its own rule for the result's
        return False
    shapes = {(part.shape[0], *part.shape[2:]) for part in (query, key)} | {cos.shape, sin.shape}
    return len(shapes) == len(cos) == 1 and not (cos.requires_grad or sin.requires_grad)


def _probe(width: int, device: torch.device) -> torch.Tensor:
    """Rows from tiny to large, each growing along its length."""
    noise = torch.randn(1, 4, width, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor([1e-3, 1, 3, 300])[:, None]
    return (noise * sizes * torch.linspace(0.2, 2, width)).to(device)


def _first_equal(
    candidates: Iterator[Forward], x: torch.Tensor, expected: torch.Tensor
) -> Forward | None:
    tolerance = max(2 * torch.finfo(x.dtype).eps, 4e-6)
    for candidate in candidates:
        found = candidate(x)
        if (found.shape, found.dtype) == (expected.shape, expected.dtype):
            error = (found.float() - expected.float()).norm(dim=-1)
            if (error <= tolerance * expected.float().norm(dim=-1)).all():
                return candidate
    return None
