"""Telling a model's reasoning from its answer, by the way its template writes the two."""

from contextlib import suppress
from dataclasses import dataclass

from nibbletune.data.answers import Answers
from nibbletune.errors import NibbletuneError
from nibbletune.server import markup

_THOUGHT, _ANSWER = "zqthoughtqz", "zqanswerqz"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}


@dataclass(frozen=True)
class ThoughtFormat:
    opening: str  # empty if the prompt has opened the thought
    closing: str
    before_answer: str

    @classmethod
    def of(cls, answers: Answers) -> "ThoughtFormat | None":
        # Some templates show a thought only before a call.
        for answer in ({"content": _ANSWER}, {"content": "", "tool_calls": [_CALL]}):
            with suppress(NibbletuneError):
                text = markup.taught(answers, answer | {"reasoning_content": _THOUGHT}, [])
                opening, _, rest = text.partition(_THOUGHT)
                between, is_plain, _ = rest.partition(_ANSWER)
                if closing := next(iter(markup.pieces(between)), ""):
                    after = between.partition(closing)[2].strip() if is_plain else ""
                    return cls(opening.strip(), closing, after)
        return None

    def split(self, text: str, *, is_whole: bool) -> tuple[str, str]:
        """The thought and the answer. Of an unfinished text, as much of each as is sure."""
        if not text.lstrip().startswith(self.opening):
            may_open = not is_whole and self.opening.startswith(text.lstrip())
            return "", "" if may_open else text
        thought, closed, rest = text.lstrip().removeprefix(self.opening).partition(self.closing)
        if not (closed or is_whole):
            thought = markup.surely_before(self.closing, thought)
        if not is_whole and self.before_answer.startswith(rest.lstrip()):
            rest = ""
        return thought.strip(), markup.without_start(rest, self.before_answer).lstrip()
