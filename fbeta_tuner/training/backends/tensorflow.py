"""The TensorFlow driver."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbeta_tuner.records import DeviceInfo, DeviceKind
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training.backends.base import Backend, Tree, Variables
from fbeta_tuner.utils.keras_internals import flatten_layers

# TensorFlow does not report a GPU's capacity. Any GPU that it supports has at least this.
MIN_GPU_MEMORY = 4 * 2**30
MAX_ONEDNN_KERNEL_WIDTH = 13


class TensorFlowBackend(Backend):
    """Uses TensorFlow's own kernels, which beat XLA's convolutions on a CPU."""

    def configure(self, threads: int) -> None:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        # On graphs this small, Grappler takes more time than it saves.
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        for gpu in _list_gpus():  # other processes, such as the one that verifies, share it
            tf.config.experimental.set_memory_growth(gpu, True)

    def describe_device(self) -> DeviceInfo:
        if gpus := _list_gpus():
            details = tf.config.experimental.get_device_details(gpus[0])
            has_bfloat16 = details.get("compute_capability", (0, 0)) >= (8, 0)
            name = details.get("device_name", "GPU")
            return DeviceInfo("tensorflow", DeviceKind.GPU, name, len(gpus), has_bfloat16)
        cpuinfo = Path("/proc/cpuinfo")
        flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
        return DeviceInfo("tensorflow", has_bfloat16=bool({"avx512_bf16", "amx_bf16"} & flags))

    def get_gpu_memory(self) -> int | None:
        return MIN_GPU_MEMORY if _list_gpus() else None

    def copy_to_device(self, arrays: Tree) -> Tree:
        return tf.nest.map_structure(tf.constant, arrays)

    def copy_to_host(self, tensors: Tree) -> Tree:
        return tf.nest.map_structure(np.array, tensors)

    def optimize_layers(self, model: keras.Model) -> None:
        for layer in flatten_layers(model):
            if _is_fusable_batch_norm(layer):
                layer.call = functools.partial(_call_fused_batch_norm, layer)
            elif _is_plain_convolution(layer) and not _list_gpus():
                layer.convolution_op = functools.partial(_convolve_on_cpu, layer)

    def compute_gradients(
        self, compute_loss: Callable[[], Tensor], trainable: Variables, variables: Variables
    ) -> tuple[Tensor, list[Tensor]]:
        with tf.GradientTape() as tape:
            loss = compute_loss()
        sources = [variable.value for variable in trainable]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return loss, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def compile_forward(
        self, function: Callable[..., Tensor], variables: Variables, example_args: Tree
    ) -> Callable[..., Tensor]:
        return _trace_function(function, example_args)

    def compile_steps(
        self,
        step: Callable[..., Tensor],
        variables: Variables,
        example_args: Tree,
        max_steps: int,
        use_xla: bool = False,
    ) -> Callable[..., Tensor]:
        def run_steps(step_count: Tensor, *args: Tree) -> Tensor:
            def run_step(index: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
                return index + 1, tf.tensor_scatter_nd_update(
                    losses, [[index]], [step(index, *args)]
                )

            initial = (0, tf.zeros(max_steps))
            return tf.while_loop(
                lambda index, _: index < step_count, run_step, initial, parallel_iterations=1
            )[1]

        jit_compile = use_xla and tf.test.is_built_with_xla()
        return _trace_function(run_steps, (np.int32(0), *example_args), jit_compile)


def _list_gpus() -> list[Any]:
    return tf.config.get_visible_devices("GPU")


def _trace_function(
    function: Callable[..., Tensor], example_args: Tree, jit_compile: bool = False
) -> Callable[..., Tensor]:
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), tuple(example_args))

    def trace(autograph: bool) -> Callable[..., Tensor]:
        traced = tf.function(
            lambda *args: function(*args), autograph=autograph, jit_compile=jit_compile or None
        )
        return traced.get_concrete_function(*specs)

    try:
        return trace(autograph=False)
    except tf.errors.OperatorNotAllowedInGraphError:
        # Custom code branches on a tensor. AutoGraph converts that, but it is slow.
        return trace(autograph=True)


def _is_plain_convolution(layer: keras.Layer) -> bool:
    return (
        type(layer) is keras.layers.Conv2D
        and layer.compute_dtype == "float32"
        and (layer.groups, layer.dilation_rate, layer.data_format) == (1, (1, 1), "channels_last")
    )


def _convolve_on_cpu(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    """Multiply patches where oneDNN would run its reference code, which is 100 times slower.

    With AVX2, it does so for a single input, a wide kernel, or a kernel larger than its input.
    """
    (height, width), (count, input_height, input_width, _) = layer.kernel_size, inputs.shape
    if count > 1 and height <= input_height and width <= min(input_width, MAX_ONEDNN_KERNEL_WIDTH):
        return type(layer).convolution_op(layer, inputs, kernel)
    patches = tf.image.extract_patches(
        inputs, (1, height, width, 1), (1, *layer.strides, 1), (1, 1, 1, 1), layer.padding.upper()
    )
    return tf.tensordot(patches, tf.reshape(kernel, (-1, layer.filters)), 1)


def _is_fusable_batch_norm(layer: keras.Layer) -> bool:
    return type(layer) is keras.layers.BatchNormalization and layer.axis == -1 and not layer.renorm


def _call_fused_batch_norm(
    layer: keras.Layer, inputs: Tensor, training: bool | None = None, mask: Tensor = None
) -> Tensor:
    """Apply `layer` with TensorFlow's fused kernel, which Keras 3 does not use."""
    if len(inputs.shape) != 4 or mask is not None:
        return type(layer).call(layer, inputs, training=training, mask=mask)
    normalize = functools.partial(
        tf.compat.v1.nn.fused_batch_norm,
        inputs,
        layer.gamma.value if layer.scale else tf.ones(inputs.shape[-1]),
        layer.beta.value if layer.center else tf.zeros(inputs.shape[-1]),
        epsilon=layer.epsilon,
    )
    if not (training and layer.trainable):
        return normalize(layer.moving_mean.value, layer.moving_variance.value, is_training=False)[0]
    outputs, mean, variance = normalize()
    count = np.prod(inputs.shape[:3])
    variance *= (count - 1) / count  # the kernel applies Bessel's correction, and Keras does not
    for moving, batch in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving.value * layer.momentum + batch * (1 - layer.momentum))
    return outputs
