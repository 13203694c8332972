"""Statistics of the training rows, from which models derive their defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fbeta_tuner.data.column_profile import ColumnProfile, profile_columns
from fbeta_tuner.data.flip_probe import MAX_ROW_COUNT, select_flip
from fbeta_tuner.data.pixels import DEFAULT_SIDE
from fbeta_tuner.data.source import TEST
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.spaces.builtin import is_custom_model

if TYPE_CHECKING:
    from fbeta_tuner.config.schema import Config
    from fbeta_tuner.data.dataset import Dataset
    from fbeta_tuner.data.splits import Split

_BATCH_SIZES = ((3000, 128), (1000, 64), (200, 32), (0, 16))  # by minimum row count
_SAMPLE_VALUE_COUNT = 4_000_000
_MIN_FLIP_PROBE_SECONDS = 30


@dataclass(frozen=True)
class DatasetProfile:
    """Statistics of the training rows.

    Attributes:
        shape: The shape at which the model sees an image, or (feature_count,) for a table.
        class_counts: The number of training rows that have each class or label.
        mean: Of the normalized pixels, as is `std`.
        fills_frame: Whether content fills the frame, as in photos, rather than lying on a plain
            background.
        flip: The flips that preserve the label: a value of `flip_probe.FLIPS`.
        feature_count: The width of a pretrained backbone's output.
        row_count: The number of training rows, by default the sum of `class_counts`.
        columns: The features of a table.
    """

    shape: tuple[int, ...]
    class_counts: tuple[int, ...]
    mean: float = 0.0
    std: float = 1.0
    fills_frame: bool = False
    feature_count: int = 0
    backbone_parameter_count: int = 0
    row_count: int = 0
    is_multilabel: bool = False
    columns: tuple[ColumnProfile, ...] = ()
    flip: str = "none"

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_count", self.row_count or sum(self.class_counts))

    @property
    def is_table(self) -> bool:
        """Whether the inputs are a table's features, not images."""
        return len(self.shape) == 1

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.class_counts)

    @property
    def batch_size(self) -> int:
        """The default batch size, which leaves a small data set several steps in an epoch."""
        return next(size for min_rows, size in _BATCH_SIZES if self.row_count >= min_rows)


def create_profile(data: Dataset, split: Split, config: Config) -> DatasetProfile:
    """Measure a sample of the training rows of `split`."""
    rows = np.flatnonzero(split.subsets < TEST)
    training_rows = rows if split.fold_count > 1 else rows[split.folds[rows] < 0]
    profile = DatasetProfile(
        data.input_format.shape,
        tuple(data.count_classes(training_rows).tolist()),
        row_count=len(training_rows),
        is_multilabel=data.is_multilabel,
    )
    if isinstance(data.input_format, TableFormat):
        columns = profile_columns(data.inputs, training_rows, data.input_format.cardinalities)
        return replace(profile, columns=columns)
    sample_count = int(np.clip(_SAMPLE_VALUE_COUNT // math.prod(data.input_format.shape), 50, 1000))
    sample = np.asarray(data.inputs[training_rows[:: max(1, len(training_rows) // sample_count)]])
    # Objects on a plain background have corners of the same shade in nearly every image.
    corners = sample[:, [0, 0, -1, -1], [0, -1, 0, -1]].astype(float)
    fills_frame = np.mean(np.abs(corners - np.median(corners)) < 4) < 0.75
    min_std = 1.0 if sample.dtype == np.uint8 else 0.01  # about the resolution of the values
    flip = "horizontal" if fills_frame else "none"
    # Without flips no label is harmed, and a short training would gain little from them.
    is_worthwhile = fills_frame or (config.search.seconds or math.inf) >= _MIN_FLIP_PROBE_SECONDS
    if config.model == "cnn" and "flip" not in config.space and is_worthwhile:
        probed = np.sort(np.random.default_rng(0).permutation(training_rows)[:MAX_ROW_COUNT])
        flip = select_flip((data.inputs[row] for row in probed), data.labels[probed], flip)
    return replace(
        profile,
        flip=flip,
        shape=(*_get_model_size(data, config), profile.shape[2]),
        mean=round(float(sample.mean(dtype=float)), 2),
        std=round(max(float(sample.std(dtype=float)), min_std), 2),
        fills_frame=bool(fills_frame),
    )


def _get_model_size(data: Dataset, config: Config) -> tuple[int, int]:
    """Return the size that the model sees. Files are decoded at it; the model resizes arrays."""
    height, width, _ = data.input_format.shape
    if config.model != "cnn" and not is_custom_model(config.model):
        return height, width  # a pretrained backbone resizes its input
    if data.paths is None and config.model == "cnn" and config.data.size is None:
        factor = max(1, round(math.sqrt(height * width) / DEFAULT_SIDE - 0.01))
        return max(1, height // factor), max(1, width // factor)
    return config.data.size or (height, width)
