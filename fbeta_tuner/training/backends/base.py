"""The operations that differ between Keras back ends."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.tasks.base import Tensor

type Variables = Sequence[keras.Variable]
type Tree = Any  # tuples, lists and named tuples of arrays or tensors


class Backend(Protocol):
    """Compiles and runs functions that are written in `keras.ops` and assign Keras variables."""

    def configure(self, threads: int) -> None:
        """Set up a worker process, before its first operation."""

    def describe_device(self) -> DeviceInfo:
        """Return the device, with `flops` not yet measured."""

    def get_gpu_memory(self) -> int | None:
        """Return the usable bytes of the GPU, or None on a CPU."""

    def copy_to_device(self, arrays: Tree) -> Tree:
        """Convert NumPy arrays to tensors of the same dtypes, in one transfer."""

    def copy_to_host(self, tensors: Tree) -> Tree:
        """Convert tensors to NumPy arrays, in one transfer. This waits for their computation."""

    def build_model[T](self, build: Callable[[], T]) -> T:
        """Call `build`, which creates variables, wherever their initializers run fastest."""
        return build()

    def move_variables(self, variables: Variables) -> None:
        """Move variables that `build_model` created to the device."""

    def optimize_layers(self, model: keras.Model) -> None:
        """Replace the `call` of layers that have a faster equivalent on this back end."""

    def compute_gradients(
        self, compute_loss: Callable[[], Tensor], trainable: Variables, variables: Variables
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the loss and its gradient for each of `trainable`.

        `compute_loss` may assign any of `variables`, as batch normalization does.
        """

    def compile_forward(
        self, function: Callable[..., Tensor], variables: Variables, example_args: Tree
    ) -> Callable[..., Tensor]:
        """Compile a function that reads `variables`, in full float32 precision.

        The result takes tensors with the shapes and dtypes of `example_args`.
        """

    def compile_steps(
        self,
        step: Callable[..., Tensor],
        variables: Variables,
        example_args: Tree,
        max_steps: int,
        use_xla: bool = False,
    ) -> Callable[..., Tensor]:
        """Compile a loop over `step(index, *args)`, which updates `variables` and returns a loss.

        With `use_xla`, the whole loop becomes one XLA program if the back end has that compiler.

        Returns:
            A function of `(step_count, *args)` that returns the losses as a vector or a list.
            Only the first `step_count` of them are defined.
        """

    def run_steps(self, step: Callable[..., Tensor], step_count: Tensor, *args: Tree) -> Tensor:
        """Run the loop of `compile_steps` without compiling it."""
        return [step(index, *args) for index in range(int(step_count))]

    def read_variables(self, variables: Variables) -> list[np.ndarray]:
        """Return the values of `variables`."""
        return self.copy_to_host([keras.ops.convert_to_tensor(v.value) for v in variables])

    def write_variables(self, variables: Variables, arrays: Sequence[np.ndarray]) -> None:
        """Assign `arrays` to `variables`."""
        for variable, tensor in zip(variables, self.copy_to_device(list(arrays)), strict=True):
            variable.assign(tensor)
