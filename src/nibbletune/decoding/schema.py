"""Holding an answer to a JSON schema, through llguidance."""

import json
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from nibbletune.errors import NibbletuneError

# With free whitespace, a small model can write spaces until it reaches its limit.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(schema: Any) -> str:
    """Refuses a schema that cannot be followed, and needs no model for that."""
    if not find_spec("llguidance"):
        raise NibbletuneError("A JSON schema needs llguidance: pip install 'nibbletune[schema]'")
    from llguidance import LLMatcher

    if not isinstance(schema, dict):
        raise NibbletuneError('A JSON schema must be an object, such as {"type": "object"}.')
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        fault = LLMatcher.validate_grammar(grammar)
    except (ValueError, TypeError, RecursionError) as error:
        fault = str(error)
    if fault:
        raise NibbletuneError(f"The JSON schema cannot be followed: {fault.splitlines()[0]}")
    return grammar


class Constraint:
    """What one answer may go on with. Once it is complete, only a stop token may follow."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def masked(self, logits: np.ndarray) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_sound()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        return np.where(allowed, logits, -np.inf)

    def follow(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._require_sound()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            fault = self._matcher.get_error().splitlines()[0]
            raise NibbletuneError(f"The JSON schema cannot be followed: {fault}")


class Schemas:
    """Makes constraints for one tokenizer, whose vocabulary is indexed only once."""

    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        self._tokenizer, self._stops = tokenizer, stops

    def constraint(self, schema: Any) -> Constraint:
        grammar = grammar_of(schema)
        from llguidance import LLMatcher

        return Constraint(LLMatcher(self._vocabulary, grammar, log_level=0))

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        stops = [token for token in self._stops if token < len(self._tokenizer)]
        try:
            return from_tokenizer(self._tokenizer, eos_token=stops or None)
        except ValueError as error:
            raise NibbletuneError(
                f"A JSON schema cannot be used with this model's tokenizer: {error}"
            ) from None
