"""The hashes by which a run recognizes its rows in other data, without storing the rows."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from fbeta_tuner.data.duplicates import MAX_COPY_COUNT
from fbeta_tuner.data.hashing import Hashes, salt_hashes
from fbeta_tuner.data.source import TEST, TRAIN, UNUSED

if TYPE_CHECKING:
    from fbeta_tuner.data.dataset import Dataset
    from fbeta_tuner.data.splits import Split

NEW = -1  # the subset of a row that a run does not know
_SALT_BYTE_COUNT = 16
# A table row that is unique in the run's data is identified by its values only if at most this
# fraction of new rows is expected to equal such a row by chance.
MAX_CHANCE_MATCH_RATE = 0.05


@dataclass(frozen=True)
class RowMatches:
    """What a run knows of each row of another data set.

    Attributes:
        subsets: The run's subset of the matching row, or NEW.
        folds: Its fold, or -1.
        is_ambiguous: Whether a matching table row may be another row with the same values.
        fold_count: The run's number of folds: 1 for a holdout split.
    """

    subsets: np.ndarray
    folds: np.ndarray
    is_ambiguous: np.ndarray
    fold_count: int

    @property
    def is_seen(self) -> np.ndarray:
        """The mask of the rows that the run certainly trained or validated on."""
        return (self.subsets >= TRAIN) & (self.subsets < TEST) & ~self.is_ambiguous


@dataclass(frozen=True)
class RowHashes:
    """The salted `Dataset.source_hashes` and `Dataset.input_hashes` of a run, with its split."""

    salt: bytes
    source_hashes: Hashes
    input_hashes: Hashes
    subsets: np.ndarray
    folds: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return the hashes whose `to_arrays` gave `arrays`."""
        inputs = arrays["input_hashes"]
        sources = arrays.get("source_hashes", inputs)
        return cls(arrays["salt"].tobytes(), sources, inputs, arrays["subsets"], arrays["folds"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store in a run."""
        arrays: dict[str, np.ndarray] = {
            "salt": np.frombuffer(self.salt, np.uint8),
            "input_hashes": self.input_hashes,
            "subsets": self.subsets,
            "folds": self.folds,
        }
        if not np.array_equal(self.source_hashes, self.input_hashes):
            arrays["source_hashes"] = self.source_hashes
        return arrays

    def match_rows(self, data: Dataset) -> RowMatches:
        """Find the rows of `data` among the run's, whatever their labels.

        A row matches by its source (a file's bytes, or a table row with its identifiers), or else
        by its pixels or features, which requires `data` to be in the run's input format.
        """
        sources, inputs = _salt_dataset(data, self.salt)
        rows, is_ambiguous = self._match_hashes(self.input_hashes, inputs)
        if not (inputs is sources and np.array_equal(self.source_hashes, self.input_hashes)):
            source_rows, is_source_ambiguous = self._match_hashes(self.source_hashes, sources)
            is_found = source_rows != NEW
            rows = np.where(is_found, source_rows, rows)
            is_ambiguous = np.where(is_found, is_source_ambiguous, is_ambiguous)
        return RowMatches(
            np.where(rows == NEW, NEW, self.subsets[rows]).astype(np.int8),
            np.where(rows == NEW, NEW, self.folds[rows]).astype(np.int8),
            is_ambiguous & data.is_table,
            int(self.folds.max()) + 1,
        )

    def _match_hashes(self, stored: Hashes, hashes: Hashes) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored row for each of `hashes` or NEW, and whether it has look-alikes.

        The n-th of several equal rows matches the n-th stored one. Further ones, and those that
        the run left out, are copies of the first, unless such rows are common.
        """
        order = np.lexsort((self.subsets == UNUSED, stored))
        ordered = stored[order]
        query_order = np.argsort(hashes, kind="stable")
        queries = hashes[query_order]
        starts = np.searchsorted(ordered, queries)
        counts = np.searchsorted(ordered, queries, side="right") - starts
        occurrences = np.arange(len(queries)) - np.searchsorted(queries, queries)
        first_positions = np.minimum(starts, len(stored) - 1)
        positions = first_positions + occurrences * (occurrences < counts)
        positions = np.where(self.subsets[order[positions]] == UNUSED, first_positions, positions)
        is_found = (occurrences < counts) | ((counts > 0) & (counts <= MAX_COPY_COUNT))
        # The Good-Turing estimate of the chance that a new row equals a row that occurs once.
        pair_count = np.count_nonzero(np.unique(ordered, return_counts=True)[1] == 2)
        has_chance_matches = 2 * pair_count > MAX_CHANCE_MATCH_RATE * len(stored)
        rows, is_ambiguous = np.empty(len(hashes), int), np.empty(len(hashes), bool)
        rows[query_order] = np.where(is_found, order[positions], NEW)
        is_ambiguous[query_order] = is_found & ((counts > 1) | has_chance_matches)
        return rows, is_ambiguous


def create_row_hashes(data: Dataset, split: Split) -> RowHashes:
    """Return the hashes to store for a run.

    The salt is random, so that hashes can be neither precomputed nor compared between runs.
    """
    salt = secrets.token_bytes(_SALT_BYTE_COUNT)
    return RowHashes(salt, *_salt_dataset(data, salt), split.subsets, split.folds)


def _salt_dataset(data: Dataset, salt: bytes) -> tuple[Hashes, Hashes]:
    """Return the salted source and input hashes, as one object if they are equal."""
    inputs = salt_hashes(data.input_hashes, salt)
    if np.array_equal(data.source_hashes, data.input_hashes):
        return inputs, inputs
    return salt_hashes(data.source_hashes, salt), inputs
