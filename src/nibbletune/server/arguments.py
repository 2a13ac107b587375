"""The ways in which chat templates write the arguments of a tool call."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

_PYTHON_TEXT = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_WORD = r"[^\s(){}\[\],:=<]+"
_AS_JSON = {"True": "true", "False": "false", "None": "null", "=": ":", "(": "[", ")": "]"}
_NAME_FOLLOWS = re.compile(r"\s*[:=]")


class Syntax(Protocol):
    def read(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        """The arguments that start `at`, and where they end. Raises ValueError if they are none."""


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_no_constant, strict=False)


class Json:
    def read(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        return _DECODER.raw_decode(text, at)


@dataclass(frozen=True)
class Literals:
    """With bare names: `(city='Oslo', days=2)`, or `{city:QOsloQ,days:2}` for a `quote` Q."""

    quote: str | None = None

    def read(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        texts = "{0}.*?{0}".format(re.escape(self.quote)) if self.quote else _PYTHON_TEXT
        pattern = re.compile(rf"\s*(?:(?P<text>{texts})|(?P<word>{_WORD})|\S)", re.DOTALL)
        pieces, depth = [], 0
        for found in pattern.finditer(text, at):
            piece = found[0].strip()
            if found["text"]:
                piece = json.dumps(self._unquoted(piece))
            elif found["word"] and _NAME_FOLLOWS.match(text, found.end()):
                piece = json.dumps(piece)
            pieces.append(piece := _AS_JSON.get(piece, piece))
            depth += (piece in ("[", "{")) - (piece in ("]", "}"))
            if depth <= 0:
                break
        if depth or len(pieces) < 2:
            raise ValueError("the brackets do not pair")
        return _DECODER.decode("{" + " ".join(pieces[1:-1]) + "}"), found.end()

    def _unquoted(self, text: str) -> str:
        if self.quote:
            return text[len(self.quote) : -len(self.quote)]
        with suppress(ValueError):
            return str(_DECODER.decode(text))
        try:
            return str(ast.literal_eval(text.replace("\n", r"\n")))
        except SyntaxError as error:
            raise ValueError(error.msg) from None


@dataclass(frozen=True)
class Tags:
    """Each argument between tags, such as `<parameter=city>Oslo</parameter>`."""

    before_name: str
    before_text: str  # between a name and a value that is text
    before_other: str
    after_value: str
    end: str  # what follows the last argument

    def read(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        before_name, before_text, before_other, after_value = (
            re.escape(part).replace("\\\n", "\n?")
            for part in (self.before_name, self.before_text, self.before_other, self.after_value)
        )
        pattern = re.compile(
            rf"\s*{before_name}([^<>\n]+?)(?:({before_text})|{before_other})(.*?){after_value}",
            re.DOTALL,
        )
        described = schema.get("properties") if isinstance(schema, dict) else None
        arguments = {}
        while found := pattern.match(text, at):
            (name, marked_as_text, value), at = found.groups(), found.end()
            if self.before_text != self.before_other:
                is_text = marked_as_text is not None
            else:
                is_text = _means_text(value, isinstance(described, dict) and described.get(name))
            arguments[name] = value if is_text else _parsed(value)
        if not text[at:].lstrip().startswith(self.end):
            raise ValueError("the arguments are cut short")
        return arguments, at


def _means_text(value: str, schema: Any) -> bool:
    """Only the tool's description tells the text 42 from the number."""
    kinds = _kinds(schema)
    return "string" in kinds and not ("null" in kinds and value in ("null", "None"))


def _kinds(schema: Any) -> list[Any]:
    if isinstance(schema, list):
        return [kind for each in schema for kind in _kinds(each)]
    if not isinstance(schema, dict):
        return [schema]
    listed = schema.get("enum")
    has_texts = isinstance(listed, list) and any(isinstance(each, str) for each in listed)
    return _kinds([schema.get(key) for key in ("type", "anyOf", "oneOf")]) + ["string"] * has_texts


def _parsed(value: str) -> Any:
    """As JSON or as Python writes it, or else the text itself."""
    wrapped = f"(value={value})"
    with suppress(ValueError):
        arguments, end = Literals().read(wrapped, 0, None)
        if end == len(wrapped) and len(arguments) == 1:
            return arguments["value"]
    return value
