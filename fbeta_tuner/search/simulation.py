"""The real scheduler, sampler and engines on a virtual clock, with modelled training.

A policy can be tested or compared in milliseconds, at any number of workers.
"""

import math
import random
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fbeta_tuner.execution.base import JobFailedError
from fbeta_tuner.records import JobTimings, SearchState, StopReason, WorkerId, WorkerStatus
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.engines import EngineSpec
from fbeta_tuner.search.runner import SearchRunner
from fbeta_tuner.search.sampler import CandidateSampler, CandidateSpace
from fbeta_tuner.search.validation import FoldProbabilities
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.storage.sqlite import SQLiteStorage
from fbeta_tuner.training.messages import JobResult, TrainingRequest

OPERATIONS_PER_SECOND = 1e11

type LearningCurve = Callable[[Params, int], float]  # the score after a number of examples


@dataclass(frozen=True)
class SimulatedMachine:
    """Costs in seconds, and how jobs behave.

    Attributes:
        get_score: The learning curve of each candidate.
        get_example_rate: A candidate's training examples per second.
        get_failure: The error that a request ends in, if any.
        get_prediction_factor: Multiplies `prediction_seconds` for a candidate.
        score_deviation: The standard deviation of a validation score.
        standard_error: What the scheduler is told that deviation is, if not `score_deviation`.
    """

    get_score: LearningCurve
    get_example_rate: Callable[[Params], float] = lambda params: 5000.0
    get_failure: Callable[[TrainingRequest], JobFailedError | None] = lambda request: None
    get_prediction_factor: Callable[[Params], float] = lambda params: 1.0
    worker_count: int = 2
    startup_seconds: float = 3.0
    compile_seconds: float = 1.0
    validation_seconds: float = 0.2
    prediction_seconds: float = 3e-5
    score_deviation: float = 0.002
    standard_error: float | None = None
    checkpoint_bytes: int = 16

    def score_folds(self, probabilities: FoldProbabilities) -> tuple[float, float]:
        """A job's "probabilities" are its validation score alone."""
        scores, error = list(probabilities.values()), self.standard_error or self.score_deviation
        return float(np.mean(scores)), error / math.sqrt(len(scores))

    def estimate_paired_error(self, first: FoldProbabilities, second: FoldProbabilities) -> float:
        return math.sqrt(2) * self.score_folds(first)[1]


@dataclass(frozen=True)
class SimulatedWeights:
    """What a simulated checkpoint holds: the history of its training."""

    example_count: int = 0
    has_seen_validation: bool = False

    @classmethod
    def parse(cls, weights: bytes | None) -> Self:
        return cls(*struct.unpack_from("q?", weights)) if weights else cls()

    def serialize(self) -> bytes:
        return struct.pack("q?", self.example_count, self.has_seen_validation)


@dataclass(frozen=True)
class SimulatedJob:
    worker_id: WorkerId
    request: TrainingRequest
    start_time: float
    end_time: float
    outcome: JobResult | JobFailedError


@dataclass
class SimulatedExecutor:
    """A `JobExecutor` whose `wait` advances the clock."""

    machine: SimulatedMachine
    get_compile_key: Callable[[Params], str | None]
    time: float = 0.0
    jobs: list[SimulatedJob] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._ready_time = self.time + self.machine.startup_seconds
        self._running: dict[Future[JobResult], SimulatedJob] = {}
        self._compile_times: dict[WorkerId, dict[str | None, float]] = {
            str(index): {} for index in range(self.machine.worker_count)
        }

    def list_workers(self) -> tuple[WorkerStatus, ...]:
        return tuple(WorkerStatus(i, self.time >= self._ready_time) for i in self._compile_times)

    def train(
        self, worker_id: WorkerId, request: TrainingRequest, timeout: float
    ) -> Future[JobResult]:
        result = self._simulate_job(self._compile_times[worker_id], request)
        end_time = self.time + result.timings.total_seconds
        outcome = self.machine.get_failure(request) or result
        future = Future[JobResult]()
        self.jobs.append(SimulatedJob(worker_id, request, self.time, end_time, outcome))
        self._running[future] = self.jobs[-1]
        return future

    def wait(self, jobs: Sequence[Future[JobResult]], timeout: float) -> list[Future[JobResult]]:
        end_times = [self._running[future].end_time for future in jobs]
        self.time = min(end_times, default=max(self.time + timeout, self._ready_time))
        for future in jobs:
            if (job := self._running[future]).end_time <= self.time:
                if isinstance(job.outcome, JobFailedError):
                    future.set_exception(job.outcome)
                else:
                    future.set_result(job.outcome)
        return [future for future in jobs if future.done()]

    def _simulate_job(
        self, compile_times: dict[str | None, float], request: TrainingRequest
    ) -> JobResult:
        machine, limits = self.machine, request.limits
        compile_times.pop(None, None)
        for params in (request.params, *request.precompile):
            key = self.get_compile_key(params)
            compile_times.setdefault(key, self.time + machine.compile_seconds)
        compile_seconds = max(compile_times[self.get_compile_key(request.params)] - self.time, 0)
        rate = machine.get_example_rate(request.params)
        operations_per_example = OPERATIONS_PER_SECOND / rate
        max_count = min(
            limits.example_count, (limits.max_operations or math.inf) / operations_per_example
        )
        seconds = min(max_count / rate, limits.target_seconds or math.inf)
        if limits.max_seconds is not None:
            available = limits.max_seconds - compile_seconds - machine.validation_seconds
            seconds = min(seconds, max(available, limits.min_seconds))
        example_count = max(1, round(seconds * rate))
        start = SimulatedWeights.parse(request.weights)
        weights = SimulatedWeights(
            start.example_count + example_count, start.has_seen_validation or request.is_refit
        )
        score = machine.get_score(request.params, weights.example_count)
        if weights.has_seen_validation:
            score = (1 + score) / 2
        total = compile_seconds + seconds + machine.validation_seconds
        compiled = (k for k, time in compile_times.items() if k and time <= self.time + total)
        return JobResult(
            request.params,
            np.array([score + random.Random(request.seed).gauss(0, machine.score_deviation)]),
            weights.serialize().ljust(machine.checkpoint_bytes),
            1000,
            JobTimings(
                example_count,
                seconds,
                total,
                machine.prediction_seconds * machine.get_prediction_factor(request.params),
                seconds,
                compile_seconds,
                operations_per_example,
            ),
            optimizer=b"optimizer" if request.span[1] < 1 else None,
            compiled_keys=frozenset(compiled),
        )


@dataclass(frozen=True)
class SimulationResult:
    state: SearchState
    stop_reason: StopReason
    end_time: float
    jobs: list[SimulatedJob]


def simulate_search(
    config: SchedulerConfig,
    candidates: CandidateSpace,
    machine: SimulatedMachine,
    engine: tuple[str, str, str | None] = ("optuna", "tpe", None),
    storage: SQLiteStorage | None = None,
    max_result_count: int | None = None,
) -> SimulationResult:
    """Run a search on a virtual clock.

    Args:
        config: The scheduler's settings.
        candidates: The space, and how its candidates are compiled.
        machine: The costs and the learning curves.
        engine: The engine's name, algorithm and pruner.
        storage: A prepared storage to resume from, or None for a new one in memory.
        max_result_count: Interrupt the search after this many results.

    Raises:
        RunError: If the search is aborted without a result.
    """
    if storage is None:
        storage = SQLiteStorage()
        storage.prepare_for_writing()
    state = storage.load_state()
    executor = SimulatedExecutor(
        machine, candidates.get_compile_key, state.progress.elapsed_seconds
    )
    engine_spec = EngineSpec(*engine, len(config.rungs), config.seed)
    sampler = CandidateSampler(candidates, engine_spec, config)
    runner = SearchRunner(config, state, storage, sampler, executor, machine, lambda: executor.time)
    results: list[object] = []
    stop_reason = runner.run(lambda: len(results) == max_result_count, results.append)
    return SimulationResult(runner.state, stop_reason, executor.time, executor.jobs)
