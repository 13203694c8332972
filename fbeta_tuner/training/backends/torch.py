"""The PyTorch driver. It runs each step eagerly."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import torch

from fbeta_tuner.records import DeviceInfo, DeviceKind
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training.backends.base import Backend, Tree, Variables


class TorchBackend(Backend):
    """Compiles nothing: `torch.compile` takes longer than most searches."""

    def configure(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def describe_device(self) -> DeviceInfo:
        if not torch.cuda.is_available():
            return DeviceInfo("torch")
        name, count = torch.cuda.get_device_name(), torch.cuda.device_count()
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return DeviceInfo("torch", DeviceKind.GPU, name, count, has_bfloat16)

    def get_gpu_memory(self) -> int | None:
        return torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else None

    def copy_to_device(self, arrays: Tree) -> Tree:
        return keras.tree.map_structure(
            lambda array: keras.ops.convert_to_tensor(torch.tensor(np.asarray(array))), arrays
        )

    def copy_to_host(self, tensors: Tree) -> Tree:
        return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors)

    def compute_gradients(
        self, compute_loss: Callable[[], Tensor], trainable: Variables, variables: Variables
    ) -> tuple[Tensor, list[Tensor]]:
        with torch.enable_grad():
            loss = compute_loss()
        sources = [variable.value for variable in trainable]
        return loss.detach(), list(torch.autograd.grad(loss, sources, materialize_grads=True))

    def compile_forward(
        self, function: Callable[..., Tensor], variables: Variables, example_args: Tree
    ) -> Callable[..., Tensor]:
        def run_forward(*args: Tree) -> Tensor:
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return function(*args)

        return run_forward

    def compile_steps(
        self,
        step: Callable[..., Tensor],
        variables: Variables,
        example_args: Tree,
        max_steps: int,
        use_xla: bool = False,
    ) -> Callable[..., Tensor]:
        return functools.partial(self.run_steps, torch.no_grad()(step))
