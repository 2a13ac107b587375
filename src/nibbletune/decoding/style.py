"""How a job's answers are written: what `generate`, `chat` and `predict` have in common."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

from nibbletune.decoding.engine import parse_matmul
from nibbletune.decoding.sampling import Sampling
from nibbletune.decoding.schema import grammar_of
from nibbletune.errors import NibbletuneError

JsonSchema = str | PathLike[str] | dict[str, Any] | None
_MOST_STEPS = 1000


@dataclass(frozen=True)
class Style:
    max_new_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    matmul: str = "auto"
    steps: int | None = None  # these two are for a model that draws; None is its own
    guidance: float | None = None

    @classmethod
    def of(
        cls,
        max_new_tokens: int = 256,
        *,
        stop: str | Sequence[str] | None = None,
        json_schema: JsonSchema = None,
        matmul: str = "auto",
        steps: int | None = None,
        guidance: float | None = None,
        **sampling: Any,
    ) -> Self:
        """From a command's flags, which are all checked."""
        if max_new_tokens < 1:
            raise NibbletuneError("max_new_tokens must be at least 1.")
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(stops):
            raise NibbletuneError("A stop string cannot be empty.")
        is_file = isinstance(json_schema, str | PathLike)
        schema = _unwrapped(_read(json_schema) if is_file else json_schema)
        if json_schema is not None:
            grammar_of(schema)
        if not (1 <= (1 if steps is None else steps) < _MOST_STEPS and 0 <= (guidance or 0) <= 100):
            raise NibbletuneError(
                f"steps is from 1 to {_MOST_STEPS - 1}, and guidance from 0 to 100."
            )
        chosen = Sampling(**sampling)
        return cls(max_new_tokens, chosen, stops, schema, parse_matmul(matmul), steps, guidance)

    def require_no_drawing(self) -> None:
        if self.steps or self.guidance is not None:
            raise NibbletuneError("--steps and --guidance are for a text-to-image model.")

    def prompt_and_lead(
        self, prompt: list[int], lead: str, tokenizer: Any
    ) -> tuple[list[int], str]:
        """A schema leaves no room for the lead that the model was taught, so that is given."""
        if self.schema is None or not lead.strip():
            return prompt, lead
        return prompt + tokenizer(lead, add_special_tokens=False).input_ids, ""


def _read(file: Any) -> Any:
    try:
        return json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise NibbletuneError(f"{file} is not JSON: {error}") from None


def _unwrapped(schema: Any) -> Any:
    """OpenAI's `response_format` wraps it. Taken for a schema, the wrapper would allow anything."""
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    return schema
