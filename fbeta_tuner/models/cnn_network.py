"""The layers of the built-in CNN, and their cost. Only building them imports Keras.

`stem`, `stage_convolutions` and `residual_blocks` are absent from the spaces of some stored runs.
"""

import math

import numpy as np

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import BuiltModel
from fbeta_tuner.models.whitening import create_whitening_kernel
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.tasks.base import Tensor

MAX_WIDTH_DOUBLINGS = 3
MIN_POOLED_SIDE = 4
BATCH_NORM_MOMENTUM = 0.8  # the statistics must keep up with trainings of a few dozen steps
WHITENING_PAIRS_PER_FILTER = 0.75


def build_network(params: Params, profile: DatasetProfile) -> BuiltModel:
    """Build a first convolution, then stages that halve the image and double the width."""
    import keras
    from keras import layers

    use_bias = params["normalization"] == "none"

    def convolve(x: Tensor, width: int, kernel_size: int = 3, stride: int = 1) -> Tensor:
        return layers.Conv2D(width, kernel_size, stride, "same", use_bias=use_bias)(x)

    def activate(x: Tensor) -> Tensor:
        if params["normalization"] == "batch":
            x = layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM)(x)
        return layers.ReLU()(x)

    pixels = keras.Input(profile.shape)
    x = layers.Rescaling(1 / profile.std, -profile.mean / profile.std)(pixels)
    if params.get("stem") == "whitening":
        x = _whiten_patches(x, params)
    else:
        x = activate(convolve(x, params["filters"], params["kernel_size"], params["stride"]))
    for width in _list_stage_widths(params):
        x = convolve(x, width)
        if min(x.shape[1:3]) >= MIN_POOLED_SIDE:
            x = layers.MaxPooling2D()(x)  # first, so that the rest has a quarter of the work
        x = activate(x)
        for _ in range(params.get("stage_convolutions", 1) - 1):
            x = layers.Add()([x, activate(convolve(x, width))])
        for _ in range(params.get("residual_blocks", 0)):
            x = layers.Add()([x, activate(convolve(activate(convolve(x, width)), width))])
    pooling_layers = {
        "flatten": layers.Flatten,
        "average": layers.GlobalAveragePooling2D,
        "max": layers.GlobalMaxPooling2D,
    }
    dropout = layers.Dropout(min(params["dropout"], 0.99))
    x = dropout(pooling_layers[params["pooling"]]()(x))
    if params["dense_units"]:
        x = activate(layers.Dense(params["dense_units"], use_bias=use_bias)(x))
    logits = layers.Dense(profile.class_count, dtype="float32")(x)
    return BuiltModel(keras.Model(pixels, logits), params, dropout_layers=[dropout])


def count_training_operations(params: Params, shape: tuple[int, ...]) -> int:
    """Return the floating-point operations of the convolutions for one training example."""
    sides = [math.ceil(side / params["stride"]) for side in shape[:2]]
    channels = params["filters"]
    if params.get("stem") == "whitening":
        channels = _create_stem_kernel(params, shape[2]).shape[-1]
    products = math.prod(sides) * params["kernel_size"] ** 2 * shape[2] * channels
    inner_count = params.get("stage_convolutions", 1) - 1 + 2 * params.get("residual_blocks", 0)
    for width in _list_stage_widths(params):
        products += math.prod(sides) * 9 * channels * width
        if min(sides) >= MIN_POOLED_SIDE:
            sides = [side // 2 for side in sides]
        products += math.prod(sides) * 9 * width**2 * inner_count
        channels = width
    return 6 * products  # a multiplication and an addition, in one forward and two backward passes


def _create_stem_kernel(params: Params, channels: int) -> np.ndarray:
    pair_count = math.ceil(WHITENING_PAIRS_PER_FILTER * params["filters"])
    return create_whitening_kernel(params["kernel_size"], channels, pair_count)


def _whiten_patches(x: Tensor, params: Params) -> Tensor:
    """Apply fixed filters. No gradient flows into the largest feature map, which saves time."""
    from keras import layers

    kernel = _create_stem_kernel(params, x.shape[-1])
    convolution = layers.Conv2D(
        kernel.shape[-1],
        params["kernel_size"],
        params["stride"],
        "same",
        use_bias=False,
        kernel_initializer="zeros",
        trainable=False,
    )
    x = convolution(x)
    convolution.kernel.assign(kernel)
    x = layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, center=False, scale=False)(x)
    return layers.ReLU()(x)


def _list_stage_widths(params: Params) -> list[int]:
    stages = range(1, params["depth"])
    return [params["filters"] * 2 ** min(stage, MAX_WIDTH_DOUBLINGS) for stage in stages]
