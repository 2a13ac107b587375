"""Whole batches through transformers' `generate`, for a model whose cache is special: one with a
recurrent state, or an encoder. The tokens are still chosen by each answer's own sampler."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from nibbletune.decoding.answer import Answer
from nibbletune.decoding.limits import room_after
from nibbletune.errors import log
from nibbletune.hf import probes
from nibbletune.hf.swaps import Fusions

_MOST_TOKENS = 16384  # of one batch, which bounds its cache


def greedy_settings(stored: GenerationConfig) -> GenerationConfig:
    """Only the tokens that frame an answer: no sampling, beams or penalties."""
    kept = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
    return GenerationConfig(**{name: getattr(stored, name) for name in kept})


class StockBatches:
    def __init__(self, model: Any, fusions: Fusions) -> None:
        self._model, self._fusions = model, fusions

    def group(self, waiting: Sequence[Answer], most_rows: int) -> list[Answer]:
        """The first answer, and those that can go with it."""
        group, shared = [waiting[0]], probes.longest_shared_row(self._model) or _MOST_TOKENS
        for answer in waiting[1 : 4 * most_rows]:
            if answer.images or group[0].images:
                continue
            lengths = {len(each.prompt) for each in (*group, answer)}
            limit = max(each.limit for each in (*group, answer))
            width = max(lengths) + limit
            fits = width * (len(group) + 1) <= _MOST_TOKENS and width <= shared
            fits &= room_after(self._model.config, max(lengths), limit) == limit
            if fits and len(group) < most_rows and (len(lengths) == 1 or self._ignores_padding):
                group.append(answer)
        return group

    def write(self, answers: list[Answer]) -> None:
        def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            for answer, logits in zip(answers, scores.float().cpu().numpy(), strict=True):
                if answer.goes_on():
                    answer.take(logits)
            tokens = torch.tensor([answer.tokens[-1:] or [0] for answer in answers])
            return torch.zeros_like(scores).scatter_(1, tokens.to(scores.device), 1)

        def have_ended(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([not answer.goes_on() for answer in answers], device=tokens.device)

        prompts, images = [each.prompt + each.tokens for each in answers], answers[0].images
        self._generate(
            prompts,
            max(answer.limit - len(answer.tokens) for answer in answers),
            logits_processor=[choose],
            stopping_criteria=[have_ended],
            **(images.inputs(prompts[0]) if images else {}),
        )
        for answer in answers:
            answer.finish("length")

    def _generate(self, prompts: list[list[int]], limit: int, **options: Any) -> Any:
        model, stored = self._model, self._model.generation_config
        side = "right" if model.config.is_encoder_decoder else "left"
        rows = [torch.tensor(prompt) for prompt in prompts]
        tokens = pad_sequence(rows, True, 0, side)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side)
        # generate() fills whatever it is not given from the model's own, penalties included.
        model.generation_config = greedy_settings(stored)
        model.generation_config.eos_token_id = None
        try:
            with self._fusions.applied():
                return model.generate(
                    tokens.to(model.device),
                    attention_mask=mask.to(model.device),
                    max_new_tokens=limit,
                    return_dict_in_generate=True,
                    **options,
                )
        finally:
            model.generation_config = stored

    @cached_property
    def _ignores_padding(self) -> bool:
        """Some models count positions from the padding, or carry it in a state."""
        tokens = probes.probe_tokens(self._model).tolist()
        try:
            alone, padded = (
                self._generate(prompts, 1, output_logits=True).logits[0][0]
                for prompts in ([tokens[:3]], [tokens[:3], tokens])
            )
            if probes.close(padded, alone, self._model.dtype):
                return True
        except Exception:  # it takes one row at a time
            pass
        name = type(self._model).__name__
        log.warning(f"{name} answers only prompts of one length together, which is slower.")
        return False
