"""The mapping between the user's raw pixel values and the normalized pixels that models see."""

from __future__ import annotations

import math
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fbeta_tuner.utils.errors import InputError

DEFAULT_SIDE = 64  # of the images that the CNN sees, unless data.size is set
NORMALIZED_MAX = 255.0
UNIT_RANGE_MAX = 1.1  # resampling makes values from 0 to 1 overshoot slightly
MAX_STANDARDIZED_PEAK = 16.0  # standard deviations
# An image is refused if it exceeds the training range by this fraction of that range's width,
MAX_RANGE_EXCESS = 0.75
# or if its peak is this many times lower than that of every training image.
MAX_PEAK_RATIO = 8.0
# Up to this fraction of an image's values, and at least 2, may be hot or dead pixels.
ISOLATED_FRACTION = 0.001
ROUNDING_TOLERANCE = 1e-4  # covers the float32 error of k / 255 * 255
BLOCK_VALUE_COUNT = 1_000_000  # values converted at a time, which bounds temporary memory


@dataclass(frozen=True)
class PixelFormat:
    """The input of best.keras: normalized = clip(raw * scale + offset, clip_min, clip_max).

    The fields are the keys of `model.input` in summary.json, in every run format.

    Attributes:
        white: The value in an array or deep image file that maps to 255.
        clip_min: Lower bound in normalized units, or None. `clip_max` is the upper bound.
        min_value: Lower end of the raw training range. `max_value` is the upper end, which is
            None in a format 1 run: its best.keras takes 0 to 255, whatever `white` is.
        min_peak: The smallest maximum magnitude of a non-constant training image.
        fill_value: A no-data value such as -9999, which is outside the training range but valid.
    """

    noun: ClassVar[str] = "image"
    is_table: ClassVar[bool] = False

    height: int
    width: int
    channels: int
    white: float = NORMALIZED_MAX
    scale: float = 1.0
    offset: float = 0.0
    clip_min: float | None = None
    clip_max: float | None = None
    min_value: float = 0.0
    max_value: float | None = None
    min_peak: float = 0.0
    fill_value: float | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image."""
        return (self.height, self.width, self.channels)

    @property
    def is_identity(self) -> bool:
        """Whether `scale` and `offset` leave values unchanged."""
        return self.scale == 1 and self.offset == 0

    @property
    def is_format_1(self) -> bool:
        """Whether this belongs to a format 1 run."""
        return self.max_value is None

    @property
    def raw_range(self) -> tuple[float, float]:
        """The range of raw values that best.keras was trained on."""
        return (self.min_value, NORMALIZED_MAX if self.max_value is None else self.max_value)

    @property
    def deep_file_format(self) -> PixelFormat:
        """The scaling of deep image files, which differs if best.keras takes 8-bit values."""
        if not self.is_identity or self.white == NORMALIZED_MAX:
            return self
        scale = NORMALIZED_MAX / self.white
        return replace(
            self, scale=scale, clip_min=0.0, clip_max=NORMALIZED_MAX, max_value=self.white
        )

    def format_range(self) -> str:
        """Return `raw_range` as text, such as "0 to 4095"."""
        return "{:g} to {:g}".format(*self.raw_range)

    def format_contract(self) -> str:
        """Return the shape and the range of raw values as one line of text."""
        return "shape (N, {}, {}, {}), values from {}".format(*self.shape, self.format_range())

    def serialize(self) -> dict[str, Any]:
        """Return the JSON form."""
        return asdict(self)

    def normalize(self, raw: ArrayLike) -> NDArray[np.float32]:
        """Return the normalized float32 pixels for raw values of any shape."""
        with np.errstate(over="ignore"):  # fill values such as -3.4e38 are clipped below
            values = np.asarray(raw, np.float32) * np.float32(self.scale) + np.float32(self.offset)
        return values if self.clip_min is None else values.clip(self.clip_min, self.clip_max)

    def recover_raw(self, normalized: ArrayLike) -> NDArray[np.float32]:
        """Return float32 raw values that best.keras maps to `normalized`, in the same shape."""
        values = np.asarray(normalized, np.float32)
        if self.is_identity:
            return values
        return (values - np.float32(self.offset)) / np.float32(self.scale)

    def compare_extremes(self, extremes: Extremes) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of images whose values are far too large, and far too small."""
        low, high = self.raw_range
        if self.fill_value is not None:
            extremes = extremes.exclude_value(self.fill_value, default=low)
        margin = MAX_RANGE_EXCESS * (high - low)
        # Negative values are a stronger sign of rescaling if training had none.
        lower_margin = margin if low else margin / 3
        is_too_large = (extremes.low < low - lower_margin) | (extremes.high > high + margin)
        is_too_small = extremes.peak * MAX_PEAK_RATIO < self.min_peak
        return is_too_large, is_too_small & (extremes.maximum > extremes.minimum)

    def find_range_errors(self, raw: np.ndarray) -> dict[int, str]:
        """Find images whose values are not finite or are far outside the training range.

        Each image is judged by its own values. Isolated hot pixels are accepted.

        Args:
            raw: Raw values, of shape (row_count, ...).

        Returns:
            The reason for each refused row index.
        """
        extremes = measure_extremes(raw)
        is_refused, is_too_small = self.compare_extremes(extremes)
        if self.is_identity:
            # A dark 8-bit image consists of integers. Fractions indicate rescaled input.
            is_unit = (extremes.peak <= UNIT_RANGE_MAX) & (extremes.maximum > extremes.minimum)
            is_refused |= is_too_small & is_unit
            is_standardized = (extremes.minimum < 0) & (extremes.peak < MAX_STANDARDIZED_PEAK)
            is_8_bit = self.clip_min is None
            for row in np.flatnonzero(is_too_small | ((is_unit | is_standardized) & is_8_bit)):
                is_refused[row] |= bool((raw[row] % 1).any())
        else:
            is_refused |= is_too_small
        errors = {
            row: f"values run from {extremes.minimum[row]:g} to {extremes.maximum[row]:g}, but "
            f"the model takes {self.format_range()}, as in training"
            for row in np.flatnonzero(is_refused).tolist()
        }
        non_finite_rows = np.flatnonzero(~np.isfinite(extremes.peak)).tolist()
        return errors | dict.fromkeys(non_finite_rows, "contains NaN or infinite values")

    def check_range(self, raw: ArrayLike, name: str = "images") -> None:
        """Refuse a batch that has an image far outside the training range.

        Args:
            raw: Raw values, of shape (row_count, ...).
            name: The name of the batch in the message.

        Raises:
            InputError: `find_range_errors` found a row. The message names both ranges.
        """
        values = np.asarray(raw)
        if values.size and (errors := self.find_range_errors(values)):
            row = min(errors)
            raise InputError(
                f"{name}[{row}]: {errors[row]} ({len(errors)} of {len(values)} images). "
                "Pass values on the scale of the training data."
            )


@dataclass(frozen=True)
class Extremes:
    """Per-image statistics, each of shape (row_count,).

    `low` and `high` omit isolated pixels. `second_minimum` and `second_maximum` are the next
    distinct values, if the image has any and is deeper than 8 bits.
    """

    minimum: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    maximum: NDArray[np.float64]
    second_minimum: NDArray[np.float64]
    second_maximum: NDArray[np.float64]

    @property
    def peak(self) -> NDArray[np.float64]:
        """The largest magnitude in each image."""
        return np.maximum(np.abs(self.minimum), np.abs(self.maximum))

    def exclude_value(self, value: float, default: float) -> Extremes:
        """Return the statistics without `value`, or `default` for an image with no other value."""

        def substitute(column: np.ndarray, other: np.ndarray | float) -> np.ndarray:
            return np.where(np.isclose(column, value, rtol=1e-6, atol=0), other, column)

        minimum = substitute(substitute(self.minimum, self.second_minimum), default)
        maximum = substitute(substitute(self.maximum, self.second_maximum), default)
        low, high = substitute(self.low, minimum), substitute(self.high, maximum)
        return replace(self, minimum=minimum, low=low, high=high, maximum=maximum)

    def __getitem__(self, rows: np.ndarray) -> Extremes:
        return Extremes(*(column[rows] for column in astuple(self)))

    @staticmethod
    def concatenate(items: list[Extremes]) -> Extremes:
        """Join the statistics of several batches."""
        return Extremes(*np.concatenate([astuple(item) for item in items], axis=1))


def measure_extremes(raw: np.ndarray) -> Extremes:
    """Return the extremes of each image in `raw`, of shape (row_count, ...)."""
    value_count = math.prod(raw.shape[1:])
    channel_count = raw.shape[3] if raw.ndim == 4 else 1
    isolated_count = max(2 * channel_count, int(value_count * ISOLATED_FRACTION))
    rank = min(isolated_count, (value_count - 1) // 4)
    statistics = np.empty((6, len(raw)))
    step = max(1, BLOCK_VALUE_COUNT // value_count)
    for start in range(0, len(raw), step):
        block = raw[start : start + step].reshape(-1, value_count)
        if block.dtype.itemsize == 1:  # 8 bits leave no room for outliers
            minimum, maximum = block.min(axis=1), block.max(axis=1)
            statistics[:, start : start + step] = (
                minimum,
                minimum,
                maximum,
                maximum,
                minimum,
                maximum,
            )
        else:  # NumPy's vectorized sort is faster than a partition at four ranks
            block, rows = np.sort(block), np.arange(len(block))
            statistics[:, start : start + step] = (
                *block[:, [0, rank, -1 - rank, -1]].T,
                block[rows, (block > block[:, :1]).argmax(axis=1)],
                block[rows, (block == block[:, -1:]).argmax(axis=1) - 1],
            )
    return Extremes(*statistics)
