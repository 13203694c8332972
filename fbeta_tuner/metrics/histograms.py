"""Confusion counts at every threshold, from histograms of log odds.

With few positives, the best threshold on the observed counts follows their noise. So the positives
in each bin are replaced by their expectation: a logistic regression, multiplied by the
kernel-smoothed ratio of observed to fitted counts (Hjort and Glad, 1995).
"""

from dataclasses import dataclass

import numpy as np

from fbeta_tuner.metrics.decision import CROSS_FITTING_FOLD_COUNT

BIN_COUNT = 128
MAX_LOG_ODDS = 20.0  # the outermost bins hold everything beyond, such as probabilities of 0 and 1
# The kernel's bandwidth, in standard deviations of the log odds, times positives ** -0.2.
BANDWIDTH_FACTOR = 2.0
# The mass of each class's labels that is given to the other, so that separable classes have a fit.
PSEUDO_COUNT = 0.1
MAX_NEWTON_STEPS = 25


@dataclass(frozen=True)
class ThresholdCounts:
    """Counts for each excluded fold, label and threshold.

    Along the first axis of the counts each fold is excluded in turn, and then none is.

    Attributes:
        thresholds: Ascending log odds, shape (label_count, BIN_COUNT + 1). The first predicts the
            label for every row, and the last for none.
        true_positives: Shape (fold_count + 1, label_count, BIN_COUNT + 1).
        predicted_positives: The same shape.
    """

    thresholds: np.ndarray
    true_positives: np.ndarray
    predicted_positives: np.ndarray

    @property
    def support(self) -> np.ndarray:
        """The number of positives, shape (fold_count + 1, label_count, 1)."""
        return self.true_positives[..., :1]


def count_at_thresholds(
    is_positive: np.ndarray, log_odds: np.ndarray, folds: np.ndarray, use_smoothing: bool
) -> ThresholdCounts:
    """Count outcomes at evenly spaced thresholds over each label's range.

    Args:
        is_positive: Booleans of shape (row_count, label_count).
        log_odds: The same shape.
        folds: The cross-fitting fold of each row, shape (row_count,).
        use_smoothing: Whether to return expected true positives, as opposed to observed ones.
    """
    # Reductions over the rows are several times faster if each label is contiguous.
    values = np.clip(log_odds.T, -MAX_LOG_ODDS, MAX_LOG_ODDS, order="C")
    label_count = len(values)
    low, high = values.min(axis=1) - 1e-3, values.max(axis=1) + 1e-3
    values -= low[:, None]
    values *= (BIN_COUNT / (high - low))[:, None]
    cells = values.astype(np.int32)
    cells += np.arange(label_count, dtype=np.int32)[:, None] * BIN_COUNT
    cells += (folds * label_count * BIN_COUNT).astype(np.int32)

    def build_histogram(selected_cells: np.ndarray) -> np.ndarray:
        shape = (CROSS_FITTING_FOLD_COUNT + 1, label_count, BIN_COUNT)  # the last fold is empty
        by_fold = np.bincount(selected_cells, minlength=np.prod(shape)).reshape(shape)
        return by_fold.sum(axis=0, dtype=float) - by_fold

    totals, positives = build_histogram(cells.ravel()), build_histogram(cells[is_positive.T])
    if use_smoothing:
        positives = _estimate_expected_positives(positives, totals)
    thresholds = np.linspace(low, high, BIN_COUNT + 1, axis=1)
    # The outermost thresholds must also decide new rows that lie slightly outside the range.
    thresholds[:, 0] = np.minimum(low, log_odds.min(axis=0)) - 1
    thresholds[:, -1] = np.maximum(high, log_odds.max(axis=0)) + 1
    return ThresholdCounts(thresholds, _sum_from_each_bin(positives), _sum_from_each_bin(totals))


def _sum_from_each_bin(counts: np.ndarray) -> np.ndarray:
    sums = np.zeros((*counts.shape[:-1], BIN_COUNT + 1))
    sums[..., :-1] = np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]
    return sums


def _estimate_expected_positives(positives: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Smooth histograms of shape (..., BIN_COUNT)."""
    bins, frequencies = np.arange(BIN_COUNT), totals[-1] / totals[-1].sum(axis=-1, keepdims=True)
    centered = bins - (frequencies @ bins)[:, None]
    deviation = np.sqrt((frequencies * centered**2).sum(axis=-1, keepdims=True) + 1)
    fitted = totals * _fit_logistic_regression(centered / deviation, positives, totals)
    support = np.maximum(positives[-1].sum(axis=-1, keepdims=True), 1)
    bandwidth = BANDWIDTH_FACTOR * deviation * support**-0.2
    padded_length = 2 * BIN_COUNT  # the convolution is circular
    distances = np.abs(np.fft.fftfreq(padded_length, 1 / padded_length))
    kernel = np.exp(-0.5 * (distances / bandwidth) ** 2)
    spectrum = np.fft.rfft([positives, fitted], padded_length) * np.fft.rfft(kernel)
    observed, expected = np.fft.irfft(spectrum)[..., :BIN_COUNT] + 1e-2
    return np.minimum(fitted * observed / expected, totals)


def _fit_logistic_regression(
    x: np.ndarray, positives: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Return the fitted probability of each bin, by Newton's method on all histograms at once."""
    negatives = totals - positives
    positive_count, negative_count = (c.sum(axis=-1, keepdims=True) for c in (positives, negatives))
    targets = positives + PSEUDO_COUNT * (
        negatives / (negative_count + 1) - positives / (positive_count + 1)
    )
    intercept = np.log((positive_count + PSEUDO_COUNT) / (negative_count + PSEUDO_COUNT))
    slope = np.zeros_like(intercept)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = 1 / (1 + np.exp(np.minimum(-intercept - slope * x, 50)))
        expected = totals * probabilities
        residuals, weights = targets - expected, expected * (1 - probabilities) + 1e-9
        # Centering x at its weighted mean makes the Hessian diagonal.
        total_weight = weights.sum(axis=-1, keepdims=True)
        mean = np.vecdot(weights, x)[..., None] / total_weight
        centered = x - mean
        slope_step = (np.vecdot(residuals, centered) / np.vecdot(weights, centered**2))[..., None]
        level_step = residuals.sum(axis=-1, keepdims=True) / total_weight
        # Far from the optimum, a full step overshoots.
        step_size = np.maximum(np.abs(slope_step) / (1 + np.abs(slope)), np.abs(level_step) / 2)
        if step_size.max() < 0.01:
            break
        damping = np.maximum(step_size, 1)
        slope += slope_step / damping
        intercept += (level_step - slope_step * mean) / damping
    return probabilities
