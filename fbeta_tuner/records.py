"""Immutable records shared by the scheduler, the storage and the workers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from fbeta_tuner.spaces.parameters import Parameter, Params, Space


class DeviceKind(StrEnum):
    CPU = "cpu"
    GPU = "gpu"


@dataclass(frozen=True)
class DeviceInfo:
    """What a worker's Keras back end reports about the device that it trains on.

    Attributes:
        backend: "tensorflow", "jax" or "torch".
        kind: The device type.
        name: The model name, such as "NVIDIA H100 80GB HBM3".
        device_count: The number of visible devices of this kind.
        has_bfloat16: Whether bfloat16 is faster than float32 on this device and back end.
        flops: The measured training throughput of one worker, in operations per second.
        can_precompile: Whether the worker can compile in the background while it trains.
    """

    backend: str = "tensorflow"
    kind: DeviceKind = DeviceKind.CPU
    name: str = "CPU"
    device_count: int = 1
    has_bfloat16: bool = False
    flops: float = 5e10
    can_precompile: bool = False


@dataclass(frozen=True)
class TrainingLimits:
    """When a job stops training.

    Training ends after `example_count` examples or `target_seconds` of training, whichever comes
    first. Compilation is not training time. If `target_seconds` is None, the job does not depend
    on the clock and is reproducible.

    Attributes:
        example_count: The maximum number of training examples.
        target_seconds: The planned training time.
        max_seconds: The limit on the whole job, including compilation and validation.
        min_steps: A slow model may exceed `target_seconds`, but not `max_seconds`, to reach this.
        min_seconds: Training time that is granted even if it exceeds `max_seconds`, so that slow
            compilation cannot leave the model untrained. It never exceeds `target_seconds`.
        max_operations: Lowers `example_count` for a costly model, so that `example_count` times
            `JobTimings.operations_per_example` stays below it. It does not depend on the clock.
    """

    example_count: int
    target_seconds: float | None = None
    max_seconds: float | None = None
    min_steps: int = 1
    min_seconds: float = 0.0
    max_operations: float | None = None


@dataclass(frozen=True)
class TrainingLength:
    """The length at which a model is fully trained, so that longer training would overfit.

    Attributes:
        epochs: The number of passes over the training rows.
        max_member_count: The most networks that the saved model may average, folds included.
    """

    epochs: float
    max_member_count: int = 4


@dataclass(frozen=True)
class JobTimings:
    """The measured cost of one job.

    Attributes:
        example_count: The number of examples trained on.
        training_seconds: Time in training steps and in preparing their batches.
        total_seconds: Time for the whole job.
        prediction_seconds: Time to predict one example in float32, in a batch.
        step_seconds: Time in training steps alone.
        compile_seconds: Time to build and compile the model. It is 0 if the worker had it cached.
        operations_per_example: The operations of training on one example, or 0 if unknown.
    """

    example_count: int
    training_seconds: float
    total_seconds: float
    prediction_seconds: float
    step_seconds: float = 0.0
    compile_seconds: float = 0.0
    operations_per_example: float = 0.0

    @property
    def overhead_seconds(self) -> float:
        """The time that was neither training nor compilation, which is mostly validation."""
        return max(self.total_seconds - self.training_seconds - self.compile_seconds, 0.0)


type CheckpointKey = str  # identifies the stored weights and predictions of one job
type WorkerId = str
type SlotKey = tuple[int, int, int, bool]  # trial number, replica index, fold, is_refit


class TrialStatus(StrEnum):
    RUNNING = "running"  # until the first result
    COMPLETE = "complete"
    PRUNED = "pruned"
    FAILED = "failed"


class JobKind(StrEnum):
    RUNG = "rung"
    FINAL = "final"
    REFIT = "refit"  # a final training on the training and validation rows together


class StopReason(StrEnum):
    """Why a search stopped sampling candidates. The values appear in summary.json."""

    SECONDS = "seconds"
    TRIALS = "trials"
    SPACE = "space"
    SIGNAL = "signal"


@dataclass(frozen=True)
class JobRecord:
    """One completed job in the history of a trial.

    Attributes:
        end_time: Seconds since the start of the run.
        example_count: The number of examples trained on.
        score: The validation score, pooled over the replica's folds.
        rung: The rung index, or None for a job of the final stage.
        replica_index: Which independently initialized copy of the candidate was trained.
        fold: The validation fold.
        losses: The training loss at a few evenly spaced points.
        paired_standard_error: The standard error of the difference from the first candidate.
    """

    end_time: float
    example_count: int
    score: float
    rung: int | None
    replica_index: int = 0
    fold: int = 0
    losses: tuple[float, ...] = ()
    paired_standard_error: float | None = None


@dataclass(frozen=True)
class ReplicaResult:
    """One independently initialized training of a candidate, with a checkpoint for each fold."""

    score: float
    checkpoints: dict[int, CheckpointKey]
    is_final: bool = False


@dataclass(frozen=True)
class RefitResult:
    """A network that has completed its schedule on the training and validation rows together.

    Attributes:
        fitted_score: Its score on the validation rows. They are not held out, so this detects a
            failed training, and must never rank a candidate.
    """

    checkpoint: CheckpointKey
    fitted_score: float


@dataclass(frozen=True)
class Trial:
    """A candidate and everything measured about it.

    Attributes:
        params: The values that the model used.
        sampled_params: The values that were proposed. They differ if a build(hp) function ignored
            some, or if the batch size was lowered to fit in memory.
        pending_rung: The rung that the trial has yet to finish, if any.
        score: The validation score of its best replica.
        standard_error: The standard error of `score`.
        fold_count: The number of folds pooled in `score`.
        replicas: The replicas whose checkpoints are still stored, by replica index.
        seconds: The total duration of its jobs.
        timings: The cost of its latest job.
        compile_key: Equal for trials that share a compiled function; None disables reuse.
        compile_seconds: The longest compilation among its jobs.
        history: Its jobs with held-out scores.
        refits: Its networks that trained on validation rows, by replica index. No other field
            has a score or a checkpoint of theirs.
        latency_ms: The time of one network for one input on one thread, if it was measured.
        is_rejected: Whether it exceeds `search.max_parameters` or `search.max_latency_ms`.
    """

    number: int
    params: Params
    sampled_params: Params | None = None
    status: TrialStatus = TrialStatus.RUNNING
    pending_rung: int | None = 0
    score: float | None = None
    standard_error: float = 0.0
    fold_count: int = 0
    rung_scores: dict[int, float] = field(default_factory=dict)
    replicas: dict[int, ReplicaResult] = field(default_factory=dict)
    seconds: float = 0.0
    failure_reason: str = ""
    parameter_count: int = 0
    timings: JobTimings | None = None
    compile_key: str | None = None
    compile_seconds: float = 0.0
    history: tuple[JobRecord, ...] = ()
    refits: dict[int, RefitResult] = field(default_factory=dict)
    latency_ms: float | None = None
    is_rejected: bool = False

    @cached_property
    def example_count(self) -> int:
        """The examples trained on in all of `history`."""
        return sum(record.example_count for record in self.history)

    @cached_property
    def best_rung_result(self) -> tuple[int, float]:
        """The number of folds and the score of its best result in the rungs."""
        folds, best = set[int](), (0, -math.inf)
        for record in self.history:
            if record.rung is not None:
                folds.add(record.fold)
                best = max(best, (len(folds), record.score))
        return best

    def to_row(self) -> dict[str, Any]:
        """Return the trial's row of trials.csv."""
        row = {
            "trial": self.number,
            "status": self.status.value,
            "val_fbeta": self.score,
            "seconds": round(self.seconds, 2),
        }
        params = {f"param_{k}" if k in (*row, "reason") else k: v for k, v in self.params.items()}
        return row | params | {"reason": self.failure_reason}


@dataclass(frozen=True)
class FinalTrainingSlot:
    """The final training of one replica on one fold, which runs in checkpointed segments.

    Attributes:
        deadline: When the training must end. It is set when the first segment starts.
        progress: The completed fraction of the learning-rate schedule.
        checkpoint: The weights and optimizer state after the latest segment.
        is_refit: Whether it trains on the validation rows too.
        is_continuation: Whether it is a refit that starts from the held-out slot of its replica.
    """

    trial_number: int
    replica_index: int
    fold: int
    deadline: float | None = None
    progress: float = 0.0
    checkpoint: CheckpointKey | None = None
    is_refit: bool = False
    is_continuation: bool = False

    @property
    def key(self) -> SlotKey:
        return (self.trial_number, self.replica_index, self.fold, self.is_refit)


@dataclass(frozen=True)
class Job:
    """A unit of training that the scheduler assigns to a worker.

    Attributes:
        rung: The rung index, or None for a segment of a final training.
        timeout: Seconds after which the job counts as hung.
        span: The fraction of the learning-rate schedule at the start and at the end of the job.
        checkpoint: The weights to start from. The optimizer state is restored if `span[0] > 0`.
        rung_fold_count: The number of folds that complete the rung.
        slot_deadline: When the final training that this segment belongs to must end.
        precompile: Candidates that the worker should compile in the background.
        is_refit: Whether it trains on the validation rows too.
    """

    number: int
    worker_id: WorkerId
    trial_number: int
    seed: int
    limits: TrainingLimits
    timeout: float
    rung: int | None = None
    replica_index: int = 0
    fold: int = 0
    span: tuple[float, float] = (0.0, 1.0)
    checkpoint: CheckpointKey | None = None
    rung_fold_count: int = 1
    slot_deadline: float | None = None
    precompile: tuple[Params, ...] = ()
    is_refit: bool = False

    @property
    def kind(self) -> JobKind:
        if self.is_refit:
            return JobKind.REFIT
        return JobKind.FINAL if self.rung is None else JobKind.RUNG

    @property
    def slot_key(self) -> SlotKey:
        return (self.trial_number, self.replica_index, self.fold, self.is_refit)

    @property
    def output_key(self) -> CheckpointKey:
        return f"job/{self.number}"


@dataclass(frozen=True)
class WorkerStatus:
    """A worker process. One that is starting counts as capacity, but cannot take a job yet."""

    worker_id: WorkerId
    is_ready: bool = True


@dataclass(frozen=True)
class CostEstimates:
    """Running estimates from completed jobs. The defaults apply until the first result.

    Attributes:
        overhead_seconds: The time of a job that is neither training nor compilation.
        compile_seconds: The time to compile a candidate.
        max_job_seconds: The longest job so far.
        recompile_seconds: The total time spent compiling on workers that already had a function.
    """

    overhead_seconds: float = 0.3
    compile_seconds: float = 1.0
    max_job_seconds: float = 0.0
    recompile_seconds: float = 0.0


@dataclass(frozen=True)
class TimeUsage:
    """Total seconds in training steps, in jobs, and in the coordinator's own work."""

    step_seconds: float = 0.0
    job_seconds: float = 0.0
    coordinator_seconds: float = 0.0


@dataclass(frozen=True)
class InitialWeights:
    """The weights of an earlier run, from which the first candidate's architecture starts.

    Attributes:
        fold: The fold whose rows they have not seen, or None if only a refit may use them.
    """

    checkpoint: CheckpointKey
    fold: int | None


@dataclass(frozen=True)
class SearchProgress:
    """The durable state of a search, apart from its trials. Times are seconds since its start.

    Attributes:
        search_start_time: When training could begin under the current budget.
        reference_rung: The cost of the first job at rung 0, which sizes all later rungs.
        stop_reason: Why sampling stopped. It is set when the final stage begins.
        final_deadline: The latest end of the final stage. It is set when that stage begins.
        job_count: The number of jobs started, which numbers the next one.
        initial_params: The first candidate of a warm start.
    """

    elapsed_seconds: float = 0.0
    search_start_time: float | None = None
    reference_rung: JobTimings | None = None
    stop_reason: StopReason | None = None
    final_deadline: float | None = None
    slots: tuple[FinalTrainingSlot, ...] = ()
    job_count: int = 0
    costs: CostEstimates = CostEstimates()
    usage: TimeUsage = TimeUsage()
    initial_params: Params = field(default_factory=dict)
    initial_weights: tuple[InitialWeights, ...] = ()

    @property
    def finalists(self) -> list[FinalTrainingSlot]:
        """The first slot of each replica in the final stage."""
        return [slot for slot in self.slots if slot.fold == 0 and not slot.is_continuation]


@dataclass(frozen=True)
class SearchState:
    """Everything that the scheduler knows. Only the first three fields are stored.

    Attributes:
        declared: The parameters that a build(hp) function has declared.
        compiled_keys: The compile keys that each worker has cached.
        running_jobs: The jobs in progress, by job number.
        latest_job_deadline: The latest time at which a started job was allowed to end.
        worker_loss_counts: For each trial number, how many cluster workers died under it.
    """

    trials: tuple[Trial, ...] = ()
    progress: SearchProgress = SearchProgress()
    declared: dict[str, Parameter] = field(default_factory=dict)
    workers: tuple[WorkerStatus, ...] = ()
    compiled_keys: dict[WorkerId, frozenset[str]] = field(default_factory=dict)
    running_jobs: dict[int, Job] = field(default_factory=dict)
    latest_job_deadline: float = 0.0
    worker_loss_counts: dict[int, int] = field(default_factory=dict)
    is_space_exhausted: bool = False

    @property
    def finished_trials(self) -> list[Trial]:
        """The trials that have a result or a failure."""
        return [trial for trial in self.trials if trial.status != TrialStatus.RUNNING]

    def extend_space(self, space: Mapping[str, Parameter]) -> Space:
        """Return `space` with the declared parameters that it does not override."""
        return Space({**space, **{k: p for k, p in self.declared.items() if k not in space}})


@dataclass(frozen=True)
class EnsembleMember:
    """One stored network. A refit has trained on the validation rows too."""

    trial_number: int
    checkpoint: CheckpointKey
    is_refit: bool = False


class BudgetOutlook(StrEnum):
    """Whether a longer budget is expected to raise the score. The values appear in summary.json."""

    LIKELY = "likely"
    UNLIKELY = "unlikely"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class SearchGain:
    """The selected candidate beside the first one, on validation rows, at equal training.

    Attributes:
        first_score: The score of trial 0.
        best_score: The score of the selected candidate at the same stage of the search.
        standard_error: The paired standard error of their difference.
        best_trial_number: The selected candidate. It is 0 if no other displaced the first.
        example_count: The number of examples that trial 0 had trained on at that stage.
        is_significant: Whether the difference exceeds the noise of choosing among the trials.
        longer_budget: Whether a longer budget is expected to raise the score.
    """

    first_score: float
    best_score: float
    standard_error: float
    best_trial_number: int
    example_count: int
    is_significant: bool
    longer_budget: BudgetOutlook
