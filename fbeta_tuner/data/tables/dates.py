"""Parsing of dates and times, and their division into numeric parts."""

import datetime
import functools
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from fbeta_tuner.data.tables.cells import (
    Readings,
    cast_cells,
    convert_to_floats,
    convert_to_text,
    is_text_type,
    map_distinct,
    normalize_text,
)
from fbeta_tuner.data.tables.format import DatePart

SECONDS_PER_DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1)
_FIRST_TWO_DIGIT_YEAR = 1950  # "49" is 2049, and "50" is 1950
_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: index + 1
    for index, name in enumerate(_MONTH_NAMES.split())
    for length in (3, 4, None)
}
_TIME = re.compile(
    r"(?:^|T|,? )(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[-+])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?)?$",
    re.IGNORECASE | re.ASCII,
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_YEAR, _DAY = r"(?P<year>\d{4}|\d\d)", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH, _MONTH_NAME = r"(?P<month>\d\d?)", r"(?P<month>[a-z]{3,9})\.?"
_FIXED_ORDERS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"(?P<year>\d{{4}})(?P<separator>[-/.]){_MONTH}(?P=separator){_DAY}",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        rf"{_DAY}\. ?{_MONTH}\. ?(?P<year>\d{{4}})",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",  # not a version such as 1.2.10
        rf"{_DAY}\.?[- /]?{_MONTH_NAME},?[- /]?{_YEAR}",
        rf"{_MONTH_NAME} (?:{_DAY},? )?(?P<year>\d{{4}})",
    )
)
_EITHER_ORDER = re.compile(rf"(\d\d?)([-/])(\d\d?)\2{_YEAR}", re.ASCII)


def is_date_type(data_type: pa.DataType) -> bool:
    """Return whether cells of `data_type` are dates or timestamps already."""
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def read_dates(cells: pa.Array) -> Readings:
    """Return each cell's seconds since 1970 with the day first, and with the month first.

    A time with a zone is converted to UTC. A time of day alone lies on 1970-01-01.

    Args:
        cells: A result of `mask_missing`.
    """
    if not pa.types.is_timestamp(cells.type):
        cells = cells if is_text_type(cells.type) else convert_to_text(cells)
        try:
            cells = cast_cells(cells, pa.timestamp("us"))  # ISO 8601, in bulk
        except pa.ArrowInvalid:
            return Readings(*map_distinct(cells, parse_date).T)
    seconds = convert_to_floats(cells.cast(pa.int64())) / _UNITS_PER_SECOND[cells.type.unit]
    return Readings(seconds, seconds)


def parse_date(text: str) -> tuple[float, float]:
    """Return the seconds since 1970 with the day first and with the month first, or NaN."""
    text, seconds = normalize_text(text), 0.0
    if time := _TIME.search(text):
        hour = int(time["hour"])
        if time["half"]:
            hour = hour % 12 + 12 * (time["half"].lower() == "p")
        offset = 60 * int(time["offset_hours"] or 0) + int(time["offset_minutes"] or 0)
        minutes = 60 * hour + int(time["minute"]) + (offset if time["sign"] == "-" else -offset)
        seconds = 60 * minutes + float((time["second"] or "0").replace(",", "."))
        text = text[: time.start()] or _EPOCH.isoformat()
    day_first, month_first = _parse_days(text)
    return day_first * SECONDS_PER_DAY + seconds, month_first * SECONDS_PER_DAY + seconds


def compute_date_part(seconds: np.ndarray, part: DatePart) -> np.ndarray:
    """Return `part` of each time in seconds since 1970, or NaN for NaN."""
    days = seconds / SECONDS_PER_DAY
    match part:
        case "days":
            return days
        case "hour":
            return seconds % SECONDS_PER_DAY / 3600
        case "weekday":
            return (np.floor(days) + _EPOCH.weekday()) % 7
    dates = np.nan_to_num(np.floor(days)).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    indices = months.astype(int) % 12 if part == "month" else (dates - months).astype(int)
    return np.where(np.isnan(seconds), np.nan, indices + 1)


@functools.lru_cache(maxsize=2**15)
def _parse_days(text: str) -> tuple[float, float]:
    text = _WEEKDAY.sub("", text.lower())
    if match := _EITHER_ORDER.fullmatch(text):
        first, _, second, year = match.groups()
        return _count_days(year, second, first), _count_days(year, first, second)
    for pattern in _FIXED_ORDERS:
        if match := pattern.fullmatch(text):
            days = _count_days(match["year"], match["month"], match.groupdict().get("day") or "1")
            return days, days
    return np.nan, np.nan


def _count_days(year: str, month: str, day: str) -> float:
    """Return the days since 1970, or NaN if there is no such date."""
    year_number = int(year)
    if len(year) == 2:
        year_number = _FIRST_TWO_DIGIT_YEAR + (year_number - _FIRST_TWO_DIGIT_YEAR) % 100
    with suppress(ValueError):
        return (datetime.date(year_number, int(_MONTHS.get(month, month)), int(day)) - _EPOCH).days
    return np.nan
