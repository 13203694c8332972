"""The latency of a model: its time for one input on one CPU thread."""

import functools
import importlib
import os
import time
from collections.abc import Callable

import keras
import numpy as np

from fbeta_tuner.training import backends

MAX_CALL_COUNT, MAX_MEASUREMENT_SECONDS = 25, 0.05
MIN_CALL_COUNT = 3  # the first one sets up the kernels
RUNTIME_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}


def measure_latency_ms(model: keras.Model, is_eager: bool = False) -> float:
    """Return the time of `model` for one input on one CPU thread, under `get_latency_runtime`.

    Args:
        model: A float32 model that accepts zeros. On a GPU, a copy of it is built on the CPU.
        is_eager: Whether to call the model without compiling it.
    """
    backend = backends.get_backend()
    with keras.device("cpu"):
        if backends.is_gpu():
            model = keras.models.model_from_json(model.to_json())
        backend.optimize_layers(model)
        arrays = [np.zeros((1, *(n or 1 for n in x.shape[1:])), x.dtype) for x in model.inputs]

        def run_forward(*tensors: object) -> object:
            return model(keras.tree.pack_sequence_as(model.input, tensors), training=False)

        forward: Callable[..., object] = run_forward
        if not is_eager:
            forward = backend.compile_forward(run_forward, model.variables, arrays)
        tensors = backend.copy_to_device(arrays)
        return 1000 * _time_fastest_call(lambda: backend.copy_to_host(forward(*tensors)))


@functools.cache
def get_latency_runtime() -> str:
    """Return the runtime that `measure_latency_ms` uses, such as "Keras 3.16.0 on JAX 0.12.2"."""
    name = keras.backend.backend()
    version = importlib.import_module(name).__version__
    return f"Keras {keras.__version__} on {RUNTIME_NAMES[name]} {version}"


def _time_fastest_call(call: Callable[[], object]) -> float:
    """Return the least time that a call would have taken on one thread.

    CPU time sums the work of all threads and leaves out other processes, but includes a thread
    pool's busy waiting. The elapsed time of all threads bounds that.
    """
    thread_count = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)  # set for workers
    durations: list[float] = []
    while len(durations) < MIN_CALL_COUNT or (
        len(durations) < MAX_CALL_COUNT and sum(durations) < MAX_MEASUREMENT_SECONDS
    ):
        start_cpu_time, start_time = time.process_time(), time.perf_counter()
        call()
        thread_seconds = thread_count * (time.perf_counter() - start_time)
        cpu_seconds = time.process_time() - start_cpu_time  # advances every 16 ms on Windows
        durations.append(min(cpu_seconds or thread_seconds, thread_seconds))
    return min(durations)
