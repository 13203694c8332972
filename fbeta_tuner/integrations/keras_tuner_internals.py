"""The private keras-tuner interfaces that the tuner subclasses use.

tests/integrations/test_internals.py checks each one against keras-tuner.
"""

import keras
import keras_tuner
from keras_tuner.src.backend import io
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch


def is_checkpoint_callback(callback: keras.callbacks.Callback) -> bool:
    """Return whether `callback` is keras-tuner's, which saves weights at each improving epoch."""
    return isinstance(callback, SaveBestEpoch)


def save_checkpoint(tuner: keras_tuner.Tuner, trial_id: str, model: keras.Model) -> None:
    """Save the current weights where `load_model` and Hyperband's next round read them."""
    callback = SaveBestEpoch(tuner.oracle.objective, tuner._get_checkpoint_fname(trial_id))
    callback.set_model(model)
    callback.on_epoch_end(0, {})  # saves whenever the logs lack the objective


def load_checkpoint(tuner: keras_tuner.Tuner, trial_id: str, model: keras.Model) -> None:
    """Load the weights that `save_checkpoint` saved."""
    model.load_weights(tuner._get_checkpoint_fname(trial_id))


def read_file(path: str) -> bytes | None:
    """Return a project file, which may be in cloud storage, or None if it does not exist."""
    if not io.exists(path):
        return None
    with io.File(path, "rb") as file:
        return file.read()


def write_file(path: str, content: bytes) -> None:
    """Write a project file, which may be in cloud storage."""
    with io.File(path, "wb") as file:
        file.write(content)
