"""Several labels for each row of a synthetic table. Each label gets its own threshold."""

import keras
from sklearn.datasets import make_multilabel_classification
from sklearn.model_selection import train_test_split

import fbeta_tuner as kt  # was: import keras_tuner as kt

LABELS = ["billing", "delivery", "login", "quality", "refund", "spam"]


def build_model(hp):
    model = keras.Sequential([keras.Input((40,))])
    for _ in range(hp.Int("layer_count", 1, 2)):
        model.add(keras.layers.Dense(hp.Choice("units", [32, 128]), activation="relu"))
    model.add(keras.layers.Dense(len(LABELS), activation="sigmoid"))
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    return model


def run_search(max_trials=4, epochs=20):
    x, y = make_multilabel_classification(4000, 40, n_classes=len(LABELS), random_state=0)
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)
    tuner = kt.GridSearch(
        build_model,
        objective=kt.FBeta(beta=2, multilabel=True),  # was: objective="val_loss"
        max_trials=max_trials,
        directory="results/searches",
        project_name="multilabel",
    )
    tuner.search(x_train, y_train, validation_split=0.25, epochs=epochs)
    tuner.results_summary(3)
    return tuner.save_run("results/drop_in_multilabel", (x_test, y_test), LABELS)


if __name__ == "__main__":
    print("test F2:", run_search().summary["test"]["fbeta"])
