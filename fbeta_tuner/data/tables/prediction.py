"""Reading of unlabelled tables as the matrix that a run's best.keras takes."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.data.prediction_inputs import InputBatch
from fbeta_tuner.data.readers.arrays import read_npy, read_npz
from fbeta_tuner.data.readers.tabular import is_table_array
from fbeta_tuner.data.source import MAX_LISTED_ERRORS, Note, ProgressTracker, truncate_items
from fbeta_tuner.data.tables.encoding import TableEncoder
from fbeta_tuner.data.tables.format import UNKNOWN_CODE, TableFormat
from fbeta_tuner.data.tables.sources import TableSource, open_table_data, open_table_file
from fbeta_tuner.utils.errors import InputError

# A column is reported if more than this fraction of at least this many rows has no known category.
MAX_UNKNOWN_FRACTION = 0.5
MIN_REPORTED_ROW_COUNT = 20


@dataclass
class TableReader:
    """A `BatchReader` for tables, whose memory does not grow with the number of rows.

    Attributes:
        errors: The messages for the first rows that could not be used, of `error_count` in all.
    """

    table_format: TableFormat
    notes: list[Note] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    error_count: int = 0

    def read_batches(self, inputs: Any, track: ProgressTracker) -> Iterator[InputBatch]:
        """Return the rows of tables, keyed by `row` and by the identifiers that all tables have.

        Args:
            inputs: A CSV or Parquet file, a DataFrame, an encoded matrix as an array or in an .npy
                or .npz file, or a list of those, which adds the key `path`.
            track: Wraps each table's batches in a progress bar.

        Raises:
            InputError: An input is unreadable, or lacks a column.
        """
        is_list = isinstance(inputs, list | tuple) and all(map(_is_table, inputs))
        items = (
            [(f"inputs[{i}]", x) for i, x in enumerate(inputs)] if is_list else [("inputs", inputs)]
        )
        sources = [source for name, item in items for source in self._open_sources(name, item)]
        encoders = [None if s.is_array else TableEncoder(self.table_format, s) for s in sources]
        identifiers = [
            name
            for name in self.table_format.identifiers
            if all(encoder and name in encoder.names for encoder in encoders)
        ]

        def iterate_batches() -> Iterator[InputBatch]:
            for source, encoder in zip(sources, encoders, strict=True):
                batches = (
                    self._encode_rows(source, encoder, identifiers)
                    if encoder
                    else self._check_rows(source)
                )
                for batch in source.track_batches(batches, track, "Predicting"):
                    path = {"path": [source.name] * len(batch.values)} if len(sources) > 1 else {}
                    if len(batch.values):
                        yield InputBatch({**path, **batch.keys}, batch.values)

        return iterate_batches()

    def raise_errors(self, prefix: str = "") -> None:
        """Raise an InputError that names the first unusable rows, if there are any."""
        if self.error_count:
            lines = "".join(f"\n  {error}" for error in self.errors)
            other_count = self.error_count - len(self.errors)
            raise InputError(
                f"{prefix}{self.error_count:,} row(s) can't be used. Correct those cells, or leave "
                f"them empty:{lines}" + (f"\n  and {other_count:,} more" if other_count else "")
            )

    def _open_sources(self, name: str, item: Any) -> list[TableSource]:
        if not isinstance(item, str | os.PathLike):
            return [open_table_data(name, item)]
        path = Path(item)
        if path.suffix.lower() == ".npy":
            return [open_table_data(str(path), read_npy(path))]
        if path.suffix.lower() == ".npz":
            arrays = {k: v for k, v in read_npz(path).items() if v.ndim == 2}
            keys = [key for key in arrays if is_table_array(key, arrays[key])] or list(arrays)
            return [open_table_data(f"{path}:{key}", arrays[key]) for key in keys]
        names = [column.name for column in self.table_format.columns]
        return [open_table_file(path, names, f"the columns {', '.join(truncate_items(names))}")]

    def _check_rows(self, source: TableSource) -> Iterator[InputBatch]:
        """Yield the rows of a numeric array, which is a matrix that has been encoded already."""
        for batch in source.iterate_batches(source.header):
            matrix = np.stack([cells.to_numpy() for cells in batch.columns.values()], axis=1)
            with np.errstate(over="ignore"):
                matrix = matrix.astype(np.float32)
            matrix[np.isinf(matrix)] = np.nan  # as in training
            start = batch.numbers[0]
            self.table_format.check_range(matrix, source.name + (f"[{start}:]" if start else ""))
            yield InputBatch({"row": batch.numbers}, matrix)

    def _encode_rows(
        self, source: TableSource, encoder: TableEncoder, identifiers: Sequence[str]
    ) -> Iterator[InputBatch]:
        row_count, unknown_counts = 0, np.zeros(self.table_format.shape, int)
        for batch in encoder.iterate_batches():
            rows = np.setdiff1d(np.arange(len(batch.matrix)), list(batch.errors)).astype(int)
            free_count = MAX_LISTED_ERRORS - len(self.errors)
            for row, reason in itertools.islice(batch.errors.items(), free_count):
                self.errors.append(f"{source.format_position(batch.cells.numbers[row])}: {reason}.")
            self.error_count += len(batch.errors)
            keys = {
                name: batch.cells.columns[encoder.names[name]].take(rows).to_pylist()
                for name in identifiers
            }
            yield InputBatch({"row": rows + row_count, **keys}, batch.matrix[rows])
            row_count += len(batch.matrix)
            unknown_counts += (batch.matrix == UNKNOWN_CODE).sum(axis=0)
        self.notes += source.get_notes() + self._describe_unknown(unknown_counts, row_count)

    def _describe_unknown(self, unknown_counts: np.ndarray, row_count: int) -> list[Note]:
        is_reported = (np.array(self.table_format.cardinalities) > 0) & (
            unknown_counts > MAX_UNKNOWN_FRACTION * row_count
        )
        names = [repr(self.table_format.feature_names[i]) for i in np.flatnonzero(is_reported)]
        text = (
            f"Most rows have a category in {', '.join(truncate_items(names))} that was absent or "
            "rare in training. Check its spelling."
        )
        return [Note(text)] if names and row_count >= MIN_REPORTED_ROW_COUNT else []


def _is_table(item: object) -> bool:
    return isinstance(item, str | os.PathLike) or len(getattr(item, "shape", ())) == 2
