"""The data of precision-recall curves and reliability diagrams."""

from dataclasses import dataclass

import numpy as np

MAX_CURVE_POINTS = 200
RELIABILITY_BIN_COUNT = 15


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """One class's precision and recall by descending threshold, each of shape (point_count,)."""

    precision: np.ndarray
    recall: np.ndarray
    thresholds: np.ndarray


@dataclass(frozen=True)
class Reliability:
    """Predicted probabilities against observed frequencies, in the non-empty equal-width bins.

    Attributes:
        error: The expected calibration error: the mean absolute difference, weighted by count.
        confidences: The mean probability in each bin.
        frequencies: The fraction of each bin's events that occurred.
        counts: The number of events in each bin.
    """

    error: float
    confidences: tuple[float, ...]
    frequencies: tuple[float, ...]
    counts: tuple[int, ...]


def compute_precision_recall_curve(
    is_positive: np.ndarray, values: np.ndarray
) -> PrecisionRecallCurve:
    """Return the curve of `values >= threshold`. Both arguments have shape (row_count,)."""
    thresholds = np.unique(values[is_positive])
    if len(thresholds) > MAX_CURVE_POINTS:
        thresholds = thresholds[np.linspace(0, len(thresholds) - 1, MAX_CURVE_POINTS).astype(int)]
    thresholds = thresholds[::-1]
    true_positives, predicted_positives = (
        len(selected) - np.searchsorted(np.sort(selected), thresholds)
        for selected in (values[is_positive], values)
    )
    recall = true_positives / max(is_positive.sum(), 1)
    return PrecisionRecallCurve(true_positives / predicted_positives, recall, thresholds)


def compute_reliability(outcomes: np.ndarray, probabilities: np.ndarray) -> Reliability:
    """Bin events by their probability. `outcomes` are booleans of the same shape."""
    bins = np.minimum(probabilities.ravel() * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1)
    bins = bins.astype(int)
    counts = np.bincount(bins)
    expected, observed = (
        np.bincount(bins, values.ravel())[counts > 0] for values in (probabilities, outcomes)
    )
    counts = counts[counts > 0]
    return Reliability(
        float(np.abs(expected - observed).sum() / counts.sum()),
        tuple((expected / counts).tolist()),
        tuple((observed / counts).tolist()),
        tuple(counts.tolist()),
    )
