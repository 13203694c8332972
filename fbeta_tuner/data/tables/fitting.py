"""The steps that may see only training rows: fitting vocabularies, and looking for leaks."""

from dataclasses import replace

import numpy as np

from fbeta_tuner.data.source import Note, truncate_items
from fbeta_tuner.data.tables.format import UNKNOWN_CODE, Column, TableFormat

MAX_CATEGORIES = 1000  # of a column; the rarer ones share UNKNOWN_CODE
MIN_CATEGORY_COUNT = 2  # training rows; a value of one row would only be memorized
LEAK_SAMPLE_COUNT = 5000
MIN_LEAK_CLASS_COUNT = 10  # rows; fewer can be separated by chance
MIN_LEAK_SCORE = 0.95  # balanced accuracy of the nearest neighbour, about twice the best error


def fit_encoders(
    inputs: np.ndarray, table_format: TableFormat, training_rows: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, TableFormat, list[Note]]:
    """Limit each vocabulary to the categories that the training rows have often enough.

    Args:
        inputs: The matrix of `load_table`, of shape (row_count, feature_count). It is not changed.
        table_format: Its format, whose vocabularies have every category.
        training_rows: The indices of the rows to fit on.
        labels: Class indices of shape (row_count,), or multi-hot rows.

    Returns:
        The recoded matrix, its format, and notes on truncated vocabularies and on columns that
        predict the labels alone.
    """
    fitted_inputs, columns, index = inputs, [], 0
    for column in table_format.columns:
        if column.type == "categorical":
            kept_codes = _select_codes(inputs[training_rows, index])
            if len(kept_codes) < len(column.categories):
                fitted_inputs = inputs.copy() if fitted_inputs is inputs else fitted_inputs
                new_codes = np.full(column.cardinality, UNKNOWN_CODE, np.float32)
                new_codes[kept_codes] = np.arange(len(kept_codes)) + 1
                fitted_inputs[:, index] = new_codes[inputs[:, index].astype(np.intp)]
                categories = tuple(column.categories[code - 1] for code in kept_codes.tolist())
                column = replace(column, categories=categories)
        columns.append(column)
        index += len(column.feature_names)
    notes = []
    if full := [repr(c.name) for c in columns if len(c.categories) == MAX_CATEGORIES]:
        names = ", ".join(truncate_items(full))
        notes.append(
            Note(f"Only the {MAX_CATEGORIES} most frequent categories of {names} are used.")
        )
    notes += _describe_leaks(fitted_inputs, columns, training_rows, labels)
    return fitted_inputs, replace(table_format, columns=tuple(columns)), notes


def _select_codes(codes: np.ndarray) -> np.ndarray:
    """Return the frequent ones among the training rows' `codes`, in ascending order."""
    from sklearn.preprocessing import OrdinalEncoder

    known = codes[codes != UNKNOWN_CODE].astype(np.intp)
    if not len(known):
        return known
    encoder = OrdinalEncoder(min_frequency=MIN_CATEGORY_COUNT, max_categories=MAX_CATEGORIES + 1)
    encoder.fit(known[:, None])
    infrequent = encoder.infrequent_categories_[0]
    return np.setdiff1d(encoder.categories_[0], [] if infrequent is None else infrequent)


def _describe_leaks(
    inputs: np.ndarray, columns: list[Column], training_rows: np.ndarray, labels: np.ndarray
) -> list[Note]:
    """Name the columns by which a row's nearest neighbour nearly always has its label."""
    rows = np.random.default_rng(0).permutation(training_rows)
    if labels.ndim == 1:  # sample the classes evenly, so that a rare one is represented
        rows = rows[np.argsort(labels[rows], kind="stable")]
        ranks = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
        rows = rows[np.argsort(ranks, kind="stable")]
    rows = np.random.default_rng(0).permutation(rows[:LEAK_SAMPLE_COUNT])
    sample, targets = inputs[rows], labels[rows].reshape(len(rows), -1).astype(np.intp)
    names = [column.name for column in columns for _ in column.feature_names]
    leaks = {
        repr(name): None
        for name, values in zip(names, sample.T, strict=True)
        if _score_neighbours(targets[np.argsort(values, kind="stable")]) >= MIN_LEAK_SCORE
    }
    if not leaks:
        return []
    listed = ", ".join(truncate_items(list(leaks)))
    text = (
        f"The target can be predicted almost perfectly from {listed} alone. If that is "
        "not known at prediction time, add it to data.exclude."
    )
    return [Note(text)]


def _score_neighbours(targets: np.ndarray) -> float:
    """Return the best balanced accuracy, over the columns of `targets`, of the preceding row."""
    class_count = int(targets.max()) + 1
    bins = (targets[1:] + class_count * np.arange(targets.shape[1])).ravel()
    shape = (targets.shape[1], class_count)
    counts = np.bincount(bins, minlength=np.prod(shape)).reshape(shape)
    matches = np.bincount(bins, (targets[1:] == targets[:-1]).ravel(), np.prod(shape)).reshape(
        shape
    )
    is_scored = counts >= MIN_LEAK_CLASS_COUNT
    # The first row of each class follows another class, however well they are separated.
    recalls = np.where(is_scored, np.minimum(matches / np.maximum(counts - 1, 1), 1), 0)
    scored_counts = is_scored.sum(axis=1)
    return float((recalls.sum(axis=1) / np.maximum(scored_counts, 1) * (scored_counts > 1)).max())
