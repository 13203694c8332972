"""A trained candidate as a float32 model of stock layers, and batched prediction."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from fbeta_tuner.models.base import BuiltModel
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.training import backends
from fbeta_tuner.training.config import TrainingConfig
from fbeta_tuner.training.messages import MappedArrayView, TrainingContext
from fbeta_tuner.utils.errors import InputError
from fbeta_tuner.utils.files import deserialize_arrays
from fbeta_tuner.utils.keras_internals import flatten_layers

CPU_BATCH_VALUES = 200_000
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 4, 256
GPU_BATCH_FACTOR = 8


@contextmanager
def use_dtype_policy(bfloat16: bool) -> Iterator[None]:
    """Build layers in mixed bfloat16 or in float32. The policy is local to the thread."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def build_inference_model(
    context: TrainingContext, params: Params, weights: bytes | None, name: str = "member"
) -> keras.Model:
    """Build the model that best.keras contains for one candidate.

    Args:
        context: The search.
        params: The candidate.
        weights: Its serialized weights, or None to leave it untrained.
        name: The model's name.

    Returns:
        A float32 model from stored inputs or features to probabilities, shape
        (N, class_count). If training flipped the images, it averages both mirror images.
    """
    built_model = build_float32_model(context, params)
    if weights is not None:
        arrays = list(deserialize_arrays(weights).values())
        backends.get_backend().write_variables(built_model.model.weights, arrays)
    if context.model.uses_features(params):
        return add_probability_head(context, built_model, (context.profile.feature_count,), name)
    model = add_probability_head(context, built_model, context.profile.shape, name)
    if (
        TrainingConfig.from_params(built_model, context.profile).flip == "none"
        or context.profile.is_table
    ):
        return model
    inputs = keras.Input(context.profile.shape)
    mean = layers.Average()([model(inputs), model(ops.flip(inputs, axis=2))])
    return keras.Model(inputs, mean, name=f"{name}_mirrored")


def build_float32_model(context: TrainingContext, params: Params) -> BuiltModel:
    """Build the candidate `params` with every layer in float32."""
    with use_dtype_policy(bfloat16=False):
        built_model = backends.get_backend().build_model(
            lambda: context.model.build_model(params, context.profile)
        )
    for layer in flatten_layers(built_model.model):
        if layer.compute_dtype != "float32":
            layer.dtype_policy = "float32"
    return built_model


def add_probability_head(
    context: TrainingContext, built_model: BuiltModel, shape: tuple[int, ...], name: str = "member"
) -> keras.Model:
    """Wrap `built_model` so that it maps inputs of `shape` to one probability for each class."""
    x = inputs = keras.Input(shape)
    if built_model.adapt_inputs:
        x = _inline_layer(built_model.model, built_model.adapt_inputs(x))
    else:
        x = built_model.model(x)
    x = context.task.compute_logits(x, built_model.outputs == "logits")
    x = context.task.compute_probabilities(x)
    if len(x.shape) == 3:
        x = ops.mean(x, axis=1)  # over the members
    return keras.Model(inputs, x, name=name)


def check_portable(model: keras.Model) -> None:
    """Raise InputError now, not after the search, if `model` could not be loaded once saved."""
    try:
        keras.models.model_from_json(model.to_json())
    except Exception as error:
        cause: BaseException = error
        while cause.__context__:  # each enclosing layer adds its whole configuration
            cause = cause.__context__
        raise InputError(
            "model: Keras could not load it after saving. Use stock layers and keras.ops, or put "
            "your own layers in a module, with get_config and @keras.saving.register_keras_"
            f"serializable(). Keras reported: {cause!s:.200}"
        ) from None


def predict(
    model: keras.Model,
    inputs: MappedArrayView,
    forward: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, float]:
    """Return the float32 outputs of `model` for `inputs`, and the seconds that one input takes.

    `forward` is the result of `backends.compile_forward(model)`, if the caller has kept one.
    """
    forward, file = forward or backends.compile_forward(model), inputs.map_file()
    outputs, durations = [], []
    for rows in np.array_split(inputs.index, math.ceil(len(inputs) / get_batch_size(model))):
        start_time = time.perf_counter()
        outputs.append(forward(file[rows]))
        durations.append((time.perf_counter() - start_time) / len(rows))
    # The first batch includes the compilation.
    return np.concatenate(outputs), float(np.median(durations[1:] or durations))


def get_batch_size(model: keras.Model) -> int:
    """Return the batch size for inference: small enough for a CPU's cache, larger on a GPU."""
    factor = GPU_BATCH_FACTOR if backends.is_gpu() else 1
    size = CPU_BATCH_VALUES * factor // math.prod(model.input_shape[1:])
    return min(max(size, MIN_BATCH_SIZE * factor), MAX_BATCH_SIZE * factor)


def _inline_layer(layer: Any, *inputs: Any, **options: Any) -> Any:
    """Apply `layer` without the parts that need the user's code to load.

    These are a compiled loss and metrics, `Lambda` wrappers, and model subclasses.
    """
    if isinstance(layer, keras.Sequential):
        (x,) = inputs
        for sublayer in layer.layers:
            x = _inline_layer(sublayer, x)
        return x
    if isinstance(layer, keras.Function):
        is_compiled, layer.compiled = getattr(layer, "compiled", False), False
        try:  # the clone of a compiled model would need its loss and metrics
            clone = keras.models.clone_model(layer, None, lambda same: same, _inline_layer)
        finally:
            layer.compiled = is_compiled
        return clone(*inputs)
    try:
        if isinstance(layer, layers.Lambda):
            return layer.function(*inputs, **layer.arguments)
        if isinstance(layer, keras.Model):
            return layer.call(*inputs)
    except Exception:  # it uses back-end operations, so check_portable decides whether it loads
        pass
    return layer(*inputs, **options)
