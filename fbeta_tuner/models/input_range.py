"""Infer the pixel range that a custom model expects, by probing its preprocessing.

Preprocessing may be a layer, a function such as `preprocess_input`, or arithmetic in `call`, so
the layer types do not reveal it. The probe passes test images through the model, and
measures the signal that reaches the first learned layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from fbeta_tuner.utils import keras_internals
from fbeta_tuner.utils.errors import InputError

# The gain is the span that a full-range image has at the first learned layer. It is 1 to 8 after
# the usual normalizations, 255 after mean subtraction alone, and 255 times less or more than
# that if the range is wrong.
MIN_GAIN, MAX_GAIN = 0.05, 300.0
# An offset this many times the gain means that a mean or a brightness for 0 to 255 was applied.
MAX_OFFSET_RATIO = 10.0
# The same span, in standard deviations of the data on which a frozen layer was trained.
MIN_PRETRAINED_GAIN, MAX_PRETRAINED_GAIN = 0.15, 300.0
PAIR_COUNT = 8  # several, since augmentation layers are random

# Receives a layer, its input, and a function that runs the layer. Returns the output to use.
type Hook = Callable[[keras.Layer, Any, Callable[[], Any]], Any]


class _ProbeCompleteError(Exception):
    """Ends the forward pass once the signal has been recorded."""


def check_input_range(model: keras.Model, input_shape: tuple[int, ...], input_max: int) -> None:
    """Refuse a model that works on the other pixel range, but not on 0 to `input_max`.

    A model without preprocessing accepts both ranges. Its weights and random state do not change.

    Args:
        model: A built model with one input.
        input_shape: The shape of one input, without the batch axis.
        input_max: 1 or 255.

    Raises:
        InputError: The model expects the other range.
    """
    other_max = 255 if input_max == 1 else 1
    for is_plausible in (_is_preprocessing_plausible, _is_pretrained_scale_plausible):
        if not is_plausible(model, _create_images(input_shape, input_max)) and is_plausible(
            model, _create_images(input_shape, other_max)
        ):
            raise InputError(
                f"model: it expects pixels from 0 to {other_max}, judging by the values that "
                f"reach its first layers, but data.input_max is {input_max}. "
                f"Set data.input_max: {other_max}."
            )


def _create_images(shape: tuple[int, ...], input_max: int) -> np.ndarray:
    """Return alternating copies of a light disk on a dark background and of its negative.

    The pattern survives flips, rotations, central crops and downsampling.
    """
    spatial_shape = shape[:2]
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in spatial_shape), indexing="ij")
    radius = np.sqrt(sum(axis**2 for axis in axes))
    disk = np.where(radius <= max(np.quantile(radius, 0.15), radius.min()), 0.75, 0.25)
    image = np.broadcast_to(disk.reshape(spatial_shape + (1,) * len(shape[2:])), shape)
    return np.stack([image, 1 - image] * PAIR_COUNT).astype("float32") * input_max


def _is_preprocessing_plausible(model: keras.Model, images: np.ndarray) -> bool:
    signals = _record_signals(model, images, training=False)
    if any(_measure_signal(signal)[0] > MAX_GAIN for signal in signals):
        return False
    # Augmentation layers have a value range too. Dropout and noise inflate the gain, though.
    signals += _record_signals(model, images, training=True)
    return all(
        gain > MIN_GAIN and offset < MAX_OFFSET_RATIO * gain
        for gain, offset in map(_measure_signal, signals)
    )


def _record_signals(model: keras.Model, images: np.ndarray, training: bool) -> list[np.ndarray]:
    """Return the input of the first learned layer, and of the second if the first is an adapter."""
    signals = []

    def record_signal(layer: keras.Layer, inputs: Any, call_layer: Callable[[], Any]) -> Any:
        signals.append(_convert_to_numpy(inputs))
        if len(signals) == 1 and getattr(layer, "filters", None) == 3 and inputs.shape[-1] != 3:
            # An adapter from grayscale to RGB: the preprocessing of a backbone may follow it.
            outputs = call_layer()
            if tuple(outputs.shape[:-1]) == tuple(inputs.shape[:-1]):
                return ops.repeat(ops.mean(inputs, axis=-1, keepdims=True), 3, axis=-1)
        raise _ProbeCompleteError

    learned_layers = [x for x in keras_internals.flatten_layers(model) if _is_learned_layer(x)]
    _run_probe(model, images, learned_layers, record_signal, training)
    return signals


def _is_pretrained_scale_plausible(model: keras.Model, images: np.ndarray) -> bool:
    """Compare the signal with the statistics of the first frozen, trained batch normalization."""
    gains = []

    def record_gain(layer: keras.Layer, inputs: Any, call_layer: Callable[[], Any]) -> Any:
        variance = _convert_to_numpy(layer.moving_variance).mean()
        gains.append(_measure_signal(_convert_to_numpy(inputs))[0] / np.sqrt(variance + 1e-12))
        raise _ProbeCompleteError

    frozen_layers = [
        layer
        for layer in keras_internals.flatten_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization)
        and layer.built
        and not layer.trainable
        and (_convert_to_numpy(layer.moving_variance) != 1).any()
    ]
    _run_probe(model, images, frozen_layers, record_gain, training=False)
    return all(MIN_PRETRAINED_GAIN < gain < MAX_PRETRAINED_GAIN for gain in gains)


def _is_learned_layer(layer: keras.Layer) -> bool:
    """Return whether `layer` has no sublayers, and holds more than fixed per-channel statistics."""
    return (
        len(keras_internals.flatten_layers(layer)) == 1
        and not isinstance(layer, keras.layers.Normalization)
        and any(weight.trainable or weight.ndim > 1 for weight in layer.weights)
    )


def _measure_signal(signal: np.ndarray) -> tuple[float, float]:
    """Return the gain and the offset, from a signal of shape (2 * PAIR_COUNT, ...)."""
    values = signal.reshape(PAIR_COUNT, 2, -1)
    differences = values[:, 0] - values[:, 1]  # constants, such as per-channel means, cancel
    gain = np.quantile(np.ptp(differences, axis=1), 0.75)
    responses = np.abs(values).max(axis=1)[differences != 0]
    return float(gain), float(np.quantile(responses, 0.75)) if responses.size else 0.0


def _run_probe(
    model: keras.Model,
    images: np.ndarray,
    layers: Sequence[keras.Layer],
    hook: Hook,
    training: bool,
) -> None:
    """Call `model`, with `hook` in place of each of `layers` that receives the batch."""
    if layers:
        with _install_hook(layers, hook), keras.StatelessScope(), suppress(_ProbeCompleteError):
            model(images, training=training)


@contextmanager
def _install_hook(layers: Sequence[keras.Layer], hook: Hook) -> Iterator[None]:
    def wrap_call(layer: keras.Layer) -> Callable[..., Any]:
        original_call = layer.call

        def call(*args: Any, **kwargs: Any) -> Any:
            inputs: Any = args[0] if args else None
            if ops.is_tensor(inputs) and tuple(inputs.shape[:1]) == (2 * PAIR_COUNT,):
                return hook(layer, inputs, lambda: original_call(*args, **kwargs))
            return original_call(*args, **kwargs)

        return call

    unpatched_layers = [layer for layer in layers if "call" not in vars(layer)]
    for layer in unpatched_layers:
        vars(layer)["call"] = wrap_call(layer)
    try:
        yield
    finally:
        for layer in unpatched_layers:
            del vars(layer)["call"]


def _convert_to_numpy(tensor: Any) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))
