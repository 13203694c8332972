"""The refusals and notes of a split: leaks, small classes and absent classes."""

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.row_hashes import RowMatches
from fbeta_tuner.data.source import (
    MAX_LISTED_ITEMS,
    SUBSET_NAMES,
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Note,
    format_items,
)
from fbeta_tuner.data.stratification import Units
from fbeta_tuner.utils.errors import InputError, format_count

MAX_LEAK_FRACTION = 0.5  # of the training rows, that a split by time may leave out for its groups


def exclude_leaks(data: Dataset, copy_ids: np.ndarray, subsets: np.ndarray) -> list[Note]:
    """Mark as UNUSED, in `subsets`, the rows that have a copy or their group in a later subset."""
    notes = []
    for held_out in (TEST, VALIDATION):
        for keys, relation in ((copy_ids, "identical to"), (data.groups, "in a group with")):
            if keys is None:
                continue
            rows = np.flatnonzero((subsets < held_out) & np.isin(keys, keys[subsets == held_out]))
            subsets[rows] = UNUSED
            if len(rows):
                text = (
                    f"Left out of training: {format_count(len(rows), data.noun)} {relation} "
                    f"{SUBSET_NAMES[held_out]} {data.noun}s."
                )
                notes.append(Note(text, [data.get_row_name(row) for row in rows.tolist()]))
    return notes


def select_limiting_class(data: Dataset, counts: np.ndarray) -> int:
    """Return the class whose count decides how `data` is split.

    That is the rarest class, or the median label, since most multi-label data has very rare ones.
    """
    order = np.argsort(counts, kind="stable")
    return int(order[len(order) // 2 if data.is_multilabel else 0])


def check_class_sizes(data: Dataset, rows: np.ndarray, units: Units, required_count: int) -> int:
    """Return the number of `units` of the limiting class among the training `rows`.

    Raises:
        InputError: That is below `required_count`, or a label has no unit.
    """
    class_count = len(data.classes)
    unit_counts = np.bincount(units.label_indices, minlength=class_count)[:class_count]
    limiting_count = int(unit_counts[select_limiting_class(data, unit_counts)])
    if limiting_count >= required_count and unit_counts.all():
        return limiting_count
    if limiting_count >= required_count:
        required_count = 1
    counts, noun = data.count_classes(rows), data.noun
    kind = f"distinct {noun}" if data.groups is None else "group"
    lines = [
        f"'{data.classes[label]}': {format_count(counts[label], noun)}, "
        f"{format_count(unit_counts[label], kind)}"
        for label in np.flatnonzero(unit_counts < required_count)
    ]
    hint = "" if data.groups is None else " If groups may be divided, set data.groups to 'none'."
    raise InputError(
        f"data: too few {noun}s to split. Each class needs {format_count(required_count, kind)}, "
        f"not counting held-out sets and conflicting labels.{hint} Add {noun}s, merge the class "
        f"with another, or remove it:{format_items(lines)}"
    )


def create_empty_subset_error(data: Dataset, subset: int) -> InputError:
    """Return the error for a held-out `subset` that no row is free to join."""
    name = SUBSET_NAMES[subset]
    return InputError(
        f"data: no {data.noun}s are available for the {name} set, since the run in "
        f"search.warm_start trained on all of them. Set data.{name} to a path, or add data."
    )


def check_time_split(data: Dataset, subsets: np.ndarray, training_row_count: int) -> None:
    """Refuse a split by time that is unusable.

    Args:
        data: The data set.
        subsets: The final subsets.
        training_row_count: The number of training rows before those that leak were left out.
    """
    is_training, is_validation = subsets == TRAIN, subsets == VALIDATION
    leak_count = training_row_count - np.count_nonzero(is_training)
    if leak_count > MAX_LEAK_FRACTION * training_row_count or not is_validation.any():
        raise InputError(
            f"data.time: most groups span the split, so {leak_count:,} of {training_row_count:,} "
            "training rows share a group with newer rows. To score future rows of known groups, "
            "set data.groups to 'none'. To score new groups, remove data.time."
        )
    if absent := _list_absent_classes(data, is_training):
        raise InputError(
            f"data.time: the oldest rows, which are for training, have none of {absent}. Check "
            "that the column is not derived from the label, or remove the setting."
        )
    if np.count_nonzero(data.count_classes(is_validation)) < (1 if data.is_multilabel else 2):
        absent = _list_absent_classes(data, is_validation)
        raise InputError(
            f"data.time: the validation period has none of {absent}. "
            "Raise data.validation, or remove data.time."
        )


def describe_ignored_fractions(settings: DataConfig, missing: list[int]) -> list[Note]:
    """Return a note for each fraction that is set for a subset that is not `missing`."""
    return [
        Note(f"The data has its own {SUBSET_NAMES[s]} set, so data.{SUBSET_NAMES[s]} is ignored.")
        for s, setting in ((VALIDATION, settings.validation), (TEST, settings.test))
        if s not in missing and isinstance(setting, float)
    ]


def describe_absent_classes(data: Dataset, subsets: np.ndarray) -> list[Note]:
    """Return notes on the classes that the held-out sets lack."""
    return [
        Note(
            f"The {SUBSET_NAMES[subset]} set has no {data.noun}s of {absent}, so their recall is "
            "not measured."
        )
        for subset in (VALIDATION, TEST)
        if (mask := subsets == subset).any() and (absent := _list_absent_classes(data, mask))
    ]


def describe_kept_rows(data: Dataset, earlier: RowMatches, subsets: np.ndarray) -> Note:
    """Return a note on how many rows have the subset that they had in the `earlier` run."""
    is_known = (earlier.subsets >= TRAIN) & (earlier.subsets != UNUSED)
    known_count, moved_count = is_known.sum(), (is_known & (earlier.subsets != subsets)).sum()
    text = (
        f"{known_count - moved_count:,} {data.noun}s keep their subsets from the earlier run, and "
        f"{len(subsets) - known_count:,} are new."
    )
    if moved_count:
        text += f" The data's own subsets, groups or settings moved {moved_count:,}."
    return Note(text)


def _list_absent_classes(data: Dataset, mask: np.ndarray) -> list[object]:
    indices = np.flatnonzero(data.count_classes(mask) == 0)
    return [data.classes[index] for index in indices[:MAX_LISTED_ITEMS]]
