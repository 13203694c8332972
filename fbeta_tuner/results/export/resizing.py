"""Pillow's antialiased bilinear resize, as operations that every export format has."""

from keras import ops

from fbeta_tuner.data.pixels import NORMALIZED_MAX, PixelFormat
from fbeta_tuner.tasks.base import Tensor

_BASE = 2**11  # Pillow's weights have 22 fractional bits, which are two such digits


def resize_pixels(raw: Tensor, pixels: PixelFormat) -> Tensor:
    """Resize images as `data.image_files.read_image` does.

    Args:
        raw: Raw values, of shape (N, height, width, channels) for any height and width.
        pixels: The input format of best.keras.

    Returns:
        Raw values, of shape (N, *pixels.shape).
    """
    if pixels.clip_min is not None:  # a fill value such as -9999 must not spread to its neighbors
        raw = ops.clip(raw, *pixels.recover_raw([0, NORMALIZED_MAX]).tolist())
    if not pixels.is_identity or pixels.clip_min is not None:
        return _resize_axes(raw, pixels.shape, should_round=False)
    # Pillow rounds 8-bit values after each pass, so the order of the two passes matters.
    _, height, width, channels = ops.shape(raw)
    excess_height, excess_width = height - pixels.height, width - pixels.width
    is_vertical_first = ops.cast(excess_height > ops.maximum(2 * excess_width, 0), "int32")
    # In place of a conditional, which few accelerators have, the unused order gets one pixel.
    is_horizontal_first = 1 - is_vertical_first
    upright, transposed = (
        raw[:, : 1 + is_used * height, : 1 + is_used * width]
        for is_used in (is_horizontal_first, is_vertical_first)
    )
    upright = _resize_axes(upright, pixels.shape, should_round=True)
    transposed_shape = (pixels.width, pixels.height, channels)
    transposed = _resize_axes(ops.swapaxes(transposed, 1, 2), transposed_shape, should_round=True)
    weight = ops.cast(is_vertical_first, "float32")
    return weight * ops.swapaxes(transposed, 1, 2) + (1 - weight) * upright


def _resize_axes(images: Tensor, shape: tuple[int, int, int], should_round: bool) -> Tensor:
    """Resize `images` to (N, *shape): horizontally, and then vertically."""
    x = _resize_last_axis(ops.transpose(images, (0, 3, 1, 2)), shape[1], should_round)
    x = _resize_last_axis(ops.transpose(x, (0, 1, 3, 2)), shape[0], should_round)
    return ops.reshape(ops.transpose(x, (0, 3, 2, 1)), (-1, *shape))


def _resize_last_axis(x: Tensor, output_size: int, should_round: bool) -> Tensor:
    """Multiply by the filter matrix. For 8-bit values, every sum is an exact float32 integer."""
    *leading_sizes, input_size = ops.shape(x)
    rows = ops.reshape(x, (-1, input_size))
    high, low = (ops.matmul(rows, digits) for digits in _compute_weights(input_size, output_size))
    resized = (high + low / _BASE) / _BASE
    if should_round:  # but not at the training size, where fractions must pass unchanged
        is_resized = ops.minimum(ops.abs(ops.cast(input_size - output_size, "float32")), 1.0)
        rounded = ops.floor((high + ops.floor(low / _BASE)) / _BASE + 0.5)
        resized = is_resized * rounded + (1 - is_resized) * resized
    return ops.reshape(resized, (*leading_sizes, output_size))


def _compute_weights(input_size: Tensor, output_size: int) -> tuple[Tensor, Tensor]:
    """Return triangle filters, widened by the reduction factor, as two digits in base `_BASE`.

    Each digit has shape (input_size, output_size).
    """
    # Positions are in units of 1 / (2 * output_size) input pixels, which makes them integers.
    input_centers = (2 * ops.arange(input_size, dtype="int32")[:, None] + 1) * output_size
    output_centers = (2 * ops.arange(output_size, dtype="int32") + 1) * input_size
    radius = 2 * ops.maximum(ops.cast(input_size, "float32"), output_size)
    heights = ops.relu(radius - ops.abs(ops.cast(input_centers - output_centers, "float32")))
    totals = ops.sum(heights, axis=0, keepdims=True)
    high = ops.floor(heights * _BASE / totals + 0.5)
    # The product may exceed the 24 bits of a float32.
    products = ops.cast(high, "int32") * ops.cast(totals, "int32")
    remainders = ops.cast(ops.cast(heights, "int32") * _BASE - products, "float32")
    return high, ops.floor(remainders * _BASE / totals + 0.5)
