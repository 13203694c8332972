"""The inputs on which an export is compared with best.keras, and the comparison."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fbeta_tuner.data import format_1, image_files
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.source import TRAIN
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument, load_run_dataset
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.results.tensor_data import read_tensors
from fbeta_tuner.results.tensor_format import TensorFormat, TensorSpec
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.utils.errors import InputError, RunError

SCORE_TOLERANCE = 1e-3
# Older versions of Pillow order their two passes differently, which changes pixels by one level.
RESIZED_SCORE_TOLERANCE = 0.02
MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_VALUE_COUNT = 24, 200, 1_000_000
SYNTHETIC_AXIS_SIZE = 32  # of an axis that may have any size


@dataclass(frozen=True)
class ParitySample:
    """Some rows as best.keras takes them.

    Attributes:
        arrays: One for each input of the model.
        paths: The original file of each row, if it has one.
        synthetic_reason: Why the rows are synthetic, or None if they are the user's.
    """

    arrays: Sequence[np.ndarray]
    paths: Sequence[Path] = ()
    synthetic_reason: str | None = None


@dataclass(frozen=True)
class ParityOutputs:
    """The outputs for a `ParitySample`, each of shape (row_count, class_count).

    Attributes:
        expected: The scores of best.keras.
        scores: The export's first output, for the sample's arrays.
        probabilities: Its second output.
        file_scores: Its first output for the original files, if any.
    """

    expected: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    file_scores: np.ndarray | None


def load_parity_sample(
    directory: RunDirectory, summary: Summary, data: DataArgument
) -> ParitySample:
    """Return random training rows, or synthetic rows if `data` is None and the source is gone."""
    input_format, rng = summary.model.input, np.random.default_rng(0)
    if isinstance(input_format, TensorFormat):
        return _create_tensor_sample(input_format, data, rng)
    row_count = min(
        max(MAX_VALUE_COUNT // math.prod(input_format.shape), MIN_ROW_COUNT), MAX_ROW_COUNT
    )
    with directory.open_for_reading() as storage:
        record, subsets = storage.load_metadata().data, storage.load_arrays(ArrayKey.SPLIT)["parts"]
    try:
        dataset = load_run_dataset(record, summary.data.fingerprint, data)
    except InputError as error:
        if data is not None:
            raise
        if isinstance(input_format, TableFormat):
            values = input_format.create_synthetic_inputs(row_count, rng)
        else:
            assert isinstance(input_format, PixelFormat)
            shape = (row_count, *input_format.shape)
            values = rng.uniform(*input_format.raw_range, shape).astype("float32")
        return ParitySample([values], synthetic_reason=str(error))
    rows = rng.permutation(np.flatnonzero(subsets == TRAIN))[:row_count]
    paths = [dataset.paths[row].absolute() for row in rows] if dataset.paths else []
    return ParitySample([input_format.recover_raw(dataset.inputs[rows])], paths)


def read_original_image(path: Path, pixels: PixelFormat) -> np.ndarray:
    """Decode a file as an export's contract says: to raw float32 values, without resizing it."""
    with image_files.open_image(path) as image:
        upright = image_files.load_upright(image, pixels)
        full_size = replace(pixels, height=upright.height, width=upright.width)
        if image.format in ("JPEG", "MPO"):  # already decoded, possibly at a reduced size
            return pixels.recover_raw(image_files.resize_image(upright, full_size))
    if pixels.is_format_1:
        return pixels.recover_raw(format_1.read_image(path, full_size))
    return pixels.recover_raw(image_files.read_image(path, full_size, check_range=False))


def check_parity(format: str, summary: Summary, outputs: ParityOutputs) -> tuple[float, int]:
    """Compare an export's outputs with those of best.keras and its calibrator.

    Returns:
        The largest score difference, and the number of rows that are so near the decision
        boundary that their decisions differ.

    Raises:
        RunError: A difference exceeds its tolerance.
    """
    assert summary.calibrator
    scores = outputs.scores if outputs.file_scores is None else outputs.file_scores
    calibrated = summary.calibrator.apply(outputs.scores)
    for name, actual, expected, tolerance in (
        ("scores", outputs.scores, outputs.expected, SCORE_TOLERANCE),
        ("probabilities", outputs.probabilities, calibrated, SCORE_TOLERANCE),
        ("scores for the original files", scores, outputs.expected, RESIZED_SCORE_TOLERANCE),
    ):
        if not (difference := float(np.abs(actual - expected).max())) <= tolerance:
            raise RunError(
                f"The {format} model's {name} are up to {difference:.2g} from those of "
                f"best.keras, and the tolerance is {tolerance:g}. It was not written."
            )
    is_changed = summary.task.predict_labels(scores) != summary.task.predict_labels(
        outputs.expected
    )
    return difference, int(is_changed.reshape(len(scores), -1).any(axis=1).sum())


def _create_tensor_sample(
    tensor_format: TensorFormat, data: DataArgument, rng: np.random.Generator
) -> ParitySample:
    """Take the first rows of `data`, or else create rows."""
    if data is None:
        arrays = [_create_synthetic_tensor(spec, rng) for spec in tensor_format.tensors]
        return ParitySample(arrays, synthetic_reason="a run from save_run records no source.")
    return ParitySample([array[:MAX_ROW_COUNT] for array in read_tensors(data, tensor_format)[0]])


def _create_synthetic_tensor(spec: TensorSpec, rng: np.random.Generator) -> np.ndarray:
    """Values from 0 to 1 are also valid as ids, which some models take as floats."""
    shape = (MIN_ROW_COUNT, *(size or SYNTHETIC_AXIS_SIZE for size in spec.shape))
    if spec.dtype == "string":
        return rng.choice(np.array(["a", "the"], object), shape)
    values = rng.random(shape)
    return (values if "float" in spec.dtype else values.round()).astype(spec.dtype)
