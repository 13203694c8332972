"""Parsing of a table's target, split and group columns."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fbeta_tuner.data.labels import MAX_CLASSES, find_missing_labels
from fbeta_tuner.data.multilabel import check_single_labels, parse_flags
from fbeta_tuner.data.readers.names import parse_split_cell
from fbeta_tuner.data.source import SUBSET_NAMES, format_items
from fbeta_tuner.data.tables.cells import MISSING_MARKERS, convert_to_text, normalize_text
from fbeta_tuner.data.tables.sources import Batch, TableSource
from fbeta_tuner.utils.errors import InputError, format_suggestion

MAX_FRACTIONAL_CLASSES = 20  # such as ratings of 0.5 to 5; more indicate a regression target
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,17})(?:[.,]0+)?", re.ASCII)
_FRACTION = re.compile(r"-?\d*[.,]\d+(e-?\d+)?")


@dataclass(frozen=True)
class TextColumn:
    """A whole column, as its distinct texts and each row's index into them.

    Attributes:
        numbers: `Batch.numbers` for all rows.
    """

    source: TableSource
    name: str
    texts: list[str]
    indices: np.ndarray
    numbers: np.ndarray

    @classmethod
    def from_batches(cls, source: TableSource, name: str, batches: list[Batch]) -> "TextColumn":
        """Join the column `name` of `batches`. A null cell is ""."""
        cells = pa.concat_arrays([convert_to_text(batch.columns[name]) for batch in batches])
        encoded = cells.fill_null("").dictionary_encode()
        texts = [normalize_text(text) for text in encoded.dictionary.to_pylist()]
        numbers = np.concatenate([batch.numbers for batch in batches])
        return cls(source, name, texts, encoded.indices.to_numpy(), numbers)

    def check_texts(self, get_error: Callable[[str], str | None], hint: str) -> None:
        """Raise an InputError that names the rows for whose text `get_error` returns a reason."""
        errors = [get_error(text) for text in self.texts]
        rows = np.flatnonzero(np.array([error is not None for error in errors])[self.indices])
        lines = [
            f"{self.source.format_position(self.numbers[row])}: {errors[self.indices[row]]}"
            for row in rows.tolist()
        ]
        if lines:
            raise InputError(f"{format_items(lines).lstrip()}\n  {hint}")


def parse_labels(columns: list[TextColumn], has_separator: bool) -> np.ndarray:
    """Return the integers or texts of one target column, or the multi-hot rows of several.

    Args:
        columns: The target columns.
        has_separator: Whether a cell holds any number of labels, which the caller splits.

    Raises:
        InputError: A label is missing, or the target is not a set of classes.
    """
    if len(columns) > 1:
        return np.stack([_parse_flag_column(column) for column in columns], axis=1)
    column = columns[0]
    missing = find_missing_labels(column.texts) - ({""} if has_separator else set())
    if "" in missing:  # a better message than that a label is missing
        check_single_labels(set(column.texts) - missing)
    hint = "Fill in each label, or drop the row."
    column.check_texts(
        lambda text: f"'{column.name}' is missing ({text!r})." if text in missing else None, hint
    )
    if has_separator:
        return np.array(column.texts)[column.indices]
    integers = [match[1] for text in column.texts if (match := _INTEGER.fullmatch(text))]
    fraction_count = sum(bool(_FRACTION.fullmatch(text)) for text in column.texts)
    is_integer = len(integers) == len(column.texts)
    if len(column.texts) > MAX_CLASSES or (
        fraction_count > MAX_FRACTIONAL_CLASSES and not is_integer
    ):
        raise InputError(
            f"data.target: '{column.name}' has {len(column.texts):,} distinct values, such as "
            f"{column.texts[:3]}. Name a column of classes, not of measurements or identifiers."
        )
    if is_integer:
        return np.array(list(map(int, integers)))[column.indices]
    # Spreadsheets write TRUE, Parquet gives true, and YAML's `pos_label: true` is True.
    names = [text.title() if text.lower() in ("true", "false") else text for text in column.texts]
    return np.array(names)[column.indices]


def parse_subsets(column: TextColumn) -> np.ndarray:
    """Return the subset of each row of a split column. Raise InputError for any other value."""
    subsets = {text: parse_split_cell(column.name, text) for text in column.texts}
    column.check_texts(
        lambda text: (
            f"'{text}' is not a split. {format_suggestion(text, SUBSET_NAMES)}"
            if subsets[text] is None
            else None
        ),
        f"To ignore the column '{column.name}', set data.split_column to 'none'.",
    )
    return np.array([subsets[text] for text in column.texts], np.int8)[column.indices]


def parse_groups(column: TextColumn) -> np.ndarray:
    """Return the group name of each row. Raise InputError if one is missing."""
    column.check_texts(
        lambda text: f"'{column.name}' is missing ({text!r})." if text in MISSING_MARKERS else None,
        "Fill in each group, or set data.groups to 'none'.",
    )
    return np.array(column.texts)[column.indices]


def _parse_flag_column(column: TextColumn) -> np.ndarray:
    first_rows = np.unique(column.indices, return_index=True)[1]
    try:
        flags = parse_flags(column.texts, column.name, column.numbers[first_rows].tolist())
    except InputError as error:
        raise InputError(f"{column.source.name}: {error}") from None
    return flags[column.indices]
