"""Cells as text: missing values, category keys and booleans."""

import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, DTypeLike

from fbeta_tuner.data.labels import normalize_label

# These include every marker of pandas.read_csv, so that a file and its DataFrame agree.
MISSING_MARKERS = (
    *("", "NA", "na", "N/A", "n/a", "N/a", "n.a.", "NaN", "nan", "NAN", "-NaN", "-nan", "NaT"),
    *("NULL", "null", "Null", "\\N", "None", "none", "NONE", "<NA>", "?", ".", "-", "--"),
    *("\u2013", "\u2014", "#N/A", "#N/A N/A", "#NA", "#NV", "#DIV/0!", "#VALUE!", "#REF!"),
    *("#NUM!", "#NAME?", "#NULL!", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
_BOOLEAN_PAIRS = (
    *(("true", "false"), ("yes", "no"), ("t", "f"), ("y", "n"), ("1", "0")),
    *(("wahr", "falsch"), ("ja", "nein"), ("vrai", "faux"), ("oui", "non")),
    *(("verdadero", "falso"), ("sí", "no")),
)
BOOLEANS = {word: float(word == pair[0]) for pair in _BOOLEAN_PAIRS for word in pair}
MAX_CASE_SENSITIVE_LENGTH = 2  # "Aa" and "AA" are different genotypes; "Male" and "male" are not
_CAST_SAMPLE_COUNT = 32
_MISSING_ARRAY = pa.array(MISSING_MARKERS)
_TEXT_GUARD = re.compile(r"""^(?:="(.*)"|'(\d.*))$""")  # how spreadsheets keep digits as text
_INTEGER = re.compile(r"^\+?0*(\d+)(?:[.,]0{1,2})?$")


@dataclass(frozen=True)
class Readings:
    """The value of each cell under two conventions, or NaN where it has none.

    For numbers these are a decimal point and a decimal comma; for dates, day first and month first.
    """

    first: np.ndarray
    second: np.ndarray

    @functools.cached_property
    def is_first_only(self) -> np.ndarray:
        return np.isnan(self.second) & ~np.isnan(self.first)

    @functools.cached_property
    def is_second_only(self) -> np.ndarray:
        return np.isnan(self.first) & ~np.isnan(self.second)

    @functools.cached_property
    def is_ambiguous(self) -> np.ndarray:
        return (self.first < self.second) | (self.first > self.second)

    def select_values(self, prefers_second: ArrayLike) -> np.ndarray:
        """Return each cell's only value, or the preferred one of an ambiguous cell."""
        is_second = self.is_second_only | (self.is_ambiguous & np.asarray(prefers_second))
        return np.where(is_second, self.second, self.first)


def is_text_type(data_type: pa.DataType) -> bool:
    """Return whether cells of `data_type` are strings."""
    return data_type in (pa.string(), pa.large_string())


def convert_to_text(cells: pa.Array) -> pa.Array:
    """Return cells of any scalar type as strings without surrounding whitespace."""
    return pc.utf8_trim_whitespace(cells if is_text_type(cells.type) else cells.cast(pa.string()))


def mask_missing(cells: pa.Array) -> pa.Array:
    """Return `cells` with null for each NaN or missing-value marker, and with text trimmed."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if is_text_type(cells.type):
        cells = convert_to_text(cells)
        is_missing = pc.is_in(cells, _MISSING_ARRAY)
    elif pa.types.is_floating(cells.type):
        is_missing = pc.is_nan(cells)
    else:
        return cells
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


def normalize_text(text: str) -> str:
    """Return `text` with ordinary spaces, and without a spreadsheet's marks around digits."""
    return _TEXT_GUARD.sub(r"\1\2", normalize_label(text.replace("\0", "")))


@functools.lru_cache(maxsize=2**14)
def get_category_key(text: str) -> str:
    """Return the form in which spellings of one category, such as "007" and "7.0", are equal."""
    key = _INTEGER.sub(r"\1", normalize_text(text))
    return key.casefold() if len(key) > MAX_CASE_SENSITIVE_LENGTH else key


def parse_boolean(text: str) -> float:
    """Return 1 or 0 for a word such as "TRUE" or "no", and otherwise NaN."""
    return BOOLEANS.get(get_category_key(text).lower(), np.nan)


def map_distinct(
    cells: pa.Array, convert: Callable[[str], object], dtype: DTypeLike = np.float64
) -> np.ndarray:
    """Call `convert` once for each distinct text in `cells`, and with "" for the null cells.

    Returns:
        Its result for each cell, along the first axis.
    """
    encoded = (cells if is_text_type(cells.type) else convert_to_text(cells)).dictionary_encode()
    results = np.array([convert(text) for text in [*encoded.dictionary.to_pylist(), ""]], dtype)
    return results[encoded.indices.fill_null(-1).to_numpy()]


def hash_text(text: str) -> int:
    """Return a 64-bit hash of `text`. Runs store hashes of rows, so it must never change."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def hash_categories(cells: pa.Array) -> np.ndarray:
    """Return the uint64 hash of each cell's category key."""
    return map_distinct(cells, lambda text: hash_text(get_category_key(text)), np.uint64)


def convert_to_floats(cells: pa.Array) -> np.ndarray:
    """Return numbers, or their plain text, as float64 with NaN for null.

    Raises:
        pyarrow.ArrowInvalid: A text is not a plain number.
    """
    return cast_cells(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def cast_cells(cells: pa.Array, data_type: pa.DataType, safe: bool = True) -> pa.Array:
    """Return `cells.cast(data_type, safe)`, but raise early if the first cells are invalid.

    Arrow formats an error for every invalid cell, so a failed cast is far slower than a valid one.
    """
    cells[:_CAST_SAMPLE_COUNT].cast(data_type, safe=safe)
    return cells.cast(data_type, safe=safe)
