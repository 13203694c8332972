"""An Optuna study on scikit-learn's digits, pruned by F-beta."""

import keras
import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fbeta_tuner import FBetaPruningCallback


def build_model(trial):
    units = trial.suggest_int("units", 32, 256, log=True)
    learning_rate = trial.suggest_float("learning_rate", 1e-3, 3e-2, log=True)
    model = keras.Sequential([keras.layers.Dense(units, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy")
    return model


def run_search(max_trials=15, epochs=15):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)
    x, x_val, y, y_val = train_test_split(x, y, stratify=y, random_state=0)
    best_callback = None

    def objective(trial):
        nonlocal best_callback
        callback = FBetaPruningCallback(trial, (x_val, y_val), beta=2)
        build_model(trial).fit(x, y, epochs=epochs, callbacks=[callback], verbose=0)
        if best_callback is None or callback.best_fbeta > best_callback.best_fbeta:
            best_callback = callback
        return callback.best_fbeta

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner())
    study.optimize(objective, n_trials=max_trials)
    return best_callback.save_run("results/drop_in_optuna", test_data=(x_test, y_test))


if __name__ == "__main__":
    print("test F2:", run_search().summary["test"]["fbeta"])
