"""Opening of a source as tables, with any labels that were given beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.readers.arrays import read_mapping, read_npz, read_python_data
from fbeta_tuner.data.readers.tabular import is_table_array
from fbeta_tuner.data.source import (
    TEST,
    TRAIN,
    Note,
    ReadOptions,
    truncate_items,
)
from fbeta_tuner.data.tables.sources import TableSource, open_table_data, open_table_file
from fbeta_tuner.utils.errors import InputError


@dataclass(frozen=True)
class TablePart:
    """A table, and the per-row arrays that were given beside it, by their field of `TableData`.

    Attributes:
        subset: Of the rows that neither `arrays` nor a split column assigns.
    """

    source: TableSource
    arrays: dict[str, np.ndarray]
    subset: int = TRAIN


@dataclass(frozen=True)
class OpenedSource:
    """The tables of one source, starting with the one that has the training rows."""

    parts: list[TablePart]
    class_names: tuple[str, ...] | None = None
    notes: tuple[Note, ...] = ()


def open_source(data: object, settings: DataConfig, options: ReadOptions) -> OpenedSource:
    """Open a path, a DataFrame, a pair of DataFrames, or arrays with their labels."""
    targets = settings.target_columns
    class_names = targets if len(targets) > 1 else None
    if data is None:
        raise InputError("data.source: no data was given. Try --data customers.csv.")
    if isinstance(data, str) and data.lower().endswith(".npz"):
        return _open_arrays(read_npz(Path(data)), options, data)
    if isinstance(data, str):
        hint = f"the column '{targets[0]}', which data.target names" if targets else "a target"
        sources = [open_table_file(Path(data), targets, hint)]
    elif hasattr(data, "columns"):
        sources = [open_table_data("data", data)]
    elif targets and isinstance(data, Sequence) and all(_has_column(x, targets[0]) for x in data):
        sources = [open_table_data(f"data[{index}]", item) for index, item in enumerate(data)]
    else:
        return _open_arrays(data, options, "data")
    if not targets or len(sources) > 2:
        raise InputError(
            f"data.target: name the column of {sources[0].name} that holds the labels, or pass "
            f"(x, y). Its columns are {', '.join(truncate_items(sources[0].header))}."
        )
    parts = [TablePart(source, {}, TEST if i else TRAIN) for i, source in enumerate(sources)]
    return OpenedSource(parts, class_names)


def _has_column(item: Any, name: str) -> bool:
    return hasattr(item, "columns") and bool(open_table_data("data", item).find_column(name))


def _open_arrays(data: Any, options: ReadOptions, name: str) -> OpenedSource:
    """Read labels, splits and groups as for image arrays, with row indices in place of each x."""
    sources, ends, label_names = list[TableSource](), [0], list[tuple[str, ...]]()

    def substitute(key: object, value: Any) -> Any:
        if not is_table_array(key, value):
            if len(getattr(value, "columns", ())) > 1:
                label_names.append(tuple(map(str, value.columns)))
            return value
        sources.append(open_table_data(f"{name}: {key}", value))
        if not (len(value) and sources[-1].header):
            raise InputError(
                f"{sources[-1].name}: expected rows and columns, got {np.shape(value)}."
            )
        ends.append(ends[-1] + len(value))
        return np.arange(ends[-2], ends[-1])[:, None, None]

    if isinstance(data, Mapping):
        labelled = read_mapping({k: substitute(k, v) for k, v in data.items()}, options, name)
    elif isinstance(data, Sequence) and len(data) == 2:
        is_nested = all(isinstance(item, tuple | list) and len(item) == 2 for item in data)
        pairs = [
            (substitute(f"x_{subset}", x), substitute("y", y))
            for subset, (x, y) in zip(
                ("train", "test"), data if is_nested else [data], strict=False
            )
        ]
        labelled = read_python_data(pairs if is_nested else pairs[0], options)
    else:
        labelled = read_python_data(data, options)
    partitions = labelled.partitions
    if sum(len(partition.labels) for partition in partitions) != ends[-1]:
        raise InputError(f"{name}: expected a table of shape (rows, features) for each subset.")
    if len(set(label_names)) > 1:
        raise InputError(f"{name}: every y needs the same columns, got {sorted(set(label_names))}.")
    arrays = concatenate_arrays(
        [
            {"labels": p.labels, "subsets": np.full(len(p.labels), p.subset)}
            | ({} if p.groups is None else {"groups": p.groups.astype(str)})
            for p in partitions
        ]
    )
    order = np.argsort(np.concatenate([np.asarray(p.inputs).ravel() for p in partitions]))
    parts = [
        TablePart(source, {key: values[order[start:end]] for key, values in arrays.items()})
        for source, start, end in zip(sources, ends, ends[1:], strict=False)
    ]
    parts.sort(key=lambda part: part.arrays["subsets"].min())
    return OpenedSource(
        parts, labelled.class_names or next(iter(label_names), None), labelled.notes
    )


def concatenate_arrays(items: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Join per-row arrays by their keys. Rows without groups get the group ""."""
    shapes = sorted({item["labels"].shape[1:] for item in items})
    if len(shapes) > 1:
        raise InputError(f"data: the labels need the same columns in every subset, got {shapes}.")
    keys = dict.fromkeys(key for item in items for key in item)
    return {
        key: np.concatenate([item.get(key, np.full(len(item["labels"]), "")) for item in items])
        for key in keys
    }
