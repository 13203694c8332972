"""The records that readers receive and return, before images are decoded or labels encoded."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

TRAIN, VALIDATION, TEST, UNUSED = 0, 1, 2, 3
SUBSET_NAMES = ("train", "validation", "test")
MAX_LISTED_ITEMS = 20
MAX_LISTED_ERRORS = 5

_Item = TypeVar("_Item")
# Wraps (items, item_count, title) in a progress bar.
ProgressTracker = Callable[[Iterable[_Item], int, str], Iterable[_Item]]


def hide_progress[T](items: Iterable[T], item_count: int, title: str) -> Iterable[T]:
    """The `ProgressTracker` that shows nothing."""
    return items


class Note(str):
    """A message about the data, shown before training.

    The string itself may be stored in a run directory. File names belong in `details`, which only
    the console prints.
    """

    details: tuple[str, ...]

    def __new__(cls, text: str, details: Sequence[object] = ()) -> Self:
        note = super().__new__(cls, text)
        note.details = truncate_items(details)
        return note


@dataclass(frozen=True)
class ReadOptions:
    """The `data` settings that readers need.

    Attributes:
        groups: The column or array of groups; "none" disables its detection.
        split_column: The column or array of subset names; "none" disables its detection.
        target: The label columns of a manifest, instead of `label_column`.
        is_held_out: Whether the source is `data.validation`, `data.test` or new data.
        is_new_data: Whether the settings are a saved run's, whose columns the source may lack.
        is_multilabel: Whether one-hot rows are known to be multi-label.
        is_format_1: Read as format 1 runs did: infer no columns, and refuse no ambiguous content.
    """

    groups: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    is_format_1: bool = False
    is_held_out: bool = False
    target: tuple[str, ...] = ()
    label_separator: str | None = None
    is_new_data: bool = False
    is_multilabel: bool = False


@dataclass(frozen=True)
class DataPartition:
    """Labelled rows that the user has assigned to one subset.

    Attributes:
        inputs: Image files, or an array of shape (row_count, height, width, channels) or
            (row_count, feature_count).
        labels: Integers or strings of shape (row_count,), or multi-hot uint8 rows.
        source_indices: The index of each row in its array or table, unless they count from 0.
    """

    subset: int
    inputs: np.ndarray | list[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None
    source_indices: np.ndarray | None = None

    def divide_rows(self, subsets: np.ndarray) -> list[Self]:
        """Return a partition for each distinct value of `subsets`, of shape (row_count,)."""
        partitions = []
        for subset in np.unique(subsets).tolist():
            rows, inputs = np.flatnonzero(subsets == subset), self.inputs
            partitions.append(
                replace(
                    self,
                    subset=subset,
                    inputs=[inputs[i] for i in rows] if isinstance(inputs, list) else inputs[rows],
                    labels=self.labels[rows],
                    groups=None if self.groups is None else self.groups[rows],
                    source_indices=rows,
                )
            )
        return partitions


@dataclass(frozen=True)
class Source:
    """What a reader returns."""

    partitions: list[DataPartition]
    class_names: tuple[str, ...] | None = None  # for labels that are ids or multi-hot
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Reader:
    """One source format. `readers.registry.READERS` lists them."""

    description: str  # for messages, such as "an .npz file"
    matches: Callable[[Path], bool]
    read: Callable[[Path, ReadOptions], Source]


def get_natural_sort_key(text: str) -> list[str | int]:
    """Return a sort key that orders "a2" before "a10"."""
    tokens = re.split(r"(\d{1,255})", text)  # int() refuses thousands of digits
    return [int(token) if i % 2 else token for i, token in enumerate(tokens)] + [-1, text]


def truncate_items(items: Sequence[object], limit: int = MAX_LISTED_ITEMS) -> tuple[str, ...]:
    """Return the first `limit` items as text, followed by the count of the others."""
    if len(items) <= limit + 1:  # so that truncating twice changes nothing
        return tuple(map(str, items))
    return (*map(str, items[:limit]), f"and {len(items) - limit} more")


def format_items(items: Sequence[object]) -> str:
    """Return the first `MAX_LISTED_ERRORS` items as indented lines, to end an error message."""
    return "".join(f"\n  {item}" for item in truncate_items(items, MAX_LISTED_ERRORS))


def format_row_name(subsets: np.ndarray, row: int) -> str:
    """Return a name such as "test[3]" for `row`, given the ascending subset of each row."""
    return f"{SUBSET_NAMES[subsets[row]]}[{row - np.searchsorted(subsets, subsets[row])}]"
