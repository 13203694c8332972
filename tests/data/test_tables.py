"""Loading of labelled tables: types, notations, roles and refusals."""

import csv
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fbeta_tuner import InputError
from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.loading import DatasetLoader
from fbeta_tuner.data.readers.tabular import load_table
from fbeta_tuner.data.source import TEST, TRAIN, VALIDATION
from fbeta_tuner.data.tables import fitting, sources

ROW_COUNT = 120


def create_frame(**columns):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "order_id": [f"A{index}" for index in range(ROW_COUNT)],
            "amount": rng.uniform(-5000, 50_000, ROW_COUNT).round(2),
            "count": rng.integers(1000, 9000, ROW_COUNT),
            "rate": rng.random(ROW_COUNT).round(3),
            "city": rng.choice(["Köln", "New York, NY", "Oslo", None], ROW_COUNT),
            "zip": rng.choice(["00501", "01234", "90210"], ROW_COUNT),
            "is_new": rng.random(ROW_COUNT) < 0.5,
            "date": np.datetime64("2024-01-01") + rng.permutation(400)[:ROW_COUNT],
            "y": rng.choice(["stay", "leave"], ROW_COUNT),
        }
    )
    frame.loc[3, "amount"] = np.nan
    return frame.assign(**columns)


def load_frame(frame, **settings):
    return load_table(DataConfig(**{"target": "y"} | settings), frame)


def load_text(text, encoding="utf-8", **settings):
    Path("t.csv").write_bytes(text.encode(encoding))
    return load_table(DataConfig(**{"source": "t.csv", "target": "y"} | settings))


def split_frame(frame, **settings):
    return DatasetLoader(DataConfig(**{"target": "y"} | settings), frame).load(seed=0)


def get_types(table):
    return {column.name: column.type for column in table.input_format.columns}


def format_columns(frame, **formatters):
    return frame.assign(
        **{name: frame[name].map(f, na_action="ignore") for name, f in formatters.items()}
    )


def swap_separators(text):
    return text.translate(str.maketrans(".,", ",."))


FRAME = create_frame()
TEXT = FRAME.to_csv(index=False)
GERMAN = format_columns(
    FRAME,
    amount=lambda value: swap_separators(f"{value:,.2f} €"),
    count=lambda value: swap_separators(f"{value:,}"),
    rate=lambda value: swap_separators(f"{value:.1%}"),
    is_new=lambda value: "WAHR" if value else "FALSCH",
    date=lambda value: f"{value:%d.%m.%Y}",
).to_csv(index=False, sep=";")
AMERICAN = format_columns(
    FRAME,
    amount=lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}",
    count=lambda value: f"{value:,}",
    zip=lambda value: f'="{value}"',
    is_new=lambda value: "Yes" if value else "no",
    date=lambda value: f"{value.month}/{value.day}/{value:%y}",
).to_csv(index=False, na_rep="#N/A")
HEADER, *LINES = TEXT.splitlines(keepends=True)


@pytest.fixture(scope="module")
def clean():
    return load_frame(FRAME)


def test_types_and_values(clean):
    assert clean.input_format.describe_columns() == {
        "numeric": ["amount", "count", "rate"],
        "categorical": ["city", "zip"],
        "boolean": ["is_new"],
        "date": ["date"],
    }
    matrix = pd.DataFrame(clean.inputs, columns=clean.input_format.feature_names)
    np.testing.assert_array_equal(matrix["amount"], FRAME["amount"].astype("float32"))
    np.testing.assert_array_equal(matrix["date.weekday"], FRAME["date"].dt.day_of_week)
    categories = np.array(clean.input_format.columns[3].categories)
    assert list(categories[matrix["city"].astype(int) - 1]) == list(FRAME["city"].fillna(""))
    assert clean.labels.tolist() == FRAME["y"].tolist()
    (note,) = clean.notes
    assert note.startswith("These columns are left out: 'order_id' (identifier).")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8"),
        (f"sep=;\n{GERMAN}".replace("\n", "\r\n"), "cp1252"),
        (AMERICAN, "utf-8-sig"),
        (FRAME.to_csv(index=False, sep="\t", decimal=",", date_format="%d/%m/%Y"), "utf-16"),
        (FRAME.to_csv(quoting=csv.QUOTE_ALL, lineterminator="\r"), "utf-8"),
        ("".join(["Orders\n\n", HEADER, *LINES[:9], ",,,,,,,,\n", HEADER, *LINES[9:]]), "utf-8"),
        (TEXT.replace("Oslo", " OSLO\xa0").replace("\n", ",\n"), "utf-8"),
    ],
    ids=["plain", "german", "american", "tabs", "quoted", "titled", "padded"],
)
def test_spreadsheet_files_equal_the_frame(clean, text, encoding, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BATCH_ROW_COUNT", 50)
    table = load_text(text, encoding)
    np.testing.assert_array_equal(table.inputs, clean.inputs)
    assert table.digest == clean.digest and table.labels.tolist() == clean.labels.tolist()


def test_parquet_and_separate_labels_equal_the_frame(clean):
    FRAME.astype({"city": "category"}).to_parquet("t.parquet", row_group_size=50)
    x, y = FRAME.drop(columns="y"), FRAME["y"]
    for table in (
        load_table(DataConfig(source="t.parquet", target="y")),
        load_table(DataConfig(), (x, y)),
    ):
        np.testing.assert_array_equal(table.inputs, clean.inputs)
        assert table.digest == clean.digest and table.labels.tolist() == clean.labels.tolist()
    assert load_frame(FRAME.iloc[:, ::-1]).digest != clean.digest  # a resume would misread it


def test_arrays_are_passed_on_unchanged():
    x = np.column_stack([np.arange(40.0), np.zeros(40), np.where(np.arange(40) % 3, 0.5, np.nan)])
    y = np.arange(40) % 2
    np.savez("t.npz", x_test=x[30:], y_test=y[30:], x_train=x[:30], y_train=y[:30])
    for settings, data in (({"source": "t.npz"}, None), ({}, ((x[:30], y[:30]), (x[30:], y[30:])))):
        dataset = DatasetLoader(DataConfig(**settings), data).read_dataset()
        np.testing.assert_array_equal(dataset.inputs, x)
        assert dataset.subsets.tolist() == [TRAIN] * 30 + [TEST] * 10
        assert dataset.labels.tolist() == y.tolist()
    with pytest.raises(InputError, match="x_test: expected 3 columns, got 2"):
        load_table(DataConfig(), ((x, y), (x[:, :2], y)))
    with pytest.raises(InputError, match=r"expected rows and columns, got \(40, 0\)"):
        load_table(DataConfig(), (x[:, :0], y))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("a", np.random.default_rng(0).permutation(ROW_COUNT) + 1, "identifier"),
        ("account_number", np.arange(ROW_COUNT) * 977, "identifier"),
        ("a", [f"user{i}@example.com" for i in range(ROW_COUNT)], "identifier"),
        ("a", [f"called {i} times about it" for i in range(ROW_COUNT)], "free text"),
        ("a", None, "empty"),
        ("a", "same", "constant"),
        ("a", np.arange(ROW_COUNT) ** 2, "numeric"),
        ("lot_area", np.arange(ROW_COUNT) // 2, "numeric"),
        ("a", ["unknown", *map(str, np.arange(1, ROW_COUNT) / 8)], "numeric"),
        ("store_id", np.arange(ROW_COUNT) % 5, "categorical"),
        ("a", pd.Categorical(np.arange(ROW_COUNT) % 5), "categorical"),
        ("a", ["1", "2", "3+"] * 40, "categorical"),
        ("a", ["F", "M", None] * 40, "categorical"),
        ("a", ["t", "f", "?"] * 40, "boolean"),
        ("a", ["09:30", "17:45"] * 60, "date"),
        ("a", pd.period_range("2020", periods=ROW_COUNT, freq="M"), "date"),
        ("a", pd.Series([1, "\udc80", [2]] * 40, dtype=object), "categorical"),
        ("a", pd.to_timedelta(np.arange(ROW_COUNT) % 7, "h"), "numeric"),
    ],
)
def test_inferred_type(name, values, expected):
    table = load_frame(FRAME[["rate", "y"]].assign(**{name: values}))
    assert get_types(table).get(name) == expected or f"'{name}' ({expected})" in table.notes[0]


def test_declared_types_override_inference():
    rows = np.arange(2400)
    frame = pd.DataFrame(
        {"year": rows + 1900, "postcode": rows // 2, "group": rows % 3, "y": rows % 2}
    )
    assert get_types(load_frame(frame)) == {"postcode": "numeric"}
    types = {"year": "numeric", "postcode": "categorical", "group": "categorical"}
    table = load_text(frame.to_csv(index=False), types=types)
    assert get_types(table) == types and table.groups is None
    assert table.inputs[:, 0].tolist() == frame.year.tolist()
    assert len(np.unique(table.inputs[:, 1])) == 1200


def test_text_after_many_numbers_makes_a_column_categorical(monkeypatch):
    monkeypatch.setattr(sources, "MAX_BATCH_ROW_COUNT", 1100)
    codes = [*range(1100), *range(1100), *(f"K{index % 30}" for index in range(500))]
    table = load_frame(pd.DataFrame({"part": list(map(str, codes)), "y": np.arange(2700) % 2}))
    assert len(table.input_format.columns[0].categories) == 1130 and table.inputs.all()


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (("1.234", "5.678"), {"decimal": ","}, 1234),
        (("1.234", "5.678"), {"decimal": "."}, 1.234),
        (("01/02/1970", "03/04/1970"), {"date_order": "day_first"}, 31),
        (("01/02/1970", "03/04/1970"), {"date_order": "month_first"}, 1),
    ],
)
def test_ambiguous_notation_needs_a_setting(cells, settings, expected):
    text = f"a;y\n{cells[0]};p\n{cells[1]};q\n"
    with pytest.raises(InputError, match=rf"line 2: 'a' is '{cells[0]}'.*data\.{min(settings)}"):
        load_text(text)
    assert load_text(text, **settings).inputs[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (TEXT, {"target": "label"}, "needs a header with the column 'label'"),
        (TEXT, {"exclude": "cty"}, "data.exclude: .* Did you mean 'city'"),
        (TEXT, {"target": "amount"}, "line 5: 'amount' is missing"),
        (TEXT, {"target": "rate"}, "Name a column of classes"),
        (TEXT, {"target": ["is_new", "zip"]}, "line 2: the target column 'zip' must hold 0 or 1"),
        (TEXT, {"time": "city"}, "data.time: 'city' must hold a date or a number"),
        (TEXT, {"time": "amount"}, "line 5: 'amount' is missing"),
        (TEXT, {"types": {"cty": "numeric"}}, "data.types: .* Did you mean 'city'"),
        (TEXT, {"types": {"city": "numeric"}}, "data.types: 'city' has no numbers"),
        (TEXT, {"types": {"y": "categorical"}}, "data.types: 'y' is not a feature"),
        (TEXT, {"groups": "city"}, "'city' is missing"),
        (TEXT + "Total,9,9\n", {}, "line 122: 'y' is missing"),
        (TEXT.replace("rate", "count"), {}, "two columns called 'count'"),
        (HEADER, {}, "has a header but no rows"),
        ("a,y\n1,5,p\n", {}, "line 2 has more cells"),
        ('a,y\n"1,p\n2,q\n3",p\n', {}, "line 2: a quote"),
        ("a;y\n1,5;p\n2.5;q\n1,234;p\n", {}, "line 4: 'a' is '1,234', which is ambiguous"),
        ("a,y,split\n1,p,train\n2,q,tset\n", {}, "line 3: 'tset' is not a split"),
        ("id,y\n1,p\n2,q\n3,p\n", {}, "no column is usable"),
        (",".join(["y", *map(str, range(2000))]) + "\n", {}, "2,001 columns; the limit is 2,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(text, settings, message):
    with pytest.raises(InputError, match=message):
        load_text(text, **settings)


def test_first_column_may_have_multi_line_cells():
    table = load_text('note,a,y\n"good\nproduct",1.5,p\nbad,2.5,q\n', exclude="note")
    assert table.inputs.tolist() == [[1.5], [2.5]]
    with pytest.raises(InputError, match="line 2: a quote"):
        load_text('note,a,y\n"good,1.5,p\nbad",2.5,q\n')


def test_too_many_rows_are_refused_before_parsing():
    start_time = time.process_time()
    with pytest.raises(InputError, match="5,000,001 lines; the limit for 2 columns is 5,000,000"):
        load_text("a,y\n" + "1,p\n" * 5_000_001)
    assert time.process_time() - start_time < 2


def test_table_without_a_target_names_the_key():
    FRAME.to_csv("t.csv")
    FRAME.to_parquet("t.parquet")
    for settings, data in (
        ({"source": "t.csv"}, None),
        ({"source": "t.parquet"}, None),
        ({}, FRAME),
    ):
        with pytest.raises(InputError, match=r"data\.target"):
            DatasetLoader(DataConfig(**settings), data).read_dataset()


def test_multi_label_targets():
    flags = np.random.default_rng(0).integers(2, size=(ROW_COUNT, 2))
    cells = ["|".join(np.array(["p", "q"])[row == 1]) for row in flags]
    x = FRAME[["rate"]]
    for settings, data in (
        ({"target": ["p", "q"]}, x.assign(q=flags[:, 1] == 1, p=flags[:, 0] * 1.0)),
        ({"target": "y", "label_separator": "|"}, x.assign(y=cells)),
        ({}, (x, pd.DataFrame(flags, columns=["p", "q"]))),
    ):
        dataset = DatasetLoader(DataConfig(**settings), data).read_dataset()
        assert dataset.classes == ("p", "q") and dataset.labels.tolist() == flags.tolist()
    with pytest.raises(InputError, match=r"data\.label_separator"):
        load_frame(x.assign(y=cells))


def test_split_column_and_separate_test_file(clean):
    subsets = np.arange(ROW_COUNT) % 3
    frame = create_frame(Split=np.array(["Train", "dev", "test"])[subsets])
    table = load_frame(frame, exclude="rate")
    assert not {"Split", "rate"} & set(get_types(table))
    assert table.subsets.tolist() == sorted(subsets) == subsets[table.source_indices].tolist()
    np.testing.assert_array_equal(table.inputs[:, 0], clean.inputs[table.source_indices, 0])
    Path("test.csv").write_text(GERMAN, encoding="utf-8")
    table = load_frame(frame, test="test.csv")
    assert np.bincount(table.subsets).tolist() == [40, 40, ROW_COUNT]
    np.testing.assert_array_equal(table.inputs[80:], clean.inputs)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("stress_test", ["yes", "no"]),
        ("valid_email", [0, 1]),
        ("split_payment", ["yes", "no"]),
        ("department", ["Training", "Dev", "Sales", "HR"]),
    ],
)
def test_features_that_mention_a_subset_are_not_split_columns(name, values):
    table = load_frame(create_frame(**{name: np.resize(values, ROW_COUNT)}))
    assert name in get_types(table) and not table.subsets.any()


def test_split_columns_with_other_names_are_detected():
    table = load_frame(create_frame(usage=np.resize(["train", "test"], ROW_COUNT)))
    assert table.subsets.tolist() == [TRAIN] * 60 + [TEST] * 60
    with pytest.raises(InputError, match=r"\['is_test'\].*data\.split_column"):
        load_frame(create_frame(is_test=np.arange(ROW_COUNT) % 2))


@pytest.mark.parametrize("name", ["group", "Patient ID", "customer_id"])
def test_groups_stay_in_one_subset(name):
    groups = np.arange(ROW_COUNT) // 4
    dataset, split = split_frame(create_frame(**{name: groups}))
    assert name not in get_types(dataset) and any(name in note for note in dataset.notes)
    assert pd.Series(split.folds).groupby(groups).nunique().max() == 1


def test_time_orders_the_subsets_and_is_no_trend_feature():
    dataset, split = split_frame(FRAME, time="date")
    train, validation, test = (FRAME["date"][split.get_rows(s)] for s in (TRAIN, VALIDATION, TEST))
    assert train.max() < validation.min() and validation.max() < test.min()
    assert [n for n in dataset.input_format.feature_names if "date" in n] == ["date.weekday"]


def test_vocabulary_has_only_frequent_training_categories(monkeypatch):
    kinds = ["a"] * 50 + ["b"] * 30 + ["c"] * 19 + ["once"] + ["a", "test only"] * 10
    frame = FRAME[["rate", "y"]].assign(kind=kinds, split=["train"] * 100 + ["test"] * 20)
    dataset, _ = split_frame(frame)
    assert dataset.input_format.columns[1].categories == ("a", "b", "c")
    assert dataset.inputs[98:102, 1].tolist() == [3, 0, 1, 0]
    stored = load_table(DataConfig(target="y"), frame, dataset.input_format)
    np.testing.assert_array_equal(stored.inputs, dataset.inputs)
    monkeypatch.setattr(fitting, "MAX_CATEGORIES", 2)
    dataset, _ = split_frame(frame)
    assert dataset.input_format.columns[1].categories == ("a", "b")
    assert any("2 most frequent categories of 'kind'" in note for note in dataset.notes)


def test_columns_that_reveal_the_target_are_named():
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.03
    frame = pd.DataFrame(
        {
            "noise": rng.random(3000),
            "strong": 3 * y + rng.normal(size=3000),
            "refund": np.where(y, rng.random(3000), np.nan),
            "status": np.where(y, "closed", rng.choice(["open", "paused"], 3000)),
            "y": y,
        }
    )
    notes = split_frame(frame)[0].notes
    assert any("almost perfectly from 'refund', 'status' alone" in note for note in notes)


def test_damaged_files_are_refused_or_keep_every_row():
    rng, loaded_count = np.random.default_rng(0), 0
    fragments = [b'"', b",", b";", b"\0", b"\x1f", b"\xff", b"\xef\xbb\xbf", b"-", b"1e999", b" "]
    for _ in range(100):
        lines = [line.encode() for line in LINES[:25]]
        for index in rng.integers(len(lines), size=2):
            position = rng.integers(len(lines[index]))
            fragment = fragments[rng.integers(len(fragments))]
            lines[index] = lines[index][:position] + fragment + lines[index][position:]
        Path("t.csv").write_bytes(b"".join([HEADER.encode(), *lines]))
        try:
            table = load_table(DataConfig(source="t.csv", target="y"))
        except InputError as error:
            assert "line" in str(error)
        else:
            assert len(table.inputs) == len(lines) and not np.isinf(table.inputs).any()
            loaded_count += 1
    assert 30 < loaded_count < 100
