"""Parsing of multi-label cells and 0/1 columns into multi-hot rows."""

from collections.abc import Collection, Sequence

import numpy as np

from fbeta_tuner.data.labels import (
    MAX_CLASSES,
    ClassName,
    check_spellings,
    find_class_indices,
    normalize_label,
)
from fbeta_tuner.data.source import TRAIN, Note, format_items, get_natural_sort_key, truncate_items
from fbeta_tuner.utils.errors import InputError

# A cell that combines other labels with one of these is multi-label.
_CERTAIN_SEPARATORS = "|;,"
# These also occur in ordinary class names, such as "apple pie" beside "apple" and "pie".
_POSSIBLE_SEPARATORS = " +/&"
_MIN_COMBINATION_COUNT = 3
_FLAG_WORDS = {"true": 1, "yes": 1, "y": 1, "t": 1, "false": 0, "no": 0, "n": 0, "f": 0}


def parse_flags(cells: Sequence[str], name: str, line_numbers: Sequence[int]) -> np.ndarray:
    """Return a uint8 value for each cell of the 0/1 column `name`.

    Raises:
        InputError: A cell is not 0, 1, true, false, yes or no. Its line is named.
    """
    flags = {cell: _parse_flag(cell) for cell in set(cells)}
    errors = [
        f"line {line_number}: the target column '{name}' must hold 0 or 1, got {cell!r}."
        for line_number, cell in zip(line_numbers, cells, strict=True)
        if flags[cell] is None
    ]
    if errors:
        raise InputError(format_items(errors).lstrip())
    return np.array([flags[cell] for cell in cells], np.uint8)


def _parse_flag(cell: str) -> int | None:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return _FLAG_WORDS.get(cell.lower())
    return int(number) if number in (0, 1) else None


def split_cell(cell: str, separator: str) -> list[str]:
    """Return the labels in `cell`, which may be a list as pandas writes it: ['a', 'b']."""
    if is_list := cell.startswith("[") and cell.endswith("]"):
        cell = cell[1:-1]
    names = (normalize_label(item) for item in cell.split(separator.strip() or None))
    return [name.strip("'\"") if is_list else name for name in names if name]


def check_single_labels(labels: Collection[str]) -> None:
    """Refuse distinct `labels` that are probably combinations of a smaller set of labels."""
    for separator in _CERTAIN_SEPARATORS + _POSSIBLE_SEPARATORS:
        items = {label: split_cell(label, separator) for label in labels}
        combinations = sorted(label for label in labels if len(items[label]) > 1)
        singles = {names[0] for names in items.values() if len(names) == 1}
        covered = [label for label in combinations if singles.issuperset(items[label])]
        name_count = len({name for names in items.values() for name in names})
        has_varying_lengths = len(set(map(len, items.values()))) > 1
        if separator in _CERTAIN_SEPARATORS:
            is_multilabel = bool(covered) or name_count < len(labels)
        else:
            is_multilabel = name_count < len(labels) and (
                len(covered) >= _MIN_COMBINATION_COUNT
                or (has_varying_lengths and 2 * name_count < len(labels))
            )
        if is_multilabel and combinations:
            examples = ", ".join(map(repr, (covered or combinations)[:3]))
            raise InputError(
                f"labels such as {examples} look like several labels in one cell. Set "
                f"data.label_separator to \"{separator}\" for multi-label data, or to 'none' if "
                "each cell is one class."
            )


def parse_label_cells(
    cells: np.ndarray, separator: str
) -> tuple[np.ndarray, tuple[str, ...], list[Note]]:
    """Split cells that hold any number of labels.

    Args:
        cells: Text or integers, of shape (row_count,).
        separator: Separates the labels in a cell. A space matches any whitespace.

    Returns:
        Multi-hot uint8 rows, the name of each column, and notes on similar names.

    Raises:
        InputError: There are too many labels, or two differ only in case or number format.
    """
    distinct, inverse = np.unique(cells, return_inverse=True)
    items = [split_cell(str(cell), separator) for cell in distinct.tolist()]
    names = sorted({name for cell_names in items for name in cell_names}, key=get_natural_sort_key)
    _check_label_count(len(names), minimum=0)
    check_single_labels(names)  # finds a separator other than the configured one
    indices = {name: index for index, name in enumerate(names)}
    distinct_rows = np.zeros((len(distinct), len(names)), np.uint8)
    for row, cell_names in zip(distinct_rows, items, strict=True):
        row[[indices[name] for name in cell_names]] = 1
    return distinct_rows[inverse], tuple(names), check_spellings(names)


def name_label_columns(
    labels: np.ndarray, class_names: tuple[str, ...] | None
) -> tuple[ClassName, ...]:
    """Return `class_names`, or else the column indices of multi-hot `labels`."""
    if class_names is None:
        return tuple(range(labels.shape[1]))
    if not len(class_names) == len(set(class_names)) == labels.shape[1]:
        raise InputError(
            f"data: class_names must have a distinct name for each of the {labels.shape[1]} label "
            f"columns; got {len(set(class_names))} distinct names."
        )
    return class_names


def check_multi_hot_labels(
    labels: np.ndarray, subsets: np.ndarray, classes: tuple[ClassName, ...]
) -> list[Note]:
    """Return a note on the rows without a label.

    Raises:
        InputError: There are too few or too many labels, or one has no positive training row.
    """
    _check_label_count(len(classes), minimum=2)
    is_absent = ~labels[subsets == TRAIN].any(axis=0)
    if absent := [repr(classes[index]) for index in np.flatnonzero(is_absent)]:
        raise InputError(
            f"data: no training row is labelled {', '.join(truncate_items(absent))}. Check "
            "their spelling, add training rows, or remove them."
        )
    unlabelled_count = np.count_nonzero(~labels.any(axis=1))
    text = f"Without a label, and so negative for all: {unlabelled_count:,} of {len(labels):,}."
    return [Note(text)] if unlabelled_count else []


def _check_label_count(label_count: int, minimum: int) -> None:
    if not minimum <= label_count <= MAX_CLASSES:
        raise InputError(
            f"data: multi-label data needs 2 to {MAX_CLASSES:,} distinct labels, got "
            f"{label_count:,}. Check the label column and data.label_separator."
        )


def map_label_columns(
    labels: np.ndarray, class_names: tuple[str, ...] | None, classes: tuple[ClassName, ...]
) -> np.ndarray:
    """Return multi-hot `labels` with one column for each of a saved run's `classes`.

    Args:
        labels: Multi-hot rows.
        class_names: The name of each column. Without names, the columns must be the run's.
        classes: The run's labels.

    Raises:
        InputError: A column is not one of `classes`.
    """
    if class_names is None:
        if labels.shape[1] != len(classes):
            raise InputError(
                f"data: the labels have {labels.shape[1]} columns, but the run has {len(classes)}."
            )
        return labels
    indices = find_class_indices(name_label_columns(labels, class_names), classes)
    mapped = np.zeros((len(labels), len(classes)), np.uint8)
    mapped[:, indices] = labels
    return mapped
