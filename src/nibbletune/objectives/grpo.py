"""Group relative policy optimisation: of several samples for a prompt, the better must gain.

A sample's advantage is its reward less its group's mean, over the group's standard deviation. The
loss is the mean over all the step's sampled tokens. See arXiv 2402.03300 and 2503.14476.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean, stdev
from typing import Any, ClassVar

import numpy as np
import torch

from nibbletune.data.bundles import BundleEncoder
from nibbletune.data.columns import Columns
from nibbletune.data.examples import Example, Examples
from nibbletune.data.identity import Sides
from nibbletune.data.prompts import PromptEncoder, Prompts
from nibbletune.data.records import Records
from nibbletune.data.row_encoder import RowEncoder
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.sampling import Sampling
from nibbletune.errors import log
from nibbletune.figures import number
from nibbletune.formats.prompting import Prompting
from nibbletune.objectives.objective import Demands, Halt, Objective, Score, Step
from nibbletune.objectives.passes import in_batches, log_odds, measured
from nibbletune.objectives.rewards import Reward, reward_for
from nibbletune.objectives.rollouts import Rollout, Rollouts, total
from nibbletune.processes import Processes
from nibbletune.tasks.findings import Finding, Table
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Task
from nibbletune.tasks.token_loss import SummedLoss

_ROWS_AT_ONCE = 64  # in the decoder
_SMALLEST_SPREAD, _LARGEST_CORRECTION = 1e-4, 3.0  # both are TRL's
_GROUPS_BEFORE_A_WARNING, _NEARLY_ALL = 8, 0.9
_STEPS_SHOWN, _CHARACTERS_SHOWN = 12, 280


class Grpo(Objective):
    name, own_columns = "grpo", ("completion_column",)
    takes = ("beta", "reward", "generations", "max_new_tokens", "temperature")
    implied_by, requires = ("reward",), "reward"
    defaults: ClassVar = {"beta": 0.0, "lr": 1e-4}
    judges_answers, loss_tells, if_no_loss = True, False, None
    losses_compare = False
    headlines, first_trial_lr, most_held_out = ("reward",), 1e-4, 64
    charts: ClassVar = {"Reward": "reward", "Tokens in an answer": "answer_length"}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shown: list[list[Any]] = []  # for the report: some steps' best and worst samples
        self._groups = self._even_groups = 0
        self._has_warned = False

    @property
    def needs_reference(self) -> bool:
        return bool(self.settings.beta)

    @cached_property
    def _rewards(self) -> list[Reward]:
        return list(map(reward_for, self.settings.reward or ()))

    def records(self, data: Any, columns: Columns, **options: Any) -> Records:
        def check(answer: str | None) -> None:
            for reward in self._rewards:
                reward.check(answer)

        names = self.named["completion_column"], self.known["completion_column"]
        return Prompts(data, columns, *names, check, **options)

    def encoder(self, reader: Reader, prompting: Prompting) -> RowEncoder:
        self._tokenizer, self._max_length = reader.tokenizer, reader.max_length
        asking = PromptEncoder(reader.tokenizer, reader.max_length, prompting)
        return BundleEncoder(asking, answered=False)

    def demands(self, examples: Examples) -> Demands:
        longest, settings = int(examples.lengths.max()), self.settings
        return Demands(longest, settings.generations, settings.max_new_tokens, _ROWS_AT_ONCE)

    def plain(self, example: Example) -> Example:
        answer = self._tokenizer.encode(example.extras["answer"] or "", add_special_tokens=False)
        tokens = [*example.tokens.tolist(), *answer, self._tokenizer.eos_token_id or 0]
        tokens = tokens[: self._max_length]
        return Example.of(tokens, [at >= len(example) for at in range(len(tokens))])

    def sides(self, task: Task, example: Example) -> Sides:
        return Sides(example.tokens, example.extras["answer"])

    def captions(self, example: Example) -> list[str]:
        answer = example.extras["answer"]
        return ["a prompt to sample from" + (f", with the answer {answer!r}" if answer else "")]

    @contextmanager
    def attached(self, task: Task, model: Any, spare_memory: float | None) -> Iterator[None]:
        matmul, limit = getattr(self.settings, "matmul", "auto"), self.settings.max_new_tokens
        with Engine.open(model, "float" if matmul == "float" else "auto") as engine:
            if spare_memory is not None:
                engine.stay_within(spare_memory, _ROWS_AT_ONCE)
            self._rollouts = Rollouts(model, engine, self._tokenizer, self._rewards, limit)
            yield
        del self._rollouts  # which holds the model

    def prepare(
        self, runner: SummedLoss, examples: list[Example], step: Step, processes: Processes
    ) -> list[Example]:
        shape = (len(examples), self.settings.generations)
        seeds = np.random.default_rng([step.seed, step.number]).integers(2**62, size=shape)
        way = partial(Sampling, self.settings.temperature, 1, 0, 0, 1)  # the model's own odds
        ways = [[way(seed=seed) for seed in row] for row in seeds.tolist()]
        vars(self._rollouts.state).update(global_step=step.number, max_steps=step.count)
        runner.pool.release()
        groups = self._rollouts.of(runner, examples, ways, processes)
        samples = [
            _sample(prompt, rollout, advantage)
            for prompt, group in zip(examples, groups, strict=True)
            for rollout, advantage in zip(group, _advantages(group), strict=True)
        ]
        self._take_note(examples, groups, step)
        return self._with_reference(runner, samples, processes) if self.reference else samples

    def accumulate_gradients(
        self, runner: SummedLoss, examples: list[Example], processes: Processes, loss_scale: float
    ) -> float:
        def measure(group: list[Example]) -> Sequence[torch.Tensor]:
            odds = log_odds(runner, group, self.settings.temperature)
            return [self._loss(*pair)[None] for pair in zip(group, odds, strict=True)]

        tokens = sum(sample.targets for sample in examples)
        taught = [each for each in examples if each.extras["advantage"] or self.reference]
        losses = measured(runner, taught, processes, measure, loss_scale / tokens)
        return sum(loss for (loss,) in losses) / tokens

    def score(
        self, task: Task, runner: Any, examples: Examples, processes: Processes, *, shown: bool
    ) -> Score:
        """Of the likeliest answer to each prompt. The loss is minus the mean reward."""
        rollouts = []
        runner.pool.release()
        for batch in in_batches(examples, processes, shown=shown):
            groups = self._rollouts.of(runner, batch, [[Sampling()]] * len(batch), processes)
            rollouts += [rollout for (rollout,) in groups]
        if "reward" not in (figures := self._figures_of(rollouts)):
            raise Halt("Every reward returned None for every held-out row, so there is no score.")
        return Score(0.0 - figures["reward"], len(rollouts), figures)

    def outcome(self, loss: float) -> str:
        return f"reward {number(0.0 - loss)}"

    def findings(self) -> Iterator[Finding]:
        headings = ("Step", "Prompt", "Best sample", "Reward", "Worst sample", "Reward")
        if self._shown:
            rows = [[str(step), *others] for step, *others in self._shown]
            yield Table("The best and the worst sample of one prompt, over time", headings, [*rows])

    def state(self) -> Any:
        return self._shown

    def restore(self, state: Any) -> None:
        self._shown = state
        self._groups, self._even_groups, self._has_warned = 0, 0, False

    def _loss(self, sample: Example, odds: torch.Tensor) -> torch.Tensor:
        ratio = (odds - odds.detach()).exp()  # 1, with the gradient of the log-probability
        # The decoder rounds in another way, so it drew from slightly other odds than these.
        drawn = odds.new_tensor(sample.extras["drawn"])
        correction = (odds.detach() - drawn).exp().clamp(max=_LARGEST_CORRECTION)
        losses = -sample.extras["advantage"] * correction * ratio
        if self.reference:
            gap = odds.new_tensor(sample.extras["reference"]) - odds
            losses = losses + self.settings.beta * (gap.exp() - gap - 1) * ratio
        return losses.sum()

    def _with_reference(
        self, runner: SummedLoss, samples: list[Example], processes: Processes
    ) -> list[Example]:
        assert self.reference
        measure = partial(log_odds, runner, temperature=self.settings.temperature)
        work = partial(measured, runner, samples, processes, measure)
        found = zip(samples, self.reference.run(runner.model, work), strict=True)
        return [replace(each, extras={**each.extras, "reference": odds}) for each, odds in found]

    def _figures_of(self, rollouts: list[Rollout]) -> dict[str, float]:
        values: dict[str, list[Any]] = {"reward": list(map(total, rollouts))}
        for index in range(len(self._rewards)) if len(self._rewards) > 1 else ():
            values[f"reward_{index + 1}"] = [each["scores"][index] for each in rollouts]
        values["answer_length"] = [len(each["tokens"]) for each in rollouts]
        values["cut_off"] = [each["is_cut"] for each in rollouts]
        given = {name: [v for v in each if v is not None] for name, each in values.items()}
        return {name: fmean(each) for name, each in given.items() if each}

    def _take_note(self, prompts: list[Example], groups: list[list[Rollout]], step: Step) -> None:
        even = sum(not any(_advantages(group)) for group in groups)
        self.figures = self._figures_of([each for group in groups for each in group])
        self.figures["even_groups"] = even / len(groups)
        self._groups, self._even_groups = self._groups + len(groups), self._even_groups + even
        is_last = step.number == step.count - 1
        is_time = not self._has_warned and (is_last or self._groups >= _GROUPS_BEFORE_A_WARNING)
        if is_time and self._even_groups >= _NEARLY_ALL * self._groups:
            self._has_warned = True
            cut = " Most samples stop at --max-new-tokens." * (self.figures["cut_off"] > 0.5)
            log.warning(
                f"For {self._even_groups} of {self._groups} prompts, all the samples had equal "
                f"rewards, and nothing can be learnt from those.{cut} Check the reward, or try "
                "easier prompts, more --generations or some supervised training first."
            )
        if is_last or step.number % math.ceil(step.count / _STEPS_SHOWN) == 0:
            earlier = [row for row in self._shown if row[0] <= step.number]
            self._shown = earlier + _extremes(prompts, groups, step.number + 1)


def _advantages(group: list[Rollout]) -> list[float]:
    rewards = list(map(total, group))
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(group)
    mean, spread = fmean(given), stdev(given) + _SMALLEST_SPREAD
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def _sample(prompt: Example, rollout: Rollout, advantage: float) -> Example:
    tokens = torch.cat([prompt.tokens, prompt.tokens.new_tensor(rollout["tokens"])])
    count, drawn = len(rollout["tokens"]), rollout["log_odds"]
    extras = {"targets": count, "advantage": advantage, "drawn": drawn}
    return Example(tokens, torch.arange(len(tokens)) >= len(prompt), extras=extras)


def _extremes(prompts: list[Example], groups: list[list[Rollout]], step: int) -> list[list[Any]]:
    """A row of the report for the prompt whose samples differ most, if any has a reward."""
    ranked = [
        (scored[-1][0] - scored[0][0], index, scored[-1], scored[0])
        for index, group in enumerate(groups)
        if (scored := sorted((r, e["text"]) for e in group if (r := total(e)) is not None))
    ]
    if not ranked:
        return []
    _, index, *ends = max(ranked)
    prompt = prompts[index].extras["prompt"]
    asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    cells = [cell for reward, text in ends for cell in (text[:_CHARACTERS_SHOWN], f"{reward:.3g}")]
    return [[step, asked[:_CHARACTERS_SHOWN], *cells]]


OBJECTIVE = Grpo
