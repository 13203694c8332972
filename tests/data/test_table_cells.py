"""Parsing of single cells: numbers and dates as people write them."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbeta_tuner.data.tables.dates import compute_date_part, parse_date, read_dates
from fbeta_tuner.data.tables.numbers import parse_number, read_numbers

NAN = np.nan


def get_seconds(*fields):
    return datetime.datetime(*fields, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma"),
    [
        ("12", 12, 12),
        ("-1.5e3", -1500, NAN),
        ("0,125", NAN, 0.125),
        ("1,234", 1234, 1.234),
        ("1.234", 1.234, 1234),
        ("1,234.5", 1234.5, NAN),
        ("1.234.567,5", NAN, 1234567.5),
        ("12,34,567", 1234567, NAN),
        ("1\xa0234,5", NAN, 1234.5),
        ("1'234.50", 1234.5, NAN),
        ("($1,200.00)", -1200, NAN),
        ("-3,50 €", NAN, -3.5),
        ("\u22127", -7, -7),
        ("7-", -7, -7),
        ("12.5 %", 0.125, NAN),
        ('="42"', 42, 42),
        ("1,23,4", NAN, NAN),
        ("12 kg", NAN, NAN),
        ("2024-01-31", NAN, NAN),
        ("$", NAN, NAN),
    ],
)
def test_number_notations(text, with_point, with_comma):
    np.testing.assert_array_equal(parse_number(text), (with_point, with_comma))


@given(st.lists(st.from_regex(r"-?[0-9]{1,4}([.,][0-9]{1,4})?", fullmatch=True)))
def test_bulk_numbers_equal_single_numbers(texts):
    for cells in (texts, [text.replace(",", ".") for text in texts]):
        readings = read_numbers(pa.array(cells, pa.string()))
        expected = np.reshape([parse_number(text) for text in cells], (-1, 2))
        np.testing.assert_array_equal(np.transpose([readings.first, readings.second]), expected)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("2024-03-05", (2024, 3, 5)),
        ("2024/3/5 14:30", (2024, 3, 5, 14, 30)),
        ("2024-03-05T14:30:10+02:00", (2024, 3, 5, 12, 30, 10)),
        ("05.03.2024", (2024, 3, 5)),
        ("5-Mar-24", (2024, 3, 5)),
        ("Tuesday, March 5th, 2024 12:15 AM", (2024, 3, 5, 0, 15)),
        ("2024-03", (2024, 3, 1)),
        ("2:30 pm", (1970, 1, 1, 14, 30)),
    ],
)
def test_unambiguous_dates(text, fields):
    assert parse_date(text) == (get_seconds(*fields),) * 2
    assert read_dates(pa.array([text])).first[0] == get_seconds(*fields)


def test_date_orders_and_other_text():
    assert parse_date("05/03/2024") == (get_seconds(2024, 3, 5), get_seconds(2024, 5, 3))
    np.testing.assert_array_equal(parse_date("3/25/69"), (NAN, get_seconds(1969, 3, 25)))
    for text in ("1.2.10", "31/31/2024", "2023-02-29", "10-20", "Room 2024", "25:00"):
        assert np.isnan(parse_date(text)).all(), text


@given(st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)))
def test_date_parts_equal_those_of_datetime(time):
    seconds = np.array([get_seconds(*time.timetuple()[:5]), NAN])
    expected = {"month": time.month, "day": time.day, "weekday": time.weekday()}
    for part, value in (expected | {"hour": time.hour + time.minute / 60}).items():
        np.testing.assert_allclose(compute_date_part(seconds, part), [value, NAN])
