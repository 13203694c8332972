"""Converting a saved model's scores to probabilities. Only `build_layers` imports Keras.

The calibrator removes the rule's offsets, applies an increasing piecewise linear function to the
log scores, and adds a bias for each class. The function undoes over-confidence and label
smoothing, and the biases undo class balancing. With few rows, the penalties reduce it to
temperature scaling with a correction by class frequency.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp, softmax

from fbeta_tuner.metrics.decision import LOG_EPSILON, compute_log_scores
from fbeta_tuner.metrics.formula import encode_indicators

SEGMENT_COUNT = 8
MAX_LOG_SCORE = 15.0  # a float32 score cannot resolve larger log odds
MIN_LOG_SCORE = -30.0
# The standard deviations of the Gaussian priors.
LOG_SLOPE_DEVIATION, LOG_SLOPE_STEP_DEVIATION = 1.0, 0.4
FREQUENCY_WEIGHT_DEVIATION, BIAS_DEVIATION = 1.0, 0.3
# Larger validation sets are sampled down to this many scores, or this many rows.
MAX_FITTING_SCORES, MIN_FITTING_ROWS = 300_000, 2000


@dataclass(frozen=True)
class Calibrator:
    """A map from scores to probabilities. It has no effect on decisions.

    Attributes:
        offsets: The decision rule's offsets, which are subtracted first.
        knots: The ascending boundaries of the linear segments. Log scores are clipped to them.
        slopes: The slope of each segment.
        biases: Added to each class's result, before the softmax or the sigmoid.
        is_multilabel: Whether each column is a separate binary probability.
    """

    offsets: tuple[float, ...]
    knots: tuple[float, ...]
    slopes: tuple[float, ...]
    biases: tuple[float, ...]
    is_multilabel: bool = False

    def apply(self, scores: np.ndarray) -> np.ndarray:
        """Convert the saved model's scores to probabilities, both (row_count, class_count)."""
        log_scores = _remove_offsets(np.asarray(scores, float), self.offsets, self.is_multilabel)
        heights = np.cumsum([0, *(np.diff(self.knots) * self.slopes)])
        logits = np.interp(log_scores, self.knots, heights) + self.biases
        return expit(logits) if self.is_multilabel else softmax(logits, axis=1)

    def build_layers(self, scores: Any) -> Any:
        """Do what `apply` does to a Keras tensor, with stock layers and operations."""
        from keras import layers, ops

        x = ops.log(ops.maximum(scores, LOG_EPSILON))
        if self.is_multilabel:
            x = ops.minimum(x - ops.log(ops.maximum(1.0 - scores, LOG_EPSILON)), MAX_LOG_SCORE)
        x = layers.Rescaling(1.0, [-offset for offset in self.offsets])(x)
        if not self.is_multilabel:
            x = ops.log(ops.maximum(layers.Softmax()(x), LOG_EPSILON))
        segments = [
            layers.Rescaling(slope, -slope * low)(ops.clip(x, low, high))
            for low, high, slope in zip(self.knots, self.knots[1:], self.slopes, strict=False)
        ]
        logits = layers.Rescaling(1.0, list(self.biases))(sum(segments[1:], segments[0]))
        activation = "sigmoid" if self.is_multilabel else "softmax"
        return layers.Activation(activation, name="probabilities")(logits)


def fit_calibrator(
    y_true: np.ndarray, scores: np.ndarray, offsets: tuple[float, ...]
) -> Calibrator:
    """Fit a calibrator by penalized maximum likelihood.

    Args:
        y_true: Held-out class indices (row_count,), or multi-hot rows (row_count, class_count).
        scores: The scores after the decision rule, shape (row_count, class_count).
        offsets: The offsets of that rule.
    """
    from scipy.optimize import minimize  # slow to import, and `apply` does not need it

    (row_count, class_count), is_multilabel = scores.shape, y_true.ndim == 2
    indicators = encode_indicators(y_true, class_count)
    log_frequencies = estimate_log_frequencies(indicators.sum(axis=0))
    sample_size = max(MAX_FITTING_SCORES // class_count, MIN_FITTING_ROWS)
    rows = np.random.default_rng(0).permutation(row_count)[:sample_size]
    indicators = indicators[rows]
    log_scores = _remove_offsets(scores[rows].astype(float), offsets, is_multilabel)
    knots = _select_knots(log_scores, indicators)
    log_scores, widths = np.clip(log_scores, knots[0], knots[-1]), np.diff(knots)
    segment_count = len(widths)
    segments = np.searchsorted(knots[1:-1], log_scores)
    distances = log_scores - knots[segments]
    # The function is 0 at the middle knot, which keeps the slopes and the intercept uncorrelated.
    middle = segment_count // 2
    is_below = np.tri(segment_count, k=-1) - (np.arange(segment_count) < middle)
    # Like Platt, assume one pseudo-error, so that a perfect score does not give certainty.
    smoothing = 1 / (len(rows) + 2)
    targets = indicators * (1 - smoothing) + smoothing / class_count
    deviations = np.array([10.0, FREQUENCY_WEIGHT_DEVIATION, *[BIAS_DEVIATION] * class_count])

    def unpack_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        intercept, frequency_weight = parameters[segment_count : segment_count + 2]
        biases = knots[middle] + intercept + frequency_weight * log_frequencies
        return np.exp(parameters[:segment_count]), biases + parameters[segment_count + 2 :]

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, biases = unpack_parameters(parameters)
        logits = (is_below @ (slopes * widths))[segments] + slopes[segments] * distances + biases
        normalizers = (
            np.logaddexp(0, logits) if is_multilabel else logsumexp(logits, axis=1, keepdims=True)
        )
        residuals = np.exp(logits - normalizers) - targets
        segment_sums, distance_sums = (
            np.bincount(segments.ravel(), values.ravel(), segment_count)
            for values in (residuals, residuals * distances)
        )
        class_sums = residuals.sum(axis=0)
        slope_gradient = (segment_sums @ is_below * widths + distance_sums) * slopes
        gradient = [*slope_gradient, class_sums.sum(), class_sums @ log_frequencies, *class_sums]
        penalty_gradient = _multiply_by_prior_precision(parameters, segment_count, deviations)
        loss = normalizers.sum() - (targets * logits).sum() + parameters @ penalty_gradient / 2
        return loss, gradient + penalty_gradient

    initial = np.zeros(segment_count + len(deviations))
    bounds = [(-5, 5)] * segment_count + [(None, None)] * len(deviations)
    options = {"maxiter": 100, "ftol": 1e-7}
    result = minimize(compute_loss, initial, jac=True, bounds=bounds, options=options)
    slopes, biases = unpack_parameters(result.x)
    biases = biases - (slopes * widths)[:middle].sum()
    knot_values, slope_values, bias_values = (tuple(a.tolist()) for a in (knots, slopes, biases))
    return Calibrator(offsets, knot_values, slope_values, bias_values, is_multilabel)


def estimate_log_frequencies(support: np.ndarray) -> np.ndarray:
    """Return the log class frequencies minus their mean, without the share of Poisson noise."""
    mean = support.mean()
    reliability = max(1 - mean / max(support.var(), 1e-9), 0)
    log_frequencies = np.log(mean + reliability * (support - mean) + 0.5)
    return log_frequencies - log_frequencies.mean()


def _remove_offsets(
    scores: np.ndarray, offsets: tuple[float, ...], is_multilabel: bool
) -> np.ndarray:
    """Return the log scores from before the decision rule."""
    log_scores = np.minimum(compute_log_scores(scores, is_multilabel), MAX_LOG_SCORE) - offsets
    return log_scores if is_multilabel else log_scores - logsumexp(log_scores, 1, keepdims=True)


def _select_knots(log_scores: np.ndarray, indicators: np.ndarray) -> np.ndarray:
    """Return quantiles of `log_scores`, giving equal weight to true and to false classes."""
    positive_fraction = np.clip(indicators.mean(), 1e-9, 1 - 1e-9)
    weights = np.where(indicators, 1 - positive_fraction, positive_fraction)
    levels = np.arange(1, SEGMENT_COUNT) / SEGMENT_COUNT
    quantiles = np.quantile(log_scores, levels, weights=weights, method="inverted_cdf")
    inner_knots = np.clip(quantiles.round(2), MIN_LOG_SCORE, MAX_LOG_SCORE)
    return np.unique([MIN_LOG_SCORE, *inner_knots, MAX_LOG_SCORE])


def _multiply_by_prior_precision(
    parameters: np.ndarray, segment_count: int, deviations: np.ndarray
) -> np.ndarray:
    """Return the gradient of the quadratic penalty on log slopes, their steps and the biases."""
    log_slopes = parameters[:segment_count]
    steps = np.diff(log_slopes) / LOG_SLOPE_STEP_DEVIATION**2
    level = log_slopes.mean() / segment_count / LOG_SLOPE_DEVIATION**2
    slope_gradient = level - np.diff(steps, prepend=0, append=0)
    return np.concatenate([slope_gradient, parameters[segment_count:] / deviations**2])
