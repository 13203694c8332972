"""A threshold-free test of whether held-out probabilities carry information about the labels.

The statistic is the one-vs-rest AUC, averaged with each class weighted by its number of
positive-negative pairs. It is a linear rank statistic, so its variance under random permutation
of the labels has a closed form (Hoeffding's combinatorial central limit theorem).
"""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from fbeta_tuner.metrics.formula import encode_indicators

SIGNIFICANCE_LEVEL = 0.01
# An untrained network's outputs depend on its input, which a large validation set can detect.
MIN_USEFUL_AUC = 0.55
# From this AUC, a test that is not significant indicates too few rows, not an absence of signal.
MIN_INCONCLUSIVE_AUC = 0.85
# In cross-validation each pair of rows enters twice, once with each row in the training set.
CROSS_VALIDATION_VARIANCE_FACTOR = 2.0


class SignalStatus(StrEnum):
    SIGNIFICANT = "significant"
    INCONCLUSIVE = "inconclusive"
    ABSENT = "absent"


@dataclass(frozen=True)
class SignalTest:
    """The result of `detect_signal`.

    Attributes:
        status: The conclusion.
        auc: The weighted mean one-vs-rest AUC, or None if the labels have only one class.
        p_value: The one-sided p-value, Bonferroni-corrected for `candidate_count`.
        row_count: The number of held-out rows.
        candidate_count: The number of models among which this one was selected.
    """

    status: SignalStatus
    auc: float | None
    p_value: float
    row_count: int
    candidate_count: int


def detect_signal(
    y_true: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None = None,
    candidate_count: int = 1,
    is_cross_validated: bool = False,
) -> SignalTest:
    """Test the null hypothesis that `probabilities` are independent of `y_true`.

    Args:
        y_true: Class indices (row_count,), or multi-hot rows (row_count, class_count).
        probabilities: Shape (row_count, class_count).
        groups: Group ids, shape (row_count,), or None if the rows are independent.
        candidate_count: The number of models among which this one was selected on these rows.
        is_cross_validated: Whether the rows pool several folds.
    """
    row_count, class_count = probabilities.shape
    indicators = encode_indicators(y_true, class_count)
    support = indicators.sum(axis=0)
    pair_count = float(support @ (row_count - support))
    if not pair_count:
        return SignalTest(SignalStatus.INCONCLUSIVE, None, 1.0, row_count, candidate_count)
    ranks = np.column_stack([_compute_centered_ranks(column) for column in probabilities.T])
    statistic = float(ranks[indicators].sum())
    auc = 0.5 + statistic / pair_count
    if groups is None:
        variance = _compute_row_permutation_variance(y_true, ranks)
    else:
        variance = _compute_group_permutation_variance(y_true, ranks, groups)
    if is_cross_validated:
        variance *= CROSS_VALIDATION_VARIANCE_FACTOR
    tail = 0.5 * math.erfc(statistic / math.sqrt(2 * variance)) if variance > 0 else 1.0
    p_value = min(1.0, candidate_count * tail)
    if p_value < SIGNIFICANCE_LEVEL and auc >= MIN_USEFUL_AUC:
        status = SignalStatus.SIGNIFICANT
    else:
        status = SignalStatus.INCONCLUSIVE if auc >= MIN_INCONCLUSIVE_AUC else SignalStatus.ABSENT
    return SignalTest(status, auc, p_value, row_count, candidate_count)


def _compute_centered_ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks with mean 0. Tied values share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2 - len(values) / 2)[inverse]


def _compute_row_permutation_variance(y_true: np.ndarray, ranks: np.ndarray) -> float:
    """Return the statistic's variance when the labels are permuted among the rows."""
    row_count = len(y_true)
    centered = ranks - ranks.mean(axis=0)
    if y_true.ndim == 2:
        return _sum_squared_products(y_true - y_true.mean(axis=0), centered) / max(row_count - 1, 1)
    frequencies = np.bincount(y_true, minlength=ranks.shape[1]) / row_count
    sum_of_squares = (centered**2 @ frequencies - (centered @ frequencies) ** 2).sum()
    return float(sum_of_squares * row_count / max(row_count - 1, 1))


def _compute_group_permutation_variance(
    y_true: np.ndarray, ranks: np.ndarray, groups: np.ndarray
) -> float:
    """Return the variance when labels are permuted between whole groups and within each group."""
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    label_fractions, rank_sums = np.zeros((2, len(sizes), ranks.shape[1]))
    np.add.at(label_fractions, group_indices, encode_indicators(y_true, ranks.shape[1]))
    np.add.at(rank_sums, group_indices, ranks)
    mixed_groups = np.flatnonzero((label_fractions % sizes[:, None]).any(axis=1))
    label_fractions /= sizes[:, None]
    label_fractions -= label_fractions.mean(axis=0)
    between = _sum_squared_products(label_fractions, rank_sums)
    rows_by_group = np.split(np.argsort(group_indices, kind="stable"), np.cumsum(sizes)[:-1])
    within = sum(
        _compute_row_permutation_variance(y_true[rows], ranks[rows])
        for rows in (rows_by_group[index] for index in mixed_groups)
    )
    return float(between / max(len(sizes) - 1, 1) + within)


def _sum_squared_products(first: np.ndarray, second: np.ndarray) -> float:
    """Return the sum of the squares of `first @ second.T`, through the smaller matrix."""
    if len(first) < first.shape[1]:
        return float(np.sum((first @ second.T) ** 2))
    return float(np.sum((first.T @ first) * (second.T @ second)))
