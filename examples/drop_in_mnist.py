"""MNIST with Hyperband. Only the import and the objective differ from a keras-tuner script."""

import keras

import fbeta_tuner as kt  # was: import keras_tuner as kt


def build_model(hp):
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(hp.Int("units", 64, 512, step=64), activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(hp.Choice("learning_rate", [1e-2, 3e-3, 1e-3])),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def run_search(max_epochs=9):
    (x_train, y_train), (x_test, y_test) = keras.datasets.mnist.load_data()
    tuner = kt.Hyperband(
        build_model,
        objective=kt.FBeta(beta=2),  # was: objective="val_accuracy"
        max_epochs=max_epochs,
        max_seconds=120,  # optional
        directory="results/searches",
        project_name="mnist",
    )
    early_stopping = keras.callbacks.EarlyStopping("val_fbeta", patience=3)
    tuner.search(x_train, y_train, validation_split=0.2, callbacks=[early_stopping])
    print(tuner.get_best_hyperparameters()[0].values)
    tuner.get_best_models()[0].evaluate(x_test, y_test)
    return tuner.save_run("results/drop_in_mnist", test_data=(x_test, y_test))


if __name__ == "__main__":
    print("test F2:", run_search().summary["test"]["fbeta"])
