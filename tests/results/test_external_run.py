"""Saving a model that was trained outside `tune`."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from fbeta_tuner import InputError, RunError, decide, tune, verify
from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.results.evaluation import load_predictions
from fbeta_tuner.results.external_run import ExternalResult, ExternalTrial, save_external_run
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.tasks.base import Predictions
from tests.helpers import make_random_images


def create_data(seed):
    """Two inputs, of which the second has integers and any length."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(300) < 0.2).astype(int)
    values = np.float32(labels[:, None] + rng.normal(0, 0.6, (300, 2)))
    return {"values": values, "tokens": rng.integers(0, 5, (300, 4), "int32")}, labels


@pytest.fixture(scope="module")
def result():
    inputs = {
        "values": keras.Input((2,), name="values"),
        "tokens": keras.Input((None,), dtype="int32", name="tokens"),
    }
    embedded = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(5, 2)(inputs["tokens"]))
    dense = keras.layers.Dense(2)
    model = keras.Model(inputs, keras.layers.Softmax()(dense(inputs["values"]) + embedded))
    dense.set_weights([np.array([[0, 2], [0, 2]]), np.array([0, -5])])
    (x, y), (x_test, y_test) = create_data(0), create_data(1)
    order = np.random.default_rng(0).permutation(len(y))
    return ExternalResult(
        model=model,
        objective=ObjectiveConfig(beta=2, average="binary"),
        classes=[0, 1],
        is_multilabel=False,
        validation=Predictions(y, model.predict_on_batch(x)),
        run_on_validation=lambda saved: (y[order], saved.predict_on_batch(x)[order]),
        run_on_test=lambda saved: (y_test, saved.predict_on_batch(x_test)),
        trials=[
            ExternalTrial({"units": np.int64(4)}, None, failure_reason="diverged"),
            ExternalTrial({"units": 8, "activation": np.tanh}, 0.8, 2.0, [0.6, 0.8]),
        ],
        best_trial_index=1,
        engine="keras_tuner",
        algorithm="random",
        seconds=2.0,
        sample_input={name: values[:1] for name, values in x.items()},
    )


def test_run_keeps_inputs_and_opens_like_any_other(result):
    run, (x_test, y_test) = save_external_run("run", result), create_data(1)
    scores = keras.saving.load_model("run/best.keras").predict_on_batch(x_test)
    expected = fbeta_score(y_test, scores.argmax(axis=1), beta=2)
    assert run.summary["test"]["fbeta"] == pytest.approx(expected) and run.summary["verified"]
    assert expected > run.summary["test"]["argmax_fbeta"]
    with run.directory.open_for_reading() as storage:
        stored = load_predictions(storage, ArrayKey.TEST).probabilities
    np.testing.assert_allclose(stored, result.model.predict_on_batch(x_test), atol=1e-5)
    assert run.trials.status.tolist() == ["failed", "complete"]
    assert "tokens: shape (N, any), int32" in Path("run/report.html").read_text()
    assert verify(run, (x_test, y_test))["test.fbeta"] == pytest.approx(expected)
    with pytest.raises(RunError, match=r"test\.fbeta"):
        verify(run, create_data(2))
    with pytest.raises(InputError, match="is not empty"):
        save_external_run("run", result)
    with pytest.raises(InputError, match="save_run"):
        tune(data=(make_random_images(60), np.arange(60) % 2), output="run")
    with pytest.raises(InputError, match=r"search\.warm_start: .* was written by save_run"):
        tune({"search": {"warm_start": "run"}}, data=(make_random_images(60), np.arange(60) % 2))


def test_run_without_test_data_says_so_and_can_be_decided(result):
    run = save_external_run("run", replace(result, run_on_test=None, sample_input=None))
    assert run.summary["test"] is None and run.summary["saved_val_fbeta"] > 0.7
    assert "every score on this page is optimistic" in Path("run/report.html").read_text()
    other = decide(run, 0.5, "other").summary
    assert other["test"] is None and other["rule"]["threshold"] > run.summary["rule"]["threshold"]


def test_model_that_does_not_reproduce_its_predictions_writes_nothing(result):
    labels, probabilities = result.validation.labels, result.validation.probabilities
    with pytest.raises(RunError, match="validation scores are up to"):
        save_external_run("run", replace(result, validation=Predictions(1 - labels, probabilities)))
    assert not Path("run").exists()
