"""FBetaPruningCallback."""

import keras
import numpy as np
import optuna
import pytest

import fbeta_tuner as ft
from tests.integrations.helpers import build_linear_model, make_table, predict

X, Y = make_table()
X_VAL, Y_VAL = make_table(seed=1)
FIT = {"epochs": 2, "batch_size": 600, "verbose": 0}


def create_callback(trial=None, validation_data=(X_VAL, Y_VAL), **options):
    trial = trial or optuna.create_study(direction="maximize").ask()
    return ft.FBetaPruningCallback(trial, validation_data, beta=2, batch_size=600, **options)


@pytest.mark.parametrize("fit_validation_data", [None, (X_VAL, Y_VAL), (X, Y)])
def test_best_epoch_is_reported_and_restored_with_its_rule(fit_validation_data, monkeypatch):
    def damage_model(epoch, logs):
        if epoch == 1:
            model.set_weights([-np.abs(weights) for weights in model.get_weights()])

    study, model = optuna.create_study(direction="maximize"), build_linear_model(learning_rate=0.2)
    callback = create_callback(study.ask())
    if fit_validation_data and fit_validation_data[0] is X_VAL:
        monkeypatch.setattr(keras.Model, "predict", None)  # fit's own pass is reused
    callbacks = [
        keras.callbacks.EarlyStopping("val_fbeta", patience=1),  # before the score is logged
        keras.callbacks.LambdaCallback(on_epoch_begin=damage_model),
        callback,
    ]
    history = model.fit(
        X, Y, validation_data=fit_validation_data, callbacks=callbacks, **FIT | {"epochs": 9}
    )
    first, second = history.history["val_fbeta"]
    assert study.trials[0].intermediate_values == {0: first, 1: second}
    assert callback.best_fbeta == first > second

    decisions = predict(callback.get_best_model(), X_VAL)[:, 0] > 0.5
    probabilities = predict(model, X_VAL)
    rule = ft.fit_decision_rule(Y_VAL, probabilities, beta=2, average="binary")
    assert rule.fbeta == pytest.approx(first)
    np.testing.assert_array_equal(decisions, rule.predict(probabilities))
    assert "evaluate" not in vars(model)


def test_poor_trial_is_pruned():
    def evaluate_trial(trial):
        callback = create_callback(trial)
        model = build_linear_model(learning_rate=[1.0, 0.0][trial.number])
        model.fit(X, Y, callbacks=[callback], **FIT)
        return callback.best_fbeta

    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.optimize(evaluate_trial, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert list(study.trials[1].intermediate_values) == [0]
    assert evaluate_trial(study.best_trial) > 0.5


def test_diverged_model_has_no_score():
    study = optuna.create_study(directions=["maximize", "minimize"])
    callback = create_callback(study.ask())
    model = build_linear_model(learning_rate=float("inf"))
    model.fit(X, Y, callbacks=[callback], **FIT | {"epochs": 1})
    assert np.isnan(callback.best_fbeta)
    with pytest.raises(ft.RunError, match="No epoch"):
        callback.get_best_model()


def test_mistakes_are_refused_before_the_first_epoch():
    with pytest.raises(ft.InputError, match='direction="maximize"'):
        create_callback(optuna.create_study().ask())
    with pytest.raises(ft.InputError, match="validation_data"):
        create_callback(validation_data=None)
    model = build_linear_model()
    with pytest.raises(ft.InputError, match="pos_label: class 1 does not occur"):
        model.fit(X, Y, callbacks=[create_callback(validation_data=(X, 0 * Y))], **FIT)
    assert not model.get_weights()[0].any()
