"""The tuner subclasses: scores, best models, and keras-tuner's own arguments."""

import gc
import time

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import fbeta_score

import fbeta_tuner as ft
from tests.integrations.helpers import (
    FEATURE_COUNT,
    EpochLog,
    build_linear_model,
    compile_model,
    create_tuner,
    make_multilabel_table,
    make_table,
    predict,
)

X, Y = make_table()
X_VAL, Y_VAL = make_table(seed=1)
FIT = {"epochs": 2, "batch_size": 600, "verbose": 0}
BINARY = {"beta": 2, "average": "binary"}


def get_best_trial(tuner):
    return tuner.oracle.get_best_trials()[0]


def fit_expected_rule(tuner, x=X_VAL, y=Y_VAL, convert=lambda outputs: outputs, **options):
    """Return the public rule for the reloaded best weights, and their probabilities."""
    probabilities = convert(predict(tuner.load_model(get_best_trial(tuner)), x))
    rule = ft.fit_decision_rule(y, probabilities, **options or BINARY)
    assert get_best_trial(tuner).score == pytest.approx(rule.fbeta)
    return rule, probabilities


def test_traced_model_is_scored_in_one_validation_pass_with_one_trace():
    traces, reads, log = [], [], EpochLog()

    class CountedLayer(keras.layers.Identity):
        def call(self, inputs, training=False):
            traces.append(training)
            return inputs

    class CountedBatches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            reads.append(index)
            return X_VAL[index::3], Y_VAL[index::3]

    def build():
        model = keras.Sequential(
            [keras.Input((FEATURE_COUNT,)), CountedLayer(), build_linear_model()]
        )
        return compile_model(model, run_eagerly=False, metrics=["accuracy"])

    def count_work(tuner):
        traces.clear(), reads.clear(), log.epochs.clear()
        tuner.search(X, Y, validation_data=CountedBatches(), callbacks=[log], shuffle=False, **FIT)
        return len(traces), len(reads), log.epochs[-1]

    stock = create_tuner(build, "val_loss", project_name="stock")
    stock_traces, stock_reads, stock_logs = count_work(stock)
    trace_count, read_count, logs = count_work(create_tuner(build))
    assert trace_count == stock_traces
    assert read_count == stock_reads + 3  # the labels are checked once, before the first trial
    assert logs.pop("val_fbeta") > 0.4
    assert logs == pytest.approx(stock_logs)


@pytest.mark.parametrize("is_logits", [False, True])
def test_one_column_gives_the_fitted_decision_above_one_half(is_logits):
    loss = keras.losses.BinaryCrossentropy(from_logits=is_logits)
    activation = None if is_logits else "sigmoid"
    tuner = create_tuner(lambda: build_linear_model(1, activation, loss=loss, metrics=["accuracy"]))
    tuner.search(X, Y, validation_data=(X_VAL, Y_VAL), **FIT)
    convert = (lambda z: 1 / (1 + np.exp(-z))) if is_logits else (lambda p: p)
    rule, probabilities = fit_expected_rule(tuner, convert=convert)
    assert rule.fbeta > rule.argmax_fbeta + 0.1

    (model,) = tuner.get_best_models(5)
    outputs = predict(model, X_VAL)
    assert outputs.shape == (len(X_VAL), 1)
    np.testing.assert_array_equal(outputs[:, 0] > 0.5, rule.predict(probabilities))
    if is_logits:
        np.testing.assert_array_equal(outputs > 0, outputs > 0.5)
    _, accuracy = model.evaluate(X_VAL, Y_VAL, batch_size=600, verbose=0)
    assert accuracy == pytest.approx(np.mean(rule.predict(probabilities) == Y_VAL))
    model.save("model.keras")
    np.testing.assert_array_equal(predict(keras.saving.load_model("model.keras"), X_VAL), outputs)


@pytest.mark.parametrize("activation", ["softmax", None, "sigmoid"])
def test_argmax_is_the_fitted_decision(activation):
    (x, y), (x_val, y_val) = make_table(class_count=3), make_table(class_count=3, seed=1)
    loss = keras.losses.CategoricalCrossentropy(from_logits=activation is None)
    tuner = create_tuner(lambda: build_linear_model(3, activation, loss=loss))
    tuner.search(x, np.eye(3)[y], validation_data=(x_val, np.eye(3)[y_val]), **FIT)

    def convert(outputs):
        weights = outputs if activation else np.exp(outputs)
        return weights / weights.sum(axis=1, keepdims=True)

    rule, probabilities = fit_expected_rule(tuner, x_val, y_val, convert, beta=2)
    assert any(rule.offsets)
    decisions = predict(tuner.get_best_models()[0], x_val).argmax(axis=1)
    np.testing.assert_array_equal(decisions, rule.predict(probabilities))


@pytest.mark.parametrize("is_logits", [False, True])
def test_each_label_gets_a_threshold(is_logits):
    (x, y), (x_val, y_val) = make_multilabel_table(), make_multilabel_table(seed=1)
    loss = keras.losses.BinaryCrossentropy(from_logits=is_logits)
    tuner = create_tuner(
        lambda: build_linear_model(3, None if is_logits else "sigmoid", loss=loss),
        ft.FBeta(2, multilabel=True),
    )
    tuner.search(x, y, validation_data=(x_val, y_val), **FIT)
    convert = (lambda z: 1 / (1 + np.exp(-z))) if is_logits else (lambda p: p)
    rule, probabilities = fit_expected_rule(tuner, x_val, y_val, convert, beta=2, multilabel=True)
    decisions = predict(tuner.get_best_models()[0], x_val) > 0.5
    np.testing.assert_array_equal(decisions, rule.predict(probabilities))
    unfitted = fbeta_score(y_val, probabilities > 0.5, beta=2, average="macro")
    assert fbeta_score(y_val, decisions, beta=2, average="macro") > unfitted + 0.1


class CustomStepModel(keras.Model):
    def test_step(self, data):
        return {"loss": self.compute_loss(y=data[1], y_pred=self(data[0]))}


def build_custom_step_model():
    inputs = keras.Input((FEATURE_COUNT,))
    return compile_model(CustomStepModel(inputs, build_linear_model()(inputs)))


@pytest.mark.parametrize(
    "build",
    [
        build_linear_model,
        build_custom_step_model,
        lambda: build_linear_model(run_eagerly=False, steps_per_execution=2),
    ],
)
def test_reshuffled_validation_data_keeps_labels_paired(build):
    dataset = tf.data.Dataset.from_tensor_slices((X_VAL, Y_VAL)).shuffle(600, seed=0).batch(250)
    tuner = create_tuner(build)
    tuner.search(X, Y, validation_data=dataset, **FIT)
    decisions = predict(tuner.get_best_models()[0], X_VAL) > 0.5
    # Only the cross-fitting folds depend on the order of the rows.
    expected = fbeta_score(Y_VAL, decisions, beta=2)
    assert get_best_trial(tuner).score == pytest.approx(expected, abs=0.06)
    assert expected > 0.55


def test_best_epoch_is_kept_and_monitoring_callbacks_maximize():
    def damage_model(epoch, logs):
        if epoch >= 1:
            model = models[-1]
            model.set_weights([-np.abs(weights) for weights in model.get_weights()])

    models, log = [], EpochLog()
    tuner = create_tuner(lambda: models.append(build_linear_model(learning_rate=0.2)) or models[-1])
    callbacks = [
        keras.callbacks.EarlyStopping("val_fbeta", patience=1),
        log,
        keras.callbacks.LambdaCallback(on_epoch_begin=damage_model),
    ]
    tuner.search(X, Y, validation_split=0.5, callbacks=callbacks, **FIT | {"epochs": 9})
    first, second = (logs["val_fbeta"] for logs in log.epochs)
    assert first > second
    assert (get_best_trial(tuner).score, get_best_trial(tuner).best_step) == (first, 0)
    fit_expected_rule(tuner, X[300:], Y[300:])


def test_named_output_of_a_model_with_several_inputs_is_scored():
    def build():
        inputs = {
            "numbers": keras.Input((FEATURE_COUNT,)),
            "word": keras.Input((1,), dtype="string"),
        }
        word = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(
            inputs["word"]
        )
        features = keras.layers.Concatenate()([inputs["numbers"], keras.ops.cast(word, "float32")])
        amount = keras.layers.Dense(1, name="amount")(features)
        fraud = keras.layers.Dense(1, "sigmoid", name="fraud", kernel_initializer="zeros")(features)
        losses = {"amount": "mae", "fraud": "binary_crossentropy"}
        return compile_model(keras.Model(inputs, [amount, fraud]), losses)

    x = {"numbers": tf.constant(X), "word": tf.constant([["a"], ["b"]] * 300)}
    y = {"amount": X[:, 0], "fraud": Y}
    with pytest.raises(ft.InputError, match=r"\['amount', 'fraud'\].*output='amount'"):
        create_tuner(build).search(x, y, validation_data=(x, y), **FIT)
    tuner = create_tuner(build, ft.FBeta(2, output="fraud"), overwrite=True)
    tuner.search(x, y, validation_data=(x, y), **FIT)
    rule, probabilities = fit_expected_rule(tuner, x, Y, lambda outputs: outputs[1])
    model = tuner.get_best_models()[0]
    amount, fraud = predict(model, x)
    np.testing.assert_array_equal(fraud[:, 0] > 0.5, rule.predict(probabilities))
    np.testing.assert_array_equal(amount, predict(tuner.load_model(get_best_trial(tuner)), x)[0])
    assert "fraud_loss" in model.evaluate(x, y, batch_size=600, verbose=0, return_dict=True)


def test_subclassed_model_keeps_its_variable_length_input():
    class SeriesModel(keras.Model):
        def build(self, shape):
            """Leaves the layer unbuilt, so that keras-tuner alone would load no weights into it."""
            self.dense = keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")

        def call(self, series):
            return self.dense(keras.ops.mean(series, axis=1))[:, 0]

    class Series(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.repeat(X[index::2, None], index + 2, axis=1), Y[index::2]

    tuner = create_tuner(lambda: compile_model(SeriesModel()))
    tuner.search(Series(), validation_data=Series(), epochs=1, verbose=0)
    outputs = predict(tuner.get_best_models()[0], np.repeat(X[:, None], 7, axis=1))
    assert outputs.shape == (len(X),)
    assert fbeta_score(Y, outputs > 0.5, beta=2) > 0.55


class StagedHyperModel(ft.HyperModel):
    """Warms up without validation, drops the callbacks, and returns a loss."""

    def build(self, hp):
        return build_linear_model()

    def fit(self, hp, model, x, y, validation_data, **kwargs):
        model.fit(x, y, 600, verbose=0)
        history = model.fit(x, y, validation_data=validation_data, validation_freq=2, **FIT)
        return min(history.history["val_loss"])


class CustomLoopHyperModel(ft.HyperModel):
    def build(self, hp):
        return build_linear_model()

    def fit(self, hp, model, x, y, validation_data, callbacks, **kwargs):
        for callback in callbacks:
            callback.set_model(model)
        for epoch in range(2):
            loss = model.train_on_batch(x, y)
            for callback in callbacks:
                callback.on_epoch_end(epoch, {"my_loss": loss})
        return {"my_loss": loss}


@pytest.mark.parametrize("hypermodel_class", [StagedHyperModel, CustomLoopHyperModel])
def test_overridden_fit_is_scored_by_fbeta_whatever_it_returns(hypermodel_class):
    tuner = create_tuner(hypermodel_class())
    tuner.search(X, Y, validation_data=(X_VAL, Y_VAL), **FIT)
    fit_expected_rule(tuner)


def test_overridden_run_trial_is_scored():
    class OwnTuner(ft.RandomSearch):
        def run_trial(self, trial, x, y):
            model = self.hypermodel.build(trial.hyperparameters)
            return model.fit(x, y, validation_data=(X_VAL, Y_VAL), **FIT).history["val_loss"][-1]

    tuner = create_tuner(tuner_class=OwnTuner)
    tuner.search(X, Y)
    fit_expected_rule(tuner)


def test_executions_are_averaged_and_the_best_one_is_saved():
    log = EpochLog()
    tuner = create_tuner(executions_per_trial=2, objective=[ft.FBeta(2), "val_loss"])
    weights = {"sample_weight": np.linspace(0.5, 2, len(X))}
    tuner.search(X, Y, validation_data=(X_VAL, Y_VAL), callbacks=[log], **FIT | weights)
    scores = np.reshape([logs["val_fbeta"] for logs in log.epochs], (2, 2)).max(axis=1)
    assert get_best_trial(tuner).metrics.get_last_value("val_fbeta") == pytest.approx(scores.mean())
    probabilities = predict(tuner.load_model(get_best_trial(tuner)), X_VAL)
    assert ft.fit_decision_rule(Y_VAL, probabilities, **BINARY).fbeta == pytest.approx(scores.max())


def test_diverged_trial_fails_and_is_no_best_model():
    def build(hp):
        return build_linear_model(learning_rate=hp.Choice("learning_rate", [float("inf"), 1.0]))

    tuner = ft.GridSearch(build, ft.FBeta(2))
    tuner.search(X, Y, validation_data=(X_VAL, Y_VAL), **FIT)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["FAILED", "COMPLETED"]
    assert len(tuner.get_best_models(2)) == 1


def test_hyperband_continues_from_saved_weights_and_reloads():
    def build(hp):
        return build_linear_model(learning_rate=hp.Float("learning_rate", 0.1, 0.2))

    log = EpochLog()
    gc.unfreeze()
    tuner = ft.Hyperband(build, ft.FBeta(2), 2, 2, seed=1)
    tuner.search(X, Y, validation_data=(X_VAL, Y_VAL), callbacks=[log], **FIT)
    assert isinstance(tuner, keras_tuner.Hyperband)
    assert gc.get_freeze_count() == 0
    gc.freeze()
    promoted_index = [
        "tuner/trial_id" in trial.hyperparameters.values for trial in tuner.oracle.trials.values()
    ].index(True)
    losses = [logs["loss"] for logs in log.epochs]
    assert losses[promoted_index] < min(losses[:promoted_index]) - 0.01

    reloaded = ft.Hyperband(build, ft.FBeta(2), 2, 2, seed=1)
    actual, expected = (  # sorted, since keras-tuner orders tied trials differently after a reload
        sorted(predict(model, X[:5]).tolist() for model in source.get_best_models(9))
        for source in (reloaded, tuner)
    )
    assert actual == expected
    with pytest.raises(ft.InputError, match=r'another objective.*"beta": 2.0.*overwrite=True'):
        ft.Hyperband(build, ft.FBeta(1), 2, 2)


def test_project_of_a_stock_search_is_not_reloaded():
    stock = create_tuner(objective="val_loss", tuner_class=keras_tuner.RandomSearch)
    stock.search(X, Y, validation_split=0.5, **FIT | {"epochs": 1})
    with pytest.raises(ft.InputError, match="not an FBeta"):
        create_tuner()


@pytest.mark.parametrize("objective", [ft.FBeta(2), "val_loss"])
def test_max_seconds_ends_the_running_trial_and_the_search(objective):
    def build(hp):
        return build_linear_model(learning_rate=hp.Float("learning_rate", 0.1, 1))

    log = EpochLog()
    tuner = ft.RandomSearch(build, objective, 50, max_seconds=0.3, executions_per_trial=5)
    start_time = time.monotonic()
    tuner.search(X, Y, validation_split=0.5, callbacks=[log], **FIT | {"epochs": 10**6})
    assert 0.2 < time.monotonic() - start_time < 10
    assert len(tuner.oracle.trials) == 1
    assert predict(tuner.get_best_models()[0], X).shape == (len(X), 1)


MULTI_HOT = make_multilabel_table()[1]


@pytest.mark.parametrize(
    ("units", "activation", "options", "validation_data", "message"),
    [
        (1, "sigmoid", {}, None, "validation_data=.*validation_split"),
        (1, "sigmoid", {}, X, "no labels"),
        (1, "sigmoid", {}, (X, Y + 1), "values 1, 2.*classes 0 to 1"),
        (1, "sigmoid", {}, (X, np.where(Y, "yes", "no")), "not numbers: 'no', 'yes'"),
        (1, "sigmoid", {}, (X, 0 * Y), "pos_label: class 1 does not occur"),
        (1, "sigmoid", {"pos_label": 2}, (X, Y), "pos_label: 2 is not among"),
        (1, "softmax", {}, (X, Y), "activation='sigmoid'"),
        (2, "softmax", {}, (X, 0 * Y), r"only the classes \[0\]"),
        (2, "softmax", {}, (X, np.eye(3)[Y]), r"shape \(600, 3\).*\(None, 2\)"),
        (3, "sigmoid", {}, (X, MULTI_HOT), "multilabel=True"),
        (3, "softmax", {"multilabel": True}, (X, MULTI_HOT), "activation='sigmoid'"),
        (3, "sigmoid", {"multilabel": True}, (X, Y), "one 0/1 column per label"),
        (3, "softmax", {"labels": [2]}, (X, Y), "labels: class 2 does not occur"),
        (1, "sigmoid", {}, lambda dataset: dataset, "Batch it"),
        (1, "sigmoid", {}, lambda dataset: dataset.batch(9).repeat(), "infinite"),
    ],
)
def test_mistake_is_refused_before_the_first_epoch(
    units, activation, options, validation_data, message
):
    def fail(epoch, logs):
        pytest.fail("an epoch began")

    if callable(validation_data):
        validation_data = validation_data(tf.data.Dataset.from_tensor_slices((X, Y)))
    tuner = create_tuner(lambda: build_linear_model(units, activation), ft.FBeta(2, **options))
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=fail)]
    with pytest.raises(ft.InputError, match=message):
        tuner.search(X, Y, validation_data=validation_data, callbacks=callbacks, **FIT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": ft.FBeta(2, threshold=0.5)}, "threshold is fitted"),
        ({"objective": ft.FBeta(2, None)}, "average=None"),
        ({"objective": ft.FBeta(2, zero_division=1)}, "zero_division"),
        ({"objective": [ft.FBeta(1), ft.FBeta(2)]}, "several FBeta"),
        ({"max_seconds": 0}, "max_seconds"),
    ],
)
def test_invalid_argument_is_refused(options, message):
    with pytest.raises(ft.InputError, match=message):
        create_tuner(**options)
