"""One pass over a table, which collects the evidence for each column's type."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fbeta_tuner.data.readers.names import is_group_name, split_words
from fbeta_tuner.data.source import ProgressTracker
from fbeta_tuner.data.tables.cells import (
    Readings,
    convert_to_text,
    hash_categories,
    is_text_type,
    mask_missing,
    normalize_text,
)
from fbeta_tuner.data.tables.dates import SECONDS_PER_DAY, is_date_type, read_dates
from fbeta_tuner.data.tables.numbers import is_number_type, read_numbers
from fbeta_tuner.data.tables.sources import TableSource
from fbeta_tuner.utils.errors import InputError

MAX_COUNTED_TEXTS = 100_000  # distinct values in a column; with more, it is not a feature
MAX_COUNTED_NUMBERS = 1000  # beyond this, counting a column that looks numeric is put off
MAX_STRAY_TEXTS = 20  # distinct texts, such as "unknown", that a numeric column may have
MIN_VALID_FRACTION = 0.95  # of a column's cells that are numbers or dates, for it to have that type
_LEADING_ZERO = r"""^(="|')?0\d+"?$"""
_ID_WORD = re.compile("id|uid|uuid|guid|mrn|(row|user|customer|record|item|order)id")
_NUMBER_WORD = re.compile("no|nr|num|number|key|index|idx|code")


@dataclass(frozen=True)
class Cell:
    """A cell that a message quotes. `number` is one of `Batch.numbers`."""

    number: int
    text: str


@dataclass
class Evidence:
    """The result of reading a column as numbers, or as dates, under both conventions.

    Attributes:
        first_count: The cells that only the first convention can read. Likewise `second_count`.
        ambiguous: A cell that both read differently, by whether the first gives the smaller
            magnitude. For a number, that is whether its separator is a point.
        strays: The first unreadable cell of each text, for up to `MAX_STRAY_TEXTS + 1` texts.
        has_fraction: Whether a value is not a multiple of `unit`.
    """

    unit: float = 1
    valid_count: int = 0
    invalid_count: int = 0
    first_count: int = 0
    second_count: int = 0
    ambiguous: dict[bool, Cell] = field(default_factory=dict)
    strays: dict[str, Cell] = field(default_factory=dict)
    has_fraction: bool = False
    minimum: float = np.inf
    maximum: float = -np.inf
    total: float = 0.0

    @property
    def is_refuted(self) -> bool:
        """Whether the column is plainly of another type, so that reading more of it is wasted."""
        return len(self.strays) > MAX_STRAY_TEXTS and self.invalid_count > self.valid_count

    def add_readings(self, readings: Readings, cells: pa.Array, numbers: np.ndarray) -> None:
        """Add the readings of `cells`, which are the rows `numbers` and have no nulls."""
        values = readings.select_values(False)
        invalid_rows = np.flatnonzero(np.isnan(values))
        self.invalid_count += len(invalid_rows)
        self.valid_count += len(values) - len(invalid_rows)
        self.first_count += int(readings.is_first_only.sum())
        self.second_count += int(readings.is_second_only.sum())
        rows = np.flatnonzero(readings.is_ambiguous)
        is_smaller = np.abs(readings.first[rows]) < np.abs(readings.second[rows])
        for key, index in zip(*np.unique(is_smaller, return_index=True), strict=True):
            row = int(rows[index])
            self.ambiguous.setdefault(bool(key), Cell(int(numbers[row]), cells[row].as_py()))
        if len(invalid_rows) and len(self.strays) <= MAX_STRAY_TEXTS:
            invalid = cells.take(invalid_rows)
            for value in invalid.unique()[: MAX_STRAY_TEXTS + 1]:
                text = normalize_text(str(value.as_py()))
                row = invalid_rows[invalid.index(value).as_py()]
                self.strays.setdefault(text, Cell(int(numbers[row]), text))
        if len(values := values[np.isfinite(values)]):
            multiples = values / self.unit
            self.has_fraction |= bool((multiples != np.trunc(multiples)).any())
            self.minimum = min(self.minimum, values.min())
            self.maximum = max(self.maximum, values.max())
            with np.errstate(over="ignore", invalid="ignore"):
                self.total += values.sum()


@dataclass
class ColumnScan:
    """What a pass has seen of one column.

    Attributes:
        must_count: Whether to count the values even if they are many numbers.
        value_count: The cells that are not missing.
        counts: The number of cells of each text, if `is_counted`.
        is_declared_categorical: Whether the source has a categorical type for the column.
    """

    name: str
    must_count: bool = False
    value_count: int = 0
    missing_count: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    is_counted: bool = True
    is_declared_categorical: bool = False
    has_leading_zero: bool = False
    numbers: Evidence = field(default_factory=Evidence)
    dates: Evidence = field(default_factory=lambda: Evidence(SECONDS_PER_DAY))
    _hashes: list[np.ndarray] = field(default_factory=list)

    @functools.cached_property
    def distinct_count(self) -> int:
        """The number of distinct values after the pass, or `value_count` if that is unknown."""
        if self._hashes:
            return len(np.unique(np.concatenate(self._hashes)))
        return len(self.counts) if self.is_counted else self.value_count

    @property
    def lacks_counts(self) -> bool:
        """Whether counting was put off for a column that may be categorical after all."""
        valid_count = max(self.numbers.valid_count, self.dates.valid_count)
        is_text_like = valid_count < MIN_VALID_FRACTION * self.value_count or (
            self.has_leading_zero and self.is_integer
        )
        return is_text_like and not (self.is_counted or self.must_count)

    @property
    def is_integer(self) -> bool:
        """Whether every value is an integer."""
        return self.numbers.valid_count == self.value_count and not self.numbers.has_fraction

    def add_cells(self, cells: pa.Array, numbers: np.ndarray) -> None:
        """Add a batch's cells of this column. `numbers` is `Batch.numbers`."""
        self.is_declared_categorical |= pa.types.is_dictionary(cells.type)
        cells = mask_missing(cells)
        if cells.null_count:
            self.missing_count += cells.null_count
            numbers, cells = numbers[np.asarray(cells.is_valid())], cells.drop_null()
        if not len(cells):
            return
        self.value_count += len(cells)
        if not (is_text_type(cells.type) or is_number_type(cells.type) or is_date_type(cells.type)):
            cells = convert_to_text(cells)
        valid_count = self.numbers.valid_count
        if not (self.numbers.is_refuted or is_date_type(cells.type)):
            self.numbers.add_readings(read_numbers(cells), cells, numbers)
        if self.numbers.valid_count < valid_count + len(cells) and not self.dates.is_refuted:
            self.dates.add_readings(read_dates(cells), cells, numbers)
        if self.is_integer and is_text_type(cells.type) and not self.has_leading_zero:
            self.has_leading_zero = pc.match_substring_regex(cells, _LEADING_ZERO).true_count > 0
        self._count_values(cells)

    def _count_values(self, cells: pa.Array) -> None:
        """Count each text, up to a limit. An id is hashed, so that a repeat is found beyond it."""
        if could_name_identifier(self.name):
            self._hashes.append(np.unique(hash_categories(cells)))
        if not self.is_counted:
            return
        is_parsed = self.value_count in (self.numbers.valid_count, self.dates.valid_count)
        is_text_like = self.must_count or self.has_leading_zero or self.is_declared_categorical
        limit = MAX_COUNTED_NUMBERS if is_parsed and not is_text_like else MAX_COUNTED_TEXTS
        values, counts = cells.value_counts().flatten()
        if len(values) <= limit:
            texts = convert_to_text(values).to_pylist()
            self.counts.update(dict(zip(texts, counts.to_pylist(), strict=True)))
        if max(len(values), len(self.counts)) > limit:
            self.is_counted, self.must_count = False, limit == MAX_COUNTED_TEXTS
            self.counts.clear()


def scan_columns(
    source: TableSource,
    names: Sequence[str],
    track: ProgressTracker,
    counted_names: Collection[str] = (),
) -> dict[str, ColumnScan]:
    """Scan the columns `names`. The values of `counted_names` are counted even if numeric.

    A column that started with many distinct numbers and then proved to have text is scanned again,
    to count its values.

    Raises:
        InputError: The source is malformed, or has no rows.
    """

    def scan(scans: dict[str, ColumnScan]) -> dict[str, ColumnScan]:
        batches = source.iterate_batches(list(scans))
        for batch in source.track_batches(batches, track, "Scanning columns") if scans else ():
            for name, cells in batch.columns.items():
                scans[name].add_cells(cells, batch.numbers)
        return scans

    counted_names = {*counted_names, *filter(could_name_identifier, names)}
    scans = scan({name: ColumnScan(name, must_count=name in counted_names) for name in names})
    if any(item.value_count + item.missing_count == 0 for item in scans.values()):
        raise InputError(f"{source.name}: has a header but no rows.")
    return scans | scan({n: ColumnScan(n, must_count=True) for n in names if scans[n].lacks_counts})


def is_id_name(name: str) -> bool:
    """Return whether a column's name calls it an id, as "customer_id" and "ID" do."""
    words = split_words(name)
    return any(map(_ID_WORD.fullmatch, words[:1] + words[-1:]))


def could_name_identifier(name: str) -> bool:
    """Return whether a column's name suggests an identifier or a group."""
    is_number_name = any(map(_NUMBER_WORD.fullmatch, split_words(name)[-1:]))
    return is_number_name or is_id_name(name) or is_group_name(name)
