"""Ending a run when its held-out score has stopped improving, or its time is up."""

import math

from nibbletune.figures import LOWER_IS_BETTER
from nibbletune.formats.run import Progress, ScoreRecord
from nibbletune.settings import TrainConfig
from nibbletune.training.auto.budget import Budget
from nibbletune.training.stopping import Stopping

_SMALLEST_GAIN = 0.003  # as a share of all that the run has gained
_SCORES_WAITED, _SHARE_WAITED = 2, 0.25
FEW_HELD_OUT = 30  # the score of fewer is noisy, so twice as many scores are waited for
_LUCKY_EXAMPLES = 2  # by which a metric can differ for no reason


class Plateau(Stopping):
    """A classifier's accuracy often rises while its loss does too, so both count."""

    def __init__(
        self,
        config: TrainConfig,
        progress: Progress,
        budget: Budget,
        *,
        headline: str | None,
        is_open_ended: bool,
        closing_seconds: float,
    ) -> None:
        super().__init__(config, progress)
        assert progress.auto
        self._record, self._budget, self._headline = progress.auto, budget, headline
        self._is_open_ended, self._closing_seconds = is_open_ended, closing_seconds

    @property
    def can_stop(self) -> bool:
        return True

    @property
    def seconds_left(self) -> float:
        return max(self._budget.left, 0)

    def is_best(self, score: ScoreRecord) -> bool:
        """It is if it sets a record for the task's metric, or one for the loss at no real cost
        to that metric, or if it ties with both."""
        earlier = [(math.inf, math.inf), *map(self._costs, self._record.scores)]
        self._record.scores.append(score)
        self._record.seconds = self._budget.spent
        (loss, metric), (lowest, best) = self._costs(score), map(min, zip(*earlier, strict=True))
        luck = _LUCKY_EXAMPLES / max(self._progress.held_out, 1)
        is_record = metric < best or (loss < lowest and metric <= best + luck)
        self.praise = Stopping.praise if is_record else "as good as the best"
        is_tie = metric <= best and loss < lowest + self._noise(min(loss, lowest))
        return loss < math.inf and (is_record or is_tie)

    def _noise(self, lowest: float) -> float:
        """A few examples cannot tell losses this close apart, and the later adapter has learnt
        more of what they lack. With --patience, a tie would keep the run going."""
        before = self._progress.before
        if self._progress.held_out >= FEW_HELD_OUT or self._config.patience or not before:
            return 0.0
        return 0.0 if before.loss is None else _SMALLEST_GAIN * max(before.loss - lowest, 0)

    def reason(self) -> str | None:
        progress, self._record.seconds = self._progress, self._budget.spent
        if super().reason() or (self._is_open_ended and self._has_levelled()):
            self._record.ended = "plateau"
            return "the held-out score has stopped improving"
        next_step = progress.seconds / max(progress.step, 1)
        if progress.step and self._budget.left < next_step + self._closing_seconds:
            self._record.ended = "time"
            return "--time is nearly up"
        return None

    def _has_levelled(self) -> bool:
        scores = self._record.scores
        patience = _SCORES_WAITED * (2 if self._progress.held_out < FEW_HELD_OUT else 1)
        if self._config.patience or len(scores) <= patience:
            return False
        costs = list(map(self._costs, [self._progress.before or scores[0], *scores]))
        last = max(_last_gain(list(series)) for series in zip(*costs, strict=True))
        # A long run gains slowly, and so is given longer.
        is_long = scores[-1].step - scores[last].step >= _SHARE_WAITED * scores[-1].step
        return len(scores) - 1 - last >= patience and is_long

    def _costs(self, score: ScoreRecord) -> tuple[float, float]:
        metric = score.figures.get(self._headline or "")
        sign = 1 if self._headline in LOWER_IS_BETTER else -1
        return (
            math.inf if score.loss is None else score.loss,
            math.inf if metric is None else sign * metric,
        )


def _last_gain(costs: list[float]) -> int:
    """The index, among all but the first, of the last that is clearly lower than those before."""
    start = next(filter(math.isfinite, costs), 0.0)
    last, lowest = 0, math.inf
    for index, cost in enumerate(costs[1:]):
        if math.isfinite(cost) and cost < lowest - _SMALLEST_GAIN * abs(start - cost):
            last, lowest = index, cost
    return last
