"""A synthetic table with 5% positives, on tf.data, with a HyperModel that overrides fit."""

import keras
import tensorflow as tf
from sklearn.datasets import make_classification
from sklearn.metrics import fbeta_score

import fbeta_tuner as kt  # was: import keras_tuner as kt


class FraudModel(kt.HyperModel):
    def build(self, hp):
        inputs = keras.Input((20,))
        hidden = keras.layers.Dense(hp.Choice("units", [32, 64, 128]), activation="relu")(inputs)
        model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(hidden))
        learning_rate = hp.Float("learning_rate", 3e-3, 3e-2, sampling="log")
        model.compile(keras.optimizers.Adam(learning_rate), "binary_crossentropy")
        return model

    def fit(self, hp, model, dataset, validation_data, **kwargs):
        batch_size = hp.Choice("batch_size", [64, 128])
        return model.fit(
            dataset.shuffle(4096).batch(batch_size),
            validation_data=validation_data.batch(batch_size),
            class_weight={0: 1.0, 1: hp.Float("positive_weight", 1.0, 10.0)},
            **kwargs,
        )


def run_search(max_trials=12, epochs=10):
    x, y = make_classification(8000, weights=[0.95], flip_y=0, random_state=0)
    train, validation, test = (
        tf.data.Dataset.from_tensor_slices((x[rows].astype("float32"), y[rows]))
        for rows in (slice(4000), slice(4000, 6000), slice(6000, None))
    )
    tuner = kt.BayesianOptimization(
        FraudModel(),
        objective=kt.FBeta(beta=2),  # was: objective="val_loss"
        max_trials=max_trials,
        directory="results/searches",
        project_name="rare_class",
    )
    tuner.search(train, validation_data=validation, epochs=epochs)

    # The fitted threshold is inside the model, so the script's usual 0.5 applies it.
    is_fraud = tuner.get_best_models()[0].predict(test.batch(256)) > 0.5
    print("test F2 by scikit-learn:", fbeta_score(y[6000:], is_fraud, beta=2))
    return tuner.save_run("results/drop_in_rare_class", test.batch(256), ["genuine", "fraud"])


if __name__ == "__main__":
    print("test F2:", run_search().summary["test"]["fbeta"])
