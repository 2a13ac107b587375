"""Learning how a language model behaves by running it, instead of keeping a list of models."""

from collections.abc import Callable
from typing import Any

import torch

from nibbletune.errors import NibbletuneError
from nibbletune.hf.attention import CannotPack, packed_attention, run_packed
from nibbletune.kernels import LogitTransform

_PROBE_TOKENS = 8
FEW_TOKENS = 2  # for probes that delay a first answer: on a CPU, each token adds to the time


def head_input(model: Any, run: Callable[[], object]) -> torch.Tensor:
    """The hidden states [tokens, width] that `run` sends to the head, which computes nothing."""
    seen: list[torch.Tensor] = []

    def divert(module: object, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        seen.append(inputs[0])
        return inputs[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(divert):
        run()
    (hidden,) = seen
    return hidden.squeeze(0)


def run_alone(model: Any, tokens: torch.Tensor, **inputs: Any) -> Any:
    return model(input_ids=tokens[None], use_cache=False, **inputs)


@torch.no_grad()
def logit_transform(model: Any) -> LogitTransform | None:
    """What happens after the head, or None if it is more than scaling and soft-capping."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if head is None:
        return None
    planted: list[torch.Tensor] = []

    def plant(module: object, inputs: object, output: torch.Tensor) -> torch.Tensor:
        ramp = torch.linspace(-60, 60, output.shape[-1], device=output.device)
        planted.append(ramp.to(output.dtype).expand_as(output))
        return planted[-1].clone()

    with head.register_forward_hook(plant):
        logits = run_alone(model, probe_tokens(model)[:FEW_TOKENS]).logits.float()
    if len(planted) != 1 or planted[0].shape != logits.shape or logits.dim() != 3:
        return None
    scales = (
        1.0,
        getattr(config, "logit_scale", None),
        1 / (getattr(config, "logits_scaling", 1) or 1),
    )
    caps = (None, getattr(config, "final_logit_softcapping", None))
    tolerance = max(2 * torch.finfo(planted[0].dtype).eps, 1e-5)
    for transform in (LogitTransform(scale, cap) for scale in scales if scale for cap in caps):
        if torch.allclose(transform(planted[0].float()), logits, rtol=tolerance, atol=1e-6):
            return transform
    return None


@torch.no_grad()
def why_not_packed(model: Any) -> str | None:
    """None if an example packed behind another comes out as it does alone.

    The other example is made of NaNs, so the slightest leak shows in any dtype.
    """
    tokens = probe_tokens(model)
    alone = run_alone(model, tokens).logits[0]

    def poison(module: object, inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
        return torch.cat([embeddings[:, :3] * torch.nan, embeddings[:, 3:]], dim=1)

    try:
        with packed_attention(model), model.get_input_embeddings().register_forward_hook(poison):
            row = torch.cat([tokens[:3], tokens])
            packed = run_packed(model, row, (3, len(tokens))).logits[0, 3:]
    except CannotPack as error:
        reason = str(error)
    except Exception as error:  # any model may trip over the stand-in for its mask
        reason = f"it failed on several examples in one row ({type(error).__name__})"
    else:
        if close(packed, alone, model.dtype):
            return None
        reason = "one example would affect the next"

    require_causal(model)
    return reason


@torch.no_grad()
def shares_beginnings(model: Any) -> bool:
    """Whether an example comes out the same if it takes its first tokens from the one before it.

    The model must have packed attention.
    """
    tokens = probe_tokens(model)
    row = torch.cat([tokens, tokens[:2], tokens[5:]])
    try:
        logits = run_packed(model, row, (5, 3, 5), (0, 2, 0)).logits[0]
    except CannotPack:
        return False
    return close(logits[5:8], logits[10:], model.dtype)


@torch.no_grad()
def require_causal(model: Any) -> None:
    tokens = probe_tokens(model)[:FEW_TOKENS]
    changed = torch.cat([tokens[:1], tokens[1:] + 1])
    first, second = (run_alone(model, row).logits[0, 0] for row in (tokens, changed))
    if not close(first, second, model.dtype):
        raise NibbletuneError(
            f"{model.name_or_path} is not a causal language model: its tokens see later ones."
        )


def longest_shared_row(model: Any) -> int | None:
    """Past this, some rotary embeddings change for the whole row, and Llama 4 scales queries."""
    config = model.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False):
        return int(config.floor_scale) - 1
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def probe_tokens(model: Any) -> torch.Tensor:
    words = model.config.get_text_config().vocab_size
    return torch.linspace(words * 0.1, words * 0.6, _PROBE_TOKENS).long().to(model.device)


def close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype.itemsize >= 4 else 0.1
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
