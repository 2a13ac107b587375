"""Reading tool calls, in the form that the chat template shows when it is given some.

transformers can parse only where a tokenizer brings a second template for that. Few do, and it
would be wrong for a run that was trained with another --template.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nibbletune.data.messages import Tool
from nibbletune.errors import NibbletuneError
from nibbletune.server import markup
from nibbletune.server.arguments import Json, Literals, Syntax, Tags

_NAME, _OTHER_NAME, _KEY, _TEXT, _NUMBER = "zqnameqz", "zqotherqz", "zqkeyqz", "zqtextqz", 73737
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key"}}}
_TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A", "parameters": _PARAMETERS}}
    for n in (_NAME, _OTHER_NAME)
]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


# What a model is taught to write for a message and these tools, after any thought.
Writer = Callable[[dict[str, Any], list[Tool]], str]


@dataclass(frozen=True)
class CallFormat:
    """A call is: opening, name, after_name, arguments, and then the closing or the next call."""

    opening: str
    after_name: str  # some repeat the name in it
    syntax: Syntax
    closing: str
    between: str | None = None  # from one call's arguments to the next one's name

    @classmethod
    def of(cls, write: Writer) -> "CallFormat | None":
        """None unless it reads back what the template writes."""

        def written(*calls: Call) -> str:
            listed = [
                {"id": f"call0000{place}", "type": "function", "function": call._asdict()}
                for place, call in enumerate(calls)
            ]
            return write({"content": "", "tool_calls": listed}, _TOOLS)

        call = Call(_NAME, {_KEY: _TEXT})
        try:
            text = written(call)
            opening, _, rest = text.partition(_NAME)
            syntax, start = _syntax_of(rest, written(Call(_NAME, {_KEY: _NUMBER})))
            end = syntax.read(rest, start, _PARAMETERS)[1]
        except ValueError:
            return None
        form = cls(opening, rest[:start], syntax, rest[end:])
        with suppress(NibbletuneError):  # some take one call at a time
            both = written(call, call._replace(name=_OTHER_NAME))
            form = replace(
                form, between=both.partition(_OTHER_NAME)[0][len(opening + _NAME) + end :]
            )
        return form if form.split(text, _TOOLS, is_whole=True) == ("", [call]) else None

    def split(self, text: str, tools: Sequence[Tool], *, is_whole: bool) -> tuple[str, list[Call]]:
        """The text beside the calls, and those. One that is malformed or not on offer stays text.

        Of an unfinished text, only what surely comes before any call.
        """
        if not is_whole:
            marker = next(iter(markup.pieces(self.opening)), "")
            return markup.surely_before(marker, text).strip() if marker else "", []
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
        first, following = (
            re.compile(rf"{markup.loosely(before)}\s*({names})(?![\w.-])")
            for before in (self.opening, self.between or self.opening)
        )
        beside, calls = "", list[Call]()
        while found := first.search(text):
            read, end = self._calls_from(found, following, schemas)
            beside += text[: found.start() if read else found.end()]
            text = markup.without_start(text[end:], self.closing) if read else text[found.end() :]
            calls += read
        return (beside + text).strip(), calls

    def _calls_from(
        self, found: re.Match[str] | None, following: re.Pattern[str], schemas: dict[str, Any]
    ) -> tuple[list[Call], int]:
        calls, end = [], 0
        with suppress(ValueError, RecursionError):
            while found:
                text, name = found.string, found[1]
                after_name = markup.loosely(self.after_name.replace(_NAME, name)) + r"\s*"
                if isinstance(self.syntax, Json):  # models vary in what they put there
                    after_name += r"|[^{}]{0,60}(?=\{)"
                if not (start := re.compile(after_name).match(text, found.end())):
                    break
                arguments, after = self.syntax.read(text, start.end(), schemas[name])
                if not isinstance(arguments, dict):
                    break
                calls.append(Call(name, arguments))
                found, end = following.match(text, after), after
        return calls, end

    def forced(self, tools: Sequence[Tool]) -> tuple[str, dict[str, Any]]:
        """What to write for the model, and a schema that makes the rest a call of one of these.

        It is an object of a name and arguments, which for many templates is their own form.
        """
        opening, is_object, _ = self.opening.partition('{"name"')
        key = "parameters" if is_object and "parameters" in self.after_name else "arguments"
        choices = []
        for place, function in enumerate(tool["function"] for tool in tools):
            given = function.get("parameters") or {"properties": {}}
            # The $id keeps its references pointing into itself.
            own: dict[str, Any] = {"$id": f"urn:tool:{place}", "type": "object"}
            own |= {"additionalProperties": False} if "properties" in given else {}
            properties = {"name": {"const": function["name"]}, key: own | given}
            shape = {"required": list(properties), "additionalProperties": False}
            choices.append({"type": "object", "properties": properties} | shape)
        return opening if is_object else "", {"anyOf": choices}


def forced_call(text: str) -> list[Call]:
    """From an answer that was held to `CallFormat.forced`. There is none if it was cut short."""
    with suppress(ValueError, RecursionError):
        return [Call(*Json().read(text.strip(), 0, None)[0].values())]
    return []


def _syntax_of(after_name: str, with_number: str) -> tuple[Syntax, int]:
    """And where the arguments start."""
    before, _, rest = after_name.partition(_KEY)
    before_text, found, after = rest.partition(_TEXT)
    if not found:
        raise ValueError("the template drops the arguments")
    if start := re.search(r'\{\s*"\Z', before):
        return Json(), start.start()
    if before.endswith(("(", "{")):
        quote = before_text.lstrip(":= ")
        return Literals(None if quote in "'\"" else quote), len(before) - 1
    closing = re.match(rf"(\s*(?:{markup.TAG}))\s*({markup.TAG})", after)
    if not closing:
        raise ValueError("an unknown syntax")
    before_other = with_number.partition(_KEY)[2].partition(str(_NUMBER))[0]
    tag = before.rindex("<")
    return Tags(before[tag:], before_text, before_other, closing[1], closing[2]), tag
