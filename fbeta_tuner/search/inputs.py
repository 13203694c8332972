"""Prepares the arrays that workers train on from a data set and its split."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fbeta_tuner.config.schema import Config
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.decode import ProgressTracker
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.data.source import TEST
from fbeta_tuner.data.splits import Split
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.training.messages import MappedArrayView, TrainingContext
from fbeta_tuner.utils.cache import load_cached_array
from fbeta_tuner.utils.files import write_array

PREPROCESSING_MODULE = "fbeta_tuner.training.preprocessing"  # imports Keras, so runs in workers
FEATURE_FORMAT_VERSION = 2  # in the cache key; raise it when backbones return other features
LONG_SEARCH_SECONDS, LONG_SEARCH_TRIALS = 25, 10  # enough to repay 3 s of compilation
MAX_RESIZE_VALUES = 25_000_000  # in the result of one call
MAX_EMBEDDING_ROWS = 96  # in one call, so that progress is visible


def share_images(data: Dataset, scratch: Path) -> MappedArrayView:
    """Return all the images as a file that workers can map, written to `scratch` if necessary."""
    if isinstance(data.inputs, np.memmap):
        return MappedArrayView(Path(str(data.inputs.filename)), np.arange(len(data.inputs)))
    write_array(scratch / "images.npy", data.inputs.shape, data.inputs.dtype, [data.inputs])
    return MappedArrayView(scratch / "images.npy", np.arange(len(data.inputs)))


def create_training_context(
    images: MappedArrayView,
    data: Dataset,
    split: Split,
    config: Config,
    model: ModelFactory,
    profile: DatasetProfile,
) -> TrainingContext:
    """Return the context of the training and validation rows of `images`."""
    rows = np.flatnonzero(split.subsets < TEST)
    has_long_budget = (config.search.seconds or math.inf) >= LONG_SEARCH_SECONDS
    return TrainingContext(
        model,
        profile,
        images[rows],
        data.labels[rows],
        split.folds[rows],
        float32=config.search.precision == "float32",
        max_parameters=config.search.max_parameters,
        max_latency_ms=config.search.max_latency_ms,
        is_long_search=has_long_budget and (config.search.trials or math.inf) >= LONG_SEARCH_TRIALS,
        reports_latency=has_long_budget,
    )


def resize_context_images(
    context: TrainingContext, executor: LocalExecutor, scratch: Path
) -> TrainingContext:
    """Return `context` with its images at the size of `context.profile`, in their own dtype."""
    shape, source = context.profile.shape, context.inputs
    file = source.map_file()
    if file.shape[1:] == shape:
        return context
    rows_per_worker = math.ceil(len(source) / executor.worker_count)
    size = max(1, min(MAX_RESIZE_VALUES // math.prod(shape), rows_per_worker))
    calls = ((source[first : first + size], shape[:2]) for first in range(0, len(source), size))
    blocks = executor.map(f"{PREPROCESSING_MODULE}:resize_images", calls)
    write_array(scratch / "resized.npy", (len(source), *shape), file.dtype, blocks)
    return replace(context, inputs=MappedArrayView(scratch / "resized.npy", np.arange(len(source))))


def attach_features(
    context: TrainingContext, fingerprint: str, executor: LocalExecutor, track: ProgressTracker
) -> tuple[TrainingContext, float]:
    """Embed each image once, through the disk cache.

    A validation set is embedded in float32, as in the saved model, so its score carries over.

    Args:
        context: The search, whose model has a backbone.
        fingerprint: Identifies the data set's content.
        executor: Runs the backbone.
        track: Shows the progress.

    Returns:
        `context` with the features, and the seconds that the backbone takes for one image in
        float32.
    """
    is_validation = (context.folds == 0) & (context.folds.max() == 0)
    is_float32 = is_validation | context.float32
    is_float32[0] = True  # so that the first call measures the time in float32
    order = np.argsort(~is_float32, kind="stable")

    def write_features(path: Path) -> dict[str, float]:
        calls = [
            (context.model, context.profile, context.inputs[rows], float32)
            for float32 in (True, False)
            for rows in _split_rows(np.flatnonzero(is_float32 == float32), executor.worker_count)
        ]
        results = executor.map(f"{PREPROCESSING_MODULE}:embed_images", calls)
        results = iter(track(results, len(calls), "Embedding images"))
        first_block, seconds, parameter_count = next(results)
        blocks = itertools.chain([first_block], (result[0] for result in results))
        write_array(path, (len(order), first_block.shape[1]), np.float32, blocks)
        return {"parameter_count": parameter_count, "seconds": seconds}

    key = f"{FEATURE_FORMAT_VERSION} {fingerprint} {context.model.signature}".encode()
    key += context.inputs.index.tobytes() + is_float32.tobytes()
    cached = load_cached_array("features", key, write_features)
    profile = replace(
        context.profile,
        feature_count=cached.array.shape[1],
        backbone_parameter_count=cached.metadata["parameter_count"],
    )
    features = MappedArrayView(cached.path, np.argsort(order))
    return replace(context, profile=profile, features=features), cached.metadata["seconds"]


def attach_shared_latencies(
    context: TrainingContext, data: Dataset, executor: LocalExecutor
) -> TrainingContext:
    """Return `context` with the latency of the layers that all members of the saved model share."""
    function = f"{PREPROCESSING_MODULE}:measure_shared_latencies"
    ((input_ms, backbone_ms),) = executor.map(function, [(context, data.input_format)])
    return replace(context, input_latency_ms=input_ms, backbone_latency_ms=backbone_ms)


def _split_rows(rows: np.ndarray, worker_count: int) -> Iterator[np.ndarray]:
    """Split `rows` evenly into a multiple of `worker_count` chunks."""
    if len(rows):
        chunk_count = worker_count * math.ceil(len(rows) / worker_count / MAX_EMBEDDING_ROWS)
        yield from np.array_split(rows, min(len(rows), chunk_count))
