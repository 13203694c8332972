"""How many workers a machine gets, and which cores, GPU and Keras back end each one uses."""

import importlib.util
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass

WORKER_MEMORY_BYTES = 1.2e9
GPU_INSTALL_HINT = (
    "Install the gpu extra (in the checkout: make install EXTRAS=gpu), "
    "and leave KERAS_BACKEND unset or set it to jax."
)


@dataclass(frozen=True)
class WorkerResources:
    """What one worker process may use.

    Attributes:
        gpu: The CUDA id of its GPU, or None.
        is_cpu_only: Whether to hide every accelerator from it.
        backend: The Keras back end to use, whatever the environment says.
    """

    thread_count: int
    gpu: str | None = None
    is_cpu_only: bool = False
    backend: str | None = None

    def get_environment(self) -> dict[str, str]:
        """Return the environment of the process."""
        # Dask sets this for its own workers. It makes training about 13% slower.
        variables = {k: v for k, v in os.environ.items() if k != "MALLOC_TRIM_THRESHOLD_"}
        variables |= {
            "OMP_NUM_THREADS": str(self.thread_count),
            "OPENBLAS_NUM_THREADS": "1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # keeps importing torch from starting CUDA
        }
        if platform.machine() in ("x86_64", "AMD64"):
            # TensorFlow enables oneDNN only with AVX-512 or VNNI, but it is faster with AVX2 too.
            variables.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        if self.is_cpu_only:
            variables |= {
                "CUDA_VISIBLE_DEVICES": "-1",
                "JAX_PLATFORMS": "cpu",
                "KERAS_TORCH_DEVICE": "cpu",
            }
        if self.gpu is not None:
            variables |= {
                "CUDA_VISIBLE_DEVICES": self.gpu,
                "TF_FORCE_GPU_ALLOW_GROWTH": "true",
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            }
        if self.backend:
            variables["KERAS_BACKEND"] = self.backend
        elif not variables.get("KERAS_BACKEND") and (backend := self._select_backend()):
            variables["KERAS_BACKEND"] = backend
        return variables

    def _select_backend(self) -> str | None:
        """JAX is the fastest on a GPU. Otherwise, Keras's own setting applies."""
        has_cuda_jax = any(
            map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin"))
        )
        if has_cuda_jax and (self.gpu is not None or not importlib.util.find_spec("tensorflow")):
            return "jax"
        return None


def allocate_worker_resources(
    worker_count: int | None = None,
    core_count: int | None = None,
    gpus: tuple[str, ...] = (),
    is_cpu_only: bool = True,
) -> list[WorkerResources]:
    """Divide a machine among workers.

    The default is one worker for each GPU. Without GPUs, it is one for each core up to four, then
    one for four cores, since small networks gain more from a second process than a second thread.

    Args:
        worker_count: The number of workers, or None for the default that fits in memory.
        core_count: The cores to divide, or None for all that this process may use.
        gpus: The CUDA ids of the GPUs to use.
        is_cpu_only: Whether to hide accelerators if `gpus` is empty.
    """
    import joblib
    import psutil

    core_count = core_count or joblib.cpu_count()
    if worker_count is None:
        max_by_memory = int(psutil.virtual_memory().available // WORKER_MEMORY_BYTES)
        preferred = len(gpus) or max(min(core_count, 4), core_count // 4)
        worker_count = max(1, min(preferred, max_by_memory))
    thread_count = max(1, core_count // worker_count)
    if gpus:
        return [WorkerResources(thread_count, gpus[i % len(gpus)]) for i in range(worker_count)]
    return [WorkerResources(thread_count, is_cpu_only=is_cpu_only)] * worker_count


def list_nvidia_gpus() -> tuple[str, ...]:
    """Return the CUDA ids of the visible GPUs. Only the back end can tell if they are usable."""
    if not shutil.which("nvidia-smi"):
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in visible.split(",") if name not in ("", "-1"))
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return tuple(map(str, range(sum(line.startswith("GPU") for line in listing.splitlines()))))
