"""The worker processes of one machine."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self

from fbeta_tuner.execution import hardware
from fbeta_tuner.execution.base import TRAIN_FUNCTION
from fbeta_tuner.execution.worker import Worker
from fbeta_tuner.records import DeviceInfo, DeviceKind, WorkerId, WorkerStatus
from fbeta_tuner.training.messages import JobResult, TrainingContext, TrainingRequest
from fbeta_tuner.utils.errors import InputError

IDLE_POLL_SECONDS = 0.005


class LocalExecutor:
    """Starts the workers at once, so that they import Keras while the caller does other work.

    Args:
        worker_count: The number of workers, or None for the default.
        device: "auto", "cpu" or "gpu", as in `search.device`.
        core_count: The cores to divide among the workers, or None for all.
        cpu_worker_count: Replaces the default number of workers if there is no GPU.
        backend: The workers' Keras back end, or None for the default.

    Attributes:
        context: What the training jobs share. Set it before calling `train`.
        device_note: Why a GPU that is present is not used. `get_device` sets it.
    """

    def __init__(
        self,
        worker_count: int | None = None,
        device: str = "cpu",
        core_count: int | None = None,
        cpu_worker_count: int | None = None,
        backend: str | None = None,
    ) -> None:
        self._worker_count, self._core_count, self._device = worker_count, core_count, device
        self._cpu_worker_count, self._backend = cpu_worker_count, backend
        self.context: TrainingContext | None = None
        self.device_note = ""
        self._gpus = () if device == "cpu" else hardware.list_nvidia_gpus()
        self.workers: list[Worker] = []
        self._start_workers(is_cpu_only=device == "cpu")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Kill every worker."""
        for should_wait in (False, True):  # kill all first, so that they exit in parallel
            for worker in self.workers:
                worker.shutdown(should_wait)

    @property
    def worker_count(self) -> int:
        return len(self.workers)

    def get_device(self) -> DeviceInfo:
        """Ask the back end what it trains on, and reallocate the workers if that is unexpected.

        Raises:
            InputError: If `device` is "gpu" and the back end sees none.
        """
        device = self.workers[0].get_device()
        if device.kind == DeviceKind.GPU:
            if not self._gpus and self._worker_count is None:  # one GPU from another vendor
                for worker in self.workers[1:]:
                    worker.shutdown()
                del self.workers[1:]
            return device
        problem = f"the {device.backend} back end sees no GPU."
        if self._gpus:
            problem = f"an NVIDIA GPU is present, but {problem} {hardware.GPU_INSTALL_HINT}"
        if self._device == "gpu":
            raise InputError(f"search.device is gpu, and {problem}")
        if not self._gpus:
            return device
        self._gpus, self.device_note = (), f"Training on the CPU: {problem}"
        self._start_workers(is_cpu_only=True)
        return self.get_device()

    def list_workers(self) -> tuple[WorkerStatus, ...]:
        return tuple(
            WorkerStatus(f"{index}/{worker.process_count}", worker.is_idle)
            for index, worker in enumerate(self.workers)
        )

    def train(
        self, worker_id: WorkerId, request: TrainingRequest, timeout: float
    ) -> Future[JobResult]:
        worker = self.workers[int(worker_id.partition("/")[0])]
        return worker.submit(TRAIN_FUNCTION, self.context, request, timeout=timeout)

    def wait(self, jobs: Sequence[Future[JobResult]], timeout: float) -> list[Future[JobResult]]:
        return wait_for_jobs(jobs, timeout)

    def abandon_jobs(self) -> None:
        """Interrupt every running call. Those workers restart."""
        for worker in self.workers:
            worker.interrupt_call()

    def submit(self, function: str | Callable[..., Any], *args: Any) -> Future[Any]:
        """Wait for an idle worker, and call `function`, or "module:function", in it."""
        while not (idle := [worker for worker in self.workers if worker.is_idle]):
            time.sleep(IDLE_POLL_SECONDS)
        return idle[0].submit(function, *args)

    def map(self, function: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Yield the results in order, with no more in memory than keeps the workers busy."""
        pending: deque[Future[Any]] = deque()
        for args in calls:
            pending.append(self.submit(function, *args))
            while pending and pending[0].done():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def _start_workers(self, is_cpu_only: bool) -> None:
        self.shutdown()
        worker_count = self._worker_count or (None if self._gpus else self._cpu_worker_count)
        allocation = hardware.allocate_worker_resources(
            worker_count, self._core_count, self._gpus, is_cpu_only
        )
        self.workers = [
            Worker(replace(resources, backend=self._backend)) for resources in allocation
        ]


def wait_for_jobs(jobs: Sequence[Future[JobResult]], timeout: float) -> list[Future[JobResult]]:
    """Return the finished jobs, in order, waiting up to `timeout` seconds for the first."""
    if not jobs:
        time.sleep(IDLE_POLL_SECONDS)  # for a worker that is about to be ready
    futures.wait(jobs, timeout, futures.FIRST_COMPLETED)
    return [job for job in jobs if job.done()]
