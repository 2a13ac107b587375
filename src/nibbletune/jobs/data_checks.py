"""What is wrong with the data as a whole, which no one row shows."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from nibbletune.data.examples import Examples
from nibbletune.data.identity import Fingerprints, first_alike
from nibbletune.data.preparation import MOST_PLACES
from nibbletune.errors import some_of
from nibbletune.figures import counted
from nibbletune.objectives.objective import Objective
from nibbletune.tasks.reader import Data
from nibbletune.tasks.task import Task

_FEWEST_OF_A_CLASS = 5


class DataChecks:
    """Each method gives sentences for the user."""

    def __init__(self, data: Data, task: Task, objective: Objective) -> None:
        self._data, self._task = data, task
        self._sides_of = partial(objective.sides, task)
        self._prints = self._prints_of(data.examples)
        cut = len(data.examples) > MOST_PLACES
        self._among = f" among the first {MOST_PLACES:,}" * cut

    def of_training_data(self) -> list[str]:
        return [*self._copies(), *self._contradictions(), *self._rare_classes(), *self._cut()]

    def of_held_out_data(self, held_out: Data) -> list[str]:
        inputs = self._prints_of(held_out.examples).inputs
        shared = np.flatnonzero(np.isin(inputs, self._prints.inputs))
        if not len(shared):
            return []
        original = int(np.argmax(self._prints.inputs == inputs[shared[0]]))
        return [
            f"--data also has the input of {len(shared):,} of the {len(inputs):,} examples in "
            "--eval-data, so the held-out score will look better than it is. The first is "
            f"{held_out.place_of(int(shared[0]))}, which equals {self._data.place_of(original)}."
        ]

    def of_split(self, held_out: Examples) -> list[str]:
        inputs, is_held = self._prints.inputs, np.zeros(len(self._data.examples), dtype=bool)
        is_held[held_out.positions] = True
        is_held = is_held[: len(inputs)]
        if not (shared := int(np.isin(inputs[is_held], inputs[~is_held]).sum())):
            return []
        return [
            f"The input of {shared:,} of the {len(held_out):,} held-out examples is also trained "
            "on, so the held-out score will look better than it is. --auto keeps such rows apart."
        ]

    def _prints_of(self, examples: Examples) -> Fingerprints:
        return Fingerprints.of(islice(examples, MOST_PLACES), self._sides_of)

    def _copies(self) -> Iterator[str]:
        first = first_alike(self._prints.rows)
        if len(copies := np.flatnonzero(first != np.arange(len(first)))):
            yield (
                f"The data has {counted(len(copies), 'duplicate')}{self._among}, and the model "
                f"learns such a row more strongly. The first is {self._place(copies[0])}, which "
                f"repeats {self._place(first[copies[0]])}."
            )

    def _contradictions(self) -> Iterator[str]:
        first, rows = first_alike(self._prints.questions), self._prints.rows
        if len(others := np.flatnonzero(rows != rows[first])):
            count = counted(len(np.unique(first[others])), "input")
            yield (
                f"The data gives different answers to {count}{self._among}, as in "
                f"{self._place(first[others[0]])} and {self._place(others[0])}. If only one "
                "answer is right, correct the other."
            )

    def _rare_classes(self) -> Iterator[str]:
        if not self._task.has_classes:
            return
        counts = Counter(
            name for example in self._data.examples for name in self._task.answers_of(example)
        )
        rare = [
            f"'{name[:60]}' ({count})"
            for name, count in reversed(counts.most_common())
            if count < _FEWEST_OF_A_CLASS
        ]
        if rare:
            yield (
                f"The data has {counted(len(rare), 'rare class', 'rare classes')}, with fewer than "
                f"{_FEWEST_OF_A_CLASS} examples: {some_of(rare)}. The model will seldom get those "
                "right. Add examples, or join each to another class."
            )

    def _cut(self) -> Iterator[str]:
        for tally in self._data.tallies:
            if tally.cut_answers:
                yield (
                    f"The answer is cut off in {counted(tally.cut_answers, 'row')}, first at "
                    f"{tally.first_cut_answer}, so the model does not learn how it ends. Shorten "
                    f"such rows, or give a --max-length above {tally.max_length}."
                )

    def _place(self, index: np.integer) -> str:
        return self._data.place_of(int(index))
