"""Fixed transforms from a table's matrix to the inputs of a network.

They use only `keras.ops` and constants, so they apply to symbolic and to concrete tensors, always
in float32, and a saved model needs no custom object for them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from fbeta_tuner.data.column_profile import ColumnProfile, select_quantiles
from fbeta_tuner.tasks.base import Tensor

CLIPPING_LIMIT = 3.0  # in interquartile ranges from the median
MAX_SCALED_VALUE = 1e4  # its square cannot overflow
NORMAL_INTERQUARTILE_RANGE = 1.349  # in standard deviations
MIN_SPREAD = 1e-30  # its reciprocal is finite in float32


class FeatureBlock(NamedTuple):
    """Encoded features, shape (N, width), and the matrix column of each, shape (width,)."""

    values: Tensor
    column_indices: np.ndarray


@dataclass(frozen=True)
class TableEncoder:
    """Encodes a float32 matrix of shape (N, len(columns)), in which NaN is a missing number.

    The `encode_*` methods return one block, or none if no column is of their kind.
    """

    columns: Sequence[ColumnProfile]

    def impute_medians(self, matrix: Tensor) -> Tensor:
        """Replace NaN by the column's median, or by code 0 in a categorical column."""
        medians = [column.median for column in self.columns]
        return ops.where(_is_missing(matrix), _as_constant(medians), matrix)

    def scale_columns(self, matrix: Tensor) -> Tensor:
        """Impute, subtract the median, divide by the interquartile range, and clip smoothly.

        A categorical column's codes are mapped to the range from -1 to 1 before the clipping.
        """
        centers, spreads = zip(*map(_get_center_and_spread, self.columns), strict=True)
        factors = _as_constant(1 / np.array(spreads))
        scaled = (self.impute_medians(matrix) - _as_constant(centers)) * factors
        scaled = ops.clip(scaled, -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        return scaled / ops.sqrt(1 + ops.square(scaled) * CLIPPING_LIMIT**-2)

    def encode_numbers(self, matrix: Tensor) -> list[FeatureBlock]:
        """Return the scaled numeric columns, and a centered indicator for each that has NaN."""
        blocks = []
        if numeric := [i for i, column in enumerate(self.columns) if not column.category_count]:
            values = _take_columns(self.scale_columns(matrix), numeric)
            blocks.append(FeatureBlock(values, np.array(numeric)))
        if incomplete := [i for i in numeric if self.columns[i].missing_fraction]:
            means = _as_constant([self.columns[i].missing_fraction for i in incomplete])
            values = ops.cast(_is_missing(_take_columns(matrix, incomplete)), "float32") - means
            blocks.append(FeatureBlock(values, np.array(incomplete)))
        return blocks

    def encode_one_hot(self, matrix: Tensor, indices: Sequence[int]) -> list[FeatureBlock]:
        """Return a centered indicator for each category that training rows have in `indices`."""
        entries = [
            (index, code, fraction)
            for index in indices
            for code, fraction in enumerate(self.columns[index].category_fractions)
            if code or fraction
        ]
        if not entries:
            return []
        column_indices, codes, means = zip(*entries, strict=True)
        is_equal = ops.equal(_take_columns(matrix, column_indices), _as_constant(codes))
        values = ops.cast(is_equal, "float32") - _as_constant(means)
        return [FeatureBlock(values, np.array(column_indices))]

    def encode_bins(self, matrix: Tensor, bin_count: int, gain: float = 1.0) -> list[FeatureBlock]:
        """Return the centered piecewise-linear encoding (Gorishniy et al., 2022) of each number.

        A feature rises by `gain` within one quantile bin, so a single weight on it is a sharp
        threshold.
        """
        tables = [_create_bin_table(i, column, bin_count) for i, column in enumerate(self.columns)]
        indices, starts, slopes, means = np.concatenate(tables, axis=1)
        if not len(indices):
            return []
        values = _take_columns(self.impute_medians(matrix), indices) - _as_constant(starts)
        values = ops.clip(values * _as_constant(slopes), 0.0, 1.0)
        values = (values - _as_constant(means)) * gain
        return [FeatureBlock(values, indices.astype(int))]

    def encode_codes(self, matrix: Tensor, indices: Sequence[int]) -> Tensor:
        """Return the codes in the columns `indices` as int32 rows of one shared embedding table."""
        counts = np.array([self.columns[index].category_count for index in indices])
        codes = ops.maximum(_take_columns(self.impute_medians(matrix), indices), 0.0)
        codes = ops.where(ops.less(codes, _as_constant(counts)), codes, 0.0)
        return ops.cast(codes + _as_constant(np.cumsum(counts) - counts), "int32")

    def expand_columns(self, matrix: Tensor) -> Tensor:
        """Return the scaled numbers, the missing-value indicators and the one-hot categories."""
        categorical = [i for i, column in enumerate(self.columns) if column.category_count]
        return concatenate_blocks(
            self.encode_numbers(matrix) + self.encode_one_hot(matrix, categorical)
        )


def concatenate_blocks(blocks: Sequence[FeatureBlock]) -> Tensor:
    """Return the features of all `blocks`, shape (N, total width)."""
    values = [block.values for block in blocks]
    return ops.concatenate(values, axis=1) if len(values) > 1 else values[0]


def _is_missing(values: Tensor) -> Tensor:
    return ops.not_equal(values, values)  # LiteRT has no built-in IsNan


def _as_constant(values: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.asarray(values, "float32")


def _take_columns(matrix: Tensor, indices: Sequence[int] | np.ndarray) -> Tensor:
    if np.array_equal(indices, np.arange(matrix.shape[1])):
        return matrix
    return ops.take(matrix, np.asarray(indices, "int32"), axis=1)


def _get_center_and_spread(column: ColumnProfile) -> tuple[float, float]:
    if column.category_count:
        return (column.category_count - 1) / 2, column.category_count / 2
    _, lower, _, upper, _ = select_quantiles(column.quantiles, 5)
    spread = upper - lower or NORMAL_INTERQUARTILE_RANGE * column.std
    return column.median, spread if spread > MIN_SPREAD else 1.0


def _create_bin_table(index: int, column: ColumnProfile, bin_count: int) -> np.ndarray:
    """Return each bin's column index, start, slope and mean, shape (4, bins)."""
    edges = np.unique(select_quantiles(column.quantiles, bin_count + 1))
    if len(edges) < bin_count:  # frequent values took several quantiles, as in a sparse column
        spare_edges = select_quantiles(column.distinct_quantiles, bin_count + 2 - len(edges))
        edges = np.union1d(edges, spare_edges)
    if len(edges) < 3:  # one bin adds nothing to the scaled value
        return np.zeros((4, 0))
    starts, slopes = edges[:-1], 1 / np.maximum(np.diff(edges), MIN_SPREAD)
    values = np.array([*column.quantiles, column.median])[:, None]
    encoded = np.clip((values - starts) * slopes, 0, 1)
    means = column.missing_fraction * encoded[-1]
    means += (1 - column.missing_fraction) * encoded[:-1].mean(axis=0)
    return np.array(np.broadcast_arrays(index, starts, slopes, means))
