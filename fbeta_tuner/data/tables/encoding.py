"""Encoding of batches by a `TableFormat`, for training and for prediction alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fbeta_tuner.data.hashing import mix_hashes
from fbeta_tuner.data.source import truncate_items
from fbeta_tuner.data.tables.cells import (
    Readings,
    get_category_key,
    hash_categories,
    hash_text,
    map_distinct,
    mask_missing,
    normalize_text,
    parse_boolean,
)
from fbeta_tuner.data.tables.dates import compute_date_part, read_dates
from fbeta_tuner.data.tables.format import UNKNOWN_CODE, Column, Separator, TableFormat
from fbeta_tuner.data.tables.numbers import read_numbers
from fbeta_tuner.data.tables.sources import Batch, TableSource
from fbeta_tuner.utils.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_EXPECTED = {"numeric": "a number", "boolean": "true or false", "date": "a date"}


@dataclass(frozen=True)
class EncodedBatch:
    """A batch and its features.

    Attributes:
        cells: The batch, under the source's column names.
        matrix: float32, of shape (row_count, feature_count).
        errors: The reason for each row, by its index in the batch, that has an unreadable cell.
    """

    cells: Batch
    matrix: np.ndarray
    errors: dict[int, str]


class TableEncoder:
    """Encodes a source's rows. No row changes the values of another.

    Attributes:
        names: The source's name for each of the format's columns, and for those of its identifiers
            that the source has.

    Raises:
        InputError: The source lacks a column of the format.
    """

    def __init__(self, table_format: TableFormat, source: TableSource) -> None:
        self._format, self._source = table_format, source
        required = [column.name for column in table_format.columns]
        if source.is_array and len(source.header) != len(required):
            raise InputError(
                f"{source.name}: expected {len(required)} columns, got {len(source.header)}."
            )
        matches = {
            name: source.find_column(name) for name in (*required, *table_format.identifiers)
        }
        if missing := [repr(name) for name in required if matches[name] is None]:
            raise InputError(
                f"{source.name}: lacks the column(s) {', '.join(truncate_items(missing))}, which "
                "the training data has. Add them; their cells may be empty."
            )
        self.names = {name: match for name, match in matches.items() if match is not None}
        self._codes = {c.name: build_code_map(c.categories) for c in table_format.columns}

    def iterate_batches(self, extra_names: Sequence[str] = ()) -> Iterator[EncodedBatch]:
        """Yield all rows, with the cells of the source's columns `extra_names` as well."""
        names = list(dict.fromkeys([*self.names.values(), *extra_names]))
        return map(self._encode_batch, self._source.iterate_batches(names))

    def hash_rows(self, batch: EncodedBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return uint64 hashes of each row's features, and of those with its identifiers.

        They depend on neither the vocabularies, the column order nor the notation of numbers.
        """
        hashes, index = np.zeros(len(batch.matrix), np.uint64), 0
        for column in self._format.columns:
            if column.type == "categorical":
                hashes += self._hash_categories(batch.cells, column.name)
            else:
                for offset, name in enumerate(column.feature_names):
                    values = batch.matrix[:, index + offset]
                    bits = np.where(np.isnan(values), np.float32("inf"), values + 0).view(np.uint32)
                    hashes += _bind_to_name(bits.astype(np.uint64), name)
            index += len(column.feature_names)
        identifiers = [name for name in self._format.identifiers if name in self.names]
        return hashes, sum((self._hash_categories(batch.cells, n) for n in identifiers), hashes)

    def _hash_categories(self, batch: Batch, name: str) -> np.ndarray:
        return _bind_to_name(hash_categories(mask_missing(batch.columns[self.names[name]])), name)

    def _encode_batch(self, batch: Batch) -> EncodedBatch:
        features, errors = [], dict[int, str]()
        for column in self._format.columns:
            cells = mask_missing(batch.columns[self.names[column.name]])
            if column.type == "categorical":
                features.append(self._encode_categories(cells, column))
                continue
            values, column_errors = parse_values(cells, column, self._source.delimiter)
            errors = column_errors | errors
            features += [compute_date_part(values, part) for part in column.parts] or [values]
        matrix = np.array(features).clip(-_FLOAT32_MAX, _FLOAT32_MAX).T.astype(np.float32, "C")
        return EncodedBatch(batch, matrix, dict(sorted(errors.items())))

    def _encode_categories(self, cells: pa.Array, column: Column) -> np.ndarray:
        codes = self._codes[column.name]
        return map_distinct(cells, lambda text: codes.get(get_category_key(text), UNKNOWN_CODE))


def build_code_map(categories: Sequence[str]) -> dict[str, int]:
    """Return the code of each category, by its key."""
    return {get_category_key(category): index + 1 for index, category in enumerate(categories)}


def parse_values(
    cells: pa.Array, column: Column, delimiter: str | None
) -> tuple[np.ndarray, dict[int, str]]:
    """Parse the cells of a column that is not categorical.

    Args:
        cells: A result of `mask_missing`.
        column: Its type and notation in the training data.
        delimiter: That of the cells' file, if any.

    Returns:
        float64 values (seconds since 1970 for dates) with NaN for missing or infinite ones, and
        the reason for each index whose cell is invalid or ambiguous.
    """
    if column.type == "boolean":
        values, is_ambiguous = map_distinct(cells, parse_boolean), np.zeros(0, bool)
    elif column.type == "date":
        values, is_ambiguous = _select_dates(read_dates(cells), column)
    else:
        values, is_ambiguous = _select_numbers(read_numbers(cells), column, delimiter)
    errors = {}
    invalid_rows = np.flatnonzero(np.isnan(values) & np.asarray(cells.is_valid()))
    for row, value in zip(invalid_rows.tolist(), cells.take(invalid_rows).to_pylist(), strict=True):
        if normalize_text(str(value)) not in ("", *column.missing_values):
            errors[row] = f"'{column.name}' is {str(value)!r:.60}, not {_EXPECTED[column.type]}"
    fix = (
        "the day or the month may be first. Write dates as 2024-01-31"
        if column.type == "date"
        else "the column's other cells have another decimal separator than expected. Write "
        "numbers as 1234.5"
    )
    for row in np.flatnonzero(is_ambiguous).tolist():
        errors[row] = f"'{column.name}' is {cells[row].as_py()!r}, which is ambiguous: {fix}"
    return np.where(np.isinf(values), np.nan, values), errors


def _select_numbers(
    readings: Readings, column: Column, delimiter: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, and the mask of ambiguous cells whose reading other cells contradict."""

    def is_decimal(separator: Separator) -> bool:
        if separator in (column.decimal, column.thousands):
            return separator == column.decimal
        if delimiter in (",", ";"):
            return separator == ("." if delimiter == "," else ",")
        return separator == "." or column.decimal is not None

    has_point = np.abs(readings.first) < np.abs(readings.second)
    prefers_comma = np.where(has_point, not is_decimal("."), is_decimal(","))
    is_contradicted = np.where(
        prefers_comma, readings.is_first_only.any(), readings.is_second_only.any()
    )
    return readings.select_values(prefers_comma), readings.is_ambiguous & is_contradicted


def _select_dates(readings: Readings, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, and the mask of cells whose order is unknown or contradicted."""
    is_day_first = column.date_order == "day_first" or readings.is_first_only.any()
    is_month_first = column.date_order == "month_first" or readings.is_second_only.any()
    is_unresolved = bool(is_day_first) == bool(is_month_first)
    return readings.select_values(is_month_first), readings.is_ambiguous & is_unresolved


def _bind_to_name(hashes: np.ndarray, name: str) -> np.ndarray:
    """Return terms whose sum over the columns is a good hash of a row."""
    return mix_hashes(hashes, hash_text(name))
