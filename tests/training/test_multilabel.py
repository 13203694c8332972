"""Multi-label targets on the compiled path, for the CNN and for custom models."""

import keras
import numpy as np
import pytest
from keras import layers

from fbeta_tuner import InputError
from tests.helpers import load_shuffled_digits
from tests.training.helpers import VALIDATION_ROW_COUNT, create_context, run_job


def create_labels():
    """Return three overlapping labels: odd, above 4, and the rare digit 8. Some rows have none."""
    digits = load_shuffled_digits()[1]
    return np.stack([digits % 2, digits > 4, digits == 8], axis=1).astype("uint8")


def compute_label_accuracy(result):
    return np.mean((result.probabilities >= 0.5) == create_labels()[:VALIDATION_ROW_COUNT])


def create_builder(activation, loss=None):
    def build(params, shape, class_count):
        hidden = [keras.Input(shape), layers.Flatten(), layers.Dense(32, "relu")]
        model = keras.Sequential([*hidden, layers.Dense(class_count, activation)])
        if loss:
            model.compile("adam", loss)
        return model

    return build


def test_cnn_learns_mixed_labels_and_balancing_favors_the_rare_one():
    context = create_context(labels=create_labels())
    params = {"depth": 1, "filters": 8, "dense_units": 0, "optimizer": "adamw", "mix": 0.3}
    baseline = run_job(context, 6000, balance="none", **params)
    assert compute_label_accuracy(baseline) > 0.9
    for balance in ("logit", "weights", "resample"):
        result = run_job(context, 6000, balance=balance, balance_power=1, **params)
        assert result.probabilities[:, 2].mean() > 1.3 * baseline.probabilities[:, 2].mean()


@pytest.mark.parametrize(
    ("activation", "loss"), [("sigmoid", None), ("sigmoid", "binary_crossentropy"), (None, None)]
)
def test_custom_model_learns(activation, loss):
    result = run_job(create_context(create_builder(activation, loss), create_labels()))
    assert compute_label_accuracy(result) > 0.93
    assert result.probabilities.min() < 0.01  # the sigmoid was not applied twice


def test_softmax_output_is_refused():
    with pytest.raises(InputError, match=r"Dense\(3, activation='sigmoid'\)"):
        run_job(create_context(create_builder("softmax"), create_labels()))
