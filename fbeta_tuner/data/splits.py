"""Seeded, stratified splits that keep groups and identical rows together."""

from dataclasses import dataclass

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data import split_checks
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.duplicates import are_equal_by_chance, find_copies, select_unusable_rows
from fbeta_tuner.data.row_hashes import RowMatches
from fbeta_tuner.data.source import TEST, TRAIN, UNUSED, VALIDATION, Note
from fbeta_tuner.data.stratification import UNASSIGNED, Units, assign_subsets, merge_linked_groups
from fbeta_tuner.utils.errors import InputError

DEFAULT_TEST_FRACTION = 0.2
TARGET_RAREST_CLASS_COUNT = 500  # validation rows, within a fraction of 10% to 20%
MAX_VALIDATION_COUNT = 10_000  # unless the rarest class needs more
MIN_HOLDOUT_CLASS_COUNT = 10  # below this, a holdout split would score a class on one row
MAX_FOLDED_TABLE_ROW_COUNT = 10_000  # up to here, folds are cheap and a holdout score is noisy
MAX_DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True)
class Split:
    """The assignment of a data set's rows.

    Attributes:
        subsets: TRAIN, VALIDATION, TEST or UNUSED, of shape (row_count,).
        folds: The fold in which each row is validated, or -1. A holdout split has only fold 0.
        is_validation_supplied: Whether the validation set is the user's own, given by path or in
            the source. It is not stored: `DatasetLoader` restores it.
    """

    subsets: np.ndarray
    folds: np.ndarray
    notes: tuple[Note, ...] = ()
    is_validation_supplied: bool = False

    @property
    def fold_count(self) -> int:
        """The number of folds: 1 for a holdout split."""
        return int(self.folds.max()) + 1

    def get_rows(self, subset: int) -> np.ndarray:
        """Return the indices of the rows in `subset`, in ascending order."""
        return np.flatnonzero(self.subsets == subset)


def create_split(
    data: Dataset, settings: DataConfig, seed: int, earlier: RowMatches | None = None
) -> Split:
    """Hold out the validation and test sets that `data` lacks.

    Images with conflicting labels, and rows that would leak into a held-out set, become UNUSED.

    Args:
        data: The data set.
        settings: The `data` section of the config.
        seed: Changes the order of the rows, which otherwise depends only on their content.
        earlier: The assignments of an earlier run, which are kept unless the source's own subsets
            or `data.time` contradict them.

    Raises:
        InputError: A class is too small to split, or conflicting labels are common.
    """
    unusable_rows, notes = select_unusable_rows(data)
    copy_ids, copy_notes = find_copies(data)
    subsets = data.subsets.copy()
    leak_ids = np.arange(len(subsets)) if are_equal_by_chance(data, copy_ids) else copy_ids
    notes += copy_notes + split_checks.exclude_leaks(data, leak_ids, subsets)
    subsets[unusable_rows] = UNUSED
    if settings.folds:
        subsets[subsets == VALIDATION] = TRAIN
    missing = [subset for subset in (TEST, VALIDATION) if not (subsets == subset).any()]
    notes += split_checks.describe_ignored_fractions(settings, missing)
    if data.times is None:
        splitter = _StratifiedSplitter(data, settings, seed, copy_ids, subsets, earlier)
        folds = splitter.assign_rows(missing)
        notes += splitter.notes
    else:
        notes += _hold_out_by_time(data, settings, copy_ids, subsets, missing)
        folds = _mark_holdout_fold(subsets)
    notes += split_checks.describe_absent_classes(data, subsets)
    if earlier is not None:
        notes.append(split_checks.describe_kept_rows(data, earlier, subsets))
    return Split(subsets, folds, tuple(notes), is_validation_supplied=VALIDATION not in missing)


def assign_folds(data: Dataset, fold_count: int, seed: int) -> np.ndarray:
    """Return a stratified int8 fold for every row, with groups and copies whole.

    Nothing is refused, so a fold may lack a class or, with few groups, be empty.
    """
    is_linked = np.ones(len(data.labels), bool)
    unit_ids = merge_linked_groups(find_copies(data)[0], data.groups, is_linked)
    units = Units.from_rows(data.labels, unit_ids, _get_order_hashes(data), seed)
    return assign_subsets(units, [1 / fold_count] * fold_count).astype(np.int8)


class _StratifiedSplitter:
    """Moves rows of `subsets` out of TRAIN, in place."""

    def __init__(
        self,
        data: Dataset,
        settings: DataConfig,
        seed: int,
        copy_ids: np.ndarray,
        subsets: np.ndarray,
        earlier: RowMatches | None,
    ) -> None:
        self.notes: list[Note] = []
        self._data, self._settings, self._seed, self._earlier = data, settings, seed, earlier
        self._subsets, self._hashes = subsets, _get_order_hashes(data)
        self._unit_ids = merge_linked_groups(copy_ids, data.groups, subsets == TRAIN)
        self._collect_units()

    def assign_rows(self, missing: list[int]) -> np.ndarray:
        """Hold out the `missing` subsets, and return the fold of each row."""
        rarest_count = self._check_class_sizes(1 + len(missing))
        if TEST in missing:
            fraction = _get_fraction(self._settings.test, DEFAULT_TEST_FRACTION)
            self._hold_out(TEST, fraction, min_remaining_count=len(missing))
            rarest_count = self._check_class_sizes(len(missing))
        if VALIDATION in missing:
            counts = self._data.count_classes(self._rows)
            if fold_count := self._choose_fold_count(counts, rarest_count):
                return self._assign_folds(fold_count)
            default_fraction = _choose_validation_fraction(counts, len(self._rows))
            self._hold_out(VALIDATION, _get_fraction(self._settings.validation, default_fraction))
            self._check_class_sizes(1)
        return _mark_holdout_fold(self._subsets)

    def _collect_units(self) -> None:
        rows = self._rows = np.flatnonzero(self._subsets == TRAIN)
        if not len(rows):
            raise InputError(
                f"data: no {self._data.noun}s remain for training outside the held-out sets."
            )
        labels, unit_ids = self._data.labels[rows], self._unit_ids[rows]
        self._units = Units.from_rows(labels, unit_ids, self._hashes[rows], self._seed)

    def _check_class_sizes(self, required_count: int) -> int:
        return split_checks.check_class_sizes(self._data, self._rows, self._units, required_count)

    def _hold_out(self, subset: int, fraction: float, min_remaining_count: int = 1) -> None:
        pinned = None
        # An earlier run with folds has no validation set to keep.
        if self._earlier and (subset == TEST or self._earlier.fold_count == 1):
            previous = self._earlier.subsets[self._rows]
            pinned = np.where((previous >= TRAIN) & (previous <= subset), previous == subset, -1)
        fractions, min_counts = (1 - fraction, fraction), (min_remaining_count, 1)
        is_held_out = assign_subsets(self._units, fractions, pinned, min_counts) == 1
        if not is_held_out.any():
            raise split_checks.create_empty_subset_error(self._data, subset)
        self._subsets[self._rows[is_held_out]] = subset
        if pinned is not None:  # a new group or copy has linked these to held-out rows
            self._subsets[self._rows[is_held_out & (pinned == 0)]] = UNUSED
        self._collect_units()

    def _choose_fold_count(self, class_counts: np.ndarray, rarest_unit_count: int) -> int:
        """Return the number of folds, or 0 for a holdout split."""
        data, settings = self._data, self._settings
        if settings.folds or settings.validation:
            return settings.folds or 0
        if self._earlier and self._earlier.fold_count:
            return self._earlier.fold_count if self._earlier.fold_count > 1 else 0
        fold_count = min(MAX_DEFAULT_FOLD_COUNT, max(rarest_unit_count, 2))
        index = split_checks.select_limiting_class(data, class_counts)
        if class_counts[index] < MIN_HOLDOUT_CLASS_COUNT:
            text = f"Class '{data.classes[index]}' has only {class_counts[index]} {data.noun}s"
            self.notes.append(Note(f"{text} to train on: using {fold_count} folds."))
            return fold_count
        return fold_count if data.is_table and len(self._rows) <= MAX_FOLDED_TABLE_ROW_COUNT else 0

    def _assign_folds(self, fold_count: int) -> np.ndarray:
        self._check_class_sizes(2)
        pinned = None
        if self._earlier and self._earlier.fold_count == fold_count:
            pinned = self._earlier.folds[self._rows]
        indices = assign_subsets(self._units, [1 / fold_count] * fold_count, pinned)
        if len(np.unique(indices)) < fold_count:
            raise InputError(
                f"data.folds ({fold_count}) exceeds the number of separable {self._data.noun}s or "
                "groups. Lower it, or add data."
            )
        folds = np.full(len(self._subsets), UNASSIGNED, np.int8)
        folds[self._rows] = indices
        return folds


def _hold_out_by_time(
    data: Dataset,
    settings: DataConfig,
    copy_ids: np.ndarray,
    subsets: np.ndarray,
    missing: list[int],
) -> list[Note]:
    """Move the newest TRAIN rows of `subsets` to the `missing` subsets, in place."""
    assert data.times is not None
    for subset in missing:
        rows = np.flatnonzero(subsets == TRAIN)
        if subset == TEST:
            fraction = _get_fraction(settings.test, DEFAULT_TEST_FRACTION)
        else:
            default_fraction = _choose_validation_fraction(data.count_classes(rows), len(rows))
            fraction = _get_fraction(settings.validation, default_fraction)
        subsets[rows[_find_newest_rows(data.times[rows], fraction)]] = subset
    row_count = int(np.count_nonzero(subsets == TRAIN))
    notes = split_checks.exclude_leaks(data, copy_ids, subsets)
    split_checks.check_time_split(data, subsets, row_count)
    return notes


def _find_newest_rows(times: np.ndarray, fraction: float) -> np.ndarray:
    """Return the mask of the newest `fraction` of `times`, as nearly as ties allow."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        raise InputError(
            "data.time: too few distinct times to hold out newer rows for validation and test. "
            "Use a column with a finer resolution, or remove the setting."
        )
    newer_counts = len(times) - np.cumsum(counts[:-1])
    return times > distinct[np.abs(newer_counts - fraction * len(times)).argmin()]


def _get_order_hashes(data: Dataset) -> np.ndarray:
    """Return hashes that order the rows. A group's hash stays the same when it gains rows."""
    order = np.argsort(data.source_hashes, kind="stable")
    hashes, ordered = data.source_hashes.copy(), data.source_hashes[order]
    # Equal rows that are not copies must be shuffled too, so each adds its occurrence number.
    hashes[order] += (np.arange(len(order)) - np.searchsorted(ordered, ordered)).astype(np.uint64)
    if data.group_hashes is None:
        return hashes
    return np.where(data.group_hashes > 0, data.group_hashes, hashes)


def _mark_holdout_fold(subsets: np.ndarray) -> np.ndarray:
    return np.where(subsets == VALIDATION, 0, UNASSIGNED).astype(np.int8)


def _get_fraction(setting: float | str | None, default: float) -> float:
    return setting if isinstance(setting, float) else default


def _choose_validation_fraction(class_counts: np.ndarray, row_count: int) -> float:
    min_fraction = min(0.1, MAX_VALIDATION_COUNT / row_count)
    fraction = TARGET_RAREST_CLASS_COUNT / max(class_counts.min(), 1)
    return float(np.clip(fraction, min_fraction, 0.2))
