"""Where a chart's lines and labels go."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nibbletune.objectives.objective import Objective

LEFT, RIGHT, TOP, BOTTOM = 56, 428, 10, 180
_MOST_POINTS, _MOST_DOTS = 300, 1500

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, Points]  # in pixels
    steps: list[tuple[float, str]]  # labels, each with its place
    levels: list[tuple[float, str]]


def charts_of(metrics: list[dict[str, Any]], objective: Objective) -> list[Chart]:
    def series(key: str) -> Points:
        return [(line["step"], line[key]) for line in metrics if line.get(key) is not None]

    speeds = [(m["step"], m["tokens"] / m["seconds"]) for m in metrics if m.get("seconds")]
    scores = ({"Loss": "loss"} if objective.loss_tells else {}) | objective.charts
    wanted = {
        title: {"training": series(key), "validation": series(f"eval_{key}")}
        for title, key in scores.items()
    } | {
        "Learning rate": {"": series("lr")},
        "Tokens per second": {"": speeds},
        "Peak memory, MB": {"": series("peak_memory_mb")},
    }
    return [
        _chart(title, lines, from_zero=title not in scores)
        for title, lines in wanted.items()
        if any(lines.values())
    ]


def scatter_of(points: Points) -> Chart:
    """Both axes have one scale, and a line shows where a prediction would be exact."""
    points = [point for point in points if all(map(math.isfinite, point))] or [(0, 0)]
    ticks = _ticks(min(map(min, points)), max(map(max, points)))

    def placed(x: float, y: float) -> tuple[float, float]:
        across, up = ((value - ticks[0]) / (ticks[-1] - ticks[0]) for value in (x, y))
        return round(LEFT + (RIGHT - LEFT) * across, 1), round(BOTTOM - (BOTTOM - TOP) * up, 1)

    shown = points[:: math.ceil(len(points) / _MOST_DOTS)]
    lines = {"points": [placed(*point) for point in shown], "equal": [placed(t, t) for t in ticks]}
    across, up = ([(placed(t, t)[axis], f"{t:,g}") for t in ticks] for axis in (0, 1))
    return Chart("", lines, across, up)


def _chart(title: str, series: dict[str, Points], *, from_zero: bool) -> Chart:
    lines = {name: _thinned(points) for name, points in series.items() if points}
    values = [value for points in lines.values() for _, value in points]
    last = max(points[-1][0] for points in series.values() if points)
    steps = [step for step in _ticks(0, last) if step % 1 == 0]
    levels = _ticks(0 if from_zero else min(values), max(values))

    def across(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(steps[-1], last, 1), 1)

    def up(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        title,
        {name: [(across(x), up(y)) for x, y in points] for name, points in lines.items()},
        [(across(step), f"{step:,.0f}") for step in steps],
        [(up(level), f"{level:,g}") for level in levels],
    )


def _thinned(points: Points) -> Points:
    groups = np.array_split(np.array(points, dtype=float), min(len(points), _MOST_POINTS))
    return [(float(group[:, 0].mean()), float(group[:, 1].mean())) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """Round values from `low` or below to `high` or above."""
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
