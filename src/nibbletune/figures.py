"""A task's metrics, as people read them."""

from collections.abc import Mapping
from typing import Any

_SHARES: tuple[str, ...] = (
    "accuracy",
    "exact_match",
    "valid_json",
    "recall_at_1",
    "cut_off",
    "wer",
    "cer",
    "top1_agreement",
)
_SHARES += ("reward_accuracy", "likelihood_accuracy")
LOWER_IS_BETTER = ("wer", "cer", "rmse")
_NAMES = {"macro_f1": "macro-F1", "micro_f1": "micro-F1", "entity_f1": "entity F1", "rmse": "RMSE"}
_NAMES |= {"spearman": "Spearman", "valid_json": "valid JSON", "top1_agreement": "top-1 agreement"}
_NAMES |= {"wer": "word error rate", "cer": "character error rate"}


def named_figures(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Those that are single numbers."""
    return {
        _NAMES.get(name, name.replace("_", " ")): f"{value:.1%}"
        if name in _SHARES
        else number(value)
        for name, value in metrics.items()
        if isinstance(value, float)
    }


def number(value: float) -> str:
    """With at least three digits that count, at any scale."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) >= 0.1 or not value else f"{value:.3g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return counted(round(seconds), "second")
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
