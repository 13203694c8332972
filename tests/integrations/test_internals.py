"""The private Keras and keras-tuner interfaces that the integrations rely on."""

import subprocess
import sys

import keras
import keras_tuner
import numpy as np

from fbeta_tuner.integrations import internals, keras_tuner_internals
from tests.integrations.helpers import build_linear_model, create_tuner, make_table


def test_callback_finds_its_list_only_when_the_list_calls_it():
    found = []
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: found.append(internals.find_calling_callback_list())
    )
    callback_list = keras.callbacks.CallbackList([callback])
    callback_list.on_train_begin()
    callback.on_train_begin({})
    assert found == [callback_list, None]


def test_compile_arguments_are_the_original_objects():
    def compute_loss(y_true, y_pred):
        return y_pred

    model = build_linear_model(loss=compute_loss, metrics=["accuracy"])
    arguments = internals.get_compile_arguments(model)
    assert (arguments["loss"], arguments["metrics"]) == (compute_loss, ["accuracy"])
    assert arguments["optimizer"] is model.optimizer


def test_checkpoint_replaces_the_one_that_keras_tuner_loads():
    received = []

    class RecordingHyperModel(keras_tuner.HyperModel):
        def build(self, hp):
            return build_linear_model()

        def fit(self, hp, model, *args, **kwargs):
            received.extend(kwargs["callbacks"])
            return model.fit(*args, **kwargs)

    tuner = create_tuner(RecordingHyperModel(), "loss", keras_tuner.RandomSearch)
    tuner.search(*make_table(32), verbose=0)
    assert sum(map(keras_tuner_internals.is_checkpoint_callback, received)) == 1
    model = build_linear_model()
    model.set_weights([np.full(weights.shape, 7.0) for weights in model.get_weights()])
    keras_tuner_internals.save_checkpoint(tuner, "0", model)
    assert (tuner.get_best_models()[0].get_weights()[0] == 7).all()


def test_importing_the_package_loads_no_library():
    code = "import sys, fbeta_tuner; print({'keras', 'keras_tuner', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
