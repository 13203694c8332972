"""The peers' network and space, as a custom model. The defaults are theirs too."""

import keras


def build(hp):
    filters = hp.Choice("filters", [16, 32, 64], default=32)
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for width in (filters, 2 * filters):
        model.add(keras.layers.Conv2D(width, 3, activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    if units := hp.Choice("units", [0, 64, 128, 256]):
        model.add(keras.layers.Dense(units, activation="relu"))
    model.add(keras.layers.Dropout(hp.Float("dropout", 0.0, 0.5, default=0.5)))
    model.add(keras.layers.Dense(10, activation="softmax"))
    rate = hp.Float("learning_rate", 1e-4, 1e-2, sampling="log", default=1e-3)
    model.compile(keras.optimizers.Adam(rate), "categorical_crossentropy")
    return model
