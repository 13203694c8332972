"""Small tables and models for the tuner subclasses and the Optuna callback."""

import keras
import numpy as np

import fbeta_tuner as ft

FEATURE_COUNT = 4


def make_table(row_count=600, class_count=2, seed=0):
    """Overlapping classes of which all but class 0 are rare, so that a fitted rule gains."""
    rng = np.random.default_rng(seed)
    shares = np.array([8.0] + [1.0] * (class_count - 1))
    y = rng.choice(class_count, row_count, p=shares / shares.sum())
    x = (
        rng.normal(size=(row_count, FEATURE_COUNT))
        + 1.6 * np.eye(FEATURE_COUNT)[y] * (y > 0)[:, None]
    )
    return x.astype("float32"), y


def make_multilabel_table(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, FEATURE_COUNT)).astype("float32")
    return x, (x[:, :3] + rng.normal(size=(row_count, 3)) > 1.5).astype("float32")


def compile_model(model, loss="binary_crossentropy", learning_rate=3.0, **options):
    """Eager by default, since tracing would take most of a test's time."""
    model.compile(keras.optimizers.SGD(learning_rate), loss, **{"run_eagerly": True} | options)
    return model


def build_linear_model(units=1, activation="sigmoid", **options):
    layer = keras.layers.Dense(units, activation, kernel_initializer="zeros")
    return compile_model(keras.Sequential([keras.Input((FEATURE_COUNT,)), layer]), **options)


def create_tuner(build=None, objective=None, tuner_class=ft.RandomSearch, **options):
    """A tuner of one trial in the working directory, for `build()` or a `HyperModel`."""
    build = build or build_linear_model
    hypermodel = build if isinstance(build, ft.HyperModel) else lambda hp: build()
    return tuner_class(hypermodel, objective or ft.FBeta(2), **{"max_trials": 1} | options)


def predict(model, x):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x))


class EpochLog(keras.callbacks.Callback):
    """Records the logs of every epoch, across keras-tuner's copies of it."""

    def __init__(self):
        super().__init__()
        self.epochs = []

    def __deepcopy__(self, memo):
        return self

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(dict(logs))
