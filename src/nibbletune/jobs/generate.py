"""The generate and chat jobs: a model's answers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nibbletune import devices
from nibbletune.data.answers import Answers
from nibbletune.data.chat import ChatFormat
from nibbletune.data.messages import Message, Turns
from nibbletune.data.readers import json_values
from nibbletune.data.special_tokens import SpeltTokens
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.limits import room_after, stop_tokens
from nibbletune.decoding.schema import Schemas
from nibbletune.decoding.style import JsonSchema, Style
from nibbletune.decoding.text import Text
from nibbletune.errors import NibbletuneError, log
from nibbletune.hf.loading import context_length
from nibbletune.models.loading import load_source, parse_quant
from nibbletune.models.sources import Source, StrPath, resolve
from nibbletune.models.taught import prompting_of
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.table import own_task
from nibbletune.tasks.writing import WritingTask


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: int
    tokens_per_second: float


@dataclass
class Dialogue:
    """A conversation with a model, which is loaded when the first prompt has been checked."""

    model_name: str
    system: str | None
    tools: Path | list[dict[str, Any]] | None
    style: Style
    quant: str | None = None
    device: str = "auto"
    dtype: str = "auto"

    def __post_init__(self) -> None:
        source = resolve(self.model_name)
        self._task = _writer(source, self.model_name)
        self._source, self._config = self._task.applied_to(source), source.config()
        self._tokenizer = self._task.tokenizer(source)
        self._context = context_length(self._config)
        self._taught = taught = prompting_of(source, self._tokenizer)
        self._answers = Answers(ChatFormat(self._tokenizer, taught.today, legacy=taught.legacy))
        self._spelt = SpeltTokens(self._tokenizer)
        tools: Any = (
            json_values.values(self.tools) if isinstance(self.tools, Path) else self.tools or []
        )
        if len(tools) == 1 and isinstance(tools[0], dict):  # a request, or a row of the data
            tools = tools[0].get("tools") or tools[0].get("functions") or tools
        self._tools = Turns(log.debug, taught.legacy).tools(tools, str(self.tools)[:80])
        if self.system is None and taught.system:
            log.warning('Using the system prompt that it was trained with; --system "" gives none.')
        system = taught.system if self.system is None else self.system
        self._opening = [{"role": "system", "content": system}] if system else []
        self._prompt_tokens([{"role": "user", "content": "?"}])  # the template must take those
        self.turns: list[Message] = []

    @property
    def remembers(self) -> bool:
        """A model without a chat template takes each prompt alone, as it was trained to."""
        return self._task.has_turns and bool(self._tokenizer.chat_template)

    @cached_property
    def model(self) -> Any:
        device = devices.choose_device(self.device)
        dtype = devices.choose_dtype(self.dtype, device)
        model = load_source(self._source, quant=parse_quant(self.quant), device=device, dtype=dtype)
        self._task.require_usable(model)
        return model.requires_grad_(False)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, self.style.matmul)

    @cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._tokenizer, stop_tokens(self.model, self._tokenizer))

    def answer(self, prompt: str, on_text: Callable[[str], None] | None = None) -> Generation:
        """`on_text` gets the answer piece by piece."""

        def on_token(token: int) -> bool:
            if (piece := text.push(token)) and on_text:
                on_text(piece)
            return text.stopped

        (turns, tokens), style = self._fitting(prompt), self.style
        if note := self._spelt.note_about_text(prompt):
            log.warning(f"In the prompt, {note}.")
        engine, history = self.engine, [*self._opening, *turns]
        lead = self._answers.lead(history, self._tools) if self.remembers else ""
        tokens, lead = style.prompt_and_lead(tokens, lead, self._tokenizer)
        limit = room_after(self._config, len(tokens), style.max_new_tokens)
        text = Text(self._tokenizer, style.stop, lead, keep_special=bool(self._tools))
        constraint = None if style.schema is None else self._schemas.constraint(style.schema)
        stops, start = stop_tokens(self.model, self._tokenizer), time.perf_counter()
        (answer,) = engine.run([Answer(tokens, limit, stops, style.sampling, constraint, on_token)])
        seconds = time.perf_counter() - start
        answer.require_success()
        if on_text:
            on_text(text.finish() + "\n")
        if answer.end == "length":
            cause = "--max-new-tokens" if limit == style.max_new_tokens else "the model's context"
            log.warning(f"Stopped after {limit} tokens, the limit of {cause}.")
        written = text.before_stop(self._tokenizer.decode(answer.written))
        self.turns = [*turns, self._turn(text.whole, written, history)]
        return Generation(text.whole, len(answer.tokens), len(answer.tokens) / seconds)

    def _turn(self, text: str, written: str, history: list[Message]) -> Message:
        """With a thought apart from the answer, so that the template treats it as in training."""
        if self.remembers and (parts := self._answers.split_thought(written, history, self._tools)):
            thought, text = parts
            if thought:
                return {"role": "assistant", "content": text, "reasoning_content": thought}
        return {"role": "assistant", "content": text}

    def _fitting(self, prompt: str) -> tuple[list[Message], list[int]]:
        """The turns to answer and their tokens, without the oldest if the context is short."""
        turns = [*self.turns * self.remembers, {"role": "user", "content": prompt}]
        tokens, whole, context = self._prompt_tokens(turns), len(turns), self._context or 2**63
        room = min(self.style.max_new_tokens, context // 4)
        while len(turns) > 1 and len(tokens) + room > context:
            turns = turns[2:]
            tokens = self._prompt_tokens(turns)
        if not tokens:
            raise NibbletuneError("The prompt is empty.")
        if len(tokens) >= context:
            raise NibbletuneError(
                f"The prompt has {len(tokens)} tokens; the model takes {context}."
            )
        if len(turns) < whole:
            log.warning(f"The oldest turns no longer fit in the model's {context} tokens.")
        return turns, tokens

    def _prompt_tokens(self, turns: list[Message]) -> list[int]:
        turns = [*self._opening, *turns]
        return self._task.prompt_tokens(turns, self._tools, self._tokenizer, self._taught)


def generate(
    model: StrPath,
    prompt: str | list[Message],
    *,
    system: str | None = None,
    tools: StrPath | list[dict[str, Any]] | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] | None = None,
    json_schema: JsonSchema = None,
    matmul: str = "auto",
    quant: Any = None,
    device: str = "auto",
    dtype: str = "auto",
    on_text: Callable[[str], None] | None = None,
) -> Generation:
    """Answers a prompt, or a conversation that ends with the user's turn.

    `on_text` gets the answer piece by piece while it is written, and then a line break.
    """
    style = Style.of(
        max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        json_schema=json_schema,
        matmul=matmul,
    )
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    turns = turns if isinstance(prompt, str) else Turns(log.warning, False).messages(turns, [])
    if not turns or turns[-1]["role"] != "user":
        raise NibbletuneError("A conversation to answer must end with the user's turn.")
    if turns[0]["role"] == "system":
        if system is not None:
            raise NibbletuneError("Give the system message in the conversation or as system=.")
        system = turns.pop(0)["content"]
    listed = tools if tools is None or isinstance(tools, list) else Path(tools)
    dialogue = Dialogue(str(model), system, listed, style, quant, device, dtype)
    if turns[:-1] and not dialogue.remembers:
        raise NibbletuneError("The model has no chat template, so it takes one prompt at a time.")
    dialogue.turns = turns[:-1]
    return dialogue.answer(turns[-1]["content"], on_text)


def _writer(source: Source, name: str) -> WritingTask:
    kind = own_task(source) or CausalLM
    if issubclass(kind, WritingTask):
        return kind.as_stored(source)
    if not source.adapter and (source.config().architectures or [""])[0].endswith("ForCausalLM"):
        return CausalLM()  # it serves another task too
    raise NibbletuneError(
        f"{name} is {kind.noun}, and writes no text. Use `nibbletune predict` or `nibbletune eval`."
    )
