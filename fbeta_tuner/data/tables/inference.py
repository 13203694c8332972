"""Inference of each column's type and notation from a scan of the table."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.source import Note, truncate_items
from fbeta_tuner.data.tables.cells import get_category_key, normalize_text, parse_boolean
from fbeta_tuner.data.tables.dates import SECONDS_PER_DAY
from fbeta_tuner.data.tables.format import (
    MISSING_CATEGORY,
    Column,
    ColumnType,
    DatePart,
    Separator,
)
from fbeta_tuner.data.tables.scanning import (
    MAX_COUNTED_TEXTS,
    MAX_STRAY_TEXTS,
    MIN_VALID_FRACTION,
    Cell,
    ColumnScan,
    Evidence,
    could_name_identifier,
    is_id_name,
)
from fbeta_tuner.data.tables.sources import TableSource
from fbeta_tuner.utils.errors import InputError

UnusedType = Literal["identifier", "free text", "empty", "constant"]

MAX_FREQUENT_STRAY_TEXTS = 3  # or any fraction, if the others have only this many texts
MAX_MIXED_CATEGORY_COUNT = 20  # so few values are categories if one is text, as in 1, 2, "3+"
MIN_IDENTIFIER_COUNT = 20  # fewer distinct values do not show that a column identifies rows
MIN_FREE_TEXT_WORD_COUNT = 4
# A column identifies rows if it has more distinct values than this fraction of its cells,
MAX_DISTINCT_FRACTIONS = {
    "id": 0.05,  # if it is called an id: too few rows share a value to learn from it;
    "number": 0.95,  # if it has integers, and a name such as account_number;
    "text": 0.5,  # or if it has text.
}
_FIXES = {
    "decimal": "its separator may mark decimals or thousands. Set data.decimal to '.' or ','",
    "date_order": "the day or the month may be first. Set data.date_order to day_first or "
    "month_first",
}


def infer_type(scan: ColumnScan) -> ColumnType | UnusedType:
    """Return the type of a column, or the reason why it is not a feature."""
    if not scan.value_count:
        return "empty"
    if scan.distinct_count == 1 and not scan.missing_count:
        return "constant"

    def is_unique(kind: str) -> bool:
        max_count = MAX_DISTINCT_FRACTIONS[kind] * scan.value_count
        min_count = min(MIN_IDENTIFIER_COUNT, max(scan.value_count - 1, 2))
        is_countable = scan.is_counted or kind == "number"
        return scan.distinct_count > max(max_count, min_count) or not is_countable

    if is_id_name(scan.name) and not scan.numbers.has_fraction and not scan.dates.valid_count:
        return "identifier" if is_unique("id") else "categorical"
    if not (scan.is_declared_categorical or (scan.has_leading_zero and scan.is_integer)):
        if scan.is_integer and (
            _is_row_number(scan) or (could_name_identifier(scan.name) and is_unique("number"))
        ):
            return "identifier"
        if scan.numbers.valid_count < scan.value_count and _is_boolean(scan):
            return "boolean"
        if _is_supported(scan.numbers, scan):
            return "numeric"
        if _is_supported(scan.dates, scan):
            return "date"
    if not is_unique("text"):
        return "categorical"
    texts = list(scan.counts or scan.numbers.strays)[:100]
    word_count = sum(len(text.split()) for text in texts)
    return "free text" if word_count >= MIN_FREE_TEXT_WORD_COUNT * len(texts) > 0 else "identifier"


def check_declared_type(scan: ColumnScan, column_type: ColumnType) -> None:
    """Raise InputError if a column cannot have the type that `data.types` gives it."""
    if column_type == "numeric" and not scan.numbers.valid_count:
        raise InputError(f"data.types: '{scan.name}' has no numbers, so it cannot be numeric.")
    if column_type == "categorical" and not scan.is_counted:
        raise InputError(
            f"data.types: '{scan.name}' has over {MAX_COUNTED_TEXTS:,} distinct values, so it "
            "cannot be categorical."
        )


@dataclass(frozen=True)
class ColumnBuilder:
    """Creates columns. An ambiguous notation is resolved by that of the other columns."""

    source: TableSource
    settings: DataConfig
    scans: Sequence[ColumnScan]

    def create_column(self, scan: ColumnScan, column_type: ColumnType) -> Column:
        """Return the column for a scan. A vocabulary has every category, until `fit_encoders`.

        Raises:
            InputError: The notation is ambiguous, or numbers or dates are mixed with much text.
        """
        column = Column(scan.name, column_type)
        if column_type == "categorical":
            return replace(column, categories=_list_categories(scan))
        if column_type == "boolean":
            return column
        evidence = scan.dates if column_type == "date" else scan.numbers
        if len(evidence.strays) > MAX_STRAY_TEXTS:
            cell = next(iter(evidence.strays.values()))
            raise InputError(
                f"{self._format_cell(scan, cell)}, but the column is {column_type}. Correct its "
                f"{evidence.invalid_count} such cells, or add the column to data.exclude."
            )
        column = replace(column, missing_values=tuple(sorted(evidence.strays)))
        if column_type == "numeric":
            return self._add_separators(column, scan)
        is_month_first = self._resolve_convention(scan, "date_order")
        if is_month_first is not None:
            column = replace(column, date_order="month_first" if is_month_first else "day_first")
        return replace(column, parts=_choose_date_parts(evidence))

    def _add_separators(self, column: Column, scan: ColumnScan) -> Column:
        if (is_comma := self._resolve_convention(scan, "decimal")) is None:
            return column
        evidence = scan.numbers
        separators: tuple[Separator, Separator] = (",", ".") if is_comma else (".", ",")
        has_decimals = evidence.first_count or evidence.second_count
        return replace(
            column,
            decimal=separators[0] if has_decimals or (not is_comma) in evidence.ambiguous else None,
            thousands=separators[1] if is_comma in evidence.ambiguous else None,
        )

    def _resolve_convention(self, scan: ColumnScan, setting: str) -> bool | None:
        """Return whether a column has the second convention of `Readings`, or None for neither."""
        is_date = setting == "date_order"
        evidence = scan.dates if is_date else scan.numbers
        if evidence.first_count or evidence.second_count:
            return evidence.second_count > evidence.first_count
        if not evidence.ambiguous:
            return None
        if configured := getattr(self.settings, setting):
            return configured in (",", "month_first")
        others = [other.dates if is_date else other.numbers for other in self.scans]
        others = [other for other in others if other.valid_count > other.invalid_count]
        has_second = any(other.second_count for other in others)
        if has_second != any(other.first_count for other in others):
            return has_second
        delimiter = self.source.delimiter
        has_only_points = list(evidence.ambiguous) == [True]
        if not is_date and (delimiter == "," or (has_only_points and delimiter != ";")):
            return False
        cell = next(iter(evidence.ambiguous.values()))
        raise InputError(f"{self._format_cell(scan, cell)}: {_FIXES[setting]}.")

    def _format_cell(self, scan: ColumnScan, cell: Cell) -> str:
        return f"{self.source.format_position(cell.number)}: '{scan.name}' is {cell.text!r:.60}"


def describe_missing_values(columns: Sequence[Column]) -> list[Note]:
    """Return a note on the texts in numeric and date columns that are read as missing."""
    items = [
        f"{', '.join(map(repr, column.missing_values))} in '{column.name}'"
        for column in columns
        if column.missing_values
    ]
    return [Note(f"Read as missing values: {'; '.join(truncate_items(items))}.")] if items else []


def _is_supported(evidence: Evidence, scan: ColumnScan) -> bool:
    """Return whether enough of a column's cells can be read as `evidence` read them."""
    if evidence.valid_count == scan.value_count:
        return True
    if scan.is_counted and len(scan.counts) <= MAX_MIXED_CATEGORY_COUNT:
        return False
    has_few_strays = len(evidence.strays) <= MAX_FREQUENT_STRAY_TEXTS
    is_fully_read = evidence.valid_count + evidence.invalid_count == scan.value_count
    return (has_few_strays and is_fully_read) or (
        evidence.valid_count >= MIN_VALID_FRACTION * scan.value_count
    )


def _is_row_number(scan: ColumnScan) -> bool:
    """Return whether a column of integers has each of a range once, in any order."""
    low, high, count = scan.numbers.minimum, scan.numbers.maximum, scan.value_count
    is_range = high - low + 1 == count and scan.numbers.total == (low + high) * count / 2
    return count > MIN_IDENTIFIER_COUNT and scan.distinct_count == count and is_range


def _is_boolean(scan: ColumnScan) -> bool:
    words: Collection[str] = {get_category_key(text).lower() for text in scan.counts}
    letters = {word for word in words if len(word) == 1 and word.isalpha()}
    values = {parse_boolean(word) for word in words}
    # A letter needs its counterpart: "F" alone may be a sex, and "T", "Y" and "N" are codes.
    has_letter_pair = values == {0, 1} and (letters <= {"t", "f"} or letters <= {"y", "n"})
    return bool(words) and values <= {0, 1} and (not letters or has_letter_pair)


def _list_categories(scan: ColumnScan) -> tuple[str, ...]:
    """Return the most frequent spelling of each category, in the order of their keys."""
    counts = scan.counts + Counter({MISSING_CATEGORY: scan.missing_count})
    ascending = sorted(counts, key=lambda text: (counts[text], text))
    spellings = {get_category_key(text): normalize_text(text) for text in ascending}
    return tuple(spellings[key] for key in sorted(spellings))


def _choose_date_parts(evidence: Evidence) -> tuple[DatePart, ...]:
    if evidence.has_fraction and 0 <= evidence.minimum <= evidence.maximum < SECONDS_PER_DAY:
        return ("hour",)  # times of day
    parts: tuple[DatePart, ...] = ("days", "month", "day", "weekday")
    return (*parts, "hour") if evidence.has_fraction else parts
