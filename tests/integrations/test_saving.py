"""save_run: the run directory of a user's own model."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import fbeta_score

import fbeta_tuner as ft
from tests.helpers import read_csv_rows
from tests.integrations.helpers import (
    FEATURE_COUNT,
    build_linear_model,
    compile_model,
    create_tuner,
    make_table,
    predict,
)

X, Y = make_table()
X_VAL, Y_VAL = make_table(seed=1)
X_TEST, Y_TEST = make_table(seed=2)
FIT = {"epochs": 2, "batch_size": 600, "verbose": 0}


def name_inputs(x):
    return {"left": x[:, :2], "right": x[:, 2:]}


def build_two_input_model(hp):
    inputs = {name: keras.Input((2,), name=name) for name in ("left", "right")}
    features = keras.layers.Concatenate()(list(inputs.values()))
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(features))
    learning_rate = hp.Choice("learning_rate", [float("inf"), 3.0])
    return compile_model(model, keras.losses.BinaryCrossentropy(from_logits=True), learning_rate)


def test_run_works_in_every_command():
    tuner = ft.GridSearch(build_two_input_model, ft.FBeta(2))
    tuner.search(name_inputs(X), Y, validation_data=(name_inputs(X_VAL), Y_VAL), **FIT)
    dataset = tf.data.Dataset.from_tensor_slices((name_inputs(X_TEST), Y_TEST))
    run = tuner.save_run("run", dataset.shuffle(600).batch(600), ["good", "defect"])

    decisions = predict(tuner.get_best_models()[0], name_inputs(X_TEST))[:, 0] > 0.5
    assert run.summary["verified"]
    assert run.summary["test"]["fbeta"] == pytest.approx(fbeta_score(Y_TEST, decisions, beta=2))
    assert run.summary["val_fbeta"] == tuner.oracle.get_best_trials()[0].score
    assert run.summary["saved_val_fbeta"] is not None
    assert run.summary["objective"]["pos_label"] == "defect"
    assert [row["status"] for row in read_csv_rows("run/trials.csv")] == ["failed", "complete"]
    assert "defect" in Path("run/report.html").read_text()
    scores = predict(ft.load_best(run), name_inputs(X_TEST))
    np.testing.assert_array_equal(scores.argmax(axis=1), decisions)

    precise = ft.decide(run, beta=0.5, output="precise")
    assert precise.summary["rule"]["threshold"] > run.summary["rule"]["threshold"]
    with pytest.raises(ft.InputError, match="not empty"):
        tuner.save_run("precise")


def test_lambda_layer_is_refused_by_name():
    def build():
        scaling = keras.layers.Lambda(lambda x: x / 2, name="halving")
        layers = [keras.Input((FEATURE_COUNT,)), scaling, *build_linear_model().layers]
        return compile_model(keras.Sequential(layers))

    tuner = create_tuner(build)
    tuner.search(X, Y, validation_split=0.3, batch_size=600, verbose=0)
    with pytest.raises(ft.InputError, match="halving holds a Python lambda"):
        tuner.save_run("run")
    assert not Path("run").exists()


def test_reloaded_search_with_a_custom_layer_is_saved_without_data():
    class Doubling(keras.Layer):
        def call(self, inputs):
            return 2 * inputs

    def build():
        layers = [keras.Input((FEATURE_COUNT,)), Doubling(), *build_linear_model().layers]
        return compile_model(keras.Sequential(layers))

    tuner = create_tuner(build)
    with pytest.raises(ft.RunError, match="Call search first"):
        tuner.save_run("run")
    tuner.search(X, Y, validation_data=(X_VAL, Y_VAL), **FIT)
    with pytest.raises(ft.InputError, match="class_names must be 2 distinct"):
        tuner.save_run("run", class_names=["only"])
    with (
        pytest.warns(UserWarning, match="test_data is the validation data"),
        pytest.raises(ft.InputError, match="classes 0 to 1"),
    ):
        tuner.save_run("run", (X_VAL, Y_VAL + 1))
    summary = create_tuner(build).save_run("run").summary
    assert summary["test"] is None
    assert summary["val_fbeta"] == tuner.oracle.get_best_trials()[0].score
