"""The generate job: one answer to one prompt."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from nibbletune.api.loading import load_model
from nibbletune.api.sources import resolve
from nibbletune.data.chat import stop_token_ids
from nibbletune.data.examples import encode_prompt
from nibbletune.errors import NibbletuneError, log
from nibbletune.hf.loading import CAUSAL_LM, context_length
from nibbletune.hf.probes import require_causal
from nibbletune.hf.swaps import fused_modules

_COLDEST = 1e-5  # sampling below this is greedy anyway, and overflows


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: int
    tokens_per_second: float


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The model's own, and the ones that training teaches it to end an answer with."""
    own = model.generation_config.eos_token_id
    listed = [own] if isinstance(own, int) else own or []
    return list(dict.fromkeys([*listed, *stop_token_ids(tokenizer)]))


def generate(
    model_name: str,
    prompt: str,
    *,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
    quant: str | None,
    device: str,
    dtype: str,
) -> Generation:
    source = resolve(model_name)
    tokenizer, context = source.tokenizer(), context_length(source.config())
    tokens = encode_prompt(prompt, tokenizer)
    if not tokens:
        raise NibbletuneError("The prompt is empty.")
    if context and len(tokens) >= context:
        raise NibbletuneError(f"The prompt has {len(tokens)} tokens; the model takes {context}.")
    limit = min(max_new_tokens, context - len(tokens)) if context else max_new_tokens
    model = load_model(model_name, quant=quant, task=CAUSAL_LM, device=device, dtype=dtype)

    require_causal(model)
    if seed is not None:
        torch.manual_seed(seed % 2**63)
    row, stops = torch.tensor([tokens], device=model.device), stop_tokens(model, tokenizer)
    sampling = (
        {"do_sample": True, "temperature": temperature}
        if temperature > _COLDEST
        else {"do_sample": False}
    )
    with fused_modules(model.requires_grad_(False)):
        start = time.perf_counter()
        answer = model.generate(
            row,
            attention_mask=torch.ones_like(row),
            max_new_tokens=limit,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            **sampling,
        )[0, len(tokens) :].tolist()
        seconds = time.perf_counter() - start
    stopped = answer[-1] in stops
    if not stopped:
        cause = "--max-new-tokens" if limit == max_new_tokens else "the model's context"
        log.warning(f"Stopped after {limit} tokens, the limit of {cause}.")
    text = tokenizer.decode(answer[:-1] if stopped else answer, skip_special_tokens=True)
    return Generation(text, len(answer), len(answer) / seconds)
