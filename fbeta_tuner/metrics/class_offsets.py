"""Fitting one offset for each of three or more exclusive classes.

Offsets that maximize the observed score overfit the few rows of a rare class. These maximize a
smoothed score: each label is mixed with its expectation under a small calibration model, and the
argmax is replaced by a sharp softmax.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fbeta_tuner.metrics.calibration import estimate_log_frequencies
from fbeta_tuner.metrics.decision import (
    CROSS_FITTING_FOLD_COUNT,
    PER_CLASS_OFFSETS,
    DecisionRule,
    assign_folds,
    compute_log_scores,
    create_default_rule,
)
from fbeta_tuner.metrics.formula import FBetaSpec

SHARPNESS = 3.0  # of the softmax that stands for the argmax, relative to calibrated logits
# With this many rows in the rarest scored class, labels and expectations have equal weight.
EQUAL_WEIGHT_SUPPORT = 50
# The argmax is kept unless offsets are expected to remove this fraction of its error, and a row.
MIN_RELATIVE_GAIN = 0.015
STEP_SIZE = 1.6  # in sharpened logits; larger steps oscillate
DAMPING_ROWS = 0.3  # keeps a class with almost no row near its boundary from drifting
BIAS_DEVIATION = 0.2  # of the Gaussian prior on each class's calibration bias
MIN_LOG_SCORE = -20.0  # limits the influence of a probability of 0 on the calibration
MAX_CALIBRATION_STEPS, INITIAL_STEP_COUNT, FOLD_STEP_COUNT = 12, 10, 4
# Frequent classes are sampled down to about this many scores in all, or this many rows each.
MAX_FITTING_SCORES, MIN_ROWS_PER_CLASS = 200_000, 3


def fit_class_offsets(
    fbeta_spec: FBetaSpec,
    betas: Sequence[float],
    y_true: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None,
    cautious: bool,
) -> list[DecisionRule]:
    """Fit a rule at each of `betas`. See `fit_decision_rule`."""
    class_count = probabilities.shape[1]
    log_scores, folds = compute_log_scores(probabilities, False), assign_folds(y_true, groups)
    support = np.bincount(y_true, minlength=class_count)
    rows, row_weights = _sample_rows(y_true, support)
    # Class-major arrays make the reductions over classes several times faster.
    sample = np.ascontiguousarray(log_scores[rows].T, np.float32)
    one_hot = (y_true[rows] == np.arange(class_count)[:, None]).astype(np.float32)
    # Each fold is excluded in turn, and then none is.
    is_included = folds[rows] != np.arange(CROSS_FITTING_FOLD_COUNT + 1)[:, None]
    fold_weights = (is_included * row_weights).astype(np.float32)
    slope, expectations = _calibrate(sample, one_hot, support, fold_weights)
    scored_support = one_hot.sum(axis=1)[list(fbeta_spec.labels or range(class_count))]
    rarest = min(scored_support[scored_support > 0], default=0)
    label_weight = float(rarest / (rarest + EQUAL_WEIGHT_SUPPORT)) if cautious else 1.0
    targets = [label_weight * one_hot + (1 - label_weight) * values for values in expectations]
    sharpness = SHARPNESS * slope
    sample *= sharpness

    def fit_rule(spec: FBetaSpec) -> DecisionRule:
        rule = create_default_rule(spec, y_true, probabilities)
        objective = _SmoothedScore(spec, sample)
        initial = objective.maximize(
            np.zeros(class_count), expectations[-1], fold_weights[-1], INITIAL_STEP_COUNT
        )
        offsets = np.array(
            [
                objective.maximize(initial, fold_targets, weights, FOLD_STEP_COUNT)
                for fold_targets, weights in zip(targets, fold_weights, strict=True)
            ]
        )
        expected_default, expected = (
            objective.score_argmax(values, expectations[-1], fold_weights[-1])
            for values in (0 * initial, offsets[-1])
        )
        offsets = (offsets - np.median(offsets, axis=1, keepdims=True)) / sharpness
        y_pred = (log_scores + offsets.astype(log_scores.dtype)[folds]).argmax(axis=1)
        score = spec.score_predictions(y_true, y_pred, class_count)
        gain = label_weight * (score - rule.fbeta)
        gain += (1 - label_weight) * (expected - expected_default)
        min_gain = MIN_RELATIVE_GAIN * (1 - expected_default) + 1 / len(y_true)
        if rule.fbeta == 1 or gain <= cautious * min_gain:
            return rule
        final_offsets = tuple(offsets[-1].tolist())
        return replace(rule, kind=PER_CLASS_OFFSETS, offsets=final_offsets, fbeta=score)

    return [fit_rule(replace(fbeta_spec, beta=beta)) for beta in betas]


class _SmoothedScore:
    """The score of softmax(logits + offsets) on soft targets, both (class_count, row_count)."""

    def __init__(self, fbeta_spec: FBetaSpec, logits: np.ndarray) -> None:
        self._fbeta_spec, self._logits = fbeta_spec.fill_labels(len(logits)), logits

    def maximize(
        self, offsets: np.ndarray, targets: np.ndarray, weights: np.ndarray, step_count: int
    ) -> np.ndarray:
        """Return `offsets` after `step_count` steps of normalized gradient ascent."""
        support = targets @ weights
        for _ in range(step_count):
            decisions = _compute_softmax(self._logits + offsets.astype(np.float32)[:, None])
            hits = decisions * targets
            hit_values, prediction_values = self._compute_gradients(
                hits @ weights, support, decisions @ weights
            )
            utilities = hit_values * hits + prediction_values * decisions
            utilities -= decisions * utilities.sum(axis=0)
            # The ratio is from -1 to 1, whatever the class's size and the objective's scale.
            damping = DAMPING_ROWS * weights.max() * hit_values[:, 0] + 1e-20
            offsets = offsets + STEP_SIZE * (utilities @ weights) / (
                np.abs(utilities) @ weights + damping
            )
        return offsets

    def score_argmax(self, offsets: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        """Return the score of the argmax, without smoothing."""
        y_pred, class_count = (self._logits + offsets[:, None]).argmax(axis=0), len(offsets)
        hits = np.bincount(y_pred, weights * targets[y_pred, np.arange(len(y_pred))], class_count)
        counts = np.array([hits, targets @ weights, np.bincount(y_pred, weights, class_count)])
        return float(self._fbeta_spec.score_counts(counts))

    def _compute_gradients(
        self, hits: np.ndarray, support: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        """Return the score's derivatives by `hits` and `predictions`, (2, class_count, 1)."""
        spec = self._fbeta_spec
        class_weights = np.isin(np.arange(len(hits)), spec.labels or ()).astype(np.float32)
        if spec.average == "micro":
            hits, support, predictions = (c @ class_weights for c in (hits, support, predictions))
        elif spec.average == "weighted":
            class_weights *= support
        # The score of one true positive is the reciprocal of F-beta's denominator.
        reciprocals = spec.score_per_class(1.0, support + 1e-3, predictions + 1e-3)
        hit_values = class_weights * reciprocals
        prediction_values = -hit_values * hits * reciprocals / (1 + spec.beta**2)
        return np.array([hit_values, prediction_values], np.float32)[..., None]


def _sample_rows(y_true: np.ndarray, support: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a class-stratified sample, and their inverse sampling rates."""
    if len(y_true) * len(support) <= MAX_FITTING_SCORES:
        return np.arange(len(y_true)), np.ones(len(y_true))
    row_limit = max(MAX_FITTING_SCORES // len(support) ** 2, MIN_ROWS_PER_CLASS)
    rates = np.minimum(row_limit / np.maximum(support, 1), 1)[y_true]
    rows = np.flatnonzero(np.random.default_rng(0).random(len(y_true)) < rates)
    return rows, 1 / rates[rows]


def _calibrate(
    log_scores: np.ndarray, one_hot: np.ndarray, support: np.ndarray, fold_weights: np.ndarray
) -> tuple[float, list[np.ndarray]]:
    """Fit softmax(slope * log_scores + biases) by Newton's method, for each row of `fold_weights`.

    Returns:
        The slope on all rows, and each fit's probabilities, shape (class_count, row_count).
    """
    x, class_count = np.maximum(log_scores, MIN_LOG_SCORE), len(support)
    # The prior lets the biases follow the class frequencies, which undoes class balancing.
    log_support = estimate_log_frequencies(support)
    precision = np.eye(class_count + 1)
    precision[1:, 1:] -= np.outer(log_support, log_support) / (
        BIAS_DEVIATION**2 + log_support @ log_support
    )
    precision[1:, 1:] /= BIAS_DEVIATION**2
    prior_mean = np.append(1.0, np.zeros(class_count))

    def predict(parameters: np.ndarray) -> np.ndarray:
        values = parameters.astype(np.float32)
        return _compute_softmax(values[0] * x + values[1:, None])

    parameters, weights = prior_mean, fold_weights[-1]
    for step_index in range(MAX_CALIBRATION_STEPS):
        fitted = predict(parameters)
        centered, weighted = x - (fitted * x).sum(axis=0), fitted * weights
        hessian = precision.copy()
        hessian[0, 0] += (weighted * centered**2).sum()
        hessian[0, 1:] = hessian[1:, 0] = (weighted * centered).sum(axis=1)
        hessian[1:, 1:] += np.diag(weighted.sum(axis=1)) - weighted @ fitted.T
        residuals = one_hot - fitted
        gradients = np.vstack([(residuals * x).sum(axis=0), residuals]) @ fold_weights.T
        gradients = gradients - (precision @ (parameters - prior_mean))[:, None]
        steps = np.linalg.solve(hessian, gradients).T
        # Far from the optimum a full step overshoots, and the slope must stay positive.
        step_size = max(2 * abs(steps[-1, 0]) / parameters[0], np.abs(steps[-1, 1:]).max() / 2)
        if step_size < 0.05 or step_index == MAX_CALIBRATION_STEPS - 1:
            break
        parameters = parameters + steps[-1] / max(step_size, 1)
    # Near the optimum on all rows, one step reaches the optimum without a fold.
    steps *= (weights.sum() / np.maximum(fold_weights.sum(axis=1), 1))[:, None] / max(step_size, 1)
    return max(float(parameters[0]), 0.25), [predict(parameters + step) for step in steps]


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the first axis, overwriting `logits`."""
    logits -= logits.max(axis=0)
    # Subnormal results would make every later operation many times slower.
    np.exp(np.maximum(logits, -30, out=logits), out=logits)
    logits /= logits.sum(axis=0)
    return logits
