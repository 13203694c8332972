"""Fitting the threshold between two classes, or one threshold for each label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fbeta_tuner.metrics.decision import (
    CROSS_FITTING_FOLD_COUNT,
    THRESHOLD,
    DecisionRule,
    assign_folds,
    compute_log_scores,
    create_default_rule,
)
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.histograms import ThresholdCounts, count_at_thresholds

# A label with this many positives gets the mean of its own threshold and the shared one.
SHRINKAGE_SUPPORT = 3.0
MICRO_ITERATION_COUNT = 4
SAMPLES_SHIFTS = np.linspace(-2, 2, 17)  # of all thresholds together, in log odds


def fit_binary_threshold(
    fbeta_spec: FBetaSpec,
    betas: Sequence[float],
    y_true: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None,
    cautious: bool,
) -> list[DecisionRule]:
    """Fit a rule for two classes at each of `betas`. See `fit_decision_rule`."""
    log_odds = np.diff(compute_log_scores(probabilities, False), axis=1)
    folds = assign_folds(y_true, groups)
    counts = count_at_thresholds(y_true[:, None] == 1, log_odds, folds, cautious)
    positive = np.stack(
        np.broadcast_arrays(counts.true_positives, counts.support, counts.predicted_positives), -1
    )
    row_count = counts.predicted_positives[..., :1, None]
    negative = row_count - positive
    negative[..., 0] = negative[..., 1] - (positive[..., 2] - positive[..., 0])
    class_counts = np.stack([negative, positive], axis=-1)

    def fit_rule(spec: FBetaSpec) -> DecisionRule:
        rule = create_default_rule(spec, y_true, probabilities)
        if y_true.min() == y_true.max():
            return rule
        scores = spec.score_counts(class_counts, np.ones(2, bool))
        thresholds = _select_thresholds(counts, scores)
        y_pred = (log_odds > thresholds[folds])[:, 0].astype(int)
        score = spec.score_predictions(y_true, y_pred, 2)
        # No error is left to remove, so moving the threshold could only add one.
        if cautious and rule.fbeta == 1:
            return rule
        return replace(rule, kind=THRESHOLD, offsets=(0.0, -thresholds[-1].item()), fbeta=score)

    return [fit_rule(replace(fbeta_spec, beta=beta)) for beta in betas]


def fit_label_thresholds(
    fbeta_spec: FBetaSpec,
    betas: Sequence[float],
    y_true: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None,
    cautious: bool,
) -> list[DecisionRule]:
    """Fit a multi-label rule at each of `betas`. See `fit_decision_rule`."""
    log_odds, folds = compute_log_scores(probabilities, True), assign_folds(y_true, groups)
    counts = count_at_thresholds(y_true > 0, log_odds, folds, cautious)

    def fit_rule(spec: FBetaSpec) -> DecisionRule:
        if spec.average in ("micro", "samples"):
            scores = _compute_micro_gains(spec, counts)
        else:
            scores = spec.score_per_class(
                counts.true_positives, counts.support, counts.predicted_positives
            )
        thresholds = _select_thresholds(counts, scores)
        if cautious:
            thresholds = _shrink_thresholds(thresholds, counts.support[..., 0])
        thresholds = thresholds.astype(log_odds.dtype)
        if spec.average == "samples":
            thresholds += _fit_samples_shift(spec, y_true, log_odds - thresholds[folds], folds)
        y_pred = (log_odds >= thresholds[folds]).view(np.uint8)
        return replace(
            create_default_rule(spec, y_true, probabilities),
            offsets=tuple((-thresholds[-1]).tolist()),
            fbeta=spec.score_predictions(y_true, y_pred, y_true.shape[1]),
        )

    return [fit_rule(replace(fbeta_spec, beta=beta)) for beta in betas]


def _select_thresholds(counts: ThresholdCounts, scores: np.ndarray) -> np.ndarray:
    """Return the best thresholds, shape (fold_count + 1, label_count). A tie gives its middle."""
    tie_counts = np.cumsum(scores >= scores.max(axis=-1, keepdims=True) - 1e-12, axis=-1)
    indices = (2 * tie_counts >= tie_counts[..., -1:]).argmax(axis=-1)
    return counts.thresholds[np.arange(len(counts.thresholds)), indices]


def _shrink_thresholds(thresholds: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Move the thresholds of labels with few positives towards the weighted mean of all."""
    weights = support**2 / (support**2 + SHRINKAGE_SUPPORT**2)
    shared = np.vecdot(weights, thresholds) / np.maximum(weights.sum(axis=-1), 1)
    return weights * thresholds + (1 - weights) * shared[:, None]


def _compute_micro_gains(fbeta_spec: FBetaSpec, counts: ThresholdCounts) -> np.ndarray:
    """Return per-label scores whose maxima together maximize the micro average.

    The average is a ratio of sums, so at its optimum F each label maximizes its true positives
    minus F / (1 + beta^2) times its predictions. Iterating on F is Dinkelbach's method.
    """
    spec = replace(fbeta_spec, average="micro")
    score = np.full(CROSS_FITTING_FOLD_COUNT + 1, 0.5)
    for _ in range(MICRO_ITERATION_COUNT):
        prediction_cost = score[:, None, None] / (1 + spec.beta**2)
        gains = counts.true_positives - prediction_cost * counts.predicted_positives
        best = gains.argmax(axis=-1, keepdims=True)
        true_positives, predicted_positives = (
            np.take_along_axis(values, best, axis=-1)
            for values in (counts.true_positives, counts.predicted_positives)
        )
        score = spec.score_counts(
            np.stack([true_positives, counts.support, predicted_positives], axis=1)[..., 0]
        )
    return gains


def _fit_samples_shift(
    fbeta_spec: FBetaSpec, y_true: np.ndarray, margins: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Return the shift that maximizes the samples average, shape (fold_count + 1, 1)."""
    columns = list(fbeta_spec.labels or range(y_true.shape[1]))
    is_positive, bin_count = y_true[:, columns] > 0, len(SAMPLES_SHIFTS) + 1
    cells = np.searchsorted(SAMPLES_SHIFTS, margins[:, columns], side="right")
    cells += np.arange(len(cells))[:, None] * bin_count

    def count_above_shifts(selected_cells: np.ndarray) -> np.ndarray:
        counts = np.bincount(selected_cells, minlength=len(cells) * bin_count)
        return np.cumsum(counts.reshape(-1, bin_count)[:, :0:-1], axis=1)[:, ::-1]

    row_scores = fbeta_spec.score_per_class(
        count_above_shifts(cells[is_positive]),
        is_positive.sum(axis=1, keepdims=True),
        count_above_shifts(cells.ravel()),
    )
    is_included = folds != np.arange(CROSS_FITTING_FOLD_COUNT + 1)[:, None]
    tie_penalty = 1e-9 * np.abs(SAMPLES_SHIFTS)
    return SAMPLES_SHIFTS[(is_included @ row_scores - tie_penalty).argmax(axis=1), None]
