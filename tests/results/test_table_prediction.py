"""Prediction for tables, multi-label runs and a user's own inputs."""

import tracemalloc
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from fbeta_tuner import InputError, load_best, open_run
from fbeta_tuner.data.tables import sources
from fbeta_tuner.data.tables.format import Column, TableFormat
from fbeta_tuner.results.prediction import Predictor
from fbeta_tuner.results.tensor_format import TensorFormat
from tests.helpers import read_summary, run_cli

FORMAT = TableFormat(
    (
        Column("price", "numeric", decimal="."),
        Column("zip", "categorical", categories=("", "00501", "Other")),
        Column("day", "date", parts=("days",), date_order="day_first"),
    )
)


@pytest.fixture(scope="module")
def customers(customers_csv):
    return pd.read_csv(customers_csv)


@pytest.fixture(scope="module")
def model(table_run):
    return load_best(table_run)


@pytest.fixture(scope="module")
def predictor():
    """A multi-label model whose scores are sigmoid(price) and sigmoid(code of zip - 1.5)."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "sigmoid")])
    model.set_weights([np.eye(3, 2), np.array([0, -1.5])])
    return Predictor(model, FORMAT, ["p", "=q"], is_multilabel=True)


def encode_text(predictor, text):
    Path("t.csv").write_text(text)
    return predictor.encode_table("t.csv").tolist()


def test_contract_in_the_summary_reproduces_the_scores(table_run, model, customers):
    features = []
    for column in read_summary(table_run)["model"]["input"]["columns"]:
        cells = customers[column["name"]]
        if column["type"] == "categorical":
            features.append(pd.Index(column["categories"]).get_indexer(cells.fillna("")) + 1)
        elif column["type"] == "date":
            dates = pd.to_datetime(cells)
            days = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
            parts = {"days": days, "month": dates.dt.month, "day": dates.dt.day}
            features += [(parts | {"weekday": dates.dt.day_of_week})[p] for p in column["parts"]]
        else:
            features.append(cells)
    matrix = np.column_stack(features).astype("float32")
    np.testing.assert_array_equal(model.encode_table(customers), matrix)
    scores = keras.saving.load_model(table_run.path / "best.keras")(matrix)
    predictions = model.predict_table(customers)
    np.testing.assert_allclose(predictions[["score_no", "score_yes"]], scores, atol=1e-5)


def test_probabilities_are_calibrated_and_scores_are_not(model, customers):
    predictions, rate = model.predict_table(customers), (customers["churned"] == "yes").mean()
    assert predictions["probability_yes"].mean() == pytest.approx(rate, abs=0.03)
    assert predictions["score_yes"].mean() > rate + 0.05
    is_positive = predictions["label"] == "yes"
    expected = predictions["probability_yes"].where(is_positive, predictions["probability_no"])
    assert predictions["probability"].tolist() == expected.tolist()
    probabilities = model.predict_probabilities(customers[:9])[:, 1]
    np.testing.assert_allclose(probabilities, predictions["probability_yes"][:9], atol=1e-5)


def test_columns_are_matched_by_name_and_rows_are_independent(model, customers):
    expected = model.predict_table(customers)
    frame = customers.iloc[[7, 2], ::-1].drop(columns="churned").assign(extra=[[1], [2]])
    actual = model.predict_table(frame.rename(columns={"signup_date": "Signup Date"}))
    assert actual.index.tolist() == [7, 2] and list(actual.customer_id) == list(frame.customer_id)
    np.testing.assert_allclose(actual["score_yes"], expected["score_yes"][[7, 2]], atol=1e-5)
    assert model.predict_table(frame.assign(plan="new", spending=None)).notna().all(axis=None)
    assert list(model.predict_table(frame[:0]))[-1] == "probability_yes"
    with pytest.raises(InputError, match=r"lacks the column.* 'spending', 'plan'"):
        model.predict_table(frame.drop(columns=["plan", "spending"]))
    with pytest.raises(InputError, match=r"'plan' is 9, expected a category code from 0 to 3"):
        model.predict(np.full((1, model.input_shape[1]), 9.0))


def test_command_reads_another_dialect(table_run, customers, customers_csv):
    frame = customers.assign(signup_date=pd.to_datetime(customers["signup_date"]))
    frame.to_csv("new.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    run_cli("predict", table_run.path, "new.csv", "--output", "p.csv")
    expected = open_run(table_run).predict(customers_csv)
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), expected, atol=1e-5)
    assert "customer17" not in (table_run.path / "summary.json").read_text()


def test_cells_are_parsed_as_in_training(predictor):
    rows = ["1.250,501,01/02/1970", '"1,250",501.0,1970-01-03', "2,OTHER,2.1.1970", "3,new,1/1/70"]
    expected = [[1.25, 2, 31], [1250, 2, 2], [2, 3, 1], [3, 0, 0]]
    assert encode_text(predictor, "\n".join(["price,zip,day", *rows])) == expected
    assert [encode_text(predictor, f"price,zip,day\n{row}")[0] for row in rows] == expected
    assert encode_text(predictor, "price;zip;day\n1,250;NA;1/1/70") == [[1.25, 1, 0]]
    for text in ("1.250;;\n2,5;;", "1;;01/02/1970\n1;;01/13/1970"):
        with pytest.raises(InputError, match=r"(?s)1 row.*line 2: .* which is ambiguous"):
            encode_text(predictor, f"price;zip;day\n{text}")


def test_multi_label_rows_are_written_and_invalid_rows_are_named(predictor):
    rows = ["2,Other", "-2,Other", "cheap,Other", "-2,"]
    Path("t.csv").write_text("".join(["price,zip,day\n", *(f"{r},1970-01-01\n" for r in rows)]))
    with pytest.raises(InputError, match=r"(?s)Wrote 3 .*line 4: 'price' is 'cheap', not a number"):
        predictor.write_predictions(["t.csv"], Path("p.csv"))
    written = pd.read_csv("p.csv", keep_default_na=False)
    assert list(written) == ["row", "label", "score", "score_p", "score_=q"]
    assert written["row"].tolist() == [0, 1, 3] and list(written.label) == ["p|=q", "'=q", ""]
    assert written["score"][1] == pytest.approx((1 - written.score_p[1]) * written["score_=q"][1])


def test_memory_does_not_grow_with_the_rows(predictor, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BATCH_ROW_COUNT", 1000)
    peaks = []
    for row_count in (1000, 2000, 8000):  # the first compiles the model
        Path("t.csv").write_text(
            "price,zip,day\n" + f"1.5,00501,1970-01-01{' ' * 500}\n" * row_count
        )
        tracemalloc.start()
        assert predictor.write_predictions("t.csv", Path("p.csv")) == row_count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_own_inputs_are_passed_by_name_or_position():
    inputs = {"z": keras.Input((2,), name="z"), "a": keras.Input((1,), dtype="int32", name="a")}
    embedded = keras.layers.Flatten()(keras.layers.Embedding(3, 2)(inputs["a"]))
    model = keras.Model(inputs, keras.layers.Softmax()(inputs["z"] + embedded))
    predictor = Predictor(model, TensorFormat.from_model(model), ["p", "q"])
    x = {"z": np.array([[5.0, 0], [0, 5]]), "a": np.array([0, 2])}
    np.savez("x.npz", **x)
    for values in (x, ["x.npz"], [x["a"], x["z"]]):
        assert predictor.predict_frame(values)["label"].tolist() == ["p", "q"]
    with pytest.raises(InputError, match=r"takes a: shape \(N, 1\).* shape\(s\) \(2, 2\)"):
        predictor.predict_frame(x["z"])
