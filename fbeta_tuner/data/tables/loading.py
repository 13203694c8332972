"""Loading of labelled tables as one matrix, with labels, subsets, groups and times."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.source import (
    SUBSET_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    Note,
    ProgressTracker,
    ReadOptions,
    format_items,
)
from fbeta_tuner.data.tables.cells import mask_missing
from fbeta_tuner.data.tables.encoding import TableEncoder, parse_values
from fbeta_tuner.data.tables.format import Column, TableFormat
from fbeta_tuner.data.tables.limits import check_table_size
from fbeta_tuner.data.tables.parts import TablePart, concatenate_arrays, open_source
from fbeta_tuner.data.tables.schema import TableSchema, infer_schema, match_schema, require_column
from fbeta_tuner.data.tables.sources import Batch, TableSource
from fbeta_tuner.data.tables.targets import TextColumn, parse_groups, parse_labels, parse_subsets
from fbeta_tuner.utils.errors import InputError


@dataclass(frozen=True)
class TableData:
    """The rows of all subsets, in ascending order of subset.

    Attributes:
        inputs: float32, of shape (row_count, feature_count).
        labels: Integers or strings of shape (row_count,), or multi-hot uint8 rows.
        groups: The name of each row's group, or "" for a row without one.
        times: The value of `data.time` for each row.
        source_indices: Each row's index in its own file, DataFrame or array.
        row_hashes: Of the feature values. `source_hashes` cover the identifiers too.
        digest: Of the features, their order and the times. A file's notation does not affect it.
    """

    inputs: np.ndarray
    input_format: TableFormat
    labels: np.ndarray
    class_names: tuple[str, ...] | None
    subsets: np.ndarray
    groups: np.ndarray | None
    times: np.ndarray | None
    source_indices: np.ndarray
    row_hashes: np.ndarray
    source_hashes: np.ndarray
    digest: str
    notes: tuple[Note, ...]


def load_parts(
    settings: DataConfig,
    data: object,
    table_format: TableFormat | None,
    options: ReadOptions,
    track: ProgressTracker,
) -> TableData:
    """Implement `tabular.load_table`."""
    opened = open_source(settings.source if data is None else data, settings, options)
    parts, notes = list(opened.parts), list(opened.notes)
    replaced = []
    for subset, path in ((VALIDATION, settings.validation), (TEST, settings.test)):
        if isinstance(path, str):
            held_out = open_source(path, settings, replace(options, is_held_out=True)).parts
            parts += [replace(part, subset=subset) for part in held_out]
            replaced.append(subset)
    check_table_size([part.source for part in parts])
    if table_format and options.is_new_data:
        schema = match_schema(parts[0].source, table_format, options, track)
    else:
        has_test_set = len(parts) > 1 or parts[0].arrays.get("subsets", np.zeros(1)).any()
        schema = infer_schema(parts[0].source, settings, options, bool(has_test_set), track)
        schema = replace(schema, table_format=table_format or schema.table_format)
    matrices, part_arrays = list[np.ndarray](), []
    for index, part in enumerate(parts):
        arrays = _read_part(part, schema, settings, matrices, track)
        if index >= len(opened.parts):
            arrays["subsets"] = _select_subset(arrays["subsets"], part)
        elif replaced_count := np.count_nonzero(
            is_replaced := np.isin(arrays["subsets"], replaced)
        ):
            arrays["subsets"] = np.where(is_replaced, -1, arrays["subsets"])
            keys = " and ".join(f"data.{SUBSET_NAMES[subset]}" for subset in replaced)
            notes.append(Note(f"The rows of {keys} replace {replaced_count} rows of data.source."))
        part_arrays.append(arrays)
        notes += part.source.get_notes()
    arrays = concatenate_arrays(part_arrays)
    order = np.argsort(arrays["subsets"], kind="stable")[np.count_nonzero(arrays["subsets"] < 0) :]
    arrays = {key: values[order] for key, values in arrays.items()}
    if arrays["subsets"][0] != TRAIN and not options.is_new_data:
        raise InputError(f"data.source: {parts[0].source.name} has no training rows.")
    digest = hashlib.sha256(arrays["row_hashes"].tobytes())
    digest.update(ascii(schema.table_format.feature_names).encode())  # weights depend on the order
    digest.update(arrays["times"].tobytes() if "times" in arrays else b"")
    return TableData(
        inputs=_gather_rows(matrices, order),
        input_format=schema.table_format,
        class_names=opened.class_names,
        subsets=arrays.pop("subsets").astype(np.int8),
        groups=arrays.pop("groups", None),
        times=arrays.pop("times", None),
        digest=digest.hexdigest(),
        notes=(*schema.notes, *notes),
        **arrays,
    )


def _read_part(
    part: TablePart,
    schema: TableSchema,
    settings: DataConfig,
    matrices: list[np.ndarray],
    track: ProgressTracker,
) -> dict[str, np.ndarray]:
    """Append a table's encoded batches to `matrices`, and return its other per-row arrays."""
    source, arrays = part.source, dict(part.arrays)
    target_names = () if "labels" in arrays else settings.target_columns
    targets = [require_column(source, name, "data.target") for name in target_names]
    split, group = (name and source.find_column(name) for name in (schema.split, schema.group))
    time = schema.time and require_column(source, schema.time.name, "data.time")
    names = [name for name in (*targets, split, group, time) if name]
    encoder, batches, hashes = TableEncoder(schema.table_format, source), [], []
    for batch in source.track_batches(encoder.iterate_batches(names), track, "Encoding rows"):
        _raise_row_errors(source, batch.cells, batch.errors)
        matrices.append(batch.matrix)
        hashes.append(encoder.hash_rows(batch))
        batches.append(Batch({n: batch.cells.columns[n] for n in names}, batch.cells.numbers))
    if not batches:
        raise InputError(f"{source.name}: has a header but no rows.")
    arrays["row_hashes"], arrays["source_hashes"] = np.concatenate(hashes, axis=1)
    arrays["source_indices"] = np.arange(len(arrays["row_hashes"]))
    if targets:
        columns = [TextColumn.from_batches(source, name, batches) for name in targets]
        arrays["labels"] = parse_labels(columns, settings.separator is not None)
    subsets = arrays.setdefault("subsets", np.full(len(arrays["labels"]), part.subset))
    if split and (part.subset != TRAIN or not subsets.any()):
        arrays["subsets"] = parse_subsets(TextColumn.from_batches(source, split, batches))
    if group and "groups" not in arrays:
        arrays["groups"] = parse_groups(TextColumn.from_batches(source, group, batches))
    if time and schema.time:
        times = [_parse_times(source, batch, time, schema.time) for batch in batches]
        arrays["times"] = np.concatenate(times)
    return arrays


def _parse_times(source: TableSource, batch: Batch, name: str, column: Column) -> np.ndarray:
    times, errors = parse_values(mask_missing(batch.columns[name]), column, source.delimiter)
    missing_rows = np.flatnonzero(np.isnan(times)).tolist()
    reason = f"'{name}' is missing, but data.time needs a value in every row"
    _raise_row_errors(source, batch, dict.fromkeys(missing_rows, reason) | errors)
    return times


def _raise_row_errors(source: TableSource, batch: Batch, errors: dict[int, str]) -> None:
    if errors:
        lines = [f"{source.format_position(batch.numbers[i])}: {errors[i]}." for i in errors]
        raise InputError(format_items(lines).lstrip())


def _select_subset(subsets: np.ndarray, part: TablePart) -> np.ndarray:
    """Return the subsets of a separate validation or test set, with -1 for its unused rows."""
    present = np.unique(subsets).tolist()
    if len(present) > 1 and part.subset not in present:
        name, actual = SUBSET_NAMES[part.subset], [SUBSET_NAMES[subset] for subset in present]
        raise InputError(
            f"data.{name}: {part.source.name} contains the subsets {actual}; expected '{name}'."
        )
    return np.where((subsets == part.subset) | (len(present) == 1), part.subset, -1)


def _gather_rows(matrices: list[np.ndarray], order: np.ndarray) -> np.ndarray:
    """Return the rows `order` of the concatenated `matrices`, which are released one by one."""
    end = sum(map(len, matrices))
    destinations = np.full(end, -1)
    destinations[order] = np.arange(len(order))
    inputs = np.empty((len(order), matrices[0].shape[1]), np.float32)
    while matrices:
        matrix = matrices.pop()
        rows = destinations[end - len(matrix) : end]
        inputs[rows[rows >= 0]] = matrix[rows >= 0]
        end -= len(matrix)
    return inputs
