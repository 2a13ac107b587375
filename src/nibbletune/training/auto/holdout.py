"""Holding out examples so that no input is on both sides."""

from collections import Counter

import numpy as np

from nibbletune.data.examples import Examples
from nibbletune.data.identity import Fingerprints, first_alike
from nibbletune.errors import NibbletuneError
from nibbletune.objectives.objective import Objective
from nibbletune.tasks.task import Task

_MOSTLY, _MOST_COMPARED = 2 / 3, 5000
ONE_INPUT = (
    "--auto holds out some examples to score, and needs at least two different inputs for that. "
    "Add others, give --eval-data, or leave --auto out."
)


def hold_out(
    examples: Examples, count: int, seed: int, task: Task, objective: Objective
) -> tuple[Examples, Examples]:
    """The rest, and about `count` others. Each class gives its share, and keeps an example.

    So does each answer, where most are given to several inputs, as in a list of common questions.
    """
    prints = Fingerprints.of(examples, lambda example: objective.sides(task, example))
    groups = first_alike(prints.inputs)
    firsts, sizes = np.unique(groups, return_counts=True)
    if len(firsts) < 2:
        raise NibbletuneError(ONE_INPUT)
    kinds = _kinds(task, examples, firsts, sizes)
    chosen, room = list[int](), count
    order = _fair_order(kinds, np.random.default_rng(seed))
    for group in order:
        if sizes[group] <= room:
            chosen.append(firsts[group])
            if not (room := room - int(sizes[group])):
                break
    # If every input has more copies than were asked for, one input goes with all of its own.
    return examples.divided(np.isin(groups, chosen or firsts[order[sizes[order].argmin()]]))


def _kinds(task: Task, examples: Examples, firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A number for each input's rarest answer, if answers repeat as classes do."""
    alike = np.zeros(len(firsts), dtype=int)
    if not task.has_classes and len(firsts) > _MOST_COMPARED:
        return alike
    answers = [task.answers_of(examples[index]) for index in firsts]
    counts = Counter(answer for own in answers for answer in own)
    rarest = [min(own, key=counts.__getitem__, default="") for own in answers]
    repeated = np.average([counts[answer] > 1 for answer in rarest], weights=sizes)
    if task.has_classes or repeated >= _MOSTLY:
        return np.unique(rarest, return_inverse=True)[1]
    return alike


def _fair_order(kinds: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """A random order, in whose every beginning each kind has its share. One of each is left out."""
    shuffled = draws.permutation(len(kinds))
    by_kind, counts = shuffled[np.argsort(kinds[shuffled], kind="stable")], np.bincount(kinds)
    own = kinds[by_kind]
    ranks = np.arange(len(kinds)) - (counts.cumsum() - counts)[own]
    turns = (ranks + draws.random(len(counts))[own]) / counts[own]
    is_spare = ranks < counts[own] - 1
    if not is_spare.any():  # each class has one example
        return shuffled[1:]
    return by_kind[is_spare][np.argsort(turns[is_spare], kind="stable")]
