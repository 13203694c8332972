"""Conversion of labelled images to the pixel format of a saved run, by the rules of `predict`."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fbeta_tuner.data.decode import read_files
from fbeta_tuner.data.decode_errors import raise_decode_errors
from fbeta_tuner.data.hashing import hash_buffers, hash_images
from fbeta_tuner.data.normalization import ImageData
from fbeta_tuner.data.pixels import ROUNDING_TOLERANCE, PixelFormat
from fbeta_tuner.data.prediction_inputs import InputReader
from fbeta_tuner.data.source import ProgressTracker


def convert_images(
    blocks: list[np.ndarray | list[Path]], pixels: PixelFormat, track: ProgressTracker
) -> ImageData:
    """Return the normalized pixels of `blocks`: as uint8 if that is exact, otherwise as float32.

    Args:
        blocks: Lists of files, or raw arrays of shape (rows, height, width, channels).
        pixels: The run's format.
        track: Wraps the loop in a progress bar.

    Raises:
        InputError: Images are unreadable, or far outside the run's training range.
    """
    reader, row_count = InputReader(pixels), sum(map(len, blocks))
    named_images = itertools.chain.from_iterable(
        read_files(reader.read_file, block, reader.errors)
        if isinstance(block, list)
        else reader.read_input(block)
        for block in blocks
    )
    images = np.empty((row_count, *pixels.shape), np.uint8)
    for row, (_, raw) in enumerate(track(named_images, row_count, "Decoding images")):
        values = pixels.normalize(raw)
        if images.dtype == np.uint8:
            rounded = values.round().clip(0, 255)
            if np.abs(values - rounded).max() <= ROUNDING_TOLERANCE:
                values = rounded
            else:
                images = images.astype(np.float32)
        images[row] = values
    raise_decode_errors(reader.errors)
    source_hashes = np.concatenate(
        [hash_buffers(_read_bytes(b)) if isinstance(b, list) else hash_images(b) for b in blocks]
    )
    digest = hashlib.sha256(source_hashes.data).hexdigest()
    return ImageData(images, pixels, digest, source_hashes=source_hashes)


def _read_bytes(paths: list[Path]) -> Iterator[bytes]:
    return (path.read_bytes() for path in paths)
