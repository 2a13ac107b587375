"""How many short answers a model now gives word for word, which tells more than its loss does."""

from dataclasses import dataclass
from typing import Any

from nibbletune.data.examples import Examples
from nibbletune.errors import muted
from nibbletune.jobs.matching import match_answers
from nibbletune.objectives.objective import Objective
from nibbletune.progress import silenced
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.writing import WritingTask

_EXAMPLES_ASKED, _MOST_ANSWERS = 12, 32
_LONGEST_ANSWER, _LONGEST_EXAMPLE = 48, 512  # tokens. A long answer can be right in many ways.


@dataclass(frozen=True)
class Recital:
    trained: tuple[int, int]  # the right answers, and all that were asked for
    held_out: tuple[int, int] | None

    @property
    def trained_share(self) -> float:
        return self.trained[0] / self.trained[1]

    def __str__(self) -> str:
        parts = ["{} of {} held-out questions".format(*self.held_out)] if self.held_out else []
        parts.append("{} of {} training questions".format(*self.trained))
        return f"It gives your answer word for word to {', and to '.join(parts)}."


def ask_again(
    model: Any, reader: Reader, objective: Objective, trained: Examples, held_out: Examples | None
) -> Recital | None:
    """None where the answers are not short texts that the model was to repeat."""
    task = reader.task
    if objective.task or not isinstance(task, WritingTask):
        return None

    def count(examples: Examples) -> tuple[int, int] | None:
        asked = examples.spread(_EXAMPLES_ASKED)
        lengths = [len(each.answer) for example in asked for each in task.exchanges(example)]
        if not 0 < len(lengths) <= _MOST_ANSWERS or max(lengths) > _LONGEST_ANSWER:
            return None
        if asked.lengths.max() > _LONGEST_EXAMPLE:
            return None
        with muted(), silenced():
            found = match_answers(task, model, reader.tokenizer, asked, max(lengths) + 1)
        return round(found["exact_match"] * len(lengths)), len(lengths)

    own = count(trained)
    return Recital(own, count(held_out) if held_out else None) if own else None
