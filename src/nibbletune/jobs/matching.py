"""Having a model answer held-out prompts, and comparing its answers with the data's."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from nibbletune.data.answers import after_thoughts
from nibbletune.data.examples import Example, Examples
from nibbletune.decoding.style import Style
from nibbletune.errors import NibbletuneError, log
from nibbletune.progress import progress_bar
from nibbletune.tasks.task import Task
from nibbletune.tasks.writing import Answered, WritingTask

_ANSWERS_AT_ONCE, _MOST_WRONG_ANSWERS = 1024, 1000


def count_answers(task: Task, examples: Examples) -> int:
    """Refuses what cannot be answered, and needs no model for that."""
    if not isinstance(task, WritingTask):
        raise NibbletuneError(f"--generate is for a model that writes, not for {task.noun}.")
    if not (count := sum(1 for _ in _exchanges(task, examples))):
        raise NibbletuneError("--generate needs prompts with answers, and the data is plain text.")
    return count


@torch.no_grad()
def match_answers(
    task: Task, model: Any, tokenizer: Any, examples: Examples, max_new_tokens: int
) -> dict[str, Any]:
    """Each answer of a conversation follows the data's own earlier turns. Thoughts are ignored."""
    count, right, cut, wrong = count_answers(task, examples), 0, 0, list[dict[str, str]]()
    assert isinstance(task, WritingTask)
    exchanges, valid = _exchanges(task, examples), list[bool]()
    with (
        task.predictor(model, tokenizer, Style(max_new_tokens, matmul="float")) as predictor,
        progress_bar("generate", count) as bar,
    ):
        while batch := list(islice(exchanges, _ANSWERS_AT_ONCE)):
            texts = {}
            for found in predictor([[_question(each)] for each in batch]):
                texts[found.row], cut = (
                    after_thoughts(found.values["prediction"]),
                    cut + found.is_cut,
                )
                bar.advance()
            for place, (prompt, answer, text, _) in enumerate(batch):
                expected = after_thoughts(
                    text or tokenizer.decode(answer, skip_special_tokens=True)
                )
                right += texts[place] == expected
                if expected.startswith(("{", "[")) and _is_json(expected):
                    valid.append(_is_json(texts[place]))
                if texts[place] != expected and len(wrong) < _MOST_WRONG_ANSWERS:
                    asked = tokenizer.decode(prompt, skip_special_tokens=True)
                    wrong.append(
                        {"prompt": asked, "expected": expected, "prediction": texts[place]}
                    )
    if cut:
        log.warning(f"{cut:,} answers stopped at the limit (see --max-new-tokens).")
    shares = {"exact_match": right / count} | ({"valid_json": fmean(valid)} if valid else {})
    return shares | {"wrong_answers": wrong}


def _question(exchange: Answered) -> Example:
    asked = Example.of(exchange.prompt, [False] * len(exchange.prompt))
    return replace(asked, extras=exchange.extras)


def _exchanges(task: WritingTask, examples: Examples) -> Iterator[Answered]:
    return (exchange for example in examples for exchange in task.exchanges(example))


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
