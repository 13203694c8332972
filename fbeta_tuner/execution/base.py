"""The interface between the search and the places where its jobs run."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from fbeta_tuner.models.base import DeclaredParameters
from fbeta_tuner.records import WorkerId, WorkerStatus
from fbeta_tuner.training.messages import JobResult, TrainingRequest
from fbeta_tuner.utils.errors import RunError

TRAIN_FUNCTION = "fbeta_tuner.training.trainer:train"


class JobFailedError(RunError):
    """A call failed in a worker, or its worker crashed or hung.

    Attributes:
        seconds: How long the call ran.
        declared_parameters: What a build(hp) function had used and declared before it failed.
    """

    def __init__(
        self,
        reason: str,
        seconds: float = 0.0,
        declared_parameters: DeclaredParameters | None = None,
    ) -> None:
        super().__init__(reason)
        self.seconds, self.declared_parameters = seconds, declared_parameters


class CandidateRejectedError(JobFailedError):
    """The candidate exceeds a limit of the search, so it was not trained."""


class WorkerLostError(JobFailedError):
    """The job's machine left the cluster, most likely through no fault of the job."""


class JobExecutor(Protocol):
    def list_workers(self) -> tuple[WorkerStatus, ...]:
        """Return the current workers. A replaced process gets a new id."""

    def train(
        self, worker_id: WorkerId, request: TrainingRequest, timeout: float
    ) -> Future[JobResult]:
        """Start a job on a worker that is ready. It fails after `timeout` seconds."""

    def wait(self, jobs: Sequence[Future[JobResult]], timeout: float) -> list[Future[JobResult]]:
        """Return the finished jobs, in order, waiting up to `timeout` seconds for the first."""
