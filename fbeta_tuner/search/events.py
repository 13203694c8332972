"""The scheduler's inputs (events) and outputs (actions)."""

from dataclasses import dataclass, field

from fbeta_tuner.records import FinalTrainingSlot, Job, JobTimings, StopReason, WorkerStatus
from fbeta_tuner.spaces.parameters import Parameter, Params


@dataclass(frozen=True)
class WorkersChanged:
    workers: tuple[WorkerStatus, ...]


@dataclass(frozen=True)
class CandidateSampled:
    params: Params
    rung: int = 0
    compile_key: str | None = None


@dataclass(frozen=True)
class SpaceExhausted:
    """Every combination in the space has been sampled."""


@dataclass(frozen=True)
class JobStarted:
    job: Job
    time: float


@dataclass(frozen=True)
class JobCompleted:
    """`score` is pooled with the replica's other folds. `params` are those that the model used."""

    job: Job
    time: float
    score: float
    standard_error: float
    timings: JobTimings
    params: Params
    parameter_count: int = 0
    losses: tuple[float, ...] = ()
    declared: dict[str, Parameter] = field(default_factory=dict)
    compile_key: str | None = None
    compiled_keys: frozenset[str] = frozenset()
    paired_standard_error: float | None = None
    latency_ms: float | None = None


@dataclass(frozen=True)
class JobFailed:
    """`params` and `declared` are what a build(hp) function used before it failed, if known."""

    job: Job
    reason: str
    seconds: float = 0.0
    params: Params | None = None
    declared: dict[str, Parameter] = field(default_factory=dict)
    is_rejection: bool = False


@dataclass(frozen=True)
class JobLost:
    """The job's worker disappeared. The trial is not at fault, and the job will run again."""

    job: Job


@dataclass(frozen=True)
class TrialPromoted:
    trial_number: int
    rung: int


@dataclass(frozen=True)
class TrialPruned:
    trial_number: int


@dataclass(frozen=True)
class FinalistAssigned:
    """Adds a replica's slots. The first assignment begins the final stage."""

    slots: tuple[FinalTrainingSlot, ...]
    stop_reason: StopReason
    final_deadline: float


@dataclass(frozen=True)
class SlotClosed:
    """The slot has no time for another segment."""

    slot: FinalTrainingSlot


@dataclass(frozen=True)
class CheckpointsDeleted:
    trial_number: int


type Event = (
    WorkersChanged
    | CandidateSampled
    | SpaceExhausted
    | JobStarted
    | JobCompleted
    | JobFailed
    | JobLost
    | TrialPromoted
    | TrialPruned
    | FinalistAssigned
    | SlotClosed
    | CheckpointsDeleted
)


@dataclass(frozen=True)
class SampleCandidate:
    """Ask the sampler for a candidate.

    Attributes:
        seconds_left: The time that remains for sampling.
        preferred_keys: If not empty, prefer a candidate with one of these compile keys.
    """

    seconds_left: float
    preferred_keys: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SubmitJob:
    job: Job


@dataclass(frozen=True)
class RecordEvent:
    """A decision whose only effect is on the state."""

    event: Event


@dataclass(frozen=True)
class StopSearch:
    """Abandon any running jobs, and save the best result."""

    reason: StopReason


@dataclass(frozen=True)
class AbortSearch:
    """The search has no result and no prospect of one."""

    message: str


type Action = SampleCandidate | SubmitJob | RecordEvent | StopSearch | AbortSearch
