"""Labelled arrays, from Python or an .npz file."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import ArrayLike

from fbeta_tuner.data.labels import find_placeholders, get_label_keys
from fbeta_tuner.data.readers.names import (
    FORMAT_1_SUBSET_WORDS,
    SUBSET_WORDS,
    choose_group_column,
    choose_split_column,
    parse_split_cell,
)
from fbeta_tuner.data.source import TRAIN, DataPartition, Note, Reader, ReadOptions, Source
from fbeta_tuner.utils.errors import InputError

_ROLE_ALIASES = {"images": "x", "labels": "y", "group": "groups"}


def read_python_data(data: object, options: ReadOptions) -> Source:
    """Read (x, y), ((x, y), (x_test, y_test)), or a mapping with the keys of an .npz file."""
    if isinstance(data, Mapping):
        return read_mapping(data, options, "data")
    if isinstance(data, Sequence) and len(data) == 2:
        is_nested = all(isinstance(item, tuple | list) and len(item) == 2 for item in data)
        arrays = {
            f"{role}_{subset}": array
            for subset, pair in zip(("train", "test"), data if is_nested else [data], strict=False)
            for role, array in zip("xy", pair, strict=True)
        }
        return read_mapping(arrays, options, "data")
    raise InputError(
        "data: expected a path, (x, y), ((x, y), (x_test, y_test)) or a mapping of arrays, "
        f"got {type(data).__name__}."
    )


def read_mapping(arrays: Mapping[str, ArrayLike], options: ReadOptions, source_name: str) -> Source:
    """Read arrays by their keys, such as x_train, y_train, groups_train and class_names.

    Raises:
        InputError: A key is missing or ambiguous, or an array has the wrong shape or content.
    """
    keys = _assign_keys(list(arrays), options, source_name)
    partitions, columns = [], dict[str, dict[int, np.ndarray]]()
    for subset, roles in keys.items():
        inputs = validate_images(arrays[roles["x"]], f"{source_name}: {roles['x']}")
        for role, key in roles.items():
            if role == "x":
                continue
            column = np.asarray(arrays[key])
            if column.shape[:1] != inputs.shape[:1] and role in ("y", "groups", options.groups):
                raise InputError(
                    f"{source_name}: {roles['x']} has {len(inputs)} rows, but {key} has shape "
                    f"{column.shape}. Give one entry for each row."
                )
            if role != "y" and column.shape[:1] == (column.size,) == inputs.shape[:1]:
                columns.setdefault(role, {})[subset] = column.ravel()
        labels = _validate_labels(
            np.asarray(arrays[roles["y"]]), f"{source_name}: {roles['y']}", options
        )
        partitions.append(DataPartition(subset, inputs, labels))
    if not (options.is_multilabel or any(_is_multi_hot(p.labels) for p in partitions)):
        partitions = [
            replace(p, labels=p.labels.argmax(axis=1)) if p.labels.ndim == 2 else p
            for p in partitions
        ]
    try:
        partitions, used_roles, notes = _apply_columns(partitions, columns, options)
    except InputError as error:
        raise InputError(f"{source_name}: {error}") from None
    used = {key for roles in keys.values() for role, key in roles.items() if role in used_roles}
    if unused := [str(key) for key in arrays if key not in used and key != "class_names"]:
        notes.append(Note(f"These arrays are not used: {', '.join(unused)}."))
    class_names = None
    if "class_names" in arrays:
        class_names = tuple(np.asarray(arrays["class_names"]).astype(str).tolist())
    return Source(partitions, class_names, tuple(notes))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file. Raise InputError if it is unreadable or too large."""
    try:
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(entry.file_size for entry in archive.infolist())
        if byte_count <= psutil.virtual_memory().available:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path}: not a readable .npz file: {error}. Save it with np.savez, from arrays of "
            "numbers or strings, not objects."
        ) from None
    raise InputError(
        f"{path}: extracts to {byte_count / 1e9:.1f} GB, more than the free memory. "
        "Save the images as files in class directories, which are streamed."
    )


READER = Reader(
    "an .npz file",
    lambda path: path.suffix.lower() == ".npz",
    lambda path, options: read_mapping(read_npz(path), options, str(path)),
)


def read_npy(path: Path) -> np.ndarray:
    """Return a memory map of an .npy file. Raise InputError if it is unreadable."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable .npy file: {error}.") from None


def read_image_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the image arrays in an .npy or .npz file, each under a name for its rows."""
    if path.suffix.lower() == ".npy":
        return {str(path): read_npy(path)}
    arrays = {f"{path}:{key}": array for key, array in read_npz(path).items() if array.ndim >= 3}
    if not arrays:
        raise InputError(f"{path}: none of its arrays has the shape (images, height, width).")
    return arrays


def validate_images(values: ArrayLike, source_name: str) -> np.ndarray:
    """Return `values` with the shape (row_count, height, width, channels).

    Raises:
        InputError: The values are not finite numbers in that shape, with or without channels.
    """
    try:
        images = np.asarray(values)
    except ValueError:
        raise InputError(
            f"{source_name}: the images differ in size. Resize them, or use files."
        ) from None
    if images.dtype.kind not in "biuf" or images.ndim not in (3, 4) or not images.size:
        raise InputError(
            f"{source_name}: expected numbers of shape (images, height, width) or (images, height, "
            f"width, channels), got {images.dtype} {images.shape}. Reshape flat rows first."
        )
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4:
        raise InputError(
            f"{source_name}: {images.shape} has channels first. Use x.transpose(0, 2, 3, 1)."
        )
    if images.dtype.kind == "f" and not np.isfinite([images.min(), images.max()]).all():
        row = next(row for row, image in enumerate(images) if not np.isfinite(image).all())
        raise InputError(
            f"{source_name}[{row}] contains NaN or infinite values. Replace them or drop the image."
        )
    return images if images.ndim == 4 else images[..., None]


def _assign_keys(
    keys: list[str], options: ReadOptions, source_name: str
) -> dict[int, dict[str, str]]:
    """Return the keys by subset and role. The role is the key without its subset: "x" for x_val."""
    subset_words = FORMAT_1_SUBSET_WORDS if options.is_format_1 else SUBSET_WORDS
    assigned: dict[int, dict[str, str]] = {}
    for key in keys:
        words = str(key).lower().split("_")
        subset = next((subset_words[word] for word in words if word in subset_words), TRAIN)
        role = "_".join(word for word in words if word not in subset_words)
        if role == "is":  # a flag such as is_test, for all rows
            subset, role = TRAIN, key
        is_requested = options.groups is not None and options.groups.lower() in (
            role,
            str(key).lower(),
        )
        role = str(options.groups) if is_requested else _ROLE_ALIASES.get(role, role)
        is_repeated = assigned.setdefault(subset, {}).setdefault(role, key) != key
        if is_repeated and role in ("x", "y", "groups", options.groups):
            raise InputError(
                f"{source_name}: '{assigned[subset][role]}' and '{key}' mean the same. Keep one."
            )
    assigned = {subset: roles for subset, roles in assigned.items() if roles.keys() & {"x", "y"}}
    if not assigned or any(not {"x", "y"} <= roles.keys() for roles in assigned.values()):
        raise InputError(
            f"{source_name}: expected x_train and y_train, and optionally x_val and y_val or "
            f"x_test and y_test; got {', '.join(map(str, keys)) or 'no arrays'}."
        )
    return dict(sorted(assigned.items()))


def _apply_columns(
    partitions: list[DataPartition], columns: dict[str, dict[int, np.ndarray]], options: ReadOptions
) -> tuple[list[DataPartition], set[str | None], list[Note]]:
    """Apply the group and split arrays among `columns`. Also return the roles that were used."""
    cells = {
        role: [
            cell
            for p in partitions
            for cell in by_subset.get(p.subset, np.full(len(p.labels), "")).astype(str).tolist()
        ]
        for role, by_subset in columns.items()
    }
    split_role, notes = None, list[Note]()
    if [partition.subset for partition in partitions] == [TRAIN] and not options.is_format_1:
        split_role, notes = choose_split_column(cells, options)
    split_cells = cells.pop(split_role) if split_role else []
    labels = [key for p in partitions for key in get_label_keys(p.labels)] if cells else []
    group_role, group_notes = choose_group_column(cells, labels, options)
    if group_role:
        partitions = [replace(p, groups=columns[group_role].get(p.subset)) for p in partitions]
    if split_role:
        subset_by_cell = {cell: parse_split_cell(split_role, cell) for cell in set(split_cells)}
        if invalid := sorted(cell for cell, subset in subset_by_cell.items() if subset is None):
            raise InputError(
                f"'{split_role}' must hold train, validation or test, got {invalid[:5]}. "
                "Set data.split_column to 'none' to ignore it."
            )
        partitions = partitions[0].divide_rows(np.array([subset_by_cell[c] for c in split_cells]))
    return partitions, {"x", "y", group_role, split_role}, notes + group_notes


def _is_multi_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and bool((labels.sum(axis=1) != 1).any())


def _validate_labels(labels: np.ndarray, source_name: str, options: ReadOptions) -> np.ndarray:
    """Return uint8 rows for 0/1 rows, and one integer or string for each row of other labels."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_numeric = labels.dtype.kind in "biuf"
        if is_numeric and ((labels == 0) | (labels == 1)).all():
            return labels.astype(np.uint8)
        if not is_numeric or not np.allclose(labels.sum(axis=1), 1, atol=0.01):
            raise InputError(
                f"{source_name}: the rows are neither one-hot nor multi-hot. For several labels "
                "in a row, use only the values 0 and 1."
            )
        return labels.argmax(axis=1)
    if labels.size != len(labels):
        raise InputError(
            f"{source_name}: expected one label for each row, got shape {labels.shape}."
        )
    labels = labels.ravel()
    missing_message = f"{source_name}: some labels are missing ({{}}). Label or drop those rows."
    if labels.dtype.kind == "O":
        if any(label is None or (isinstance(label, float) and label != label) for label in labels):
            raise InputError(missing_message.replace("{}", "None or NaN"))
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "biuf":
        if (
            labels.dtype.kind == "f"
            and not (np.isfinite(labels) & (labels == labels.round())).all()
        ):
            raise InputError(f"{source_name}: labels must be names or integers, without NaN.")
        return labels.astype(np.int64)
    labels = labels.astype(str)
    cells = set(labels.tolist()) - ({""} if options.label_separator else set())
    if not options.is_format_1 and (placeholders := find_placeholders(cells)):
        raise InputError(missing_message.replace("{}", repr(sorted(placeholders))))
    return labels
