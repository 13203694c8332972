"""The cost of training a model, without a clock."""

import math

import keras

from fbeta_tuner.utils.keras_internals import flatten_layers


def count_training_operations(model: keras.Model) -> float:
    """Estimate the floating-point operations of training on one example, from layer shapes.

    Each kernel entry takes a multiplication and an addition at each position, in one forward and
    two backward passes.
    """
    products = 0.0
    for layer in flatten_layers(model):
        if isinstance(layer, keras.layers.Embedding) or len(flatten_layers(layer)) > 1:
            continue
        shape = (layer.get_build_config() or {}).get("input_shape") or ()
        stride_area = math.prod(keras.tree.flatten(getattr(layer, "strides", None) or 1))
        position_count = math.prod(n for n in shape[1:-1] if isinstance(n, int)) / stride_area
        products += position_count * sum(math.prod(w.shape) for w in layer.weights if w.ndim > 1)
    return 6 * products
