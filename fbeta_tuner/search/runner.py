"""The event loop that executes the scheduler's actions: clock, workers, engine and storage."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import assert_never

import numpy as np

from fbeta_tuner.execution.base import (
    CandidateRejectedError,
    JobExecutor,
    JobFailedError,
    WorkerLostError,
)
from fbeta_tuner.records import CheckpointKey, Job, JobKind, SearchState, StopReason
from fbeta_tuner.search import events
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.sampler import CandidateSampler
from fbeta_tuner.search.scheduler import apply_event, plan_actions
from fbeta_tuner.search.transitions import limit_rungs, update_progress
from fbeta_tuner.search.validation import FoldScorer
from fbeta_tuner.storage.sqlite import Checkpoint, SQLiteStorage
from fbeta_tuner.training.messages import JobResult, TrainingRequest
from fbeta_tuner.utils.errors import RunError

POLL_INTERVAL_SECONDS = 0.05
COMMIT_INTERVAL_SECONDS = 2.0  # for the elapsed time, which a kill must not refund

type JobOutcome = events.JobCompleted | events.JobFailed


@dataclass
class Clock:
    """Returns the seconds that the run has used, in this process and in earlier ones."""

    start_time: float = field(default_factory=time.monotonic)
    earlier_seconds: float = 0.0

    def __call__(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.start_time


class SearchRunner:
    """Runs a search from its stored state.

    Args:
        config: The scheduler's settings.
        state: The state that `storage` holds.
        storage: Holds the state and the checkpoints.
        sampler: Proposes candidates, and prunes and promotes trials.
        executor: Runs the jobs.
        scorer: Scores a replica's probabilities.
        clock: Returns the seconds since the start of the run.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        state: SearchState,
        storage: SQLiteStorage,
        sampler: CandidateSampler,
        executor: JobExecutor,
        scorer: FoldScorer,
        clock: Callable[[], float],
    ) -> None:
        self.config, self.state = config, limit_rungs(state, len(config.rungs))
        self._storage, self._sampler, self._executor = storage, sampler, executor
        self._scorer, self._clock = scorer, clock
        self._jobs: dict[Future[JobResult], Job] = {}
        self._uncommitted: dict[CheckpointKey, Checkpoint] = {}

    def run(
        self,
        is_stop_requested: Callable[[], bool] = lambda: False,
        on_outcome: Callable[[JobOutcome], None] = lambda outcome: None,
    ) -> StopReason:
        """Run until the budget ends or a stop is requested, and return the reason.

        Args:
            is_stop_requested: Polled between results.
            on_outcome: Called with each result or failure after it has been committed.

        Raises:
            RunError: If the search is aborted without a result.
            InputError: If the user's model code has a programming error.
        """
        completed: list[Future[JobResult]] = []
        while not is_stop_requested():
            work_start = time.monotonic()
            outcome = self._handle_result(completed.pop(0)) if completed else None
            try:
                # The worker gets its next job before the commit, so it does not wait for the disk.
                stop_reason = self._execute_actions()
            finally:
                if outcome or self._is_commit_due():
                    self._commit_state()
            if outcome:
                on_outcome(outcome)
            self._add_coordinator_seconds(time.monotonic() - work_start)
            if stop_reason:
                return self._finish_search(stop_reason)
            if self._jobs and not completed:
                self._apply_events(self._sampler.prepare_engine(self.state))
            completed = completed or self._executor.wait(list(self._jobs), POLL_INTERVAL_SECONDS)
        return self._finish_search(StopReason.SIGNAL)

    def _finish_search(self, stop_reason: StopReason) -> StopReason:
        """Keep the results that have arrived. A batch system signals the workers too, so a job
        that failed at this point is no fault of its trial."""
        for future in [future for future in self._jobs if future.done() and not future.exception()]:
            self._handle_result(future)
            self._commit_state()
        self._commit_state()
        return stop_reason

    def _execute_actions(self) -> StopReason | None:
        """Execute actions until the scheduler waits or stops."""
        if (workers := self._executor.list_workers()) != self.state.workers:
            self._apply_events([events.WorkersChanged(workers)])
        while actions := plan_actions(self.state, self.config, self._clock()):
            for action in actions:
                match action:
                    case events.SampleCandidate():
                        self._apply_events(self._sampler.sample_candidate(self.state, action))
                    case events.SubmitJob(job):
                        self._submit_job(job)
                    case events.RecordEvent(event):
                        self._apply_events([event])
                    case events.StopSearch(reason):
                        return reason
                    case events.AbortSearch(message):
                        raise RunError(message)
                    case _:
                        assert_never(action)
        return None

    def _submit_job(self, job: Job) -> None:
        checkpoint = self._load_checkpoint(job.checkpoint) if job.checkpoint else None
        request = TrainingRequest(
            self.state.trials[job.trial_number].params,
            job.seed,
            job.limits,
            job.fold,
            job.span,
            checkpoint.weights if checkpoint else None,
            checkpoint.optimizer if checkpoint and job.span[0] > 0 else None,
            job.precompile,
            is_refit=job.is_refit,
        )
        self._jobs[self._executor.train(job.worker_id, request, job.timeout)] = job
        self._apply_events([events.JobStarted(job, self._clock())])

    def _handle_result(self, future: Future[JobResult]) -> JobOutcome | None:
        """Apply a job's outcome, and return it unless the job will run again."""
        job = self._jobs.pop(future)
        outcome: JobOutcome
        try:
            result = future.result()
        except JobFailedError as error:
            loss_count = self.state.worker_loss_counts.get(job.trial_number, 0) + 1
            if isinstance(error, WorkerLostError) and loss_count < self.config.max_worker_losses:
                self._apply_events([events.JobLost(job)])
                return None
            params, declared = error.declared_parameters or (None, {})
            is_rejection = isinstance(error, CandidateRejectedError)
            outcome = events.JobFailed(
                job, str(error), error.seconds, params, declared, is_rejection
            )
            score = None
        else:
            self._uncommitted[job.output_key] = Checkpoint(
                result.weights, result.optimizer, result.probabilities
            )
            outcome = self._create_completion_event(job, result)
            score = outcome.score
        self._apply_events([outcome])
        if job.kind == JobKind.RUNG and self.state.trials[job.trial_number].pending_rung is None:
            self._apply_events(self._sampler.report_result(self.state, job.trial_number, score))
        return outcome

    def _load_probabilities(self, trial_number: int, replica_index: int) -> dict[int, np.ndarray]:
        """Return the held-out probabilities of a replica by fold."""
        replica = self.state.trials[trial_number].replicas.get(replica_index)
        checkpoints = replica.checkpoints if replica else {}
        return {fold: self._storage.load_probabilities(key) for fold, key in checkpoints.items()}

    def _create_completion_event(self, job: Job, result: JobResult) -> events.JobCompleted:
        probabilities = self._load_probabilities(job.trial_number, job.replica_index)
        probabilities[job.fold] = result.probabilities
        score, standard_error = self._scorer.score_folds(probabilities)
        paired_error = None
        is_stage_end = job.span[1] >= 1 and len(probabilities) >= job.rung_fold_count
        if is_stage_end and job.trial_number != 0 and not job.is_refit:
            first = self._load_probabilities(0, 0)
            if probabilities.keys() <= first.keys():
                first = {fold: first[fold] for fold in probabilities}
                paired_error = self._scorer.estimate_paired_error(first, probabilities)
        return events.JobCompleted(
            job,
            self._clock(),
            score,
            standard_error,
            result.timings,
            result.params,
            result.parameter_count,
            tuple(result.losses),
            result.declared,
            self._sampler.candidates.get_compile_key(result.params),
            result.compiled_keys,
            paired_error,
            result.latency_ms,
        )

    def _apply_events(self, new_events: Iterable[events.Event]) -> None:
        for event in new_events:
            self.state = apply_event(self.state, event)

    def _load_checkpoint(self, key: CheckpointKey) -> Checkpoint:
        return self._uncommitted.get(key) or self._storage.load_checkpoint(key)

    def _is_commit_due(self) -> bool:
        return self._clock() > self.state.progress.elapsed_seconds + COMMIT_INTERVAL_SECONDS

    def _commit_state(self) -> None:
        self.state = update_progress(self.state, elapsed_seconds=self._clock())
        self._storage.commit_state(self.state, self._uncommitted)
        self._uncommitted = {}

    def _add_coordinator_seconds(self, seconds: float) -> None:
        usage = self.state.progress.usage
        usage = replace(usage, coordinator_seconds=usage.coordinator_seconds + seconds)
        self.state = update_progress(self.state, usage=usage)
