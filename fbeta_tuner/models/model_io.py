"""Determine what a custom model's output means."""

import keras
import numpy as np

from fbeta_tuner.tasks.base import Task
from fbeta_tuner.utils import keras_internals
from fbeta_tuner.utils.errors import InputError


def get_output_width(model: keras.Model, input_shape: tuple[int, ...], task: Task) -> int:
    """Build `model` by a symbolic call, and return its number of output columns.

    Raises:
        InputError: The output is neither (batch, class_count) nor, for two classes, (batch, 1).
    """
    output_shape = getattr(model(keras.Input(input_shape)), "shape", None)
    widths, class_count = task.output_widths, task.class_count
    if output_shape is None or len(output_shape) != 2 or output_shape[1] not in widths:
        actual = "several outputs" if output_shape is None else f"the output shape {output_shape}"
        raise InputError(
            f"model: it has {actual}, but the data has {class_count} classes. "
            f"End it with Dense({class_count})."
        )
    return int(output_shape[1])


def prepare_output(model: keras.Model, input_shape: tuple[int, ...], task: Task) -> str:
    """Return "probabilities" or "logits", and make a final softmax or sigmoid layer float32.

    Raises:
        InputError: The labels are not exclusive, but the model's outputs sum to 1.
    """
    layer, is_certain = _find_output_layer(model)
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    is_softmax = activation == "softmax" or isinstance(layer, keras.layers.Softmax)
    is_normalizing = is_softmax or activation == "sigmoid"
    if is_normalizing:
        layer.dtype_policy = "float32"  # 16 bits would round small probabilities to 0
    if is_certain and (is_normalizing or (activation == "linear" and layer.weights)):
        is_probability, sums_to_one = is_normalizing, is_softmax
    else:  # the activation may be applied in code, where only its effect is visible
        inputs = np.random.default_rng(0).normal(0, 30, (16, *input_shape)).astype("float32")
        scores = keras.ops.convert_to_numpy(keras.ops.cast(model(inputs), "float32"))
        is_bounded = ((scores >= 0) & (scores <= 1)).all() and scores.any()
        sums_to_one = is_bounded and np.allclose(scores.sum(axis=1), 1, atol=0.02)
        are_independent = task.is_multilabel or scores.shape[1] == 1
        is_probability = is_bounded and (sums_to_one or is_normalizing or are_independent)
        sums_to_one = sums_to_one and scores.std() > 0  # two untrained sigmoids may be 0.5
    if task.is_multilabel and sums_to_one:
        raise InputError(
            "model: its outputs sum to 1, as after a softmax, but a row can have several labels. "
            f"End it with Dense({task.class_count}, activation='sigmoid'), or with logits."
        )
    return "probabilities" if is_probability else "logits"


def _find_output_layer(model: keras.Model) -> tuple[keras.Operation, bool]:
    """Return the last layer, and whether a graph shows that it produces the output."""
    layer, is_certain = model, True
    while isinstance(layer, keras.Model) and layer.layers:
        if isinstance(layer, keras.Function):
            layer = keras_internals.get_source_operation(layer.outputs[0])
        else:
            is_certain &= isinstance(layer, keras.Sequential)
            layer = layer.layers[-1]
    return layer, is_certain
