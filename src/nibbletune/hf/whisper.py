"""Whisper's tokens for a language and a task, and its way of writing."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nibbletune.errors import NibbletuneError, some_of
from nibbletune.formats.run import BaseRecord
from nibbletune.hf.weight_files import stored_file


class Written(NamedTuple):
    text: str
    tokens: int
    is_cut: bool


class Tokens:
    def __init__(self, tokenizer: Any, config: Any, base: BaseRecord) -> None:
        file = stored_file(base, "generation_config.json")
        stored = json.loads(Path(file).read_bytes()) if file else {}
        if "no_timestamps_token_id" not in stored:
            raise NibbletuneError(
                f"The generation_config.json of {base.source} does not name Whisper's special "
                "tokens. Copy that file from the model that it was made of."
            )
        self.tokenizer, self.positions = tokenizer, int(config.max_source_positions)
        self._stored, self._longest = stored, int(config.max_target_positions)
        self._start, self._end = config.decoder_start_token_id, tokenizer.eos_token_id
        listed = stored.get("lang_to_id") if stored.get("is_multilingual", True) else None
        self._languages = {name.strip("<|>"): token for name, token in (listed or {}).items()}
        self.is_multilingual = bool(self._languages)

    def code_of(self, language: str | None) -> str | None:
        """From a code or an English name. None for the model's guess, or if it has no choice."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = (language or self._stored.get("language") or "").strip("<|> ").lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code in self._languages:
            return str(code)
        if code and self.is_multilingual:
            raise NibbletuneError(
                f"Whisper has no language '{name[:40]}'. Give a name such as French, or a code: "
                f"{some_of(sorted(self._languages), 120)}. For another language, name a close one."
            )
        if code not in ("", "en"):
            raise NibbletuneError(
                "This Whisper knows only English. Use one without .en in its name."
            )
        return None

    def of(self, text: str, language: str | None) -> list[int]:
        """A text begins with a space, as the model has learnt it."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        words = self.tokenizer(f" {text}", **options).input_ids
        return [*self._opening(language), *words, self._end]

    def _opening(self, language: str | None) -> list[int]:
        """Without a language, any stands in the place of the model's guess."""
        tokens = [self._start, self._stored["no_timestamps_token_id"]]
        if self.is_multilingual:
            chosen = self._languages[language or next(iter(self._languages))]
            tokens[1:1] = [chosen, self._stored["task_to_id"]["transcribe"]]
        return tokens

    @torch.no_grad()
    def languages(self, model: Any, states: torch.Tensor) -> torch.Tensor:
        """The token of the one that the model takes each sound to be in."""
        first = torch.full((len(states), 1), self._start, device=states.device)
        logits = model(encoder_outputs=(states,), decoder_input_ids=first, use_cache=False).logits
        tokens = first.new_tensor(list(self._languages.values()))
        return tokens[logits[:, 0, tokens].argmax(1)]

    @torch.no_grad()
    def written(
        self, model: Any, states: torch.Tensor, language: str | None, limit: int
    ) -> list[Written]:
        """The likeliest token each time, among those that Whisper's own settings allow."""
        tokens = torch.tensor([self._opening(language)] * len(states), device=states.device)
        if self.is_multilingual and not language:
            tokens[:, 1] = self.languages(model, states)
        never, not_first = (
            [token for token in self._stored.get(name) or () if token < model.config.vocab_size]
            for name in ("suppress_tokens", "begin_suppress_tokens")
        )
        steps, ended, cache = list[torch.Tensor](), tokens[:, 0] < 0, None
        for _ in range(min(limit, self._longest - tokens.shape[1])):
            result = model(
                encoder_outputs=(states,), decoder_input_ids=tokens, cache=cache, use_cache=True
            )
            logits, cache = result.logits[:, -1].float(), result.cache
            logits[:, never if steps else never + not_first] = -torch.inf
            steps.append(logits.argmax(1).masked_fill(ended, self._end))
            tokens, ended = steps[-1][:, None], steps[-1] == self._end
            if ended.all():
                break
        return list(map(self._as_text, torch.stack(steps, 1).tolist()))

    def _as_text(self, tokens: list[int]) -> Written:
        count = [*tokens, self._end].index(self._end)
        text = self.tokenizer.decode(
            tokens[:count], skip_special_tokens=True, clean_up_tokenization_spaces=False
        ).strip()
        return Written(text, min(count + 1, len(tokens)), count == len(tokens))


def always_transcribe(generation_config: Any, language: str) -> None:
    """So that other programs ask a merged model as it was taught."""
    generation_config.language, generation_config.task = language, "transcribe"
    generation_config.forced_decoder_ids = None
