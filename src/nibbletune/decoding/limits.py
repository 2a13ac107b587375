"""Where an answer ends."""

from typing import Any

from nibbletune.data.chat import stop_token_ids
from nibbletune.hf.loading import context_length


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The model's own, and the ones that training teaches it to end an answer with."""
    own = model.generation_config.eos_token_id
    listed = [own] if isinstance(own, int) else own or []
    return list(dict.fromkeys([*listed, *stop_token_ids(tokenizer)]))


def room_after(config: Any, prompt: int, wanted: int) -> int:
    """How many of the `wanted` new tokens the model has positions for."""
    taken = 1 if config.is_encoder_decoder else prompt
    return min(wanted, (context_length(config) or 2**63) - taken)
