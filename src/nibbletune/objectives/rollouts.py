"""Answers that the model writes to some prompts, with what the rewards make of them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypedDict

from nibbletune.data.examples import Example
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.limits import room_after, stop_tokens
from nibbletune.decoding.sampling import Sampling
from nibbletune.decoding.text import Text
from nibbletune.errors import NibbletuneError
from nibbletune.kernels import eight_bit
from nibbletune.objectives.objective import Halt
from nibbletune.objectives.rewards import Reward, RewardFault
from nibbletune.processes import Processes
from nibbletune.tasks.token_loss import SummedLoss


class Rollout(TypedDict):
    """It travels between processes as JSON."""

    tokens: list[int]  # with the stop token, if there is one
    log_odds: list[float]  # as the decoder saw them
    text: str
    is_cut: bool
    scores: list[float | None]  # from each reward


def total(rollout: Rollout) -> float | None:
    scores = [score for score in rollout["scores"] if score is not None]
    return sum(scores) if scores else None


class Rollouts:
    def __init__(
        self, model: Any, engine: Engine, tokenizer: Any, rewards: list[Reward], limit: int
    ) -> None:
        self._engine, self._tokenizer, self._rewards = engine, tokenizer, rewards
        self._config, self._stops, self._limit = model.config, stop_tokens(model, tokenizer), limit
        self.state = SimpleNamespace(global_step=0, max_steps=1)  # as TRL tells a reward

    def of(
        self,
        runner: SummedLoss,
        prompts: Sequence[Example],
        samplings: Sequence[Sequence[Sampling]],
        processes: Processes,
    ) -> list[list[Rollout]]:
        """A group for each prompt, with one rollout for each of its samplings."""
        # Sharded processes must all make the same passes.
        rank, count = (0, 1) if processes.sharded else (processes.rank, processes.world_size)
        own = prompts[rank::count]
        groups, fault = list[list[Rollout]](), None
        try:
            groups = self._written(runner, own, samplings[rank::count])
            if own and (processes.is_main or not processes.sharded):
                self._score(own, groups)
        except NibbletuneError as error:
            fault = error
        shares = processes.gathered([groups, fault and str(fault)])
        if message := next((message for _, message in shares if message), None):
            raise Halt(message) from (fault and fault.__cause__)
        return [shares[index % count][0][index // count] for index in range(len(prompts))]

    def _written(
        self, runner: SummedLoss, prompts: Sequence[Example], ways: Sequence[Sequence[Sampling]]
    ) -> list[list[Rollout]]:
        groups = [
            [
                Answer(tokens, room_after(self._config, len(tokens), self._limit), self._stops, way)
                for way in own
            ]
            for tokens, own in zip((each.tokens.tolist() for each in prompts), ways, strict=True)
        ]
        runner.model.eval()
        with runner.unpacked(), eight_bit.chosen(None):
            self._engine.follow_weights()
            for answer in self._engine.run(answer for group in groups for answer in group):
                answer.require_success()
            self._engine.forget()
        return [
            [self._rollout(prompt, answer) for answer in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def _rollout(self, prompt: Example, answer: Answer) -> Rollout:
        text = Text(self._tokenizer, (), prompt.extras["lead"], prompt.extras["has_tools"])
        return Rollout(
            tokens=answer.tokens,
            log_odds=answer.log_odds,
            text=text.of(answer.written),
            is_cut=answer.end == "length",
            scores=[],
        )

    def _score(self, prompts: Sequence[Example], groups: list[list[Rollout]]) -> None:
        rows = [
            [{**prompt.extras, "text": each["text"], "tokens": each["tokens"]} for each in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        samples = [sample for row in rows for sample in row]
        for reward in self._rewards:
            try:
                scores = reward(samples, self.state)
            except RewardFault as fault:
                raise self._explained(reward, fault, rows) from fault.__cause__
            for rollout, score in zip((r for group in groups for r in group), scores, strict=True):
                rollout["scores"].append(score)

    def _explained(
        self, reward: Reward, fault: RewardFault, rows: list[list[dict[str, Any]]]
    ) -> NibbletuneError:
        """A reward that failed on many rows is tried on each, to find the one."""
        place = f"{rows[0][0]['place']}, or another row of its batch"
        if fault.sample is not None:
            place = [sample for row in rows for sample in row][fault.sample]["place"]
        for row in rows if fault.sample is None else ():
            try:
                reward(row, self.state)
            except RewardFault as own:
                place, fault = row[0]["place"], own
                break
        return NibbletuneError(f"{place}: the reward {reward.name} {str(fault).rstrip('.')}.")
