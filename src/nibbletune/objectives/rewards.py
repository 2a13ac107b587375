"""The rewards that --reward names. Imports no torch, so a wrong name is found at once."""

import asyncio
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

from nibbletune.data.answers import after_thoughts, is_in_a_thought
from nibbletune.data.columns import NoSuchColumns
from nibbletune.errors import NibbletuneError, some_of, suggestion
from nibbletune.settings import reward_name

_NUMBER = re.compile(
    r"((?<![\w)])[-\u2212][$€£¥]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_IN_A_WORD = r"[^\W\u0e00-\u0eff\u3000-\u9fff]"  # of a script that has spaces
_REGEX = "regex:"


class RewardFault(Exception):
    """A reward raised an error, or returned something that is no score."""

    def __init__(self, what: str, sample: int | None = None) -> None:
        super().__init__(what)
        self.sample = sample  # its index, if the fault is one sample's


def _last_number(text: str) -> Decimal | None:
    if not (found := _NUMBER.findall(text)):
        return None
    sign, digits = found[-1]
    return Decimal("-" * bool(sign) + digits.replace(",", ""))


def _same_number(text: str, answer: str) -> bool:
    return (number := _last_number(text)) is not None and number == _last_number(answer)


def _whole(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _json_in(text: str) -> object:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    fenced = _FENCED.fullmatch(text)
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=refuse, parse_float=_whole)
    except (ValueError, RecursionError):
        return None


def _same_json(text: str, answer: str) -> bool:
    """As text, since Python takes true for 1."""
    values = [_json_in(text), _json_in(answer)]
    found, expected = (isinstance(v, dict | list) and json.dumps(v, sort_keys=True) for v in values)
    return bool(found) and expected in (found, False)


def _contains(text: str, answer: str) -> bool:
    """Not as a part of a longer word or of another number."""
    start, end = (bool(re.match(_IN_A_WORD, answer[at])) for at in (0, -1))
    before = f"(?<!{_IN_A_WORD})" * start + r"(?<!\d[.,])(?<!\W-)(?<!^-)" * answer[0].isdigit()
    after = f"(?!{_IN_A_WORD})" * end + r"(?![.,]\d)" * answer[-1].isdigit()
    return bool(re.search(before + re.escape(answer.casefold()) + after, text.casefold()))


def _any_of(is_right: Callable[[str, str], object]) -> Callable[[str, str], object]:
    """An answer may be a list of those that are right."""

    def is_one(text: str, answer: str) -> bool:
        listed = _json_in(answer)
        items = [str(each).strip() for each in listed] if isinstance(listed, list) else []
        return any(is_right(text, each) for each in (answer, *items) if each)

    return is_one


def _require_number(answer: str) -> None:
    if _last_number(answer) is None:
        raise NibbletuneError(f"--reward number finds no number in the answer {answer[:40]!r}.")


def _require_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise NibbletuneError(f"{pattern[:60]!r} is not a regular expression: {error}.") from None


@dataclass(frozen=True)
class BuiltIn:
    name: str
    is_right: Callable[[str, str], object]  # of a sample's text and the row's answer
    require_usable: Callable[[str], None] = lambda answer: None
    needs_answer: bool = True
    sees_thoughts: bool = False

    def check(self, answer: str | None) -> None:
        if answer is not None:
            self.require_usable(answer)
        elif self.needs_answer:
            raise NoSuchColumns(
                f"--reward {self.name} needs the row's answer. Put it in a column named 'answer', "
                "or name its column with --completion-column."
            )

    def __call__(self, samples: Sequence[Mapping[str, Any]], _: Any) -> list[float | None]:
        return [float(bool(self._is_right(each))) for each in samples]

    def _is_right(self, sample: Mapping[str, Any]) -> object:
        text, answer = sample["text"], sample["answer"] or ""
        if self.sees_thoughts:
            return self.is_right(text.strip(), answer)
        has_answered = not is_in_a_thought(text, at_first=sample.get("in_thought", False))
        return has_answered and self.is_right(after_thoughts(text), answer)


BUILT_IN = {
    each.name: each
    for each in (
        BuiltIn("exact", _any_of(lambda text, answer: text == after_thoughts(answer))),
        BuiltIn("contains", _any_of(_contains)),
        BuiltIn("number", _any_of(_same_number), _require_number),
        BuiltIn("json", _same_json, needs_answer=False),
        BuiltIn("regex", lambda text, answer: re.search(answer, text), _require_pattern),
    )
}


@dataclass(frozen=True)
class UsersOwn:
    """It is called as TRL calls it, with those of the arguments that it takes."""

    name: str
    function: Callable[..., Any]

    def check(self, answer: str | None) -> None:
        pass

    def __call__(self, samples: Sequence[Mapping[str, Any]], state: Any) -> list[float | None]:
        try:
            scores = self.function(**self._accepted(_arguments(samples, state)))
            if inspect.iscoroutine(scores):
                with ThreadPoolExecutor(1) as thread:  # in a notebook, this one has a loop already
                    scores = thread.submit(asyncio.run, scores).result()
            scores = (
                list(scores) if inspect.isgenerator(scores) or isinstance(scores, map) else scores
            )
        except (Exception, SystemExit) as error:
            raise RewardFault(f"raised {type(error).__name__}: {error}") from error
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple):
            raise RewardFault(f"returned {scores!r:.40}, and must return a list of scores")
        if len(scores) != len(samples):
            raise RewardFault(f"returned {len(scores)} scores for {len(samples)} completions")
        return [_checked(score, index) for index, score in enumerate(scores)]

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        taken = inspect.signature(self.function).parameters
        if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in taken}


def _arguments(samples: Sequence[Mapping[str, Any]], state: Any) -> dict[str, Any]:
    samples = json.loads(json.dumps(samples))  # a copy, which the function may change
    names = dict.fromkeys(name for each in samples for name in each["columns"])
    names = {name: None for name in names if name.lower() not in ("prompt", "completion")}
    return {name: [each["columns"].get(name) for each in samples] for name in names} | {
        "prompts": [each["prompt"] for each in samples],
        "completions": [
            each["text"]
            if isinstance(each["prompt"], str)
            else [{"role": "assistant", "content": each["text"]}]
            for each in samples
        ],
        "completion_ids": [each["tokens"] for each in samples],
        "trainer_state": state,
        **dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None),
    }


def _checked(score: Any, index: int) -> float | None:
    try:
        if score is None or (not isinstance(score, str) and math.isfinite(score)):
            return score if score is None else float(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise RewardFault(f"returned {score!r:.40}, and a score is a finite number or None", index)


Reward = BuiltIn | UsersOwn


def is_code(reward: object) -> bool:
    return not isinstance(reward, str) or _built_in(reward) is None


def require_known(reward: object) -> None:
    """Runs no code."""
    if isinstance(reward, str) and not _built_in(reward):
        _file_and_function(reward)


def reward_for(given: Any) -> Reward:
    if not isinstance(given, str):
        return UsersOwn(reward_name(given), given)
    return _built_in(given) or UsersOwn(given, _imported(*_file_and_function(given)))


def _built_in(name: str) -> BuiltIn | None:
    if not name.lower().startswith(_REGEX):
        return BUILT_IN.get(name.lower())
    _require_pattern(pattern := name[len(_REGEX) :])
    return BuiltIn(
        name, lambda text, _: re.search(pattern, text), needs_answer=False, sees_thoughts=True
    )


def _file_and_function(name: str) -> tuple[Path, str]:
    file, _, function = name.rpartition(":")
    if not (file.lower().endswith(".py") and function.isidentifier()):
        raise NibbletuneError(
            f"Unknown reward '{name}'.{suggestion(name, BUILT_IN)} Choose from "
            f"{', '.join(BUILT_IN)} and regex:PATTERN, or give FILE.py:FUNCTION."
        )
    if not (path := Path(file).expanduser()).is_file():
        raise NibbletuneError(f"There is no reward file at {file}.")
    return path.absolute(), function


def _imported(path: Path, name: str) -> Callable[..., Any]:
    module = ModuleType(f"nibbletune_reward_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:  # so that it can import its neighbours
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # with no cached bytecode
    except (Exception, SystemExit) as error:
        raise NibbletuneError(f"{path} failed: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise NibbletuneError(f"{path} has no function {name}. It has: {some_of(own) or 'none'}.")
    return function
