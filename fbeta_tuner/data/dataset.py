"""Loading of any source as one validated `Dataset`."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data import format_1
from fbeta_tuner.data.hashing import Hashes
from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.data.labels import (
    DEFAULT_LABEL_SEPARATOR,
    ClassName,
    check_spellings,
    encode_groups,
    encode_labels,
    map_to_classes,
    normalize_group,
    normalize_label,
)
from fbeta_tuner.data.multilabel import (
    check_multi_hot_labels,
    check_single_labels,
    map_label_columns,
    name_label_columns,
    parse_label_cells,
)
from fbeta_tuner.data.rows import LoadRequest, SourceRows, read_rows
from fbeta_tuner.data.source import SUBSET_NAMES, Note, ProgressTracker, hide_progress
from fbeta_tuner.utils.errors import InputError


@dataclass(frozen=True)
class Dataset:
    """Labelled images or table rows. Every array has one entry for each row.

    Attributes:
        inputs: For images, normalized pixels from 0 to 255, of shape (row_count, height, width,
            channels): uint8 where that is exact, otherwise float32, and a memory map for files.
            For a table, a float32 matrix of shape (row_count, feature_count).
        labels: Indices into `classes`, or multi-hot uint8 rows of shape (row_count, class_count).
        classes: Class names, or the user's integer ids.
        subsets: The subset that the user assigned, or TRAIN, in ascending order.
        groups: Group ids, if the source has groups.
        paths: The image files, unless the source holds arrays or a table.
        fingerprint: A digest of the inputs, labels, subsets, groups and times.
        source_indices: The index of each row in its array, table or manifest.
        input_hashes: Equal for rows that are equal to a model.
        source_hashes: Of a row as its source holds it: a file's bytes, or a table row with its
            identifiers. They depend on neither the settings nor the other rows.
        group_hashes: Of each row's group name, or 0 for a row without one.
        times: The order of the rows, if `data.time` is set.
    """

    name: str
    inputs: np.ndarray
    input_format: InputFormat
    labels: np.ndarray
    classes: tuple[ClassName, ...]
    subsets: np.ndarray
    groups: np.ndarray | None
    paths: list[Path] | None
    fingerprint: str
    source_indices: np.ndarray
    input_hashes: Hashes
    source_hashes: Hashes
    group_hashes: Hashes | None = None
    times: np.ndarray | None = None
    notes: tuple[Note, ...] = ()

    @property
    def is_multilabel(self) -> bool:
        """Whether `labels` is multi-hot."""
        return self.labels.ndim == 2

    @property
    def is_table(self) -> bool:
        """Whether `inputs` is a matrix of features, not images."""
        return self.input_format.is_table

    @property
    def noun(self) -> str:
        """The word for one row in messages: "image" or "row"."""
        return self.input_format.noun

    def count_classes(self, rows: np.ndarray) -> np.ndarray:
        """Return how many of `rows`, given as indices or a mask, have each class or label."""
        if self.is_multilabel:
            return self.labels[rows].sum(axis=0, dtype=np.int64)
        return np.bincount(self.labels[rows], minlength=len(self.classes))

    def get_row_name(self, row: int) -> str:
        """Return a row's file name or source index. File names must stay out of run directories."""
        if self.paths:
            return "/".join(self.paths[row].parts[-2:])
        return f"{SUBSET_NAMES[self.subsets[row]]}[{self.source_indices[row]}]"

    def get_label_name(self, row: int) -> str:
        """Return a row's class, or its labels joined by "|"."""
        indices = np.flatnonzero(self.labels[row]) if self.is_multilabel else [self.labels[row]]
        return DEFAULT_LABEL_SEPARATOR.join(str(self.classes[index]) for index in indices)


def load_dataset(
    settings: DataConfig,
    data: object = None,
    track: ProgressTracker = hide_progress,
    format_version: int = 2,
    input_format: InputFormat | None = None,
) -> Dataset:
    """Read, validate and normalize a data set. `loading.DatasetLoader` also splits it.

    Args:
        settings: The `data` section of the config.
        data: Data from Python, which replaces `settings.source`: (x, y),
            ((x, y), (x_test, y_test)), a mapping with the keys of an .npz file, or a DataFrame.
        track: Wraps slow loops in a progress bar.
        format_version: The format of the run. Format 1 gives the rows, classes, pixels and
            fingerprint that such a run was made with.
        input_format: The format of the run that was made with this data. Without it, a table's
            category codes are provisional until `DatasetLoader` fits them to the training rows.

    Raises:
        InputError: The source is missing, unreadable or ambiguous.
    """
    is_format_1 = format_version == 1
    rows = read_rows(LoadRequest(settings, data, track, is_format_1, input_format))
    if rows.labels.ndim == 1 and settings.separator:
        labels, names, notes = parse_label_cells(rows.labels, settings.separator)
        rows = replace(rows, labels=labels, class_names=names, notes=(*rows.notes, *notes))
    if rows.labels.ndim == 2:
        labels, classes = rows.labels, name_label_columns(rows.labels, rows.class_names)
        notes = check_multi_hot_labels(labels, rows.subsets, classes)
    else:
        notes = []
        if rows.labels.dtype.kind == "U" and not is_format_1:
            distinct = set(rows.labels.tolist())
            if settings.label_separator is None:
                check_single_labels(distinct)
            notes = check_spellings(distinct)
        normalize = format_1.normalize_label if is_format_1 else normalize_label
        labels, classes = encode_labels(rows.labels, rows.subsets, rows.class_names, normalize)
    return _create_dataset(rows, labels, classes, notes, is_format_1)


def load_new_dataset(
    settings: DataConfig,
    data: object,
    input_format: InputFormat,
    classes: tuple[ClassName, ...],
    is_multilabel: bool,
    track: ProgressTracker = hide_progress,
) -> Dataset:
    """Read all rows of a labelled source in the input format and the classes of a saved run.

    Args:
        settings: The run's `data` settings, with the new source.
        data: Data from Python, which replaces `settings.source`.
        input_format: The run's input format.
        classes: The run's classes. The source may lack some.
        is_multilabel: Whether the run is multi-label.
        track: Wraps slow loops in a progress bar.

    Raises:
        InputError: The source is refused, or has inputs or labels that the run cannot take.
    """
    request = LoadRequest(settings, data, track, False, input_format, True, is_multilabel)
    rows, notes = read_rows(request), list[Note]()
    labels, class_names = rows.labels, rows.class_names
    if is_multilabel:
        if labels.ndim == 1:
            labels, class_names, _ = parse_label_cells(
                labels, settings.separator or DEFAULT_LABEL_SEPARATOR
            )
        labels = map_label_columns(labels, class_names, classes)
    elif labels.ndim == 2:
        raise InputError("data: the labels are multi-hot, but the run has one class for each row.")
    else:
        labels, notes = map_to_classes(labels, class_names, classes)
    return _create_dataset(rows, labels, classes, notes, is_format_1=False)


def _create_dataset(
    rows: SourceRows,
    labels: np.ndarray,
    classes: tuple[ClassName, ...],
    notes: list[Note],
    is_format_1: bool,
) -> Dataset:
    groups = group_hashes = None
    if rows.has_group.any():
        normalize = str if is_format_1 else normalize_group
        groups, group_hashes = encode_groups(rows.group_names, rows.has_group, normalize)
    content = rows.load_content(_get_rarest_labels(labels))
    digest = hashlib.sha256(repr((*content.identity, classes)).encode())
    digest.update(labels.astype("u1" if labels.ndim == 2 else "<i8").tobytes())
    for column in (rows.subsets, groups):
        digest.update(b"" if column is None else column.astype("<i8").tobytes())
    digest.update(content.identity_suffix)
    return Dataset(
        name=rows.name,
        inputs=content.inputs,
        input_format=content.input_format,
        labels=labels,
        classes=classes,
        subsets=rows.subsets,
        groups=groups,
        paths=rows.paths,
        fingerprint=digest.hexdigest()[:16],
        source_indices=rows.source_indices,
        input_hashes=content.input_hashes,
        source_hashes=content.source_hashes,
        group_hashes=group_hashes,
        times=rows.times,
        notes=(*rows.notes, *notes, *content.notes),
    )


def _get_rarest_labels(labels: np.ndarray) -> np.ndarray:
    """Return one integer for each row: its class, or its rarest label, or -1 if it has none."""
    if labels.ndim == 1:
        return labels
    order = np.argsort(labels.sum(axis=0), kind="stable")
    return np.where(labels.any(axis=1), order[labels[:, order].argmax(axis=1)], -1)
