"""Converts the stored inputs into what a custom model takes."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.table_encoding import TableEncoder
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.utils.errors import InputError
from fbeta_tuner.utils.keras_internals import flatten_layers

type InputAdapter = Callable[[Tensor], Tensor]

# A table model with one of these layers was written for the columns' own values.
RAW_VALUE_LAYERS = (
    layers.CategoryEncoding,
    layers.Discretization,
    layers.Embedding,
    layers.Rescaling,
)


def get_offered_shape(profile: DatasetProfile) -> tuple[int, ...]:
    """Return the `input_shape` argument of a model function."""
    if not profile.is_table:
        return profile.shape
    return TableEncoder(profile.columns).expand_columns(keras.Input(profile.shape)).shape[1:]


def select_adapter(
    model: keras.Model, profile: DatasetProfile, input_max: int
) -> tuple[tuple[int, ...], InputAdapter]:
    """Return the shape in which `model` takes one input, and the conversion of a batch to it.

    Args:
        model: The user's model, which need not be built.
        profile: Describes the stored inputs: pixels from 0 to 255, or a table's matrix.
        input_max: The model takes pixels from 0 to this value.

    Raises:
        InputError: The model has several inputs, or its input has none of the possible shapes.
    """
    inputs, noun = getattr(model, "inputs", None) or [], "rows" if profile.is_table else "images"
    if len(inputs) > 1:
        raise InputError(f"model: it has {len(inputs)} inputs, but receives only the {noun}.")
    if profile.is_table:
        adapters = _list_table_adapters(model, profile)
        (feature_count,), (expanded_count,) = profile.shape, get_offered_shape(profile)
        hint = (
            f"the table has {feature_count} features, or {expanded_count} with one-hot categories "
            "and missing-value indicators. Use one of those widths in its Input, or leave that out."
        )
    else:
        adapters = _list_image_adapters(profile.shape, input_max)
        hint = (
            f"the images have shape {profile.shape}. Change its Input, or set data.size and "
            "data.channels."
        )
    declared_shape = tuple(inputs[0].shape[1:]) if inputs else adapters[0][0]
    for shape, adapter in adapters:
        if len(shape) == len(declared_shape) and all(
            declared in (None, size) for declared, size in zip(declared_shape, shape, strict=True)
        ):
            return shape, adapter
    raise InputError(f"model: it takes inputs of shape {declared_shape}, but {hint}")


def _list_image_adapters(
    shape: tuple[int, ...], input_max: int
) -> list[tuple[tuple[int, ...], InputAdapter]]:
    """Offer the image's shape, the same without a single channel, and the flattened image."""

    def adapt_pixels(layout: tuple[int, ...], pixels: Tensor) -> Tensor:
        return ops.reshape(pixels * (input_max / 255), (-1, *layout))

    layouts = (shape, shape[:2] if shape[-1] == 1 else shape, (math.prod(shape),))
    return [(layout, functools.partial(adapt_pixels, layout)) for layout in layouts]


def _list_table_adapters(
    model: keras.Model, profile: DatasetProfile
) -> list[tuple[tuple[int, ...], InputAdapter]]:
    """Offer the expanded features, and one value for each column."""
    encoder = TableEncoder(profile.columns)
    expanded = (get_offered_shape(profile), encoder.expand_columns)
    if any(map(_expects_raw_values, flatten_layers(model))):
        return [(profile.shape, encoder.impute_medians), expanded]
    return [expanded, (profile.shape, encoder.scale_columns)]


def _expects_raw_values(layer: keras.Layer) -> bool:
    if not isinstance(layer, layers.Normalization):
        return isinstance(layer, RAW_VALUE_LAYERS)
    if not layer.built:
        return layer.input_mean is not None
    mean, variance = map(ops.convert_to_numpy, (layer.mean, layer.variance))
    return bool(np.any(mean != 0) or np.any(variance != 1))  # it has been adapted
