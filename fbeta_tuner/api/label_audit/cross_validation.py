"""A prediction for every row, from networks that did not train on it, within a time limit."""

import itertools
import math
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fbeta_tuner.api.worker_data import prepare_training_data
from fbeta_tuner.config.schema import Config
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.profile import create_profile
from fbeta_tuner.data.source import TRAIN, ProgressTracker
from fbeta_tuner.data.splits import Split, assign_folds
from fbeta_tuner.execution.base import TRAIN_FUNCTION, JobFailedError
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.records import TrainingLimits
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.training.messages import TrainingContext, TrainingRequest
from fbeta_tuner.utils.errors import InputError, RunError

# The most folds with which every worker is busy throughout, from this range.
MIN_FOLD_COUNT, MAX_FOLD_COUNT = 4, 6
DEFAULT_EPOCHS = 30  # longer training mostly memorizes the wrong labels
MAX_REPETITION_COUNT = 3  # each repeats all folds from other seeds, if time remains
MIN_TRAINING_FRACTION = 0.25  # of a job's time, granted even if compilation overruns it
MIN_JOB_SECONDS = 1.0


@dataclass(frozen=True)
class Candidate:
    """What to train: `params` of `model`, or its defaults if that is None, under `config`."""

    config: Config
    model: ModelFactory
    params: Params | None


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """`probabilities` has shape (row_count, class_count), and is the mean of the repetitions."""

    probabilities: np.ndarray
    fold_count: int
    repetition_count: int


def predict_out_of_fold(
    data: Dataset,
    candidate: Candidate,
    executor: LocalExecutor,
    deadline: float,
    track: ProgressTracker,
) -> OutOfFoldPredictions:
    """Train `candidate` on each fold of all rows. Copies and groups share a fold.

    Args:
        data: The rows, of every subset.
        candidate: What to train.
        executor: Runs the jobs.
        deadline: The `time.monotonic` by which training ends.
        track: Shows the progress.

    Raises:
        InputError: The rows cannot be divided, or the model's code is refused.
        RunError: A training failed.
    """
    config, device = candidate.config, executor.get_device()
    counts = range(MIN_FOLD_COUNT, MAX_FOLD_COUNT + 1)
    fold_count = min(counts, key=lambda count: (math.ceil(count / executor.worker_count), -count))
    folds = assign_folds(data, fold_count, config.search.seed)
    fold_ids, folds = np.unique(folds, return_inverse=True)  # few groups may leave a fold empty
    if len(fold_ids) < 2:
        raise InputError("data: all rows are in one group, so none can be held out.")
    split = Split(np.full(len(folds), TRAIN, np.int8), folds.astype(np.int8))
    profile, params = create_profile(data, split, config), candidate.params
    if params is None:
        seconds = max(deadline - time.monotonic(), MIN_JOB_SECONDS) / len(fold_ids)
        space = candidate.model.get_search_space(profile, seconds, device)
        params = {name: parameter.default_value for name, parameter in space.items()}
    length = candidate.model.get_training_length(params, profile)
    epochs = length.epochs if length else DEFAULT_EPOCHS
    with TemporaryDirectory() as scratch:
        context = prepare_training_data(
            data, split, config, candidate.model, profile, executor, Path(scratch), track
        ).context
        repetitions: list[np.ndarray] = []
        while len(repetitions) < MAX_REPETITION_COUNT:
            start_time = time.monotonic()
            seed = config.search.seed + MAX_FOLD_COUNT * len(repetitions)
            repetitions.append(
                _train_folds(context, executor, params, epochs, seed, deadline, track)
            )
            if 2 * time.monotonic() - start_time > deadline:
                break
    return OutOfFoldPredictions(np.mean(repetitions, axis=0), len(fold_ids), len(repetitions))


def _train_folds(
    context: TrainingContext,
    executor: LocalExecutor,
    params: Params,
    epochs: float,
    seed: int,
    deadline: float,
    track: ProgressTracker,
) -> np.ndarray:
    """Train the folds in batches of one for each worker, which share the remaining time equally."""
    batches = list(itertools.batched(range(context.folds.max() + 1), executor.worker_count))
    probabilities = np.empty((len(context.folds), context.profile.class_count), np.float32)
    for index, folds in enumerate(track(batches, len(batches), "Cross-validating")):
        seconds = max((deadline - time.monotonic()) / (len(batches) - index), MIN_JOB_SECONDS)
        jobs = {}
        for fold in folds:
            limits = TrainingLimits(
                math.ceil(epochs * np.count_nonzero(context.folds != fold)),
                target_seconds=seconds,
                max_seconds=seconds,
                min_seconds=MIN_TRAINING_FRACTION * seconds,
            )
            request = TrainingRequest(params, seed + fold, limits, fold)
            jobs[fold] = executor.submit(TRAIN_FUNCTION, context, request)
        for fold, job in jobs.items():
            try:
                probabilities[context.folds == fold] = job.result().probabilities
            except JobFailedError as error:
                raise RunError(f"Training failed on fold {fold + 1}: {error}") from None
    return probabilities
