"""OpenAI's and ShareGPT's turns, tools and calls, in the form that chat templates take."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nibbletune.data.columns import key_of
from nibbletune.data.fields import fields_of, list_of, structure_of, text_of
from nibbletune.data.image_turns import IMAGE, PARTS, Opener, marked
from nibbletune.data.readers.json_values import with_real_numbers
from nibbletune.errors import NibbletuneError, some_of

Message = dict[str, Any]
Tool = dict[str, Any]

MESSAGE_LIMIT = 1_000  # finding the answers takes a rendering for each

_SPELLINGS = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model function_call",
    "tool": "tool function observation function_response ipython",
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in names.split()}
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""", re.IGNORECASE)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_TRAINED = ("train", "training", "trainable", "loss")  # as axolotl and ms-swift spell `weight`
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_READ = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", "name"}
_READ |= {"tool_call_id", "reasoning_content", "reasoning", "thinking", "weight"}


@dataclass(frozen=True)
class Turns:
    """Reads the messages and tools of one row."""

    note: Callable[[str], None]
    legacy: bool = False
    image_of: Opener | None = None  # for a model that takes images

    def messages(self, turns: list[Any], tools: Sequence[Tool] = ()) -> list[Message]:
        if len(turns) > MESSAGE_LIMIT:
            raise NibbletuneError(
                f"the conversation is over the limit of {MESSAGE_LIMIT:,} messages. Split it."
            )
        return [self._message(fields_of(turn, "each message"), tools) for turn in turns]

    def tools(self, value: object, name: str = "tools") -> list[Tool]:
        tools = []
        for entry in list_of(value, name):
            tool = fields_of(structure_of(entry, name), "each tool")
            function = fields_of(tool.get("function") or tool, "each tool's function")
            if not function.get("name"):
                raise NibbletuneError(f"one of '{name}' has no name.")
            if not tool.get("function"):
                function.pop("type", None)
            if isinstance(function.get("parameters"), str):
                function["parameters"] = structure_of(function["parameters"], "parameters")
            tools.append({"type": "function", "function": self._unpadded(function)})
        text_of(json.dumps(tools, ensure_ascii=False, default=str), name)
        return tools

    def conversation(self, messages: list[Message]) -> list[Message]:
        """With a text and the calls that follow it as one answer, and each result paired."""
        joined: list[Message] = []
        for message in messages:
            if joined and "tool_calls" in message and not self.legacy:
                before = joined[-1]
                if before["role"] == "assistant" and before.get("weight") == message.get("weight"):
                    message = _as_one_answer(joined.pop(), message)
            joined.append(message)
        _pair_results_with_calls(joined)
        return joined

    def _message(self, turn: dict[str, Any], tools: Sequence[Tool]) -> Message:
        images: list[Any] = []
        if self.image_of and isinstance(turn.get("content"), list):
            parts, images = marked(turn["content"], self.image_of)
            turn = turn | {"content": parts}
        message, calls = _message(turn)
        if images:
            message["images"] = images
        if calls:
            message["tool_calls"] = [self._call(call, tools) for call in calls]
        for key in turn if not turn.keys() <= _READ else ():
            if key in _READ or turn[key] in (None, "", []):
                continue
            trained = None if self.legacy else _trained(key, turn[key])
            if trained is False and message["role"] == "assistant":
                message["weight"] = 0
            elif trained != (message["role"] == "assistant"):
                self.note(f"the key '{key[:40]}' of a {message['role']} turn is not used")
        for part in turn["content"] if isinstance(turn.get("content"), list) else ():
            if isinstance(part, dict) and message["role"] != "tool":
                for key in (key for key, value in part.items() if value not in (None, "", [])):
                    if key_of(key) not in ("type", "text", "refusal"):
                        self.note(f"the key '{key[:40]}' of a content part is not used")
        return message

    def _call(self, value: object, tools: Sequence[Tool]) -> dict[str, Any]:
        call = fields_of(structure_of(value, "tool_calls"), "each tool call")
        function = fields_of(call.get("function") or call, "each call's function")
        if not function.get("name"):
            raise NibbletuneError("a tool call has no name.")
        written = function.get("arguments") or function.get("parameters") or {}
        name, arguments = text_of(function["name"], "name"), structure_of(written, "arguments")
        if not isinstance(arguments, dict):
            raise NibbletuneError("a tool call's 'arguments' must be a JSON object.")
        text_of(json.dumps(arguments, ensure_ascii=False, default=str), "arguments")
        if not isinstance(written, str) and not isinstance(value, str):  # text is never padded
            schemas = (
                t["function"].get("parameters") for t in tools if t["function"]["name"] == name
            )
            arguments = self._unpadded(arguments, next(schemas, None))
        return {
            "id": text_of(call.get("id"), "id"),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _unpadded(self, value: Any, schema: Any = None) -> Any:
        """A typed column gives each row the keys of all the others, as nulls."""
        if self.legacy or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [self._unpadded(item, _part_of(schema, "items")) for item in value]
        kept = {
            key: self._unpadded(item, _part_of(_part_of(schema, "properties"), key))
            for key, item in value.items()
            if item is not None or _takes_null(schema, key)
        }
        if len(kept) < len(value):
            self.note("nulls in tools or arguments are left out as padding")
        return kept


def is_list_of_messages(value: object) -> bool:
    """As it is, or as the JSON text that a table holds."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGE_LIST.match(value)))


def is_answer(message: Message) -> bool:
    """Whether the turn is trained on."""
    says_something = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and bool(says_something) and "weight" not in message


def _trained(key: str, value: object) -> bool | None:
    """None if the key says nothing about that."""
    if key not in (*_TRAINED, "masked"):
        return None
    if (flag := _FLAGS.get(key_of(value).removesuffix(".0"))) is None:
        raise NibbletuneError(f"a message's '{key}' is true or false, not {str(value)[:40]}.")
    return flag != (key == "masked")


def _part_of(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _takes_null(schema: Any, key: str) -> bool:
    """Whether the tool's own description makes a null for this argument a real value."""
    own, required = _part_of(_part_of(schema, "properties"), key), _part_of(schema, "required")
    kinds = [_part_of(own, "type"), _part_of(own, "anyOf"), _part_of(own, "oneOf")]
    is_required = isinstance(required, list) and key in required
    return is_required or bool(_part_of(own, "nullable")) or "'null'" in str(kinds)


def _as_one_answer(first: Message, second: Message) -> Message:
    joined = first | second | {"tool_calls": [*first.get("tool_calls", ()), *second["tool_calls"]]}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(filter(str.strip, (first.get(key, ""), second.get(key, ""))))
    return joined


def _message(turn: dict[str, Any]) -> tuple[Message, list[Any]]:
    """And its calls, as they are written."""
    written = key_of(turn.get("role") or turn.get("from") or "")
    if not written:
        raise NibbletuneError(f"a message has no 'role'; found: {some_of(turn)}.")
    if written not in _ROLES:
        raise NibbletuneError(f"the role '{written[:40]}' is not one of {some_of(_SPELLINGS)}.")
    role, calls = _ROLES[written], list_of(turn.get("tool_calls"), "tool_calls")
    if turn.get("function_call"):
        calls = [*calls, turn["function_call"]]
    keys = [key for key in ("content", "value", "refusal") if key in turn]
    if not keys and not calls:
        raise NibbletuneError(f"a message has no 'content'; found: {some_of(turn)}.")
    content = next((turn[key] for key in keys if turn[key] is not None), None)
    if written == "function_call":  # ShareGPT's: the value is the call
        called = structure_of(content, "function_call")
        calls, content = called if isinstance(called, list) else [content], None

    message: Message = {"role": role, "content": _content(content, is_result=role == "tool")}
    if calls and role != "assistant":
        raise NibbletuneError(f"only the assistant can call a tool, and a {role} message does.")
    if thoughts := turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking"):
        message["reasoning_content"] = text_of(thoughts, "reasoning_content")
    for key in ("name", "tool_call_id"):
        if turn.get(key):
            message[key] = text_of(turn[key], key)
    if (weight := with_real_numbers(turn.get("weight"))) not in (None, 1):
        if weight != 0:
            raise NibbletuneError(f"a message's 'weight' is 0 or 1, not {weight!r}.")
        message["weight"] = 0
    return message, calls


def _content(content: object, *, is_result: bool) -> str:
    parts = isinstance(content, list) and all(
        part == IMAGE or (isinstance(part, dict) and part.get("type") in _TEXT_PARTS)
        for part in content
    )
    if is_result and isinstance(content, dict | list) and not (parts and content):
        content = json.dumps(with_real_numbers(content), ensure_ascii=False, default=str)
    if not isinstance(content, list):
        return text_of(content, "content")
    return "".join(map(_part, content))


def _part(value: object) -> str:
    if isinstance(value, str):
        return text_of(value, "content")
    part = fields_of(value, "each part of a content")
    kind, key = key_of(part.get("type", "text")), "refusal" if "refusal" in part else "text"
    if kind in PARTS:
        raise NibbletuneError(
            f"only text can be read here, and a content part is '{kind}'. Images need a "
            "vision-language model, and the objective 'supervised'."
        )
    if kind not in _TEXT_PARTS or key not in part:
        raise NibbletuneError(f"only text can be trained on, and a content part is '{kind[:40]}'.")
    return text_of(part[key], key)


def _pair_results_with_calls(messages: list[Message]) -> None:
    """Some templates need ids and names that the older formats do not have."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral's takes nine characters
        elif message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
