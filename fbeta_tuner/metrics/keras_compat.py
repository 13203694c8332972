"""What the metrics need beyond Keras's public, back-end-neutral interface.

This package imports nothing else from fbeta_tuner, so these are not in utils.keras_internals.
tests/metrics/test_in_keras.py checks each one against Keras.
"""

from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask


def get_mask(tensor: Any) -> Any:
    """Return the mask that a layer such as `Embedding` attached to `tensor`, or None."""
    return get_keras_mask(tensor)


def mark_as_maximized(metric: keras.Metric) -> None:
    """Make callbacks with `mode="auto"` treat higher values of `metric` as better."""
    metric._direction = "up"


def raise_if(condition: Any, message: str, result: Any) -> Any:
    """Return the tensor `result`, or raise with `message` if the scalar `condition` is true.

    Eager execution raises `ValueError`. A compiled graph raises the back end's runtime error when
    it runs, except that XLA removes the check under TensorFlow.
    """

    def raise_error(*args: object) -> Any:
        raise ValueError(message)

    if keras.backend.backend() == "jax":
        import jax

        if isinstance(condition, jax.core.Tracer):
            spec = jax.ShapeDtypeStruct(result.shape, result.dtype)
            return jax.lax.cond(
                condition,
                lambda: jax.pure_callback(raise_error, spec, result, vmap_method="sequential"),
                lambda: result,
            )
    elif is_building_tensorflow_graph():
        import tensorflow as tf

        with tf.control_dependencies([tf.debugging.Assert(~condition, [message])]):
            return tf.identity(result)
    return raise_error() if condition else result


def is_building_tensorflow_graph() -> bool:
    """Return whether the caller runs inside `tf.function`, where tensors have no values."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.executing_eagerly()
