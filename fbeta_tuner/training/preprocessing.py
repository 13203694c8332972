"""The fixed layers in front of a model. Their output is computed once for the whole search."""

import functools
from collections.abc import Callable
from dataclasses import replace

import keras
import numpy as np
from keras import layers, ops

from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training import backends
from fbeta_tuner.training.inference import predict, use_dtype_policy
from fbeta_tuner.training.latency import measure_latency_ms
from fbeta_tuner.training.messages import MappedArrayView, TrainingContext


def build_input_front(context: TrainingContext, input_format: InputFormat) -> tuple[Tensor, Tensor]:
    """Return the saved model's raw input, and the tensor that its members or its backbone take.

    Pixels are normalized and resized as the training images were. A table's matrix is unchanged,
    since each member encodes it.
    """
    raw = keras.Input(input_format.shape)
    if not isinstance(input_format, PixelFormat):
        return raw, raw
    pixels = raw
    if not input_format.is_identity:
        pixels = layers.Rescaling(input_format.scale, input_format.offset, name="input_scaling")(
            raw
        )
    if input_format.clip_min is not None:
        assert input_format.clip_min == 0
        pixels = layers.ReLU(max_value=input_format.clip_max, name="input_clipping")(pixels)
    height, width, _ = context.profile.shape
    is_integer = context.inputs.map_file().dtype == np.uint8
    return raw, build_resize_layers(pixels, (height, width), is_integer)


def measure_shared_latencies(
    context: TrainingContext, input_format: InputFormat
) -> tuple[float, float]:
    """Return the latency in ms of the input front, and of the backbone or 0 if there is none."""
    raw, inputs = build_input_front(context, input_format)
    front_ms = measure_latency_ms(keras.Model(raw, layers.Identity()(inputs)))
    if context.features is None:
        return front_ms, 0.0
    backbone = backends.get_backend().build_model(
        lambda: context.model.build_backbone(context.profile)
    )
    return front_ms, measure_latency_ms(backbone)


def build_resize_layers(pixels: Tensor, size: tuple[int, int], is_integer: bool = True) -> Tensor:
    """Resize symbolic `pixels` by averaging and then interpolating, which every runtime supports.

    Args:
        pixels: Normalized pixels, shape (N, height, width, channels).
        size: The target height and width.
        is_integer: Whether to round the result, because training stores it as uint8.
    """
    if tuple(pixels.shape[1:3]) == size:
        return pixels
    factors = [max(1, side // target) for side, target in zip(pixels.shape[1:3], size, strict=True)]
    pixels = layers.AveragePooling2D(factors)(pixels)
    if tuple(pixels.shape[1:3]) != size:
        pixels = layers.Resizing(*size)(pixels)
    return ops.floor(layers.Rescaling(1.0, 0.501)(pixels)) if is_integer else pixels


def resize_images(images: MappedArrayView, size: tuple[int, int]) -> np.ndarray:
    """Return `images` at `size`, in their own dtype."""
    file = images.map_file()
    pixels = keras.Input(file.shape[1:])
    model = keras.Model(pixels, build_resize_layers(pixels, size, file.dtype == np.uint8))
    return predict(model, images)[0].astype(file.dtype)


def embed_images(
    model: ModelFactory, profile: DatasetProfile, images: MappedArrayView, float32: bool
) -> tuple[np.ndarray, float, int]:
    """Return the features, the seconds that one image takes, and the backbone's weight count."""
    bfloat16 = backends.has_bfloat16() and not float32
    backbone, forward = _compile_backbone(model, replace(profile, feature_count=0), bfloat16)
    return (*predict(backbone, images, forward), backbone.count_params())


@functools.lru_cache(maxsize=1)
def _compile_backbone(
    model: ModelFactory, profile: DatasetProfile, bfloat16: bool
) -> tuple[keras.Model, Callable[[np.ndarray], np.ndarray]]:
    with use_dtype_policy(bfloat16):
        backbone = backends.get_backend().build_model(lambda: model.build_backbone(profile))
    return backbone, backends.compile_forward(backbone)
