"""The geometry of the report's charts. The template renders it as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fbeta_tuner.records import Trial
from fbeta_tuner.results.report.curves import build_curves
from fbeta_tuner.results.summary import Summary

# The plot area within the template's viewBox of 480 by 300.
PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 66, 468, 10, 254
COLORS = ("#1f5fa8", "#d9730d", "#1b7a43", "#a23b72", "#6b6b6b")
MUTED_COLOR = "#9aa5b1"
MAX_TICK_COUNT = 6
MAX_HEATMAP_SIDE = 100
MIN_RELIABLE_BIN_COUNT = 10

type Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One line or set of markers. `annotations` is empty, or has a text for each point.

    The style "dashed" is for a reference line, and "ring" for a point to emphasize.
    """

    label: str
    points: Sequence[Point]
    color: str = COLORS[0]
    style: Literal["line", "markers", "both", "dashed", "ring"] = "both"
    annotations: Sequence[str] = ()


@dataclass(frozen=True)
class Axis:
    """`ticks` are pairs of an SVG coordinate and its text."""

    label: str
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Chart:
    """A chart whose points are SVG coordinates."""

    x_axis: Axis
    y_axis: Axis
    series: list[Series]


@dataclass(frozen=True)
class ClassCurve:
    """A class's (recall, precision) at each threshold and under the rule, with its floors."""

    name: str
    points: Sequence[Point]
    operating_point: Point
    floors: Mapping[str, float]


def build_progress_chart(trials: Sequence[Trial]) -> Chart:
    """Plot every job's validation score against time, and the running maximum."""
    points = sorted((job.end_time, job.score) for trial in trials for job in trial.history)
    times, scores = np.transpose(points)
    running_max = np.maximum.accumulate(scores)
    steps = list(zip(np.repeat(times, 2)[1:], np.repeat(running_max, 2)[:-1], strict=True))
    # A few very low scores would flatten the rest.
    min_score = float(np.quantile(scores, 0.15, method="lower"))
    series = [
        Series("one job", [p for p in points if p[1] >= min_score], MUTED_COLOR, "markers"),
        Series("best so far", [p for p in steps if p[1] >= min_score], style="line"),
    ]
    return _build_chart(series, "seconds", "validation score")


def build_learning_chart(
    trials: Sequence[Trial], curve_name: str, x_label: str, y_label: str
) -> Chart | None:
    """Plot one curve of `build_curves` for each trial. Return None if none has two points."""
    style: Literal["line", "both"] = "line" if curve_name == "loss" else "both"
    series = [
        Series(f"trial {trial.number}", points, color, style)
        for trial, color in zip(trials, COLORS, strict=False)
        if (points := [p for p in build_curves(trial)[curve_name] if math.isfinite(p[1])])
    ]
    has_curve = any(len(item.points) > 1 for item in series)
    return _build_chart(series, x_label, y_label) if has_curve else None


def build_trade_off_chart(points_by_beta: dict[float, Point]) -> Chart | None:
    """Plot (recall, precision) for each beta. Return None if all points coincide."""
    betas_by_point: dict[Point, list[float]] = {}
    for beta, point in points_by_beta.items():
        betas_by_point.setdefault(point, []).append(beta)
    if len(betas_by_point) < 2:
        return None
    annotations = [
        f"β {betas[0]:g}" + (f" to {betas[-1]:g}" if len(betas) > 1 else "")
        for betas in betas_by_point.values()
    ]
    series = Series("", list(betas_by_point), annotations=annotations)
    return _build_chart([series], "recall", "precision", padding=0.18)


def build_precision_recall_chart(curves: Sequence[ClassCurve]) -> Chart:
    """Plot each class's curve, with a ring at its operating point and dashes at its floors."""
    min_precision = min(y for c in curves for _, y in (*c.points, c.operating_point))
    series = []
    for curve, color in zip(curves, COLORS, strict=False):
        series.append(Series(curve.name, curve.points, color, "line"))
        series.append(Series("", [curve.operating_point], color, "ring"))
        for metric, value in curve.floors.items():
            is_vertical = metric == "recall"
            ends = [(value, min_precision), (value, 1)] if is_vertical else [(0, value), (1, value)]
            series.append(Series("", ends, color, "dashed"))
    return _build_chart(series, "recall", "precision", extent=[(0, 0.9), (1, 1)])


def build_reliability_chart(
    confidences: Sequence[float], frequencies: Sequence[float], counts: Sequence[int]
) -> Chart:
    """Plot the observed frequency in each bin against its mean probability."""
    points = list(zip(confidences, frequencies, strict=True))
    is_large = [count >= MIN_RELIABLE_BIN_COUNT for count in counts]
    series = [
        Series("perfect", [(0, 0), (1, 1)], MUTED_COLOR, "dashed"),
        Series("observed", [p for p, large in zip(points, is_large, strict=True) if large]),
        Series(
            f"fewer than {MIN_RELIABLE_BIN_COUNT} predictions",
            [p for p, large in zip(points, is_large, strict=True) if not large],
            COLORS[1],
            "markers",
        ),
    ]
    return _build_chart(series, "predicted probability", "observed frequency")


def build_latency_chart(trials: Sequence[Trial], summary: Summary) -> Chart | None:
    """Plot score against latency for each trial and the saved model, if any trial was timed."""
    points = [(t.latency_ms, t.score) for t in trials if t.latency_ms and t.score is not None]
    if not points or summary.latency_ms is None:
        return None
    series = [Series("one network of a trial", points, MUTED_COLOR, "markers")]
    if not summary.searched_for:  # otherwise its score is for another objective
        series.append(
            Series("best.keras", [(summary.latency_ms, summary.rule.val_fbeta)], style="ring")
        )
    if limit := summary.max_latency_ms:
        scores = [y for item in series for _, y in item.points]
        ends = [(limit, min(scores)), (limit, max(scores))]
        series.append(Series("search.max_latency_ms", ends, COLORS[1], "dashed"))
    origin = (0, points[0][1])
    return _build_chart(series, "milliseconds at batch size 1", "validation score", extent=[origin])


def build_heatmap(matrix: np.ndarray) -> tuple[int, list[tuple[int, int, float]]]:
    """Return the side of a binned confusion matrix, and (row, column, opacity) of its cells."""
    starts = np.arange(0, len(matrix), math.ceil(len(matrix) / MAX_HEATMAP_SIDE))
    binned = np.add.reduceat(np.add.reduceat(matrix, starts, axis=0), starts, axis=1)
    opacities = compute_opacities(binned)
    cells = np.argwhere(binned).tolist()
    return len(binned), [(row, column, float(opacities[row, column])) for row, column in cells]


def compute_opacities(matrix: np.ndarray) -> np.ndarray:
    """Return the square root of each cell's fraction of its row, so that rare errors show."""
    return np.sqrt(matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))


def _build_chart(
    series: list[Series],
    x_label: str,
    y_label: str,
    padding: float = 0.05,
    extent: Sequence[Point] = (),
) -> Chart:
    """Convert data coordinates to SVG coordinates, on axes that also cover the points `extent`."""
    series = [item for item in series if len(item.points)]
    point_lists = [extent, *(item.points for item in series)]
    values = np.concatenate([np.reshape(points, (-1, 2)) for points in point_lists])
    low, high = values.min(axis=0), values.max(axis=0)
    margin = np.where(high > low, padding * (high - low), 0.01 * np.maximum(np.abs(high), 1))
    low, high = low - margin, high + margin
    origin = np.array([PLOT_LEFT, PLOT_BOTTOM])
    scale = (np.array([PLOT_RIGHT, PLOT_TOP]) - origin) / (high - low)

    def build_axis(index: int, label: str) -> Axis:
        ticks = [
            (
                round(float(origin[index] + (tick - low[index]) * scale[index]), 1),
                _format_tick(tick),
            )
            for tick in _choose_ticks(low[index], high[index])
        ]
        return Axis(label, ticks)

    def convert_points(item: Series) -> Series:
        points = origin + (np.reshape(item.points, (-1, 2)) - low) * scale
        return replace(item, points=points.round(1).tolist())

    return Chart(build_axis(0, x_label), build_axis(1, y_label), list(map(convert_points, series)))


def _choose_ticks(low: float, high: float) -> list[float]:
    """Return the multiples of 1, 2 or 5 times a power of ten that lie in the range."""
    min_step = (high - low) / MAX_TICK_COUNT
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _format_tick(value: float) -> str:
    for divisor, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= divisor:
            return f"{value / divisor:g}{suffix}"
    return f"{value:g}"
