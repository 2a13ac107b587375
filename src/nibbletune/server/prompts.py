"""A request as questions for the decoder, laid out as training and `generate` do."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from nibbletune.data.answers import Answers
from nibbletune.data.chat import ChatFormat
from nibbletune.data.image_turns import PARTS, with_images
from nibbletune.data.media import media_of
from nibbletune.data.media.shelf import keeping_nothing
from nibbletune.data.messages import Message, Tool, Turns
from nibbletune.decoding.limits import room_after
from nibbletune.decoding.sampling import Sampling
from nibbletune.decoding.schema import Schemas
from nibbletune.decoding.text import Text
from nibbletune.errors import NibbletuneError, log
from nibbletune.formats.prompting import Prompting
from nibbletune.hf.loading import context_length
from nibbletune.server import limits
from nibbletune.server.bodies import ChatBody, NamedTool, TextBody, WritingBody
from nibbletune.server.refusals import Refusal
from nibbletune.server.replies import Reading, ReplyFormat
from nibbletune.server.worker import Question
from nibbletune.tasks.writing import WritingTask

_CHAT_TOKENS, _TEXT_TOKENS = 4096, 16  # without max_tokens; the second is OpenAI's


@dataclass(frozen=True)
class Asked:
    questions: list[Question]  # `n` for each prompt
    prompt_tokens: int
    reading: Reading = field(default_factory=Reading)
    has_lead: Callable[[list[int]], bool] = lambda written: False
    before_text: Callable[[int, list[int]], str] = lambda place, written: ""


class Prompts:
    def __init__(
        self,
        task: WritingTask,
        model: Any,
        config: Any,
        tokenizer: Any,
        taught: Prompting,
        stops: list[int],
    ) -> None:
        self._task, self._config, self._tokenizer = task, config, tokenizer
        self._images_of = partial(task.images_of, model)
        self._taught, self._stops = taught, stops
        self.context = context_length(config) or limits.CONTEXT
        self.has_turns = task.has_turns and bool(tokenizer.chat_template)
        self.system = taught.system
        self._answers = Answers(ChatFormat(tokenizer, taught.today, legacy=taught.legacy))
        self._form = ReplyFormat(tokenizer, self._answers) if self.has_turns else None

    def chat(self, body: ChatBody) -> Asked:
        offered = self._tools(body)
        turns = self._turns(body.messages, offered)
        tools = [] if body.tool_choice == "none" else offered
        if not self.has_turns and (len(turns) > 1 or tools):
            raise Refusal(
                "The model has no chat template, so it takes one user message, and no tools.",
                param="tools" if tools else "messages",
            )
        self._require_short(sum(len(turn["content"]) for turn in turns), "messages")
        prompt = self._task.prompt_tokens(turns, tools, self._tokenizer, self._taught)
        with keeping_nothing():
            extras = self._task.prompt_extras(turns, self._tokenizer, self._taught)
        lead = self._answers.lead(turns, tools) if self.has_turns else ""
        lead = lead if lead.strip() else ""
        reading, opening, schema = self._expected(body, tools)
        if schema is not None:  # it leaves no room for what comes first, so we write that
            if not lead and self._form and (thoughts := self._form.thoughts):
                lead = "" if thoughts.opening else thoughts.closing  # the prompt has opened one
            prompt = prompt + self._tokenizer(lead + opening, add_special_tokens=False).input_ids
            lead = ""
        self._require_room(prompt, "messages")
        wanted = body.max_completion_tokens or body.max_tokens or _CHAT_TOKENS
        questions = [
            Question(
                prompt,
                self._limit(prompt, wanted),
                self._stops,
                Text(self._tokenizer, body.stop, lead, keep_special=reading.form is not None),
                _sampling(body, choice),
                None if schema is None else self._schemas.constraint(schema),
                partial(self._images_of, extras, prompt),
            )
            for choice in range(body.n)
        ]

        def has_lead(written: list[int]) -> bool:
            start = self._tokenizer.decode(written[: len(lead.encode())])
            return bool(lead and start.startswith(lead))

        return Asked(questions, len(prompt), reading, has_lead)

    def text(self, body: TextBody) -> Asked:
        if len(body.prompt) * body.n > limits.ANSWERS:
            raise Refusal(f"A request may ask for at most {limits.ANSWERS} answers.", param="n")
        prompts = list(map(self._plain_tokens, body.prompt))
        questions = [
            Question(
                prompt,
                self._limit(prompt, body.max_tokens or _TEXT_TOKENS),
                self._stops,
                Text(self._tokenizer, body.stop),
                _sampling(body, choice),
            )
            for prompt in prompts
            for choice in range(body.n)
        ]

        def before_text(place: int, written: list[int]) -> str:
            given, gap = body.prompt[place // body.n], self._gap(questions[place].prompt, written)
            if not body.echo:
                return gap
            return (given if isinstance(given, str) else self._tokenizer.decode(given)) + gap

        return Asked(questions, sum(map(len, prompts)), before_text=before_text)

    def row(self, prompt: list[int], extras: dict[str, Any], wanted: int) -> Question:
        """From an example of the task's question encoder."""
        self._require_room(prompt, "rows")
        keep_special = bool(extras.get("has_tools"))
        text = Text(self._tokenizer, lead=extras.get("lead", ""), keep_special=keep_special)
        images = partial(self._images_of, extras, prompt)
        return Question(prompt, self._limit(prompt, wanted), self._stops, text, images=images)

    def _tools(self, body: ChatBody) -> list[Tool]:
        if any(tool.get("type", "function") != "function" for tool in body.tools):
            raise Refusal("Only tools of the type 'function' are supported.", param="tools")
        tools = Turns(log.debug, self._taught.legacy).tools(body.tools)
        for function in (tool["function"] for tool in tools):
            parameters = function.get("parameters") or {}
            if not (isinstance(function["name"], str) and isinstance(parameters, dict)):
                raise Refusal("A tool has a text as its name, and a schema as its parameters.")
        return tools

    def _turns(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        parts = (p for m in messages if isinstance(m.get("content"), list) for p in m["content"])
        sees = self._task.has_media
        for kind in (part.get("type", "text") for part in parts if isinstance(part, dict)):
            if kind not in ("text", "refusal", *PARTS * sees):
                taken = "text and images are" if sees else "text is"
                raise Refusal(f"Only {taken} supported, not '{kind!s:.40}'.", param="messages")
        inline = partial(media_of, kind="image", folder=None)
        reader = Turns(log.debug, self._taught.legacy, inline if sees else None)
        try:
            turns = with_images(reader.conversation(reader.messages(messages, tools)), [])
        except NibbletuneError as error:
            raise Refusal(f"'messages': {error}", param="messages") from None
        if turns[-1]["role"] not in ("user", "tool"):
            raise Refusal("The last message must be the user's or a tool's.", param="messages")
        if turns[0]["role"] == "system":  # an empty one asks for none, as --system "" does
            return turns if turns[0]["content"] else turns[1:]
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def _expected(
        self, body: ChatBody, tools: list[Tool]
    ) -> tuple[Reading, str, dict[str, Any] | None]:
        """How to read the answer and, if it is held to a schema, its opening and that schema."""
        form, choice, schema = self._form, body.tool_choice, body.answer_schema()
        calls = form.calls if form and tools else None
        if tools and not calls:
            raise Refusal(
                "The server cannot read tool calls in the form of this model's chat template.",
                param="tools",
            )
        if choice not in ("auto", "none"):
            if isinstance(choice, NamedTool):
                tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
            if not (tools and calls):
                raise Refusal(
                    "'tool_choice' asks for a tool that 'tools' lacks.", param="tool_choice"
                )
            return Reading(is_forced=True), *calls.forced(tools)
        if schema is not None and tools:
            raise Refusal(
                "'response_format' would rule out every call of a tool. Leave one of the two out, "
                "or set 'tool_choice' to 'none'.",
                param="response_format",
            )
        if schema is not None or not (form and (tools or form.thoughts)):
            return Reading(), "", schema
        return Reading(form, tools, most_calls=None if body.parallel_tool_calls else 1), "", None

    def _plain_tokens(self, given: str | list[int]) -> list[int]:
        if isinstance(given, str):
            self._require_short(len(given), "prompt")
            turn = {"role": "user", "content": given}
            given = self._task.prompt_tokens([turn], (), self._without_template, self._taught)
        elif not all(0 <= token < len(self._tokenizer) for token in given[: self.context]):
            raise Refusal("'prompt' holds a token that the model does not have.", param="prompt")
        self._require_room(given, "prompt")
        return given

    def _gap(self, prompt: list[int], written: list[int]) -> str:
        """Some tokenizers drop the space that a text starts with, which a continuation needs."""
        last, first, both = (
            self._tokenizer.decode(tokens, skip_special_tokens=True)
            for tokens in (prompt[-1:], written[:1], prompt[-1:] + written[:1])
        )
        return " " if both == f"{last} {first}" and not self._config.is_encoder_decoder else ""

    def _require_short(self, characters: int, name: str) -> None:
        """Tokenizing a huge text takes seconds."""
        if characters > self.context and characters > self.context * self._longest_token:
            raise self._too_long(f"{characters:,} characters", name)

    def _require_room(self, prompt: list[int], name: str) -> None:
        if not prompt:
            raise Refusal("The prompt is empty.", param=name)
        if len(prompt) > self.context or self._limit(prompt, 1) < 1:
            raise self._too_long(f"{len(prompt):,} tokens", name)

    def _too_long(self, size: str, name: str) -> Refusal:
        return Refusal(
            f"The prompt has {size}, and the model takes {self.context:,} tokens with its answer.",
            param=name,
            code="context_length_exceeded",
        )

    def _limit(self, prompt: list[int], wanted: int) -> int:
        return room_after(self._config, len(prompt), min(wanted, self.context))

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _without_template(self) -> Any:
        tokenizer = copy(self._tokenizer)
        tokenizer.chat_template = None
        return tokenizer

    @cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._tokenizer, self._stops)


def _sampling(body: WritingBody, choice: int) -> Sampling:
    return Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k and max(body.top_k, 0),  # other servers take -1 for all
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        seed=None if body.seed is None else body.seed + choice,
    )
