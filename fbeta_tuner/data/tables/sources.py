"""CSV files, Parquet files, DataFrames and arrays, as repeatable streams of batches."""

import abc
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fbeta_tuner.data.labels import normalize_label
from fbeta_tuner.data.readers.csv_table import CELL_SEPARATOR, CSV_SUFFIXES, open_csv
from fbeta_tuner.data.readers.names import fold_name
from fbeta_tuner.data.source import Note, ProgressTracker, truncate_items
from fbeta_tuner.data.tables.conversion import convert_cells, convert_series
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    import pandas

PARQUET_SUFFIXES = (".parquet", ".pq")
BATCH_CELL_COUNT = 1_000_000  # bounds temporary memory
MAX_BATCH_ROW_COUNT = 32_768
_UNNAMED = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # how pandas names a saved index


@dataclass(frozen=True)
class Batch:
    """Consecutive rows.

    Attributes:
        columns: The cells by column name.
        numbers: Each row's line number in a CSV file, and otherwise its index.
    """

    columns: dict[str, pa.Array]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)


class TableSource(abc.ABC):
    """A table that can be read repeatedly, a batch at a time.

    Attributes:
        name: For messages.
        header: The column names. An unnamed column has "", and a name may be repeated.
        delimiter: Of a CSV file, as a sign of its decimal separator.
        is_array: Whether the columns have no names of their own, and are all numbers.
    """

    delimiter: str | None = None
    is_array = False
    position_noun = "row"

    def __init__(self, name: str, header: Sequence[object]) -> None:
        self.name, self.header = name, [_normalize_name(cell) for cell in header]

    @property
    @abc.abstractmethod
    def row_count(self) -> int:
        """The number of rows. For a CSV file it is an estimate: the lines below the header."""

    @abc.abstractmethod
    def _read_batches(
        self, indices: list[int], batch_size: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """Yield the cells of the columns at `indices`, and `Batch.numbers`."""

    def iterate_batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield the columns `names` of all rows.

        Raises:
            InputError: A name is that of several columns, or the content is malformed.
        """
        counts = Counter(self.header)
        if repeated := [name for name in names if counts[name] > 1]:
            raise InputError(f"{self.name}: has two columns called '{repeated[0]}'. Keep one.")
        index_by_name = {name: index for index, name in enumerate(self.header)}
        batches = self._read_batches([index_by_name[name] for name in names], self.batch_size)
        with _prefix_errors(self.name):
            for columns, numbers in batches:
                yield Batch(dict(zip(names, columns, strict=True)), numbers)

    def track_batches[T](
        self, batches: Iterable[T], track: ProgressTracker, title: str
    ) -> Iterable[T]:
        """Return `batches`, one item for each batch, with a progress bar if there are several."""
        batch_count = -(-self.row_count // self.batch_size)
        return track(batches, batch_count, title) if batch_count > 1 else batches

    @property
    def batch_size(self) -> int:
        """The number of rows in every batch but the last."""
        return int(np.clip(BATCH_CELL_COUNT // max(len(self.header), 1), 1, MAX_BATCH_ROW_COUNT))

    def find_column(self, name: str) -> str | None:
        """Return the column called `name`, or the only one that differs in case or separators."""
        if (name := _normalize_name(name)) in self.header:
            return name
        similar = {cell for cell in self.header if cell and fold_name(cell) == fold_name(name)}
        return similar.pop() if len(similar) == 1 else None

    def format_position(self, number: int) -> str:
        """Return a location such as "data.csv: line 12" for one of `Batch.numbers`."""
        return f"{self.name}: {self.position_noun} {number}"

    def get_notes(self) -> list[Note]:
        """Return notes on the rows that have been read."""
        return []


class CsvSource(TableSource):
    """A delimited text file, whose header is the line with the most of `expected_names`."""

    position_noun = "line"

    def __init__(self, path: Path, expected_names: Sequence[str], header_hint: str) -> None:
        expected = {fold_name(_normalize_name(name)) for name in expected_names}

        def count_expected(cells: list[str]) -> int:
            return (not expected) + len(
                expected & {fold_name(_normalize_name(cell)) for cell in cells}
            )

        with _prefix_errors(str(path)):
            self._file = open_csv(path, count_expected, header_hint)
        self.delimiter = self._file.delimiter
        super().__init__(str(path), self._file.header)

    @functools.cached_property
    def row_count(self) -> int:
        with open(self._file.path, "rb") as file:
            blocks = iter(lambda: file.read(2**20), b"")
            line_count = sum(block.count(b"\n") or block.count(b"\r") for block in blocks)
        return max(line_count - self._file.header_end, 1)

    def _read_batches(
        self, indices: list[int], batch_size: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        names = [str(index) for index in range(len(self.header))]
        selected = [names[index] for index in indices]
        parse_options = pyarrow.csv.ParseOptions(delimiter=CELL_SEPARATOR, quote_char=False)
        convert_options = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(selected, pa.string()),
            include_columns=selected,
        )
        for batch in itertools.batched(self._file.iterate_records(), batch_size):
            content = "\n".join([record.replace("\n", " ") for _, record in batch]).encode()
            read_options = pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=names
            )
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content + b"\n"), read_options, parse_options, convert_options
            )
            line_numbers = np.array([line_number for line_number, _ in batch])
            assert len(table) == len(line_numbers)
            yield [table[name].combine_chunks() for name in selected], line_numbers

    def get_notes(self) -> list[Note]:
        if not (lines := sorted(self._file.short_lines)):
            return []
        text = (
            f"{len(lines)} row(s) have fewer cells than the header, and their last columns are "
            f"read as missing: line {', '.join(truncate_items(lines))}."
        )
        return [Note(text)]


class ParquetSource(TableSource):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        with _prefix_errors(str(path)):
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
        super().__init__(str(path), self._file.schema_arrow.names)

    @property
    def row_count(self) -> int:
        return self._file.metadata.num_rows

    def _read_batches(
        self, indices: list[int], batch_size: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        stored_names = self._file.schema_arrow.names
        names, start = [stored_names[index] for index in indices], 0
        for batch in self._file.iter_batches(batch_size, columns=names, use_threads=False):
            yield [convert_cells(batch[name]) for name in names], np.arange(len(batch)) + start
            start += len(batch)


class FrameSource(TableSource):
    """A DataFrame. Its index is not a column."""

    def __init__(self, name: str, frame: "pandas.DataFrame") -> None:
        self._frame = frame
        super().__init__(name, list(frame.columns))

    @property
    def row_count(self) -> int:
        return len(self._frame)

    def _read_batches(
        self, indices: list[int], batch_size: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        columns = [convert_series(self._frame.iloc[:, index]) for index in indices]
        numbers = np.arange(len(self._frame))
        for start in range(0, len(numbers), batch_size):
            rows = slice(start, start + batch_size)
            yield [column[rows] for column in columns], numbers[rows]


class ArraySource(TableSource):
    """Numbers of shape (row_count, column_count). The columns are called x0, x1 and so on."""

    is_array = True

    def __init__(self, name: str, array: np.ndarray) -> None:
        self._array = array
        super().__init__(name, range(array.shape[1]))

    @property
    def row_count(self) -> int:
        return len(self._array)

    def _read_batches(
        self, indices: list[int], batch_size: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        for start in range(0, len(self._array), batch_size):
            block = np.ascontiguousarray(self._array[start : start + batch_size].T, np.float64)
            yield [pa.array(block[index]) for index in indices], np.arange(block.shape[1]) + start


def open_table_file(path: Path, expected_names: Sequence[str], header_hint: str) -> TableSource:
    """Open a CSV or Parquet file. The other arguments are those of `CsvSource`.

    Raises:
        InputError: The file is missing, has another format, or has no such header.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return ParquetSource(path)
    if path.suffix.lower() in CSV_SUFFIXES:
        return CsvSource(path, expected_names, header_hint)
    raise InputError(
        f"{path}: a table must be a file that ends in one of "
        f"{', '.join(CSV_SUFFIXES + PARQUET_SUFFIXES)}. Save a workbook as CSV."
    )


def open_table_data(name: str, data: object) -> TableSource:
    """Return the source for a DataFrame, or for an array of shape (row_count, column_count).

    Raises:
        InputError: `data` is neither.
    """
    if not hasattr(data, "iloc"):
        array = np.asarray(data)
        if hasattr(data, "toarray"):
            raise InputError(f"{name}: expected a dense array, got a sparse one. Use x.toarray().")
        if array.ndim != 2:
            raise InputError(
                f"{name}: expected a DataFrame or an array of shape (rows, features), got "
                f"{type(data).__name__} of shape {array.shape}."
            )
        if array.dtype.kind in "biuf" and not hasattr(data, "columns"):
            return ArraySource(name, array)
    import pandas

    if isinstance(data, pandas.Series):
        raise InputError(f"{name}: expected a DataFrame, got a Series. Use frame.iloc[[index]].")
    return FrameSource(name, pandas.DataFrame(data, columns=getattr(data, "columns", None)))


def _normalize_name(name: object) -> str:
    text = f"x{name}" if isinstance(name, int | np.integer) else normalize_label(str(name))
    return "" if _UNNAMED.fullmatch(text) else text


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name}: not a readable table: {error}") from None
