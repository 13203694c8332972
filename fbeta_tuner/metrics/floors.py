"""Moving a decision rule until it meets required recalls and precisions with 90% confidence.

The bounds are Clopper-Pearson bounds. For recall that is the Neyman-Pearson threshold of Tong,
Feng and Li (2018), which is exact for any score distribution.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betainc, betaincinv

from fbeta_tuner.metrics.decision import (
    ARGMAX,
    PER_CLASS_OFFSETS,
    THRESHOLD,
    DecisionRule,
    Floor,
    FloorResult,
    compute_log_scores,
)
from fbeta_tuner.metrics.formula import FBetaSpec

CONFIDENCE = 0.9
# Precision is not monotonic in the threshold, so trying every threshold acts like several tests.
PRECISION_TEST_COUNT = 4
MAX_SWEEP_COUNT = 30  # over the classes, whose offsets interact if they are exclusive
MAX_OFFSET = 75.0  # above the largest log score, and far from overflowing an exponential
MAX_FALLBACK_THRESHOLDS = 200  # the thresholds compared when none meets the floors
RECALL_PRIORITY = 100.0  # if both cannot be met, meet the recall and report the best precision


def apply_floors(
    rule: DecisionRule,
    fbeta_spec: FBetaSpec,
    floors: Sequence[Floor],
    y_true: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None = None,
    candidate_count: int = 1,
) -> DecisionRule:
    """Return the rule nearest to `rule` that meets `floors`, or else the one that comes closest.

    Expected F-beta decreases with the distance from the unconstrained threshold, so the nearest
    threshold that meets the floors is the best one.

    Args:
        rule: The unconstrained rule.
        fbeta_spec: The objective.
        floors: Each must hold with 90% confidence.
        y_true: Class indices (row_count,), or multi-hot rows (row_count, class_count).
        probabilities: Shape (row_count, class_count).
        groups: Group ids, shape (row_count,), or None if the rows are independent.
        candidate_count: The number of models among which one is selected on these rows.
    """
    if not floors:
        return rule
    log_scores = compute_log_scores(probabilities, rule.is_multilabel)
    group_indices = None if groups is None else np.unique(groups, return_inverse=True)[1]
    floors_by_class: dict[int, list[Floor]] = {}
    for floor in floors:
        floors_by_class.setdefault(floor.class_index, []).append(floor)

    def create_curve(class_index: int, offsets: np.ndarray) -> _ClassCurve:
        margins = log_scores[:, class_index] + offsets[class_index]
        if rule.is_multilabel:
            is_positive = y_true[:, class_index] > 0
        else:
            is_positive = y_true == class_index
            margins -= np.delete(log_scores + offsets, class_index, axis=1).max(axis=1)
        return _ClassCurve(is_positive, margins, group_indices, candidate_count)

    def measure_rule(offsets: np.ndarray) -> DecisionRule:
        curves = {index: create_curve(index, offsets) for index in floors_by_class}
        results = tuple(curves[floor.class_index].measure_floor(floor) for floor in floors)
        return replace(rule, offsets=tuple(offsets.tolist()), floors=results)

    offsets = np.array(rule.offsets)
    candidates = [measure_rule(offsets)]
    if candidates[0].meets_floors:
        return candidates[0]
    are_classes_coupled = not rule.is_multilabel and len(floors_by_class) > 1
    for _ in range(MAX_SWEEP_COUNT if are_classes_coupled else 1):
        for class_index, class_floors in floors_by_class.items():
            offsets[class_index] -= create_curve(class_index, offsets).find_threshold(class_floors)
        offsets = np.clip(offsets, -MAX_OFFSET, MAX_OFFSET)
        candidates.append(measure_rule(offsets))
        if candidates[-1].meets_floors or candidates[-1] in candidates[:-1]:
            break
    best = max(candidates if are_classes_coupled else candidates[1:], key=lambda c: c.ranking_score)
    score = fbeta_spec.score_predictions(y_true, best.predict(probabilities), len(offsets))
    kind = rule.kind
    if not rule.is_multilabel and (kind == ARGMAX or len(offsets) > 2):
        kind = THRESHOLD if len(offsets) == 2 else PER_CLASS_OFFSETS
    # The score on the fitting rows is optimistic, and a constraint cannot improve the optimum.
    return replace(best, kind=kind, fbeta=min(score, rule.fbeta))


def count_required_positives(floor: Floor, candidate_count: int) -> int:
    """Return the fewest independent positives with which a perfect model meets `floor`."""
    return math.ceil(math.log(_get_error_rate(floor, candidate_count)) / math.log(floor.required))


def compute_highest_bound(floor: Floor, positive_count: float, candidate_count: int) -> float:
    """Return the lower bound of a perfect model on `positive_count` independent positives."""
    return _get_error_rate(floor, candidate_count) ** (1 / positive_count) if positive_count else 0


def count_independent_rows(groups: np.ndarray) -> float:
    """Return Kish's effective number of rows, if the rows of a group have equal outcomes."""
    sizes = np.unique(groups, return_counts=True)[1]
    return len(groups) ** 2 / max(float(sizes @ sizes), 1)


def _get_error_rate(floor: Floor, candidate_count: int) -> float:
    """Return the Bonferroni-corrected probability that a bound is above the true value."""
    test_count = candidate_count * (PRECISION_TEST_COUNT if floor.metric == "precision" else 1)
    return (1 - CONFIDENCE) / test_count


class _ClassCurve:
    """One class's outcomes at every threshold. Index k predicts the k highest margins."""

    def __init__(
        self,
        is_positive: np.ndarray,
        margins: np.ndarray,
        group_indices: np.ndarray | None,
        candidate_count: int,
    ) -> None:
        order = np.argsort(-margins)
        self._margins, self._candidate_count = margins[order].astype(float), candidate_count
        self._true_positives = np.append(0, np.cumsum(is_positive[order]))
        self._current_index = int((margins >= 0).sum())
        self._independent_positives = float(is_positive.sum())
        self._independent_predictions = np.arange(len(margins) + 1.0)
        if group_indices is not None:
            self._independent_positives = count_independent_rows(group_indices[is_positive])
            # A group's n-th row adds 2n - 1 to the sum of the squared group sizes.
            by_group = np.argsort(group_indices[order], kind="stable")
            sorted_groups = group_indices[order][by_group]
            ranks = np.arange(len(margins)) - np.searchsorted(sorted_groups, sorted_groups)
            squared_sizes = np.cumsum(2 * ranks[np.argsort(by_group)] + 1)
            self._independent_predictions[1:] **= 2
            self._independent_predictions[1:] /= squared_sizes

    def measure_floor(self, floor: Floor) -> FloorResult:
        """Return the result at the current threshold, a margin of 0."""
        index = np.array([self._current_index])
        estimate, bound = self._estimate_rates(floor, index)[0], self._compute_bounds(floor, index)
        is_met = bool(bound[0] >= floor.required)
        return FloorResult(
            floor.metric, floor.class_index, floor.required, estimate.item(), bound.item(), is_met
        )

    def find_threshold(self, floors: Sequence[Floor]) -> float:
        """Return the margin nearest to 0 that meets `floors`, or the one that comes closest."""
        padded = np.concatenate([self._margins[:1] + 2, self._margins, self._margins[-1:] - 2])
        # A threshold needs a gap that float32 rounding in the saved model cannot cross.
        indices = np.flatnonzero(padded[:-1] - padded[1:] > 1e-5)
        feasible = indices = np.union1d(indices, [self._current_index])
        for floor in floors:
            rates, sizes = self._estimate_rates(floor, feasible)
            is_possible = (rates > floor.required) & (sizes > 0)
            successes, sizes = (rates * sizes)[is_possible], sizes[is_possible]
            p_values = betainc(successes, sizes - successes + 1, floor.required)
            error_rate = _get_error_rate(floor, self._candidate_count)
            feasible = feasible[is_possible][p_values <= error_rate]
        if not len(feasible):
            feasible = self._find_closest_indices(floors, indices)
        index = feasible[np.abs(feasible - self._current_index).argmin()]
        return 0.0 if index == self._current_index else float(padded[index : index + 2].mean())

    def _find_closest_indices(self, floors: Sequence[Floor], indices: np.ndarray) -> np.ndarray:
        """Return those of `indices` with the smallest shortfall."""
        # Both bounds are highest at the first index that has a given number of true positives.
        indices = indices[np.unique(self._true_positives[indices], return_index=True)[1]]
        indices = indices[:: -math.ceil(len(indices) / MAX_FALLBACK_THRESHOLDS)]
        shortfalls = np.zeros(len(indices))
        for floor in floors:
            weight = RECALL_PRIORITY if floor.metric == "recall" else 1.0
            bounds = self._compute_bounds(floor, indices)
            shortfalls += weight * np.maximum(floor.required - bounds, 0)
        return indices[shortfalls == shortfalls.min()]

    def _estimate_rates(self, floor: Floor, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the observed recall or precision at `indices`, and its effective sample size."""
        true_positives = self._true_positives[indices]
        if floor.metric == "precision":
            return true_positives / np.maximum(indices, 1), self._independent_predictions[indices]
        sizes = np.full(len(indices), self._independent_positives)
        return true_positives / max(self._true_positives[-1], 1), sizes

    def _compute_bounds(self, floor: Floor, indices: np.ndarray) -> np.ndarray:
        rates, sizes = self._estimate_rates(floor, indices)
        error_rate = _get_error_rate(floor, self._candidate_count)
        bounds = betaincinv(rates * sizes, (1 - rates) * sizes + 1, error_rate)
        return np.where(rates > 0, bounds, 0.0)
