"""Only the metric: FBeta as the objective of a stock keras-tuner search."""

import tempfile

import keras
import keras_tuner
from sklearn.datasets import load_digits

from fbeta_tuner import FBeta

x, y = load_digits(return_X_y=True)


def build(hp):
    units = hp.Choice("units", [16, 32, 64])
    model = keras.Sequential([keras.layers.Dense(units, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=[FBeta(2)]
    )
    return model


with tempfile.TemporaryDirectory() as directory:
    tuner = keras_tuner.RandomSearch(build, FBeta(2).objective, max_trials=2, directory=directory)
    tuner.search(x / 16, y, validation_split=0.2, epochs=3, verbose=0)
    print("best val_fbeta:", tuner.oracle.get_best_trials()[0].score)
