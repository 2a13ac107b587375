"""Which score of a run is its best, and when the run ends before its last step."""

from nibbletune.formats.run import Progress, ScoreRecord
from nibbletune.settings import TrainConfig


class Stopping:
    """By the held-out loss and --patience."""

    praise = "the best so far"  # for the latest score, if it is the one to keep

    def __init__(self, config: TrainConfig, progress: Progress) -> None:
        self._config, self._progress = config, progress

    @property
    def can_stop(self) -> bool:
        return bool(self._config.patience)

    @property
    def seconds_left(self) -> float | None:
        """The most that the run may still take, if it is not known to take all its steps."""
        return None

    def is_best(self, score: ScoreRecord) -> bool:
        """Called once for each score, in order."""
        lowest = self._progress.best.loss if self._progress.best else None
        return score.loss is not None and (lowest is None or score.loss < lowest)

    def reason(self) -> str | None:
        """To take no further step."""
        patience = self._config.patience
        if patience and self._progress.scores_since_best >= patience:
            return "the held-out loss is not falling"
        return None
