"""Random transforms of a batch of images, inside the compiled step."""

import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from fbeta_tuner.tasks.base import Tensor

# On a CPU, this many images of a batch share one transform, so that a gather copies long rows.
CPU_GROUP_SIZE = 16
BRIGHTNESS_RANGE = 64  # the largest change of the normalized pixels at a contrast of 1


class Augmentation(NamedTuple):
    """The largest magnitude of each transform: scalars, which the step receives as tensors.

    Attributes:
        shift: The translation, as a fraction of each side.
        rotation: The angle in degrees.
        zoom: The relative change of each side.
        contrast: The relative change of the contrast, which also scales the brightness change.
        erase: The sides of a gray box on half of the images, as a fraction of the image's sides.
        mix: The fraction of the images that are mixed with another, by CutMix or mixup.
        horizontal_flip: The probability of a horizontal flip.
        vertical_flip: The probability of a vertical flip.
    """

    shift: Tensor = 0.0
    rotation: Tensor = 0.0
    zoom: Tensor = 0.0
    contrast: Tensor = 0.0
    erase: Tensor = 0.0
    mix: Tensor = 0.0
    horizontal_flip: Tensor = 0.0
    vertical_flip: Tensor = 0.0

    def scale_magnitudes(self, factor: float) -> "Augmentation":
        """Return a copy with everything but the flips multiplied by `factor`."""
        names = ("shift", "rotation", "zoom", "contrast", "erase", "mix")
        return self._replace(**{name: getattr(self, name) * factor for name in names})


def augment_images(
    images: Tensor, augmentation: Augmentation, seed: keras.random.SeedGenerator, group_size: int
) -> Tensor:
    """Warp, adjust and partly erase a batch.

    Args:
        images: Normalized pixels of any dtype, shape (batch_size, height, width, channels).
        augmentation: The magnitudes. If all are 0, the pixels do not change.
        seed: The source of the random numbers.
        group_size: The largest number of consecutive images that share one transform.

    Returns:
        Float32 pixels in the same shape.
    """
    count, height, width, channels = images.shape
    group_size = math.gcd(count, group_size, max(1, count // 8))
    group_count = count // group_size
    draws = ops.unstack(keras.random.uniform((13, group_count, 1, 1), -1, 1, "float32", seed))
    # A group's images become the channels of one image, with the shape (height, width, depth).
    pixels = ops.reshape(ops.cast(images, "float32"), (group_count, group_size, -1, channels))
    mean = ops.mean(pixels)
    pixels = ops.reshape(ops.transpose(pixels, (0, 2, 1, 3)), (-1, group_size * channels))
    rows, columns = _compute_source_coordinates(height, width, augmentation, draws[:7])
    gain_draw, offset_draw, is_erased, fill, *corner = draws[7:]
    is_kept = 1 - _create_box(height, width, augmentation.erase, *corner) * _as_float(is_erased > 0)
    gain, offset = gain_draw * augmentation.contrast, offset_draw * augmentation.contrast
    offset = (offset * BRIGHTNESS_RANGE - gain * mean) * is_kept + (fill + 1) * 127.5 * (
        1 - is_kept
    )
    pixels = _interpolate_pixels(pixels, rows, columns, (1 + gain) * is_kept)
    pixels = ops.reshape(
        pixels + ops.reshape(offset, (-1, 1)), (group_count, -1, group_size, channels)
    )
    return ops.reshape(ops.transpose(pixels, (0, 2, 1, 3)), (count, height, width, channels))


def mix_images(
    images: Tensor, fraction: Tensor, seed: keras.random.SeedGenerator
) -> tuple[Tensor, Tensor]:
    """Mix `fraction` of the images with their predecessor: half by CutMix, half by mixup.

    Returns:
        The images, and the predecessor's weight in each of them, shape (batch_size,).
    """
    count, height, width, _ = images.shape
    is_mixed, is_cut, weight, *corner = ops.unstack(
        keras.random.uniform((5, count, 1, 1), -1, 1, "float32", seed)
    )
    weight = (weight + 1) / 4
    mask = ops.where(is_cut > 0, _create_box(height, width, ops.sqrt(weight), *corner), weight)
    mask = mask * _as_float(is_mixed + 1 < 2 * fraction)
    mixed = images + (ops.roll(images, 1, axis=0) - images) * mask[..., None]
    return mixed, ops.mean(mask, axis=(1, 2))


def _as_float(condition: Tensor) -> Tensor:
    return ops.cast(condition, "float32")


def _create_axes(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the row indices, shape (height, 1), and the column indices, shape (width,)."""
    return (
        ops.convert_to_tensor(np.arange(height, dtype="float32")[:, None]),
        ops.convert_to_tensor(np.arange(width, dtype="float32")),
    )


def _create_box(height: int, width: int, side: Tensor, top: Tensor, left: Tensor) -> Tensor:
    """Return a mask of a box with the relative `side`. `top` and `left` are from -1 to 1."""
    masks = []
    for axis, size, draw in zip(
        _create_axes(height, width), (height, width), (top, left), strict=True
    ):
        length = ops.round(side * size)
        position = axis - ops.floor((draw + 1) / 2 * (size + 1 - length))
        masks.append(_as_float((position >= 0) & (position < length)))
    return masks[0] * masks[1]


def _compute_source_coordinates(
    height: int, width: int, augmentation: Augmentation, draws: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the row and column that each output pixel reads, shape (groups, height, width)."""
    centered, shifts = [], []
    flips = (augmentation.vertical_flip, augmentation.horizontal_flip)
    for index, (axis, size) in enumerate(
        zip(_create_axes(height, width), (height, width), strict=True)
    ):
        zoom, flip, shift = draws[3 * index : 3 * index + 3]
        sign = 1 - 2 * _as_float(flip + 1 < 2 * flips[index])
        centered.append((axis - (size - 1) / 2) * ((1 + zoom * augmentation.zoom) * sign))
        # A shift by whole pixels does not blur the image.
        shifts.append(ops.round(shift * augmentation.shift * size) + (size - 1) / 2)
    angle = draws[6] * augmentation.rotation * (math.pi / 180)
    (y, x), cos, sin = centered, ops.cos(angle), ops.sin(angle)
    rows, columns = cos * y + shifts[0] - sin * x, sin * y + shifts[1] + cos * x
    return ops.clip(rows, 0.0, height - 1.0), ops.clip(columns, 0.0, width - 1.0)


def _interpolate_pixels(pixels: Tensor, rows: Tensor, columns: Tensor, gain: Tensor) -> Tensor:
    """Sample `pixels`, shape (groups * height * width, depth), bilinearly, times `gain`."""
    group_count, height, width = rows.shape
    top = ops.minimum(ops.floor(rows), max(height - 2.0, 0.0))
    left = ops.minimum(ops.floor(columns), max(width - 2.0, 0.0))
    down, right = rows - top, columns - left
    starts = np.arange(group_count, dtype="int32")[:, None, None] * (height * width)
    corner = (
        ops.cast(top, "int32") * width + ops.cast(left, "int32") + ops.convert_to_tensor(starts)
    )
    terms = [
        ops.take(pixels, ops.reshape(corner + (row_offset + column_offset), (-1,)), axis=0)
        * ops.reshape(row_weight * column_weight, (-1, 1))
        for row_offset, row_weight in ((0, (1 - down) * gain), (width * (height > 1), down * gain))
        for column_offset, column_weight in ((0, 1 - right), (int(width > 1), right))
    ]
    return terms[0] + terms[1] + terms[2] + terms[3]
