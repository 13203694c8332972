"""Running saved model files in worker processes. Nothing here imports Keras."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.training.messages import MappedArrayView

SAVED_MODEL_MODULE = "fbeta_tuner.results.saved_model"
# A further worker must load and compile the model, which pays only for this many input values.
MIN_SHARD_VALUES = 200_000


class SavedFile(NamedTuple):
    """The number of weights in a file that was just written, and their digest."""

    parameter_count: int
    weights_sha256: str


class Latency(NamedTuple):
    """The time of a model for one input, and what it ran in."""

    milliseconds: float
    runtime: str


@dataclass(frozen=True)
class ModelRequest:
    """A file to load, and the stored rows to run it on.

    Attributes:
        input_format: Recovers the raw values of `inputs`.
        member_groups: Sets of indices of the file's networks, whose means are scored as well.
    """

    path: Path
    inputs: MappedArrayView
    input_format: InputFormat
    measure_latency: bool = False
    member_groups: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class ModelOutput:
    """The result of loading a saved model and running it.

    Attributes:
        scores: Shape (row_count, class_count).
        probabilities: The input of the rule, which saturated float32 scores do not determine.
        weights_sha256: The digest of the loaded weights.
        group_scores: For each of `ModelRequest.member_groups`, the output of the file's rule for
            the mean of those networks, in the shape of `scores`.
        group_probabilities: Those means.
    """

    scores: np.ndarray
    probabilities: np.ndarray
    weights_sha256: str
    latency: Latency | None = None
    group_scores: tuple[np.ndarray, ...] = ()
    group_probabilities: tuple[np.ndarray, ...] = ()


class RuleReplacement(NamedTuple):
    """A copy of a file with another rule. `output` is from the reloaded copy."""

    source_weights_sha256: str
    saved: SavedFile
    output: ModelOutput


def run_saved_model(
    executor: LocalExecutor,
    path: Path,
    inputs: MappedArrayView,
    input_format: InputFormat,
    code: ModelFactory | None,
) -> ModelOutput:
    """Load the file in the workers, and run it on the raw values of the stored `inputs`."""
    return run_saved_models(executor, [ModelRequest(path, inputs, input_format)], code)[0]


def run_saved_models(
    executor: LocalExecutor, requests: Sequence[ModelRequest], code: ModelFactory | None
) -> list[ModelOutput]:
    """Divide the workers among `requests`, and return their outputs in order."""
    worker_count = max(1, executor.worker_count // len(requests))
    shards = [_split_request(request, worker_count) for request in requests]
    calls = [(shard, code) for shard in itertools.chain(*shards)]
    outputs = executor.map(f"{SAVED_MODEL_MODULE}:run_model", calls)
    return [_join_outputs(list(itertools.islice(outputs, len(group)))) for group in shards]


def _split_request(request: ModelRequest, worker_count: int) -> list[ModelRequest]:
    row_count = len(request.inputs)
    max_count = max(1, row_count * math.prod(request.input_format.shape) // MIN_SHARD_VALUES)
    shards = np.array_split(np.arange(row_count), min(worker_count, row_count, max_count))
    return [
        replace(
            request,
            inputs=request.inputs[shard],
            measure_latency=request.measure_latency and shard is shards[-1],
        )
        for shard in shards
    ]


def _join_outputs(outputs: Sequence[ModelOutput]) -> ModelOutput:
    def join_groups(shards: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(arrays) for arrays in zip(*shards, strict=True))

    return replace(
        outputs[-1],
        scores=np.concatenate([output.scores for output in outputs]),
        probabilities=np.concatenate([output.probabilities for output in outputs]),
        group_scores=join_groups([output.group_scores for output in outputs]),
        group_probabilities=join_groups([output.group_probabilities for output in outputs]),
    )
