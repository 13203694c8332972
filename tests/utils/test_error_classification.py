"""Exceptions from real Keras models are classified by type and origin, not by their text."""

import errno

import keras
import keras_tuner
import numpy as np
import pytest
from keras import layers, ops

from fbeta_tuner import InputError
from fbeta_tuner.utils.error_classification import (
    ErrorKind,
    classify_error,
    is_out_of_memory,
    translate_user_errors,
)


def raise_error(error):
    raise error


def call_in_layer(function):
    """Call `function` inside a layer, where Keras recreates exceptions with a longer message."""
    return layers.Lambda(function, output_shape=(4,))(np.ones((2, 4), "float32"))


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda: layers.Dence(2), "Dence"),
        (lambda: layers.Dense(2, "rleu"), "rleu"),
        (lambda: layers.Dense(2, activaton="relu"), "activaton"),
        (lambda: layers.Dense(), "units"),
        (lambda: {"units": 2}["unit"], "KeyError"),
        (lambda: open("weights.h5"), "weights.h5"),  # noqa: SIM115
        (lambda: keras_tuner.HyperParameters().Float("rate", 1, 0), "min_value"),
        (lambda: call_in_layer(lambda x: x.transpoze()), "transpoze"),
    ],
)
def test_programming_error_is_refused_with_the_users_frames(function, text):
    with pytest.raises(InputError, match=text) as raised, translate_user_errors():
        function()
    assert "test_error_classification.py" in str(raised.value)
    assert "keras/src" not in str(raised.value) and "fbeta_tuner/utils" not in str(raised.value)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: layers.Conv2D(2, 5)(keras.Input((3, 3, 1))), ErrorKind.CANDIDATE),
        (lambda: layers.Dense(16 // 32), ErrorKind.CANDIDATE),
        (lambda: call_in_layer(lambda x: x @ ops.ones((3, 3))), ErrorKind.CANDIDATE),
        (lambda: call_in_layer(lambda x: ops.reshape(x, (2, 3))), ErrorKind.CANDIDATE),
        (lambda: raise_error(ValueError("Unknown depth, not recognized")), ErrorKind.CANDIDATE),
        (lambda: raise_error(RuntimeError("Unknown CUDA error")), ErrorKind.CANDIDATE),
        (lambda: raise_error(ValueError("RESOURCE_EXHAUSTED MemoryError")), ErrorKind.CANDIDATE),
        (lambda: raise_error(OSError(errno.ENOSPC, "full")), ErrorKind.ENVIRONMENT),
        (lambda: raise_error(ConnectionResetError()), ErrorKind.ENVIRONMENT),
        (lambda: raise_error(OSError(errno.ENOMEM, "no memory")), ErrorKind.OUT_OF_MEMORY),
        (
            lambda: call_in_layer(lambda x: raise_error(OSError(errno.ENOMEM, "no memory"))),
            ErrorKind.OUT_OF_MEMORY,
        ),
        (lambda: call_in_layer(lambda x: np.empty(2**60, "uint8")), ErrorKind.OUT_OF_MEMORY),
        (lambda: call_in_layer(lambda x: ops.ones((2**25, 2**25)) + 1), ErrorKind.OUT_OF_MEMORY),
    ],
)
def test_other_errors_propagate_and_are_classified(function, expected):
    with pytest.raises(Exception) as raised, translate_user_errors():
        function()
    assert classify_error(raised.value) is expected


def test_error_raised_while_handling_out_of_memory_is_classified_by_itself():
    with pytest.raises(RuntimeError) as unrelated:
        try:
            raise MemoryError
        except MemoryError:
            raise_error(RuntimeError("retry failed"))
    with pytest.raises(RuntimeError) as caused:
        raise RuntimeError("allocation failed") from MemoryError()
    assert not is_out_of_memory(unrelated.value) and is_out_of_memory(caused.value)
