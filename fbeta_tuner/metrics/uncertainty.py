"""Standard errors and confidence intervals of F-beta, by the Bayesian bootstrap."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from fbeta_tuner.metrics.bootstrap import resample_counts, resample_row_sums, resample_scores
from fbeta_tuner.metrics.formula import FBetaSpec, count_outcomes

STANDARD_ERROR_RESAMPLES = 200
INTERVAL_RESAMPLES = 2000
# The pseudo-counts of false negatives, false positives and true positives in an interval.
PSEUDO_COUNTS = (0.6, 0.6, 1.0)


@dataclass(frozen=True)
class Intervals:
    """95% confidence intervals, each as (lower, upper).

    Attributes:
        overall: Of the averaged F-beta.
        precision: Of the precision, averaged in the same way.
        recall: Of the recall, averaged in the same way.
        classes: Of each class's F-beta, shape (class_count, 2).
    """

    overall: tuple[float, float]
    precision: tuple[float, float]
    recall: tuple[float, float]
    classes: np.ndarray


@dataclass(frozen=True)
class PairedDifference:
    """One model's score minus another's on the same rows, with its 95% confidence interval."""

    difference: float
    interval: tuple[float, float]
    standard_error: float


def estimate_standard_error(
    fbeta_spec: FBetaSpec,
    class_count: int,
    y_true: np.ndarray,
    y_pred: np.ndarray,
    baseline: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> float:
    """Return the standard error of the score of `y_pred`, or of its paired gain over `baseline`.

    Args:
        fbeta_spec: The objective.
        class_count: The number of classes.
        y_true: Class indices (row_count,), or multi-hot rows (row_count, class_count).
        y_pred: The predicted labels, encoded like `y_true`.
        baseline: Another model's predicted labels for the same rows.
        groups: Group ids, shape (row_count,), or None if the rows are independent.
    """
    predictions = [y_pred] if baseline is None else [y_pred, baseline]
    scores = resample_scores(
        fbeta_spec, class_count, y_true, predictions, groups, STANDARD_ERROR_RESAMPLES
    )
    return float(np.std(scores[0] if baseline is None else scores[0] - scores[1]))


def compute_paired_difference(
    fbeta_spec: FBetaSpec,
    class_count: int,
    y_true: np.ndarray,
    y_pred: np.ndarray,
    baseline: np.ndarray,
    groups: np.ndarray | None = None,
) -> PairedDifference:
    """Compare `y_pred` with `baseline`. The arguments are those of `estimate_standard_error`.

    The interval is a Student's t interval around the difference. A percentile interval would
    exclude 0 for models that differ on a single row, since every resample favors the same one.
    """
    predictions = [y_pred, baseline]
    score, baseline_score = (
        fbeta_spec.score_predictions(y_true, labels, class_count) for labels in predictions
    )
    scores = resample_scores(
        fbeta_spec, class_count, y_true, predictions, groups, INTERVAL_RESAMPLES
    )
    difference, standard_error = score - baseline_score, float(np.std(scores[0] - scores[1]))
    group_count = max(len(y_true) if groups is None else len(np.unique(groups)), 2)
    # The Bayesian bootstrap's variance is (n - 1) / (n + 1) of the unbiased one.
    factor = stdtrit(group_count - 1, 0.975) * math.sqrt((group_count + 1) / (group_count - 1))
    half_width = float(factor * standard_error)
    if groups is not None and (groups == groups[0]).all():
        half_width = math.inf
    interval = (max(difference - half_width, -1.0), min(difference + half_width, 1.0))
    return PairedDifference(difference, interval, standard_error)


def compute_intervals(
    fbeta_spec: FBetaSpec,
    class_count: int,
    y_true: np.ndarray,
    y_pred: np.ndarray,
    groups: np.ndarray | None = None,
) -> Intervals:
    """Return 95% intervals. The arguments are those of `estimate_standard_error`.

    A plain bootstrap gives [1, 1] to a class with 3 of 3 correct. So, as in a Clopper-Pearson
    interval, the lower bound adds one pseudo-error and the upper bound one pseudo-true-positive.
    """
    if y_true.ndim == 2:
        fbeta_spec = fbeta_spec.fill_labels(class_count)
    counts = resample_counts(class_count, y_true, [y_pred], groups, INTERVAL_RESAMPLES)[0]
    rng = np.random.default_rng(1)
    _, support, predicted_positives = count_outcomes(y_true, y_pred, class_count)
    is_present = support + predicted_positives > 0
    # A pseudo-observation has the weight of one row, or of the equally labelled rows of a group.
    observation_weight = 1.0
    if groups is not None:
        distinct_rows = np.unique(np.column_stack([groups, y_true]), axis=0)
        observation_weight = len(y_true) / len(distinct_rows)

    def add_pseudo_counts(class_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        false_negatives, false_positives, true_positives = observation_weight * rng.gamma(
            class_weights * np.reshape(PSEUDO_COUNTS, (3, 1, 1)),
            size=(3, INTERVAL_RESAMPLES, class_count),
        )
        errors = np.stack([0 * false_negatives, false_negatives, false_positives], axis=1)
        return counts + errors, counts + true_positives[:, None]

    def compute_bounds(spec: FBetaSpec, padded: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        lower, upper = (spec.score_counts(padded_counts, is_present) for padded_counts in padded)
        return np.array([np.quantile(lower, 0.025, axis=0), np.quantile(upper, 0.975, axis=0)])

    # An average divides one pseudo-observation among its classes, inversely to their support.
    selected = fbeta_spec.selected_labels
    is_scored = np.isin(np.arange(class_count), selected) if selected else is_present
    inverse_support = is_scored / np.maximum(support, 1)
    padded_for_average = add_pseudo_counts(inverse_support / inverse_support.sum())

    def compute_row_bounds(spec: FBetaSpec) -> np.ndarray:
        row_values = [spec.score_rows(y_true, y_pred), np.ones(len(y_true))]
        total, weight = resample_row_sums(row_values, groups, INTERVAL_RESAMPLES)
        pseudo_weight = observation_weight * rng.exponential(size=INTERVAL_RESAMPLES)
        lower, upper = np.array([total, total + pseudo_weight]) / (weight + pseudo_weight)
        return np.array([np.quantile(lower, 0.025), np.quantile(upper, 0.975)])

    def compute_average_interval(beta: float) -> tuple[float, float]:
        spec = replace(fbeta_spec, beta=beta)
        if spec.average == "samples":
            lower, upper = compute_row_bounds(spec).tolist()
        else:
            lower, upper = compute_bounds(spec, padded_for_average).tolist()
        score = spec.score_predictions(y_true, y_pred, class_count)
        return min(lower, score), max(upper, score)

    per_class_spec = FBetaSpec(fbeta_spec.beta, None)
    return Intervals(
        overall=compute_average_interval(fbeta_spec.beta),
        precision=compute_average_interval(0.0),
        recall=compute_average_interval(math.inf),
        classes=compute_bounds(per_class_spec, add_pseudo_counts(np.ones(class_count))).T,
    )
