"""Detection of identical inputs, and of those among them that have different labels."""

import numpy as np

from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.source import MAX_LISTED_ERRORS, MAX_LISTED_ITEMS, Note, format_items
from fbeta_tuner.data.stratification import merge_linked_groups
from fbeta_tuner.utils.errors import InputError, format_count

# Conflicts are systematic, not slips, if they exceed both of these among the distinct images.
MAX_CONFLICT_FRACTION = 0.1
MAX_CONFLICT_COUNT = 4
# Equal table rows are a common combination of values, not copies, if they exceed both of these.
MAX_COPY_FRACTION = 0.01
MAX_COPY_COUNT = 20
# Likewise if they link groups into a unit that exceeds the largest group by this fraction of rows.
MAX_LINKED_FRACTION = 0.1
# Copies share their label, so repeated rows that disagree more often than this are equal by chance.
MAX_COPY_DISAGREEMENT = 0.05


def find_duplicate_rows(data: Dataset) -> np.ndarray:
    """Return, for each row, the index of the first row with the same pixels or features."""
    _, first_rows, inverse = np.unique(data.input_hashes, return_index=True, return_inverse=True)
    return first_rows[inverse]


def find_copies(data: Dataset) -> tuple[np.ndarray, list[Note]]:
    """Return ids that are equal for the rows that must share a subset because they are copies.

    In a table of few distinct rows, most rows have look-alikes by chance. Keeping those together
    would test only on combinations of values that training never saw.
    """
    copy_ids = find_duplicate_rows(data)
    if not data.is_table:
        return copy_ids, []
    if data.times is not None:  # copies have equal times, and a split by time keeps ties together
        return np.arange(len(copy_ids)), []
    limit = int(max(MAX_COPY_COUNT, MAX_COPY_FRACTION * len(copy_ids)))
    common_rows = np.flatnonzero(np.bincount(copy_ids)[copy_ids] > limit)
    copy_ids[common_rows] = common_rows
    text = (
        f"{len(common_rows):,} rows have features that occur more than {limit:,} times. "
        "They are split as independent rows, not as duplicates."
    )
    notes = [Note(text)] if len(common_rows) else []
    if data.groups is not None and _links_many_groups(copy_ids, data.groups):
        text = "Many groups have rows with equal features. They are not treated as duplicates."
        return np.arange(len(copy_ids)), [Note(text)]
    return copy_ids, notes


def are_equal_by_chance(data: Dataset, copy_ids: np.ndarray) -> bool:
    """Return whether the rows that `find_copies` links are look-alikes rather than copies."""
    rows = np.flatnonzero(copy_ids != np.arange(len(copy_ids)))
    if not data.is_table or len(rows) <= MAX_COPY_COUNT:
        return False
    is_different = (data.labels[rows] != data.labels[copy_ids[rows]]).reshape(len(rows), -1)
    return bool(is_different.any(axis=1).mean() > MAX_COPY_DISAGREEMENT)


def _links_many_groups(copy_ids: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether copies chain so many groups together that a split would be unbalanced."""
    unit_ids = merge_linked_groups(copy_ids, groups, np.ones(len(groups), bool))
    linked_count = np.bincount(unit_ids).max() - np.bincount(groups).max()
    return bool(linked_count > max(MAX_COPY_COUNT, MAX_LINKED_FRACTION * len(groups)))


def find_label_conflicts(data: Dataset) -> list[np.ndarray]:
    """Return the row indices of each set of identical inputs whose labels differ."""
    duplicate_ids = find_duplicate_rows(data)
    is_different = (data.labels != data.labels[duplicate_ids]).reshape(len(duplicate_ids), -1)
    rows = np.flatnonzero(np.isin(duplicate_ids, duplicate_ids[is_different.any(axis=1)]))
    rows = rows[np.argsort(duplicate_ids[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(duplicate_ids[rows])) + 1) if len(rows) else []


def select_unusable_rows(data: Dataset) -> tuple[np.ndarray, list[Note]]:
    """Return the rows of images that have conflicting labels, and a note on them.

    A table has none: equal features with different labels are normal there.

    Raises:
        InputError: There are so many that each row is probably one of an image's labels.
    """
    conflicts = [] if data.is_table else find_label_conflicts(data)
    if not conflicts:
        return np.empty(0, int), []
    details = [
        ", ".join(f"{data.get_row_name(row)} ({data.get_label_name(row)})" for row in rows[:5])
        for rows in conflicts[:MAX_LISTED_ITEMS]
    ]
    distinct_count = len(np.unique(data.input_hashes))
    if len(conflicts) > max(MAX_CONFLICT_COUNT, MAX_CONFLICT_FRACTION * distinct_count):
        hint = " If the files differ only in fine detail, raise data.size." if data.paths else ""
        raise InputError(
            f"data: {len(conflicts)} of {distinct_count} distinct images occur with different "
            "labels. For multi-label data, give each image one row: multi-hot labels, or a "
            f"manifest with data.label_separator.{hint} For example:"
            f"{format_items(details[:MAX_LISTED_ERRORS])}"
        )
    rows = np.concatenate(conflicts)
    text = (
        f"Left out {len(rows):,} rows that give conflicting labels to "
        f"{format_count(len(conflicts), 'image')}."
    )
    return rows, [Note(text, details)]
