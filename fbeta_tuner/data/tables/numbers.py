"""Parsing of numbers with decimal commas, thousands separators, currency and percent signs."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fbeta_tuner.data.tables.cells import (
    Readings,
    convert_to_floats,
    convert_to_text,
    is_text_type,
    map_distinct,
    normalize_text,
)

_CURRENCY = re.compile(r" ?(?:[A-Z]{0,2}\$|[£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|kr\.?|zł|Kč) ?")
_SIGNED = re.compile(r"(?P<open>\()?(?P<sign>[-+] ?)?(?P<body>.*?)(?P<end>(?(open)\)|-?))")
_ASCII_FORMS = {0x2212: ord("-"), **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}}
_INFINITY = re.compile("inf(inity)?|∞", re.IGNORECASE)


def _compile_number(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{thousands}]\d\d)*[{thousands} '\u2019]\d{{3}})+"
    return re.compile(
        rf"(?=[{decimal}]?\d)({grouped}|\d*)(?:[{decimal}](\d*))?(?:[eE]([-+]?\d{{1,3}}))?",
        re.ASCII,
    )


_CONVENTIONS = (_compile_number(".", ","), _compile_number(",", "."))


def is_number_type(data_type: pa.DataType) -> bool:
    """Return whether cells of `data_type` are numbers already."""
    types = pa.types
    return (
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)
    )


def read_numbers(cells: pa.Array) -> Readings:
    """Return the value of each cell with a decimal point, and with a decimal comma.

    Args:
        cells: A result of `mask_missing`.
    """
    if is_number_type(cells.type) or pa.types.is_boolean(cells.type):
        values = convert_to_floats(cells)
        return Readings(values, np.where(values == np.trunc(values), values, np.nan))
    text = cells if is_text_type(cells.type) else convert_to_text(cells)
    # The two plain notations are converted in bulk, about 30 times faster than by `parse_number`.
    with suppress(pa.ArrowInvalid):
        return Readings(*_read_plain_numbers(text))
    if not pc.match_substring(text, ".").true_count:
        with suppress(pa.ArrowInvalid):
            return Readings(*reversed(_read_plain_numbers(pc.replace_substring(text, ",", "."))))
    return Readings(*map_distinct(text, parse_number).T)


def parse_number(text: str) -> tuple[float, float]:
    """Return the value of `text` with a decimal point and with a decimal comma, or NaN.

    A percentage is a fraction, as in a spreadsheet: "12%" is 0.12.
    """
    text = normalize_text(text).translate(_ASCII_FORMS)
    text = _CURRENCY.sub("", text, count=1)
    text, percent_count = re.subn(r" ?%(?=\)?$)", "", text)
    match = _SIGNED.fullmatch(text)
    assert match  # every part is optional
    sign = -1 if match["end"] or "-" in (match["sign"] or "") else 1
    if _INFINITY.fullmatch(match["body"]):
        return np.inf, np.inf

    def convert(convention: re.Pattern[str]) -> float:
        if not (number := convention.fullmatch(match["body"])):
            return np.nan
        digits, exponent = re.sub(r"\D", "", number[1]), int(number[3] or 0) - 2 * percent_count
        return sign * float(f"0{digits}.{number[2] or 0}e{exponent}")

    return convert(_CONVENTIONS[0]), convert(_CONVENTIONS[1])


def _read_plain_numbers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the values with "." as the decimal separator, and as the thousands separator."""
    values = convert_to_floats(text)
    point_indices = pc.find_substring(text, ".").fill_null(-1).to_numpy()
    grouped_values = np.where(point_indices < 0, values, np.nan)
    lengths = pc.binary_length(text).fill_null(0).to_numpy()
    rows = np.flatnonzero((point_indices > 0) & (lengths - point_indices == 4))
    rows = rows[np.abs(values[rows]) < 1000]
    could_be_grouped = pc.match_substring_regex(text.take(rows), r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
    rows = rows[could_be_grouped.to_numpy(zero_copy_only=False)]
    grouped_values[rows] = np.round(values[rows] * 1000)
    return values, grouped_values
