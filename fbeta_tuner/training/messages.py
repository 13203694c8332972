"""The messages between the coordinator and a worker. Nothing here imports Keras."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import ConstraintViolationError, ModelFactory
from fbeta_tuner.records import JobTimings, TrainingLimits
from fbeta_tuner.spaces.parameters import Parameter, Params
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Task


@dataclass(frozen=True)
class MappedArrayView:
    """Some rows of an .npy file. Workers map the file, so they share one copy of it."""

    path: Path
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, positions: np.ndarray | slice) -> "MappedArrayView":
        return MappedArrayView(self.path, self.index[positions])

    def read(self) -> np.ndarray:
        """Return a copy of the rows."""
        return self.map_file()[self.index]

    def map_file(self) -> np.ndarray:
        """Map the whole file. Keep the result, because a new map faults each page in again."""
        return np.asarray(np.load(self.path, mmap_mode="r"))


@dataclass(frozen=True)
class TrainingContext:
    """What all jobs of a search share. It contains no test rows.

    Attributes:
        model: Builds the candidates.
        profile: Statistics of the training rows.
        inputs: The training and validation rows: normalized pixels, or a table's matrix.
        labels: Their encoded labels.
        folds: The fold in which each row is validated, or -1.
        features: The backbone's output for each row, if the model has a backbone.
        float32: Whether to train in float32 even if bfloat16 is faster.
        max_parameters: The limit on the saved model's number of weights.
        max_latency_ms: The limit on the saved model's time for one input on one CPU thread.
        input_latency_ms: The measured latency of the layers that scale and resize a raw input.
        backbone_latency_ms: The measured latency of the backbone.
        is_long_search: Whether the budget repays a slower compilation that gives faster steps.
        reports_latency: Whether to measure each candidate's latency even without a limit on it.
        search_id: Is equal in all copies, so that a worker recognizes the search.
    """

    model: ModelFactory
    profile: DatasetProfile
    inputs: MappedArrayView
    labels: np.ndarray
    folds: np.ndarray
    features: MappedArrayView | None = None
    float32: bool = False
    max_parameters: int | None = None
    max_latency_ms: float | None = None
    input_latency_ms: float = 0.0
    backbone_latency_ms: float = 0.0
    is_long_search: bool = False
    reports_latency: bool = True
    search_id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)

    @property
    def task(self) -> Task:
        return create_task(self.profile.class_count, self.profile.is_multilabel)

    def get_inputs(self, params: Params) -> MappedArrayView:
        """Return what the candidate `params` takes: the images, or their features."""
        return self.features if self.features and self.model.uses_features(params) else self.inputs

    def get_shared_parameter_count(self, params: Params) -> int:
        """Return the number of weights that all members of the saved model share."""
        return self.profile.backbone_parameter_count if self.model.uses_features(params) else 0

    def find_violation(
        self,
        params: Params,
        parameter_counts: Sequence[int] = (),
        latencies_ms: Sequence[float | None] = (),
    ) -> ConstraintViolationError | None:
        """Return the error for the first limit that a saved model would exceed, or None.

        Args:
            params: A member's hyperparameters, which determine whether it needs the backbone.
            parameter_counts: The number of weights of each member.
            latencies_ms: The latency of each member, or None if it was not measured.
        """
        count = self.get_shared_parameter_count(params) + sum(parameter_counts)
        if self.max_parameters and count > self.max_parameters:
            return ConstraintViolationError(
                f"has {count:,} weights, over search.max_parameters ({self.max_parameters:,})",
                count / self.max_parameters,
            )
        latency_ms = self.input_latency_ms + math.fsum(filter(None, latencies_ms))
        latency_ms += self.backbone_latency_ms * self.model.uses_features(params)
        if self.max_latency_ms and latency_ms > self.max_latency_ms:
            return ConstraintViolationError(
                f"takes {latency_ms:.3g} ms for one input on one CPU thread, over "
                f"search.max_latency_ms ({self.max_latency_ms:g})",
                latency_ms / self.max_latency_ms,
            )
        return None

    def is_within_limits(
        self, params: Params, parameter_counts: Sequence[int], latencies_ms: Sequence[float | None]
    ) -> bool:
        """Return whether `find_violation` finds none."""
        return self.find_violation(params, parameter_counts, latencies_ms) is None


@dataclass(frozen=True)
class TrainingRequest:
    """One job, as a worker receives it.

    Attributes:
        params: The candidate's hyperparameters.
        seed: Seeds the initial weights, the sampling and the augmentation.
        limits: When training stops.
        fold: The fold that is excluded from training and validated on.
        span: The fraction of the learning-rate schedule at the start and at the end of the job.
        weights: The serialized weights to start from. If they are None or do not fit the model,
            it is initialized from `seed`.
        optimizer: The serialized optimizer state to continue from.
        precompile: Candidates that the worker should compile in the background, if it can.
        is_refit: Whether to train on the rows of `fold` too. Their predictions are then in-sample.
    """

    params: Params
    seed: int
    limits: TrainingLimits
    fold: int = 0
    span: tuple[float, float] = (0.0, 1.0)
    weights: bytes | None = None
    optimizer: bytes | None = None
    precompile: tuple[Params, ...] = ()
    is_refit: bool = False


@dataclass(frozen=True)
class JobResult:
    """What a worker returns for a successful job.

    Attributes:
        params: The hyperparameters that the model used.
        probabilities: Float32 predictions for the validation fold, shape (row_count, class_count).
        weights: The serialized weights.
        parameter_count: The number of weights.
        timings: The measured cost.
        losses: The training loss at a few evenly spaced points.
        optimizer: The serialized optimizer state, if the schedule is not finished.
        declared: The parameters that a build(hp) function declared.
        compiled_keys: The compile keys that the worker has cached after this job, and those that
            failed to compile in the background, so that the scheduler does not wait for them.
        latency_ms: The network's time for one input on one CPU thread, with its mirrored view and
            without the layers that all members share. None if it was not measured.
        has_loaded_weights: Whether training started from the request's weights.
    """

    params: Params
    probabilities: np.ndarray
    weights: bytes
    parameter_count: int
    timings: JobTimings
    losses: list[float] = field(default_factory=list)
    optimizer: bytes | None = None
    declared: dict[str, Parameter] = field(default_factory=dict)
    compiled_keys: frozenset[str] = frozenset()
    latency_ms: float | None = None
    has_loaded_weights: bool = False
