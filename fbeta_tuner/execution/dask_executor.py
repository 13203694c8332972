"""Workers on a Dask cluster. Each Dask worker passes its jobs to processes like the local ones."""

import shutil
import socket
import sys
import sysconfig
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cloudpickle
import distributed
import numpy as np

from fbeta_tuner.execution.base import TRAIN_FUNCTION, WorkerLostError
from fbeta_tuner.execution.local_executor import LocalExecutor, wait_for_jobs
from fbeta_tuner.models.custom import CustomModelFactory, ModelFile
from fbeta_tuner.records import WorkerId, WorkerStatus
from fbeta_tuner.training.messages import (
    JobResult,
    MappedArrayView,
    TrainingContext,
    TrainingRequest,
)
from fbeta_tuner.utils.errors import InputError, RunError

REFRESH_INTERVAL_SECONDS = 0.5  # between queries for the cluster's members
CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class NodeInfo:
    """A Dask worker's host, and the GPU of each of its processes, or None for the CPU."""

    host: str
    gpus: tuple[str | None, ...]


@dataclass(frozen=True)
class Slot:
    """One training process of one Dask worker."""

    address: str
    index: int


class TrainingWorkerPlugin(distributed.WorkerPlugin):
    """Carries the data and the model's code. The scheduler sends it once to each Dask worker,
    including those that join later."""

    def __init__(self, name: str, context: TrainingContext, device: str) -> None:
        self.name, self.device = name, device
        views = {key: getattr(context, key) for key in ("inputs", "features")}
        self.arrays = {key: view.read() for key, view in views.items() if view}
        self.pickled_context = _pickle_with_code(context)

    def setup(self, worker: distributed.Worker) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=worker.local_directory))
        self.executor = LocalExecutor(
            device=self.device, core_count=worker.state.nthreads, cpu_worker_count=1
        )
        context, changes = cloudpickle.loads(self.pickled_context), dict[str, Any]()
        for key in list(self.arrays):
            array = self.arrays.pop(key)
            np.save(self.directory / f"{key}.npy", array)
            changes[key] = MappedArrayView(self.directory / f"{key}.npy", np.arange(len(array)))
        model = context.model
        if isinstance(model, CustomModelFactory) and isinstance(model.code, ModelFile):
            changes["model"] = replace(
                model, code=model.code.copy_to_directory(self.directory / "code")
            )
        self.executor.context = replace(context, **changes)

    def teardown(self, worker: distributed.Worker) -> None:
        self.executor.shutdown()
        shutil.rmtree(self.directory, ignore_errors=True)


class DaskExecutor:
    """Runs jobs on a Dask cluster: one at a time for each GPU, or for each Dask worker without one.

    Args:
        cluster: A `distributed.Client`, or the address of a scheduler.
        context: What the jobs share.
        run_id: Equal after a resume, so that what a killed coordinator left is replaced.
        device: "auto", "cpu" or "gpu", as in `search.device`.

    Raises:
        InputError: If no scheduler answers at the address.
    """

    def __init__(self, cluster: Any, context: TrainingContext, run_id: str, device: str) -> None:
        self._owns_client = isinstance(cluster, str)
        self._client: distributed.Client = (
            _connect_client(cluster) if self._owns_client else cluster
        )
        self._plugin_name = f"fbeta-tuner-{run_id}"
        self._client.register_plugin(TrainingWorkerPlugin(self._plugin_name, context, device))
        self._nodes: dict[str, distributed.Future | NodeInfo] = {}
        self._slots: dict[WorkerId, Slot] = {}
        self._jobs: dict[Slot, tuple[Future[JobResult], distributed.Future]] = {}
        self._next_refresh_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            if self._client.status == "running":
                self._client.cancel([remote for _, remote in self._jobs.values()])
                self._client.unregister_worker_plugin(self._plugin_name)
        except OSError:
            if error_type is None:  # otherwise the error in flight already reports the loss
                raise
        finally:
            if self._owns_client:
                self._client.close()

    def list_workers(self) -> tuple[WorkerStatus, ...]:
        if time.monotonic() >= self._next_refresh_time:
            self._refresh_slots()
        return tuple(
            WorkerStatus(worker_id, slot not in self._jobs or self._jobs[slot][0].done())
            for worker_id, slot in self._slots.items()
        )

    def train(
        self, worker_id: WorkerId, request: TrainingRequest, timeout: float
    ) -> Future[JobResult]:
        slot, result = self._slots[worker_id], Future[JobResult]()
        remote = self._submit_task(slot.address, _run_training_job, slot.index, request, timeout)
        self._jobs[slot] = (result, remote)
        remote.add_done_callback(lambda _: _resolve_future(result, remote))
        return result

    def wait(self, jobs: Sequence[Future[JobResult]], timeout: float) -> list[Future[JobResult]]:
        return wait_for_jobs(jobs, timeout)

    def _submit_task(self, address: str, function: Any, *args: Any) -> distributed.Future:
        key = f"fbeta-tuner-{uuid.uuid4().hex}"
        return self._client.submit(function, self._plugin_name, *args, key=key, workers=[address])

    def _refresh_slots(self) -> None:
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            addresses = self._client.nthreads()
        except OSError as error:
            raise RunError(
                f"Lost the Dask scheduler ({error}). Run the same command to resume."
            ) from None
        self._next_refresh_time = time.monotonic() + REFRESH_INTERVAL_SECONDS
        nodes = {a: self._nodes.get(a) or self._submit_task(a, _describe_node) for a in addresses}
        for address, node in nodes.items():
            if isinstance(node, distributed.Future) and node.status in ("finished", "error"):
                nodes[address] = node.result()
        self._nodes = nodes
        for slot in [slot for slot in self._jobs if slot.address not in addresses]:
            self._jobs.pop(slot)[1].cancel()
        described = {a: node for a, node in nodes.items() if isinstance(node, NodeInfo)}
        slots = assign_slots(described, list(self._slots.values()))
        self._slots = {f"{slot.address}/{slot.index}": slot for slot in slots}


def assign_slots(nodes: Mapping[str, NodeInfo], current: Sequence[Slot]) -> list[Slot]:
    """Return one slot for each GPU of each host, and for each Dask worker without a GPU.

    Several Dask workers on a host may see the same GPUs, which are then spread over them.

    Args:
        nodes: The Dask workers, by address.
        current: The slots in use, which are kept if their Dask worker is still there.
    """

    def get_device_key(slot: Slot) -> tuple[str, str]:
        gpu = nodes[slot.address].gpus[slot.index]
        return (slot.address, "cpu") if gpu is None else (nodes[slot.address].host, gpu)

    assigned = {get_device_key(slot): slot for slot in current if slot.address in nodes}
    candidates = [Slot(address, i) for address, n in nodes.items() for i in range(len(n.gpus))]
    while unused := [slot for slot in candidates if get_device_key(slot) not in assigned]:
        loads = Counter(slot.address for slot in assigned.values())
        slot = min(unused, key=lambda slot: loads[slot.address])
        assigned[get_device_key(slot)] = slot
    return list(assigned.values())


def _connect_client(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"search.cluster: no Dask scheduler answered at {address}: {error}"
        ) from None


def _get_executor(plugin_name: str) -> LocalExecutor:
    """Runs on a Dask worker, whose thread count must not limit the jobs that it waits for."""
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    distributed.secede()
    return plugin.executor


def _describe_node(plugin_name: str) -> NodeInfo:
    executor = _get_executor(plugin_name)
    executor.get_device()
    return NodeInfo(socket.gethostname(), tuple(w.resources.gpu for w in executor.workers))


def _run_training_job(
    plugin_name: str, index: int, request: TrainingRequest, timeout: float
) -> JobResult | BaseException:
    """Errors are returned, so that whatever Dask itself raises means a lost worker."""
    executor = _get_executor(plugin_name)
    worker = executor.workers[index]
    future = worker.submit(TRAIN_FUNCTION, executor.context, request, timeout=timeout)
    error = future.exception()
    if worker.is_closed:
        raise WorkerLostError("the worker is leaving")
    return error or future.result()


def _resolve_future(result: Future[JobResult], remote: distributed.Future) -> None:
    try:
        outcome = remote.result(timeout=30)
    except BaseException as error:  # cancellation included
        outcome = WorkerLostError(
            f"its Dask worker was lost ({type(error).__name__}: {error!s:.200})"
        )
    if isinstance(outcome, BaseException):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)


def _pickle_with_code(context: TrainingContext) -> bytes:
    """A function from the user's own module is sent by value, since workers cannot import it."""
    module = sys.modules.get(getattr(getattr(context.model, "code", None), "__module__", ""))
    file = getattr(module, "__file__", None)
    if (
        module is None
        or not file
        or module.__name__.startswith("fbeta_tuner")
        or file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")))
    ):
        return cloudpickle.dumps(context)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(context)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
