"""Selects the driver of the active Keras back end. Only the drivers import a back end."""

import functools
import pkgutil
import time
from collections.abc import Callable
from dataclasses import replace

import keras
import numpy as np

from fbeta_tuner.records import DeviceInfo, DeviceKind
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training.backends.base import Backend
from fbeta_tuner.utils.errors import InputError

DRIVERS = {"tensorflow": "TensorFlowBackend", "jax": "JaxBackend", "torch": "TorchBackend"}
MIN_BATCH_SIZE = 2  # TensorFlow's oneDNN convolution is 100 times slower for a single input
BENCHMARK_MATRIX_SIZES = {DeviceKind.CPU: 384, DeviceKind.GPU: 8192}
BENCHMARK_SECONDS = 0.025
# The built-in CNN's training throughput as a fraction of a matrix product's.
TRAINING_EFFICIENCY = {DeviceKind.CPU: 0.6, DeviceKind.GPU: 0.3}


@functools.cache
def get_backend() -> Backend:
    """Return the driver of the active Keras back end.

    Raises:
        InputError: If the back end cannot train.
    """
    name = keras.backend.backend()
    if name not in DRIVERS:
        raise InputError(f"KERAS_BACKEND must be one of {', '.join(DRIVERS)}, got '{name}'.")
    return pkgutil.resolve_name(f"{__name__}.{name}:{DRIVERS[name]}")()


def configure(threads: int) -> None:
    """Set up a worker process that may use `threads` cores, before its first operation."""
    keras.config.disable_traceback_filtering()
    get_backend().configure(threads)


@functools.cache
def has_bfloat16() -> bool:
    """Return whether the device has bfloat16 instructions. Others emulate them slowly."""
    return get_backend().describe_device().has_bfloat16


@functools.cache
def is_gpu() -> bool:
    """Return whether the back end runs on a GPU."""
    return get_backend().describe_device().kind == DeviceKind.GPU


@functools.cache
def describe_device() -> DeviceInfo:
    """Return the device that this process trains on, with its measured throughput."""
    device = get_backend().describe_device()
    return replace(device, flops=_measure_matmul_flops(device) * TRAINING_EFFICIENCY[device.kind])


def compile_forward(model: keras.Model) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a batch of inputs to the float32 outputs of `model`.

    A batch that is smaller than an earlier one is padded, so it needs no new compilation.
    """
    backend = get_backend()
    backend.move_variables(model.variables)
    compiled: dict[int, Callable[..., np.ndarray]] = {}

    def run_forward(inputs: np.ndarray) -> np.ndarray:
        size = min((size for size in compiled if size >= len(inputs)), default=len(inputs))
        size = max(size, MIN_BATCH_SIZE)
        batch = np.zeros((size, *inputs.shape[1:]), "float32")
        batch[: len(inputs)] = inputs
        if size not in compiled:
            compiled[size] = backend.compile_forward(
                lambda x: keras.ops.cast(model(x, training=False), "float32"),
                model.variables,
                (batch,),
            )
        return backend.copy_to_host(compiled[size](backend.copy_to_device(batch)))[: len(inputs)]

    return run_forward


def _measure_matmul_flops(device: DeviceInfo) -> float:
    """Time a matrix product. The fastest repetition is the least disturbed by other processes."""
    backend, size = get_backend(), BENCHMARK_MATRIX_SIZES[device.kind]
    vector = backend.copy_to_device(np.ones(size, "float32"))

    def multiply(vector: Tensor) -> Tensor:
        vector = keras.ops.cast(vector, "bfloat16" if device.has_bfloat16 else "float32")
        matrix = vector[:, None] + vector
        return keras.ops.max(keras.ops.cast(matrix @ matrix, "float32"))

    compiled = backend.compile_forward(multiply, [], (vector,))

    def time_product() -> float:
        start_time = time.perf_counter()
        backend.copy_to_host(compiled(vector))
        return time.perf_counter() - start_time

    time_product()  # compiles
    durations = [time_product(), time_product()]
    while sum(durations) < BENCHMARK_SECONDS:
        durations.append(time_product())
    return 2 * size**3 / min(durations)
