import json
import math
import os
import subprocess
import sys

import keras
import keras_tuner
import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from fbeta_tuner import FBeta, batch_fbeta
from tests.helpers import ROOT, load_shuffled_digits

X, Y = (
    load_shuffled_digits()[0].reshape(-1, 64)[:300] / np.float32(255),
    load_shuffled_digits()[1][:300],
)
LOSS = "sparse_categorical_crossentropy"


def build_compiled_model(*weighted_metrics, dtype=None, **options):
    # A random initializer would cost a compilation under JAX.
    dense = keras.layers.Dense(10, "softmax", kernel_initializer="zeros", dtype=dtype)
    model = keras.Sequential([keras.Input((64,)), dense])
    model.compile(
        keras.optimizers.Adam(0.05), LOSS, weighted_metrics=list(weighted_metrics), **options
    )
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"jit_compile": True}, {"dtype": "mixed_float16"}, {"dtype": "mixed_bfloat16"}],
    ids=["default", "jit_compile", "float16", "bfloat16"],
)
def test_evaluate_equals_sklearn(options):
    model, weights = (
        build_compiled_model(FBeta(2), metrics=[batch_fbeta(2)], **options),
        np.linspace(0.1, 2, len(Y)),
    )
    model.fit(X, Y, batch_size=50, verbose=0)
    y_pred = np.asarray(model.predict(X, 75, verbose=0), "float32").argmax(1)
    logs = model.evaluate(X, Y, 75, 0, weights, return_dict=True)
    expected = fbeta_score(Y, y_pred, beta=2, average="macro", sample_weight=weights)
    assert logs["fbeta"] == pytest.approx(expected, abs=1e-6)
    assert 0 < logs["batch_fbeta"] <= 1


def test_counts_stay_exact_in_a_compiled_graph():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss="mse", weighted_metrics=[FBeta(math.inf, "binary")], jit_compile=True)
    scores, weights = np.r_[0.9, [0.1] * 200][:, None], np.r_[2**24, [1] * 200]
    recall = model.evaluate(scores, np.ones(201), 1, 0, weights)[1]
    assert (1 - recall) * 2**24 == pytest.approx(200, abs=2)


def test_masked_tokens_are_not_counted():
    tokens = np.random.default_rng(0).integers(0, 5, (20, 7))
    table = np.eye(3, dtype="float32")[[0, 1, 2, 0, 1]]
    model = keras.Sequential(
        [keras.layers.Embedding(5, 3, "zeros", mask_zero=True, weights=[table])]
    )
    model.compile("adam", LOSS, metrics=[FBeta()])
    mask, y = tokens > 0, np.random.default_rng(1).integers(0, 3, tokens.shape)
    expected = fbeta_score(y[mask], table[tokens].argmax(-1)[mask], beta=1, average="macro")
    assert model.evaluate(tokens, y, 5, verbose=0)[1] == pytest.approx(expected, abs=1e-6)


def test_batch_fbeta_applies_the_mask():
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.Masking(mask_value=9.0)])
    model.add(keras.layers.Dense(2, "softmax", kernel_initializer="identity"))
    model.layers[-1].bias.assign([0, 0.5])  # the masked entry is predicted as class 1
    model.compile(loss=LOSS, metrics=[batch_fbeta(average="binary")])
    inputs = np.array([[[0, 1], [1, 0], [9, 9]]], "float32")
    assert model.predict(inputs, verbose=0).argmax(-1).tolist() == [[1, 0, 1]]
    assert model.evaluate(inputs, np.array([[1, 0, 0]]), verbose=0)[1] == 1


def test_batch_fbeta_applies_sample_weights_and_logs_the_batch_mean():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    model.compile(loss=LOSS, weighted_metrics=[batch_fbeta(average="binary")])
    scores, y, weights = np.eye(2)[[1, 0, 0, 1]], np.array([1, 1, 0, 1]), np.array([1.0, 3, 1, 1])
    assert model.evaluate(scores[:3], y[:3], 3, 0, weights[:3])[1] == pytest.approx(0.4)
    assert model.evaluate(scores, y, 3, 0, weights)[1] == pytest.approx((0.4 + 1) / 2)


MULTI_HOT = np.eye(10)[Y] + np.eye(10)[(Y + 1) % 10]


def build_sigmoid_model(hp=None):
    dense = keras.layers.Dense(10, "sigmoid", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((64,)), dense])
    model.compile("sgd", "binary_crossentropy", metrics=[FBeta(2)])
    return model


def test_multi_hot_labels_stop_fit_at_the_first_batch():
    model, batch_indices = build_sigmoid_model(), []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda index, logs: batch_indices.append(index)
    )
    with pytest.raises(Exception, match="multilabel=True"):
        model.fit(X, MULTI_HOT, callbacks=[callback], verbose=0)
    assert batch_indices == []
    assert build_sigmoid_model().evaluate(X, np.eye(10)[Y], verbose=0)[1] >= 0


def test_multi_hot_labels_end_a_keras_tuner_search_in_its_first_epoch():
    tuner, epochs = keras_tuner.RandomSearch(build_sigmoid_model, FBeta(2).objective, 1), []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *args: epochs.append(args))
    with pytest.raises(ValueError, match="multilabel=True"):
        tuner.search(X, MULTI_HOT, validation_split=0.2, epochs=2, callbacks=[callback], verbose=0)
    assert epochs == []


def test_diverged_trial_does_not_end_a_keras_tuner_search():
    def build(hp):
        model = build_compiled_model(FBeta(2))
        model.layers[0].bias.assign(np.full(10, np.nan if hp.Boolean("diverges") else 0))
        return model

    tuner = keras_tuner.GridSearch(build, FBeta(2).objective)
    with pytest.warns(RuntimeWarning, match="NaN"):
        tuner.search(X, Y, validation_split=0.2, verbose=0)
    assert sorted(trial.status for trial in tuner.oracle.trials.values()) == ["COMPLETED", "FAILED"]


@pytest.mark.parametrize("scored_outputs", [["digit"], ["digit", "parity"]])
def test_objective_resolves_named_outputs(scored_outputs):
    def build(hp):
        inputs = keras.Input((64,))
        sizes = {"digit": 10, "parity": 2}
        outputs = {k: keras.layers.Dense(n, "softmax", name=k)(inputs) for k, n in sizes.items()}
        model = keras.Model(inputs, outputs)
        metrics = {name: [FBeta(2), FBeta(1, name="f1_fbeta")] for name in scored_outputs}
        model.compile("sgd", dict.fromkeys(sizes, LOSS), metrics=metrics)
        return model

    tuner = keras_tuner.RandomSearch(build, FBeta(2).objective, 1)
    tuner.search(X, {"digit": Y, "parity": Y % 2}, validation_split=0.2, verbose=0)
    (trial,) = tuner.oracle.get_best_trials()
    scores = [trial.metrics.get_last_value(f"val_{name}_fbeta") for name in scored_outputs]
    assert trial.score == pytest.approx(np.mean(scores))


def test_objective_that_is_not_logged_is_fatal():
    with pytest.raises(keras_tuner.errors.FatalError, match="validation data"):
        FBeta().objective.get_value({"loss": 1.0, "fbeta": 0.5})


def test_config_of_the_first_release_still_loads():
    config = {"name": "fbeta", "multilabel": False, "threshold": None, "from_logits": False}
    config |= {"ignore_class": None, "beta": "inf", "average": "macro", "labels": None}
    config |= {"pos_label": 1, "zero_division": 0.0}
    for class_name in ("FBeta", "BatchFBeta"):
        metric_class = keras.saving.get_registered_object(f"fbeta_tuner>{class_name}")
        metric = metric_class.from_config(config)
        assert metric.get_config() == config
        assert float(metric([0, 0, 1], [0.1, 0.2, 0.3])) == 0.5  # macro, though one column


def test_callbacks_maximize_it_under_a_stable_key():
    build_compiled_model(FBeta(2))
    callbacks = [
        keras.callbacks.EarlyStopping("val_fbeta"),
        keras.callbacks.ModelCheckpoint("best.keras", "val_fbeta", save_best_only=True),
        keras.callbacks.ReduceLROnPlateau("val_fbeta"),
    ]
    history = build_compiled_model(FBeta(2)).fit(
        X, Y, epochs=2, validation_split=0.3, callbacks=callbacks, verbose=0
    )
    first, second = history.history["val_fbeta"]
    assert first != second
    assert [callback.best for callback in callbacks] == pytest.approx([max(first, second)] * 3)


def test_config_round_trips_through_strict_json():
    config = FBeta(math.inf, None, labels=[2], zero_division=np.nan, name="f").get_config()
    assert FBeta.from_config(json.loads(json.dumps(config, allow_nan=False))).get_config() == config


def run_python(*args, **environment):
    process = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=os.environ | environment
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def save_compiled_model():
    """Save a model and its data, and return what `evaluate` gives."""
    model = build_compiled_model(FBeta(2), batch_fbeta(2))
    model.fit(X, Y, 100, verbose=0)
    model.save("model.keras")
    np.savez("data.npz", X, Y)
    return model.evaluate(X, Y, 100, verbose=0)


@pytest.mark.slow
def test_compiled_model_reloads_if_the_package_is_imported_before_keras():
    expected = save_compiled_model()
    script = """import numpy, fbeta_tuner, keras
model = keras.saving.load_model("model.keras")
print(model.evaluate(*numpy.load("data.npz").values(), 100, verbose=0))"""
    assert json.loads(run_python("-c", script)) == pytest.approx(expected)


@pytest.mark.slow
def test_model_reloaded_after_keras_sums_the_counts_under_mirrored_strategy():
    save_compiled_model()
    script = """import json, numpy, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, fbeta_tuner
x, y = numpy.load("data.npz").values()
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = keras.saving.load_model("model.keras")
history = model.fit(x, y, 100, epochs=2, validation_data=(x, y), verbose=0).history
print(json.dumps([history["val_fbeta"][-1], model(x).numpy().argmax(1).tolist()]))"""
    score, y_pred = json.loads(run_python("-c", script, KERAS_BACKEND="tensorflow"))
    assert score == pytest.approx(fbeta_score(Y, y_pred, beta=2, average="macro"), abs=1e-6)


@pytest.mark.slow
def test_metrics_pass_on_jax():
    files = [ROOT / "tests/metrics" / name for name in ("test_cases.py", "test_in_keras.py")]
    # JAX always compiles, so the jit_compile case would repeat the default one.
    selection = (
        "known_results or weight or gives_nan or (evaluate and not jit_compile) or exact or mask "
        "or multi_hot"
    )
    assert " passed" in run_python(
        "-m", "pytest", "-q", *files, "-k", selection, KERAS_BACKEND="jax"
    )
