"""Whether llama.cpp runs an exported file as the model that was trained."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibbletune.data.chat import ChatFormat, stop_token_ids
from nibbletune.data.examples import Example, Examples
from nibbletune.errors import log
from nibbletune.formats import file_names
from nibbletune.hf import probes
from nibbletune.jobs.gguf_export import base_header
from nibbletune.jobs.merge.floats import Check, MergeResult
from nibbletune.jobs.merge.kept import trained_model
from nibbletune.jobs.merge.llama_server import PROGRAM, Ask, llama_server
from nibbletune.models.sources import Source
from nibbletune.models.taught import prompting_of
from nibbletune.progress import progress_bar

_ROWS, _PLACES_IN_A_ROW, _LONGEST, _TOKENS_COMPARED = 6, 4, 448, 40
_ROUNDING = 0.02  # the divergence that llama.cpp's own 8-bit activations can cause
_QUESTION = [{"role": "user", "content": "What is 12 + 30?"}]
_HISTORY = [
    *_QUESTION,
    {"role": "assistant", "content": "42."},
    {"role": "user", "content": "Why?"},
]


def checked(
    result: MergeResult, source: Source, base_quant: str | None, examples: Examples
) -> MergeResult:
    if not (program := shutil.which(PROGRAM)):
        log.warning(f"Nothing was checked: llama.cpp's {PROGRAM} is not installed.")
        return result
    if not (flags := _flags(Path(result.out), source)):
        log.warning("Nothing was checked: the run's base is not a GGUF file.")
        return result
    tokenizer = source.tokenizer()
    rows = [part for index in range(min(_ROWS, len(examples))) for part in examples[index].parts()]
    # Only one of the two models is in memory at a time.
    aims, compared = list(_next_tokens(trained_model(source, base_quant), rows)), []
    with llama_server(program, [*flags, "--ctx-size", _LONGEST + 64, "--parallel", 1]) as ask:
        texts = (tokenizer.decode(row.tokens.tolist()) for row in rows)
        same_tokens = all(
            _tokens(ask, t) == tokenizer.encode(t, add_special_tokens=False) for t in texts
        )
        same_prompt = _same_prompts(ask, source, tokenizer) if tokenizer.chat_template else None
        stops = all(_stops_at(ask, aims[0][0], token) for token in stop_token_ids(tokenizer))
        with progress_bar("check", len(aims)) as bar:
            for aim in aims:
                compared.append(_compared(ask, *aim))
                bar.advance()
    kl, agreement = (sum(each) / len(compared) for each in zip(*compared, strict=True))
    is_close = kl < _ROUNDING + 2 * (result.kl_divergence or 0)
    passed = same_tokens and same_prompt is not False and stops and is_close
    check = Check(passed, same_tokens, same_prompt, stops, kl, agreement, len(compared))
    return replace(result, check=check)


def _flags(out: Path, source: Source) -> list[object] | None:
    if (out / file_names.GGUF_MODEL).exists():
        return ["--model", (out / file_names.GGUF_MODEL).absolute()]
    if not (base := base_header(source)):
        return None
    # llama.cpp reads a list of adapters as a line of CSV.
    adapter = str((out / file_names.GGUF_ADAPTER).absolute()).replace('"', '""')
    template = out.absolute() / "chat_template.jinja"
    own = ["--chat-template-file", template] * template.exists()
    return [
        "--model",
        base.path.absolute(),
        "--lora",
        f'"{adapter}"' if "," in adapter else adapter,
        *own,
    ]


@torch.no_grad()
def _next_tokens(model: Any, rows: Sequence[Example]) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Beginnings of the rows, with the log-odds of what follows each."""
    for row in rows:
        places = row.supervised[1:_LONGEST].nonzero()[:, 0].tolist() or [
            min(len(row), _LONGEST) - 1
        ]
        logits = probes.run_alone(model, row.tokens[:_LONGEST].long()).logits[0]
        for place in places[:: math.ceil(len(places) / _PLACES_IN_A_ROW)]:
            yield row.tokens[: place + 1].tolist(), logits[place].double().log_softmax(0)


def _tokens(ask: Ask, text: str, **options: bool) -> list[int]:
    return list(ask("tokenize", content=text, **options)["tokens"])


def _same_prompts(ask: Ask, source: Source, tokenizer: Any) -> bool:
    chat = ChatFormat(tokenizer, legacy=prompting_of(source, tokenizer).legacy)
    return all(
        _tokens(ask, ask("apply-template", messages=turns)["prompt"], add_special=True)
        == tokenizer.encode(chat.prompt(turns), add_special_tokens=False)
        for turns in (_QUESTION, _HISTORY)
    )


def _completion(ask: Ask, prompt: list[int], **fields: Any) -> Any:
    """With its cache, the server crashes if a recurrent model gets the same prompt twice."""
    return ask("completion", prompt=prompt, cache_prompt=False, **fields)


def _stops_at(ask: Ask, prompt: list[int], token: int) -> bool:
    reply = _completion(ask, prompt, n_predict=2, temperature=0, logit_bias=[[token, 1e4]])
    return bool(reply["stop_type"] == "eos")


def _compared(ask: Ask, prompt: list[int], ours: torch.Tensor) -> tuple[float, bool]:
    """The divergence over its likeliest tokens and the rest as one, and whether the first agree."""
    # The server gives no odds if it draws a part of a character.
    only = {"grammar": "root ::= [a-z]", "n_predict": 1, "n_probs": _TOKENS_COMPARED}
    listed = _completion(ask, prompt, **only)["completion_probabilities"][0]["top_logprobs"]
    tokens = [each["id"] for each in listed]
    sides = ours[tokens].exp(), ours.new_tensor([each["logprob"] for each in listed]).exp()
    first, second = (torch.cat([odds, 1 - odds.sum()[None]]).clamp(min=1e-7) for odds in sides)
    return max(float(first @ (first / second).log()), 0), tokens[0] == int(ours.argmax())
