"""Only the metric: FBeta in a plain Optuna study, with pruning."""

import keras
import optuna
from sklearn.datasets import load_digits

from fbeta_tuner import FBeta

x, y = load_digits(return_X_y=True)


def objective(trial):
    def report_score(epoch, logs):
        trial.report(logs["val_fbeta"], epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    learning_rate = trial.suggest_float("learning_rate", 1e-3, 1e-1, log=True)
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(
        keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=[FBeta(2)]
    )
    pruning = keras.callbacks.LambdaCallback(on_epoch_end=report_score)
    history = model.fit(x / 16, y, validation_split=0.2, epochs=3, callbacks=[pruning], verbose=0)
    return history.history["val_fbeta"][-1]


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
)
study.optimize(objective, n_trials=3)
print("best val_fbeta:", study.best_value)
