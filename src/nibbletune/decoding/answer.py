"""One answer: what is asked for, and its tokens so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from nibbletune.decoding.sampling import Sampler, Sampling
from nibbletune.decoding.schema import Constraint

End = Literal["stop", "length", "cancelled", "error"]


class Images(Protocol):
    """Those of a prompt."""

    def inputs(self, tokens: list[int]) -> dict[str, Any]:
        """What the model's own `generate` needs beside these tokens."""

    def as_embeddings(self, prompt: list[int]) -> tuple[list[int], dict[int, Any]] | None:
        """The prompt with a negative token for each place of an image, and their embeddings.

        Equal images get equal tokens. None if the model does more with an image.
        """


@dataclass(eq=False)
class Answer:
    prompt: list[int]
    limit: int  # of new tokens. The model must have room for them: see `room_after`.
    stops: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint | None = None
    on_token: Callable[[int], bool | None] | None = None  # not for a stop token; True stops
    on_end: Callable[["Answer"], None] | None = None
    images: Images | None = None

    def __post_init__(self) -> None:
        self.tokens: list[int] = []  # with the stop token, if there is one
        self.end: End | None = None
        self.error: Exception | None = None
        self._cancelled = False

    @property
    def written(self) -> list[int]:
        return self.tokens[:-1] if self.tokens and self.tokens[-1] in self.stops else self.tokens

    @property
    def log_odds(self) -> list[float]:
        """Of each token when it was drawn. Empty at temperature 0."""
        return self._sampler.log_odds

    def cancel(self) -> None:
        """From any thread. The engine ends the answer at its next step."""
        self._cancelled = True

    def require_success(self) -> None:
        if self.error:
            raise self.error

    def begin(self, model: Any) -> None:
        repeatable = [] if model.config.is_encoder_decoder else self.prompt
        self._sampler = Sampler(self.sampling.completed_from(model.generation_config), repeatable)

    def goes_on(self) -> bool:
        if self._cancelled:
            self.finish("cancelled")
        return self.end is None

    def take(self, logits: np.ndarray) -> None:
        """Chooses the next token. A failure here is this answer's alone."""
        try:
            end = self._extend(logits)
        except Exception as error:
            self.finish("error", error)
        else:
            if end:
                self.finish(end)

    def finish(self, end: End, error: Exception | None = None) -> None:
        if self.end is None:
            self.end, self.error = end, error
            if self.on_end:
                self.on_end(self)

    def _extend(self, logits: np.ndarray) -> End | None:
        token = self._sampler.choose(self.constraint.masked(logits) if self.constraint else logits)
        self.tokens.append(token)
        if token in self.stops or (self.on_token and self.on_token(token)):
            return "stop"
        if self.constraint:
            self.constraint.follow(token)
            if self.constraint.is_complete:
                return "stop"
        return "length" if len(self.tokens) >= self.limit else None
