"""What the tasks share whose model writes its answer."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nibbletune.data.chat import stop_token_ids
from nibbletune.data.examples import Example, Examples
from nibbletune.data.messages import Message, Tool
from nibbletune.decoding.answer import Answer, Images
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.limits import room_after, stop_tokens
from nibbletune.decoding.schema import Schemas
from nibbletune.decoding.style import Style
from nibbletune.decoding.text import Text
from nibbletune.formats.prompting import Prompting
from nibbletune.models import end_tokens
from nibbletune.models.sources import Source
from nibbletune.tasks.task import Prediction, Predictor, Task

_TOKENS_SHOWN, _OPENING_OF_A_TEXT = 48, 32


class Answered(NamedTuple):
    prompt: list[int]
    answer: list[int]
    text: str | None = None  # the answer as the data has it, where its tokens lose something
    extras: Mapping[str, Any] = {}  # its example's


class WritingTask(Task):
    sees: ClassVar[bool] = False  # whether a prompt may have images

    @abstractmethod
    def prompt_tokens(
        self, turns: list[Message], tools: Sequence[Tool], tokenizer: Any, prompting: Prompting
    ) -> list[int]:
        """As training lays out what comes before an answer."""

    @abstractmethod
    def exchanges(self, example: Example) -> list[Answered]:
        """Each answer, with all that comes before it. Plain text has none."""

    def prompt_extras(
        self, turns: list[Message], tokenizer: Any, prompting: Prompting
    ) -> dict[str, Any]:
        """What `images_of` needs to know of that prompt."""
        return {}

    def expect_images(self) -> None:
        """Before the model is loaded, if later prompts may have any."""

    def images_of(self, model: Any, extras: Mapping[str, Any], prompt: list[int]) -> Images | None:
        return None

    def shown_prompt(self, prompt: list[int], extras: Mapping[str, Any], tokenizer: Any) -> str:
        return tokenizer.decode(prompt)

    def require_usable(self, model: Any) -> None:
        """Before the model is asked."""

    def start(self, model: Any, tokenizer: Any, examples: Examples) -> None:
        end_tokens.stop_at(model, model._active, stop_token_ids(tokenizer))

    def shown_answer(self, example: Example, tokenizer: Any) -> str:
        return "".join(tokenizer.decode(each.answer) for each in self.exchanges(example))

    def answers_of(self, example: Example) -> list[str]:
        return sorted({str(each.answer) for each in self.exchanges(example)})

    @property
    def typical_prediction(self) -> dict[str, Any]:
        return {"prediction": ""}

    @contextmanager
    def predictor(self, model: Any, tokenizer: Any, style: Style) -> Iterator[Predictor]:
        def predict(rows: Sequence[Sequence[Example]]) -> Iterator[Prediction]:
            begun = dict[Answer, tuple[int, Text]]()

            def begin(place: int) -> Answer:
                (example,), extras = rows[place], rows[place][0].extras
                prompt, lead = style.prompt_and_lead(
                    example.tokens.tolist(), extras.get("lead", ""), tokenizer
                )
                text = Text(tokenizer, style.stop, lead, bool(extras.get("has_tools")))
                answer = Answer(
                    prompt,
                    room_after(model.config, len(prompt), style.max_new_tokens),
                    stops,
                    style.sampling,
                    None if style.schema is None else schemas.constraint(style.schema),
                    text.meets_a_stop if style.stop else None,
                    images=self.images_of(model, extras, prompt),
                )
                begun[answer] = place, text
                return answer

            longest_first = sorted(range(len(rows)), key=lambda place: -len(rows[place][0]))
            for answer in engine.run(map(begin, longest_first)):
                answer.require_success()
                place, text = begun.pop(answer)
                values = {"prediction": text.of(answer.written)}
                yield Prediction(place, values, len(answer.tokens), answer.end == "length")

        self.require_usable(model.eval())
        stops = stop_tokens(model, tokenizer)
        schemas = Schemas(tokenizer, stops)
        with Engine.open(model, style.matmul) as engine:
            yield predict

    def samples(
        self, model: Any, tokenizer: Any, examples: Sequence[Example]
    ) -> list[tuple[str, str, str]]:
        def shown(tokens: list[int]) -> str:
            return tokenizer.decode(tokens[:_TOKENS_SHOWN]) + " …" * (len(tokens) > _TOKENS_SHOWN)

        asked, stops = dict[Answer, tuple[str, str]](), stop_tokens(model, tokenizer)
        for example in examples:
            tokens, opening = example.tokens.tolist(), min(_OPENING_OF_A_TEXT, len(example) // 2)
            whole_text = Answered(tokens[:opening], tokens[opening:])
            prompt, answer, _, extras = next(iter(self.exchanges(example)), whole_text)
            limit = room_after(model.config, len(prompt), _TOKENS_SHOWN + 1)
            begun = Answer(prompt, limit, stops, images=self.images_of(model, extras, prompt))
            asked[begun] = self.shown_prompt(prompt, extras, tokenizer), shown(answer)
        with Engine.open(model) as engine:
            written = {each: str(each.error or shown(each.tokens)) for each in engine.run(asked)}
        return [(*asked[answer], written[answer]) for answer in asked]

    @property
    def has_odds(self) -> bool:
        return True

    def export(self, model: Any, source: Source, tokenizer: Any, folder: Path) -> None:
        if tokenizer is not None and model.can_generate():
            # Stock generation stops only at the tokens listed here.
            model.generation_config.eos_token_id = stop_tokens(model, tokenizer) or None
