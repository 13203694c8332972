"""Iterative stratification over labels that never divides a unit and is stable as rows are added.

A unit is a set of rows that must share a subset: a group, the copies of a row, or one row. Labels
are processed from the rarest. The unassigned units that have the label are ordered by a content
hash, and cut where the subsets reach their share of it. New rows only move the cuts slightly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fbeta_tuner.data.hashing import Hashes, mix_hashes

UNASSIGNED = -1
_TOLERANCE = 0.05  # the accepted deviation from a label's target count, relative to the smallest
_SHORTAGE_COST = 100.0  # of a subset that lacks a label; a deviation costs at most about 1
_MAX_CANDIDATE_COUNT = 500  # units that are considered for one move
_REPAIR_PASS_COUNT = 3


@dataclass(frozen=True)
class Units:
    """A sparse matrix of the number of rows that each unit has of each label.

    Units are numbered in the order of their sort keys. The last label stands for rows without any.

    Attributes:
        row_units: The unit of each row.
        unit_indices: With `label_indices` and `counts`, the nonzero entries, ordered by unit.
    """

    row_units: np.ndarray
    unit_indices: np.ndarray
    label_indices: np.ndarray
    counts: np.ndarray
    label_count: int

    @classmethod
    def from_rows(cls, labels: np.ndarray, unit_ids: np.ndarray, hashes: Hashes, seed: int) -> Self:
        """Collect the rows with equal `unit_ids`. `labels` are class indices or multi-hot rows."""
        _, inverse = np.unique(unit_ids, return_inverse=True)
        unit_hashes = np.full(inverse.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(unit_hashes, inverse, hashes)
        order = np.argsort(mix_hashes(unit_hashes, seed), kind="stable")
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order))
        row_units = ranks[inverse]
        if labels.ndim == 2:
            label_count = labels.shape[1] + 1
            rows, label_indices = np.nonzero(np.column_stack([labels, ~labels.any(axis=1)]))
        else:
            label_count, rows, label_indices = labels.max() + 2, np.arange(len(labels)), labels
        keys, counts = np.unique(row_units[rows] * label_count + label_indices, return_counts=True)
        return cls(row_units, keys // label_count, keys % label_count, counts, int(label_count))


def assign_subsets(
    units: Units,
    fractions: Sequence[float],
    pinned: np.ndarray | None = None,
    min_unit_counts: Sequence[int] | None = None,
) -> np.ndarray:
    """Divide each label by `fractions`, as nearly as whole units allow.

    Args:
        units: The rows to assign.
        fractions: The target fraction of each subset; they sum to 1.
        pinned: For each row, the subset that its unit must get, or UNASSIGNED.
        min_unit_counts: The units of each label that each subset should get, by default 1. If a
            label has too few, earlier subsets have priority.

    Returns:
        For each row, an index into `fractions`.
    """
    unit_subsets = np.full(units.unit_indices[-1] + 1, UNASSIGNED)
    if pinned is not None:
        np.maximum.at(unit_subsets, units.row_units, pinned)
    assignment = _Assignment(units, np.array(fractions), unit_subsets, min_unit_counts)
    for label in np.argsort(assignment.totals, kind="stable").tolist():
        assignment.cut_label(label)
    for _ in range(_REPAIR_PASS_COUNT):
        for label in assignment.find_unbalanced_labels():
            while assignment.move_best_unit(label):
                pass
    return unit_subsets[units.row_units]


class _Assignment:
    """The subset of each unit, with the row and unit counts by (subset, label) that follow."""

    def __init__(
        self,
        units: Units,
        fractions: np.ndarray,
        unit_subsets: np.ndarray,
        min_unit_counts: Sequence[int] | None,
    ) -> None:
        self._units, self._fractions, self._subsets = units, fractions, unit_subsets
        self._is_free = unit_subsets == UNASSIGNED
        self._min_unit_counts = np.array(min_unit_counts or [1] * len(fractions))
        self._starts = np.searchsorted(units.unit_indices, np.arange(len(unit_subsets) + 1))
        entry_counts = np.bincount(units.label_indices, minlength=units.label_count)
        order = np.argsort(units.label_indices.astype(np.uint16), kind="stable")  # a radix sort
        self._label_entries = np.split(order, np.cumsum(entry_counts)[:-1])
        self.totals = np.bincount(units.label_indices, units.counts, units.label_count)
        self._targets = np.outer(fractions, self.totals)
        self._tolerances = np.maximum(_TOLERANCE * self._targets.min(axis=0), 1)
        self._row_counts = np.zeros_like(self._targets)
        self._unit_counts = np.zeros_like(self._targets)
        self._loads = np.zeros(len(fractions))
        self._add_units(np.flatnonzero(~self._is_free), 1)

    def cut_label(self, label: int) -> None:
        """Assign the unassigned units that have `label`, in their order."""
        entries = self._label_entries[label]
        entries = entries[self._subsets[self._units.unit_indices[entries]] == UNASSIGNED]
        if not len(entries):
            return
        members, counts = self._units.unit_indices[entries], self._units.counts[entries]
        shares = _allocate_rows(
            counts.sum(), self._targets[:, label], self._row_counts[:, label], self._loads
        )
        midpoints = np.cumsum(counts) - counts / 2
        self._subsets[members] = np.searchsorted(np.cumsum(shares), midpoints)
        self._add_units(members, 1)

    def find_unbalanced_labels(self) -> np.ndarray:
        """Return the labels that a subset lacks or has far from its share of, rarest first."""
        order = np.argsort(self.totals, kind="stable")
        return order[(self._get_label_costs(order) > 0) & (self.totals[order] > 0)]

    def move_best_unit(self, label: int) -> bool:
        """Move the unit with `label` that lowers the total cost most. Return False if none does."""
        if not self._get_label_costs(np.array([label]))[0]:
            return False
        members = self._units.unit_indices[self._label_entries[label]]
        members = members[self._is_free[members]]
        members = members[:: len(members) // _MAX_CANDIDATE_COUNT + 1]
        if not len(members):
            return False
        entries, owners = self._get_entries(members)
        labels, counts = self._units.label_indices[entries], self._units.counts[entries]
        sources = self._subsets[members][owners]
        removal = self._get_costs(sources, labels, -counts) - self._get_costs(sources, labels, 0)
        changes = np.zeros((len(members), len(self._fractions)))
        for target in range(len(self._fractions)):
            addition = self._get_costs(target, labels, counts) - self._get_costs(target, labels, 0)
            changes[:, target] = np.bincount(owners, (removal + addition) * (sources != target))
        index, best_target = np.unravel_index(changes.round(12).argmin(), changes.shape)
        if changes[index, best_target] > -1e-12:
            return False
        self._add_units(members[[index]], -1)
        self._subsets[members[index]] = best_target
        self._add_units(members[[index]], 1)
        return True

    def _get_label_costs(self, labels: np.ndarray) -> np.ndarray:
        return self._get_costs(np.arange(len(self._fractions))[:, None], labels, 0).sum(axis=0)

    def _get_costs(
        self, subsets: np.ndarray | int, labels: np.ndarray, change: np.ndarray | int
    ) -> np.ndarray:
        """Return the cost of each (subset, label) after it gains a unit of `change` rows."""
        deviations = self._row_counts[subsets, labels] + change - self._targets[subsets, labels]
        excess = np.maximum(np.abs(deviations) - self._tolerances[labels], 0)
        unit_counts = self._unit_counts[subsets, labels] + np.sign(change)
        shortage = np.maximum(self._min_unit_counts[subsets] - unit_counts, 0)
        shortage_cost = _SHORTAGE_COST * np.where(subsets == 0, 2, 1) * shortage
        return (excess / np.maximum(self.totals[labels], 1)) ** 2 + shortage_cost

    def _get_entries(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries of the units `members`, and for each its index into `members`."""
        lengths = self._starts[members + 1] - self._starts[members]
        owners = np.repeat(np.arange(len(members)), lengths)
        offsets = self._starts[members] - (np.cumsum(lengths) - lengths)
        return offsets[owners] + np.arange(len(owners)), owners

    def _add_units(self, members: np.ndarray, sign: int) -> None:
        entries, owners = self._get_entries(members)
        subsets, counts = self._subsets[members][owners], sign * self._units.counts[entries]
        cells = subsets * self._units.label_count + self._units.label_indices[entries]
        np.add.at(self._row_counts.ravel(), cells, counts.astype(float))
        np.add.at(self._unit_counts.ravel(), cells, float(sign))
        self._loads += np.bincount(subsets, counts, len(self._fractions)) / self._fractions


def merge_linked_groups(
    copy_ids: np.ndarray, groups: np.ndarray | None, mask: np.ndarray
) -> np.ndarray:
    """Return ids for the connected components of rows that are copies or share a group.

    Only the rows in `mask` form links.
    """
    if groups is None:
        return copy_ids
    # Imported here, because SciPy takes longer to import than ungrouped data takes to split.
    from scipy.sparse import coo_array, csgraph

    node_count = len(copy_ids) + groups.max() + 1
    edges = (copy_ids[mask], len(copy_ids) + groups[mask])
    graph = coo_array((np.ones(mask.sum()), edges), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1][copy_ids]


def _allocate_rows(
    row_count: int, target_counts: np.ndarray, assigned_counts: np.ndarray, loads: np.ndarray
) -> np.ndarray:
    """Divide `row_count` rows of one label. Every subset gets one before any gets a second."""
    counts = np.zeros(len(target_counts), int)
    empty = [index for index in np.lexsort((loads, -target_counts)) if not assigned_counts[index]]
    counts[empty[:row_count]] = 1
    deficits = np.maximum(target_counts - assigned_counts - counts, 0)
    counts += (deficits / max(deficits.sum(), 1e-9) * (row_count - counts.sum())).astype(int)
    for _ in range(row_count - counts.sum()):
        counts[np.lexsort((loads, (assigned_counts + counts - target_counts).round(6)))[0]] += 1
    return counts
