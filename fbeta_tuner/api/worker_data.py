"""The arrays that a run's workers read."""

from dataclasses import dataclass
from pathlib import Path

from fbeta_tuner.api.context import RunContext
from fbeta_tuner.config.schema import Config
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.data.source import ProgressTracker
from fbeta_tuner.data.splits import Split
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.models.pretrained import PretrainedFactory
from fbeta_tuner.search import inputs
from fbeta_tuner.training.messages import MappedArrayView, TrainingContext


@dataclass(frozen=True)
class WorkerData:
    """`inputs` has every row, for verification. `context` has none of the test set."""

    inputs: MappedArrayView
    context: TrainingContext
    backbone_seconds: float


def prepare_worker_data(
    run_context: RunContext, executor: LocalExecutor, track: ProgressTracker
) -> WorkerData:
    """Call `prepare_training_data` for a search."""
    return prepare_training_data(
        run_context.data,
        run_context.split,
        run_context.config,
        run_context.model,
        run_context.profile,
        executor,
        run_context.directory.scratch,
        track,
    )


def prepare_training_data(
    data: Dataset,
    split: Split,
    config: Config,
    model: ModelFactory,
    profile: DatasetProfile,
    executor: LocalExecutor,
    scratch: Path,
    track: ProgressTracker,
) -> WorkerData:
    """Write the arrays that workers map to `scratch`, resized or embedded once for all jobs."""
    images = inputs.share_images(data, scratch)
    context = inputs.create_training_context(images, data, split, config, model, profile)
    context, backbone_seconds = inputs.resize_context_images(context, executor, scratch), 0.0
    if isinstance(model, PretrainedFactory):
        context, backbone_seconds = inputs.attach_features(
            context, data.fingerprint, executor, track
        )
    if context.max_latency_ms:
        context = inputs.attach_shared_latencies(context, data, executor)
    executor.context = context
    return WorkerData(images, context, backbone_seconds)
