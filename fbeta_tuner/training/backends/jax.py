"""The JAX driver. It turns assignments to Keras variables into the results of pure functions."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import keras
import numpy as np

from fbeta_tuner.records import DeviceInfo, DeviceKind
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training.backends.base import Backend, Tree, Variables
from fbeta_tuner.utils.cache import open_cache_directory
from fbeta_tuner.utils.keras_internals import flatten_layers

# Triton compiles and times many kernels for each matrix product, whereas cuBLAS compiles none.
GPU_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class JaxBackend(Backend):
    """Compiles with XLA in a thread, so that a model's functions compile concurrently."""

    @functools.cached_property
    def has_device_loop(self) -> bool:
        """Whether the loop is compiled too. On a CPU, that makes convolutions 10 times slower."""
        return _is_gpu()

    def configure(self, threads: int) -> None:
        os.environ.setdefault("PJRT_NPROC", str(threads))  # the size of XLA's CPU thread pool
        jax.config.update(
            "jax_compilation_cache_dir", str(open_cache_directory("compilation", jax.__version__))
        )
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        # The partitionable generator takes 10 times as long to compile, and nothing is sharded.
        jax.config.update("jax_threefry_partitionable", False)

    def describe_device(self) -> DeviceInfo:
        devices = jax.local_devices()
        if not _is_gpu():
            return DeviceInfo("jax", device_count=len(devices))
        has_bfloat16 = float(getattr(devices[0], "compute_capability", 0)) >= 8
        name = devices[0].device_kind
        return DeviceInfo(
            "jax", DeviceKind.GPU, name, len(devices), has_bfloat16, can_precompile=True
        )

    def get_gpu_memory(self) -> int | None:
        return jax.local_devices()[0].memory_stats()["bytes_limit"] if _is_gpu() else None

    def copy_to_device(self, arrays: Tree) -> Tree:
        return jax.device_put(arrays)

    def copy_to_host(self, tensors: Tree) -> Tree:
        return jax.device_get(tensors)

    def build_model[T](self, build: Callable[[], T]) -> T:
        # Each initializer compiles once for each shape, which takes much longer on a GPU.
        platforms = jax.config.jax_platforms or "cpu"
        with jax.default_device("cpu" if "cpu" in platforms.split(",") else None):
            return build()

    def move_variables(self, variables: Variables) -> None:
        self.write_variables(variables, self.read_variables(variables))

    def optimize_layers(self, model: keras.Model) -> None:
        for layer in flatten_layers(model):
            if _is_2x2_max_pooling(layer):
                layer.call = _pool_2x2

    def compute_gradients(
        self, compute_loss: Callable[[], Tensor], trainable: Variables, variables: Variables
    ) -> tuple[Tensor, list[Tensor]]:
        trainable_ids = {id(variable) for variable in trainable}
        others = [variable for variable in variables if id(variable) not in trainable_ids]
        other_values = _get_values(others)

        def compute_pure_loss(values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            loss, updated = _call_pure(
                compute_loss, [*trainable, *others], [*values, *other_values]
            )
            return loss, updated[len(values) :]

        differentiate = jax.value_and_grad(compute_pure_loss, has_aux=True)
        (loss, updated), gradients = differentiate(_get_values(trainable))
        _assign_values(others, updated)
        return loss, gradients

    def compile_forward(
        self, function: Callable[..., Tensor], variables: Variables, example_args: Tree
    ) -> Callable[..., Tensor]:
        def run_forward(values: list[Tensor], *args: Tree) -> Tensor:
            return _call_pure(function, variables, values, *args)[0]

        with jax.default_matmul_precision("highest"):  # the default on a GPU is TensorFloat-32
            compiled = _start_compilation(run_forward, variables, *example_args)
        return lambda *args: compiled.result()(_get_values(variables), *args)

    def compile_steps(
        self,
        step: Callable[..., Tensor],
        variables: Variables,
        example_args: Tree,
        max_steps: int,
        use_xla: bool = False,
    ) -> Callable[..., Tensor]:
        def run_step(values: list[Tensor], index: Tensor, *args: Tree) -> Tree:
            return _call_pure(step, variables, values, index, *args)

        def run_loop(values: list[Tensor], step_count: Tensor, *args: Tree) -> Tree:
            def run_iteration(index: Tensor, state: Tree) -> Tree:
                loss, updated = run_step(state[1], index, *args)
                return state[0].at[index].set(loss), updated

            initial = (jax.numpy.zeros(max_steps), values)
            return jax.lax.fori_loop(0, step_count, run_iteration, initial)

        function = run_loop if self.has_device_loop or use_xla else run_step
        compiled = _start_compilation(function, variables, np.int32(0), *example_args)

        def run_steps(step_count: Tensor, *args: Tree) -> Tensor:
            values = _get_values(variables)
            if function is run_loop:
                losses, values = compiled.result()(values, step_count, *args)
            else:
                losses = []
                for index in np.arange(int(step_count), dtype="int32"):
                    loss, values = compiled.result()(values, index, *args)
                    losses.append(loss)
            _assign_values(variables, values)
            return losses

        return run_steps


def _is_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _is_2x2_max_pooling(layer: keras.Layer) -> bool:
    return (
        type(layer) is keras.layers.MaxPooling2D
        and layer.pool_size == layer.strides == (2, 2)
        and (layer.padding, layer.data_format) == ("valid", "channels_last")
    )


def _pool_2x2(inputs: Tensor) -> Tensor:
    """Pool by slices, whose gradient XLA fuses. On a CPU that is 10 times as fast."""
    count, height, width, channels = inputs.shape
    windows = inputs[:, : height // 2 * 2, : width // 2 * 2]
    windows = windows.reshape(count, height // 2, 2, width // 2, 2, channels)
    corners = [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]
    return functools.reduce(jax.numpy.maximum, corners)


def _get_values(variables: Variables) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign_values(variables: Variables, values: list[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _call_pure(
    function: Callable[..., Tensor], variables: Variables, values: list[Tensor], *args: Tree
) -> tuple[Tensor, list[Tensor]]:
    """Call `function` with `values` in place of `variables`, and return their new values too."""
    mapping = list(zip(variables, values, strict=True))
    with keras.StatelessScope(mapping, collect_losses=True) as scope:
        result = function(*args)
    return result, [scope.get_current_value(variable) for variable in variables]


def _start_compilation(
    function: Callable[..., Tree], variables: Variables, *example_args: Tree
) -> Future[Any]:
    """Trace `function` in this thread, and compile it in another."""
    specs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (_get_values(variables), *example_args)
    )
    lowered = jax.jit(function).lower(*specs)
    executor = ThreadPoolExecutor(1)
    compiled = executor.submit(lowered.compile, GPU_COMPILER_OPTIONS if _is_gpu() else None)
    executor.shutdown(wait=False)
    return compiled
