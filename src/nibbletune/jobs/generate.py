"""The generate and chat jobs: a model's answers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nibbletune import devices
from nibbletune.data.answers import Answers
from nibbletune.data.chat import ChatFormat
from nibbletune.data.image_encoding import USUAL_PROMPT
from nibbletune.data.image_turns import as_parts, images_in, with_images
from nibbletune.data.media import Media, media_of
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
from nibbletune.hf.towers import tower_names
from nibbletune.jobs.draw import draw
from nibbletune.jobs.frozen_model import Loader
from nibbletune.models.loading import load_source, parse_quant
from nibbletune.models.sources import Source, StrPath, resolve
from nibbletune.models.taught import prompting_of
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.reader import with_options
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
    image_size: int | None = None

    def __post_init__(self) -> None:
        source = resolve(self.model_name)
        self._task = _writer(source, self.model_name)
        self._source, self._config = source, source.config()
        self._tokenizer = self._task.tokenizer(source)
        self._context = context_length(self._config)
        taught, media = prompting_of(source, self._tokenizer), {"image_size": self.image_size}
        self._taught = taught = with_options(self._task, taught, media, self._tokenizer)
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
        self._shown: list[Media] = []  # for the next prompt

    @property
    def sees(self) -> bool:
        return self._task.sees

    @property
    def usual_prompt(self) -> str:
        return self._taught.prompt or USUAL_PROMPT

    def show(self, images: Sequence[Any]) -> None:
        """They go with the next prompt."""
        shown = list(filter(None, map(self.image_of, images)))
        self._prompt_tokens(with_images([{"role": "user", "content": "?"}], shown))
        self._shown += shown

    def image_of(self, value: Any) -> Media | None:
        if not self.sees:
            raise NibbletuneError(
                f"{self.model_name} is no vision-language model: it takes no images."
            )
        if not self._task.has_media:
            self._task.expect_images()
            if "model" in vars(self) and not tower_names(self.model):  # it must be loaded whole
                del self.model
                vars(self).pop("engine", None)
        return media_of(value, "image", Path())

    def turns_as_json(self) -> list[Message]:
        """An image is a part, with its path."""
        turns = list(map(as_parts, self.turns))
        parts = (
            part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]
        )
        places = (part for part in parts if part["type"] == "image")
        for part, image in zip(places, images_in(self.turns), strict=True):
            part["path"] = image.name
        return turns

    @property
    def remembers(self) -> bool:
        """A model without a chat template takes each prompt alone, as it was trained to."""
        return self._task.has_turns and bool(self._tokenizer.chat_template)

    @cached_property
    def model(self) -> Any:
        device = devices.choose_device(self.device)
        dtype = devices.choose_dtype(self.dtype, device)
        source = self._task.applied_to(self._source)
        model = load_source(source, quant=parse_quant(self.quant), device=device, dtype=dtype)
        self._task.require_usable(model)
        return model.requires_grad_(False)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, self.style.matmul)

    @cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._tokenizer, stop_tokens(self.model, self._tokenizer))

    def answer(
        self, prompt: str | Message, on_text: Callable[[str], None] | None = None
    ) -> Generation:
        """`on_text` gets the answer piece by piece."""

        def on_token(token: int) -> bool:
            if (piece := text.push(token)) and on_text:
                on_text(piece)
            return text.stopped

        turn = {"role": "user", "content": prompt} if isinstance(prompt, str) else prompt
        (turn,), style = with_images([turn], self._shown), self.style
        turns, tokens = self._fitting(turn)
        if note := self._spelt.note_about_text(turn["content"]):
            log.warning(f"In the prompt, {note}.")
        engine, history = self.engine, [*self._opening, *turns]
        lead = self._answers.lead(history, self._tools) if self.remembers else ""
        tokens, lead = style.prompt_and_lead(tokens, lead, self._tokenizer)
        limit = room_after(self._config, len(tokens), style.max_new_tokens)
        text = Text(self._tokenizer, style.stop, lead, keep_special=bool(self._tools))
        constraint = None if style.schema is None else self._schemas.constraint(style.schema)
        stops, start = stop_tokens(self.model, self._tokenizer), time.perf_counter()
        extras = self._task.prompt_extras(turns, self._tokenizer, self._taught)
        images = self._task.images_of(self.model, extras, tokens)
        begun = Answer(tokens, limit, stops, style.sampling, constraint, on_token, images=images)
        (answer,) = engine.run([begun])
        seconds = time.perf_counter() - start
        answer.require_success()
        if on_text:
            on_text(text.finish() + "\n")
        if answer.end == "length":
            cause = "--max-new-tokens" if limit == style.max_new_tokens else "the model's context"
            log.warning(f"Stopped after {limit} tokens, the limit of {cause}.")
        written = text.before_stop(self._tokenizer.decode(answer.written))
        self.turns, self._shown = [*turns, self._turn(text.whole, written, history)], []
        return Generation(text.whole, len(answer.tokens), len(answer.tokens) / seconds)

    def _turn(self, text: str, written: str, history: list[Message]) -> Message:
        """With a thought apart from the answer, so that the template treats it as in training."""
        if self.remembers and (parts := self._answers.split_thought(written, history, self._tools)):
            thought, text = parts
            if thought:
                return {"role": "assistant", "content": text, "reasoning_content": thought}
        return {"role": "assistant", "content": text}

    def _fitting(self, turn: Message) -> tuple[list[Message], list[int]]:
        """The turns to answer and their tokens, without the oldest if the context is short."""
        turns = [*self.turns * self.remembers, turn]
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
    images: Any = (),
    image_size: int | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    steps: int | None = None,
    guidance: float | None = None,
) -> Generation:
    """Answers a prompt, or a conversation that ends with the user's turn.

    `on_text` gets the answer piece by piece while it is written, and then a line break.
    `images` are paths, or Pillow's. A text-to-image model writes its picture to `out`.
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
        steps=steps,
        guidance=guidance,
    )
    source, images = resolve(model), images if isinstance(images, list | tuple) else [images]
    if (kind := own_task(source)) and kind.draws:
        if not isinstance(prompt, str) or images or system or tools:
            raise NibbletuneError(
                f"{model} takes one prompt, and no image, system message or tools."
            )
        load, path = Loader.of(kind.as_stored(source), device, dtype), Path(out) if out else None
        options = {"image_size": image_size, "quant": quant, "overwrite": overwrite}
        tokens, seconds = draw(source, load, prompt, path, style, **options)
        return Generation(str(path), tokens, tokens / seconds)
    style.require_no_drawing()
    if out:
        raise NibbletuneError("--out is for a text-to-image model. An answer is printed.")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not isinstance(prompt, str):
        sees = getattr(kind, "sees", False)
        opener = partial(media_of, kind="image", folder=Path()) if sees else None
        turns = Turns(log.warning, False, opener).messages(turns, [])
    if not turns or turns[-1]["role"] != "user":
        raise NibbletuneError("A conversation to answer must end with the user's turn.")
    if turns[0]["role"] == "system":
        if system is not None:
            raise NibbletuneError("Give the system message in the conversation or as system=.")
        system = turns.pop(0)["content"]
    listed = tools if tools is None or isinstance(tools, list) else Path(tools)
    dialogue = Dialogue(str(model), system, listed, style, quant, device, dtype, image_size)
    given = list(filter(None, map(dialogue.image_of, images)))
    if given and prompt == "":
        turns = [{"role": "user", "content": dialogue.usual_prompt}]
    has_places = any(None in turn.get("images", ()) for turn in turns)
    turns = (
        with_images(turns, given) if has_places else [*turns[:-1], *with_images(turns[-1:], given)]
    )
    if turns[:-1] and not dialogue.remembers:
        raise NibbletuneError("The model has no chat template, so it takes one prompt at a time.")
    dialogue.turns = turns[:-1]
    return dialogue.answer(turns[-1], on_text)


def _writer(source: Source, name: str) -> WritingTask:
    kind = own_task(source) or CausalLM
    if issubclass(kind, WritingTask):
        return kind.as_stored(source)
    if not source.adapter and (source.config().architectures or [""])[0].endswith("ForCausalLM"):
        return CausalLM()  # it serves another task too
    use = (
        "`nibbletune generate --out`" if kind.draws else "`nibbletune predict` or `nibbletune eval`"
    )
    fault = "answers no prompt" if kind.scores_by_writing else "writes no text"
    raise NibbletuneError(f"{name} is {kind.noun}, and {fault}. Use {use}.")
