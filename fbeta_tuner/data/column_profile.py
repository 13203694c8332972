"""Statistics of a table's feature columns, from which models derive their input encoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

QUANTILE_COUNT = 129
MAX_SAMPLE_VALUES, MAX_SAMPLE_ROWS = 10_000_000, 100_000


@dataclass(frozen=True)
class ColumnProfile:
    """One feature's training values.

    Attributes:
        category_fractions: The frequency of each category code. Only this describes a categorical
            feature, and it is empty for a numeric one.
        missing_fraction: The frequency of NaN. The other statistics leave those values out.
        quantiles: Evenly spaced quantiles, from the minimum to the maximum. Each is a value of
            the column, so a frequent value repeats.
        distinct_quantiles: The same of the distinct values, without repeats.
        std: The standard deviation.
    """

    category_fractions: tuple[float, ...] = ()
    missing_fraction: float = 0.0
    quantiles: tuple[float, ...] = (0.0,)
    distinct_quantiles: tuple[float, ...] = (0.0,)
    std: float = 0.0

    @property
    def category_count(self) -> int:
        """The number of category codes, or 0 for a numeric feature."""
        return len(self.category_fractions)

    @property
    def median(self) -> float:
        return self.quantiles[len(self.quantiles) // 2]


def profile_columns(
    matrix: np.ndarray, rows: np.ndarray, cardinalities: Sequence[int]
) -> tuple[ColumnProfile, ...]:
    """Measure each column on a reproducible sample of `rows`.

    Args:
        matrix: The encoded table, shape (N, feature_count).
        rows: The indices of the training rows.
        cardinalities: Each feature's number of category codes, or 0 if it is numeric.
    """
    sample_count = min(MAX_SAMPLE_VALUES // matrix.shape[1], MAX_SAMPLE_ROWS)
    if len(rows) > sample_count:  # a fixed stride could alias with a period of the rows
        rows = np.sort(np.random.default_rng(0).choice(rows, sample_count, replace=False))
    return tuple(
        _profile_codes(values, count) if count else _profile_numbers(values)
        for values, count in zip(np.asarray(matrix[rows]).T, cardinalities, strict=True)
    )


def select_quantiles(sorted_values: Sequence[float] | np.ndarray, count: int) -> np.ndarray:
    """Return `count` of `sorted_values` at evenly spaced ranks, including the first and last."""
    ranks = np.linspace(0, len(sorted_values) - 1, count).round().astype(int)
    return np.asarray(sorted_values)[ranks]


def _profile_codes(column: np.ndarray, category_count: int) -> ColumnProfile:
    counts = np.bincount(column.astype(int), minlength=category_count)
    return ColumnProfile(tuple((counts / len(column)).tolist()))


def _profile_numbers(column: np.ndarray) -> ColumnProfile:
    values = np.sort(column[~np.isnan(column)])
    if not len(values):
        return ColumnProfile(missing_fraction=1.0)
    return ColumnProfile(
        missing_fraction=1 - len(values) / len(column),
        quantiles=tuple(select_quantiles(values, QUANTILE_COUNT).tolist()),
        distinct_quantiles=tuple(
            np.unique(select_quantiles(np.unique(values), QUANTILE_COUNT)).tolist()
        ),
        std=float(values.std(dtype=float)),
    )
