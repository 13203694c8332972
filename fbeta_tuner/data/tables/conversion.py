"""Conversion of pandas and Parquet columns to the Arrow types that the parsers take."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from fbeta_tuner.data.tables.cells import is_text_type

if TYPE_CHECKING:
    import pandas


def convert_series(series: "pandas.Series") -> pa.Array:
    """Return a column of any dtype as `convert_cells` does. A period is the time of its start."""
    if str(series.dtype).startswith("period"):
        series = series.dt.to_timestamp()
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError):  # mixed or unusual objects
        texts = series.astype(object).map(_format_object, na_action="ignore")
        cells = pa.array(texts, from_pandas=True)
    return convert_cells(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells)


def convert_cells(cells: pa.Array) -> pa.Array:
    """Return cells as numbers, booleans, times or text: a duration in seconds, a list as text."""
    data_type, types = cells.type, pa.types
    if types.is_duration(data_type):
        return pa.array(cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    if types.is_float16(data_type):
        return cells.cast(pa.float32())
    value_type = data_type.value_type if types.is_dictionary(data_type) else data_type
    if is_text_type(value_type) or types.is_primitive(value_type) or types.is_decimal(value_type):
        return cells
    values = cells.to_pylist()
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _format_object(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
