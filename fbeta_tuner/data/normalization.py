"""Choice of the pixel scaling from the training images, and its application to arrays."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fbeta_tuner.data.hashing import Hashes, hash_images
from fbeta_tuner.data.pixels import (
    BLOCK_VALUE_COUNT,
    NORMALIZED_MAX,
    ROUNDING_TOLERANCE,
    UNIT_RANGE_MAX,
    Extremes,
    PixelFormat,
    measure_extremes,
)
from fbeta_tuner.data.source import SUBSET_NAMES, TEST, TRAIN, VALIDATION, Note, format_row_name
from fbeta_tuner.utils.errors import InputError, format_count

_UNIT_RANGE_MIN = -0.01  # resampling makes values from 0 to 1 undershoot slightly
_MIN_FILL_GAP = 8  # between a fill value and all other values, in widths of their range


@dataclass(frozen=True)
class ImageData:
    """Normalized images, their scaling, and a digest of their content.

    Attributes:
        source_hashes: A hash of each file or raw array, if its normalized pixels depend on the
            settings or on the other images.
    """

    images: np.ndarray
    pixels: PixelFormat
    digest: str
    notes: tuple[Note, ...] = ()
    source_hashes: Hashes | None = None


def normalize_arrays(
    blocks: list[np.ndarray], labels: np.ndarray, subsets: np.ndarray
) -> ImageData:
    """Fit the scaling to the training rows of `blocks`, and apply it to all rows.

    Args:
        blocks: Raw images, each of shape (rows, height, width, channels).
        labels: The class index of each row of the concatenated blocks.
        subsets: The subset of each row, in ascending order.

    Raises:
        InputError: The subsets are on different scales.
    """
    height, width, channels = blocks[0].shape[1:]
    extremes = Extremes.concatenate([measure_extremes(block) for block in blocks])
    training = extremes[subsets == TRAIN]
    if all(block.dtype == np.uint8 for block in blocks) and training.maximum.max() > 1:
        min_peak = _get_min_peak(training)
        pixels = PixelFormat(height, width, channels, max_value=NORMALIZED_MAX, min_peak=min_peak)
        images = np.ascontiguousarray(np.concatenate(blocks))
    else:
        pixels = fit_pixel_format((height, width, channels), training, labels[subsets == TRAIN])
        images = convert_blocks(blocks, pixels)
    is_far, start = np.zeros(len(images), bool), 0
    for block in blocks:
        if subsets[start] != TRAIN:
            is_far[start:][list(pixels.find_range_errors(block))] = True
        start += len(block)
    notes = report_outliers(
        pixels, extremes, is_far, subsets, lambda row: format_row_name(subsets, row)
    )
    source_hashes = None
    if pixels.raw_range not in ((0, 1), (0, NORMALIZED_MAX)):
        source_hashes = np.concatenate([hash_images(block) for block in blocks])
    digest = hashlib.sha256(images.data).hexdigest()
    return ImageData(images, pixels, digest, tuple(notes), source_hashes)


def fit_pixel_format(
    shape: tuple[int, int, int], extremes: Extremes, labels: np.ndarray
) -> PixelFormat:
    """Choose the scaling from the training images.

    The range is the conventional one that covers the data (0 to 1, 0 to 255, or 0 to 2**bits - 1),
    or else the data's own. Outliers are clipped. They are judged within each class, so that a rare
    bright class or a small bright feature widens the range and a hot pixel does not. A fill
    value is clipped to a level of its own beside the other values.

    Args:
        shape: The shape of one image.
        extremes: The statistics of the training images.
        labels: Their class indices, of shape (row_count,).
    """
    if (fill_value := _find_fill_value(extremes, labels)) is not None:
        is_varying = extremes.maximum > extremes.minimum
        extremes, labels = extremes[is_varying].exclude_value(fill_value, 0), labels[is_varying]
    body_low = -_compute_typical_maximum(-extremes.low, labels)
    body_high = _compute_typical_maximum(extremes.high, labels)
    high = _find_upper_bound(extremes.maximum, labels, min(body_low, 0), body_high)
    low = -_find_upper_bound(-extremes.minimum, labels, -max(body_high, 0), -body_low)
    if fill_value is not None:
        low, high = (2 * low - high, high) if fill_value < low else (low, 2 * high - low)
    black, white = _round_range(low, high)
    scale = NORMALIZED_MAX / (white - black)
    return PixelFormat(
        *shape,
        white=white,
        scale=scale,
        offset=0.0 - black * scale,
        clip_min=0.0,
        clip_max=NORMALIZED_MAX,
        min_value=black,
        max_value=white,
        min_peak=min(_get_min_peak(extremes), max(abs(black), abs(white))),
        fill_value=fill_value,
    )


def report_outliers(
    pixels: PixelFormat,
    extremes: Extremes,
    is_far: np.ndarray,
    subsets: np.ndarray,
    get_name: Callable[[int], object],
) -> list[Note]:
    """Return a note on the images that `pixels` clips.

    Args:
        pixels: The scaling that was fitted to the training images.
        extremes: The statistics of all images.
        is_far: The mask of images that are far outside the training range.
        subsets: The subset of each image.
        get_name: Returns the name of the image at an index.

    Raises:
        InputError: Most of the validation or test images are on another scale.
    """
    for subset in (VALIDATION, TEST):
        is_member = subsets == subset
        if 2 * is_far[is_member].sum() > is_member.sum():
            raise InputError(
                f"data: all subsets must use the same pixel range, but the training images use "
                f"{pixels.format_range()} and the {SUBSET_NAMES[subset]} images run from "
                f"{extremes.minimum[is_member].min():g} to {extremes.maximum[is_member].max():g}."
            )
    low, high = pixels.raw_range
    margin = (UNIT_RANGE_MAX - 1) * (high - low)
    rows = np.flatnonzero((extremes.minimum < low - margin) | (extremes.maximum > high + margin))
    if not len(rows):
        return []
    text = (
        f"Clipped outlying values in {format_count(len(rows), 'image')} to {pixels.format_range()}."
    )
    return [Note(text, [get_name(row) for row in rows.tolist()])]


def get_full_scale(maximum: float) -> float:
    """Return the conventional upper end of a range from 0 that covers `maximum`."""
    if maximum == 0 or 1 / 16 < maximum <= UNIT_RANGE_MAX:
        return 1.0
    if maximum < 32 and maximum % 1:
        return 2.0 ** math.ceil(math.log2(maximum))
    return NORMALIZED_MAX if maximum < 256 else 2.0 ** math.ceil(math.log2(maximum + 1)) - 1


def convert_blocks(blocks: list[np.ndarray], pixels: PixelFormat) -> np.ndarray:
    """Concatenate and normalize `blocks`, as uint8 if that is exact and otherwise as float32."""
    step = max(1, BLOCK_VALUE_COUNT // math.prod(pixels.shape))
    chunks = [block[i : i + step] for block in blocks for i in range(0, len(block), step)]
    is_integral = all(
        np.abs(values - values.round()).max() <= ROUNDING_TOLERANCE
        for values in map(pixels.normalize, chunks)
    )
    dtype = np.uint8 if is_integral else np.float32
    images, start = np.empty((sum(map(len, blocks)), *pixels.shape), dtype), 0
    for values in map(pixels.normalize, chunks):
        images[start : start + len(values)] = values.round() if is_integral else values
        start += len(values)
    return images


def _find_fill_value(extremes: Extremes, labels: np.ndarray) -> float | None:
    """Return a value far from all others that fills regions of too many images to be an outlier."""
    varying = extremes[extremes.maximum > extremes.minimum]
    if not len(varying.minimum):
        return None
    for value in (
        -_compute_typical_maximum(-extremes.low, labels),
        _compute_typical_maximum(extremes.high, labels),
    ):
        others = varying.exclude_value(value, 0)
        low, high = others.minimum.min(), others.maximum.max()
        if 0 < _MIN_FILL_GAP * (high - low) < max(low - value, value - high):
            return value
    return None


def _get_min_peak(extremes: Extremes) -> float:
    peaks = extremes.peak[extremes.maximum > extremes.minimum]
    return float(peaks.min()) if len(peaks) else 0.0


def _compute_typical_maximum(values: np.ndarray, labels: np.ndarray) -> float:
    """Return the largest of the classes' 90th percentiles of `values`."""
    order = np.lexsort((values, labels))
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    return float(values[order][starts + (counts - 1) * 9 // 10].max())


def _find_upper_bound(maxima: np.ndarray, labels: np.ndarray, base: float, body: float) -> float:
    """Return the largest per-image maximum that is not an outlier.

    `base` to `body` is the range of typical images without their isolated pixels.
    """
    typical = _compute_typical_maximum(maxima, labels)
    width = body - base
    extreme = maxima[maxima > body + 3 * width]
    if width > 0 and typical > body + 3 * width and extreme.min() == extreme.max():
        return body + width  # stuck pixels share one value, so clipping them loses nothing
    if typical <= base:  # most images are blank
        return float(maxima.max())
    return float(maxima[maxima <= typical + (typical - base)].max())


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Return the raw values that map to 0 and 255, for data from `low` to `high`."""
    if low >= _UNIT_RANGE_MIN and 0.5 < high <= UNIT_RANGE_MAX:
        return 0.0, 1.0
    if low < 0 or (high > NORMALIZED_MAX and low > high / 2):
        return (low, high) if high > low else (min(low, 0.0), max(high, 0.0))
    return 0.0, get_full_scale(high)
