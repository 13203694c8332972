"""How format 1 runs read their data, where that differs from new runs.

Such a run is tied to its data by a fingerprint, and its model takes 8-bit pixels, so the behavior
of this module must never change. `ReadOptions.is_format_1` covers tables and array keys.
"""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fbeta_tuner.data import image_files
from fbeta_tuner.data.decode import DecodePlan, DecodeRequest, choose_shape, decode_cached
from fbeta_tuner.data.image_files import ImageHeader
from fbeta_tuner.data.normalization import ImageData
from fbeta_tuner.data.pixels import UNIT_RANGE_MAX, PixelFormat, measure_extremes
from fbeta_tuner.data.readers import directories, registry
from fbeta_tuner.data.readers.names import FORMAT_1_SUBSET_WORDS
from fbeta_tuner.data.readers.tree import scan_directory
from fbeta_tuner.data.source import TRAIN, ReadOptions, Source

_MIN_INTEGER_RANGE = 32  # a smaller float maximum was itself the white level


def read_directory(path: Path, options: ReadOptions) -> Source:
    """Read class directories, with split directories only directly below `path`."""
    root, splits = scan_directory(path), []
    for child in root.children:
        words = FORMAT_1_SUBSET_WORDS.keys() & re.findall("[a-z]+", child.path.name.lower())
        if len(subsets := {FORMAT_1_SUBSET_WORDS[word] for word in words}) == 1:
            splits.append((child, subsets.pop()))
    has_classes = any(child.children for child, subset in splits if subset == TRAIN)
    others = [child for child in root.populated if child not in dict(splits)]
    if not has_classes or (len(splits) == 1 and others):
        splits = [(root, TRAIN)]
    return directories.create_source(root, [(s, directories.list_classes(d)) for d, s in splits])


READERS = tuple(
    replace(reader, read=read_directory) if reader is directories.READER else reader
    for reader in registry.READERS
)


def normalize_label(label: str) -> str:
    """Return the class name for `label`, with inner whitespace kept."""
    return unicodedata.normalize("NFC", label.strip())


def normalize_arrays(blocks: list[np.ndarray]) -> ImageData:
    """Quantize `blocks` to 8 bits, on the scale that their largest value implies."""
    white = _infer_white(blocks)
    images = np.array(
        [_quantize_pixels(image, white) for block in blocks for image in block], order="C"
    )
    height, width, channels = images.shape[1:]
    digest = hashlib.sha256(images.data).hexdigest()
    return ImageData(images, PixelFormat(height, width, channels, white), digest)


def decode_files(request: DecodeRequest) -> ImageData:
    """Decode files to 8 bits, on the scale that their largest value implies."""
    return decode_cached(request, _read_header, _plan_decoding, _decode_image)


def read_image(path: Path, pixels: PixelFormat) -> np.ndarray:
    """Decode a file to a uint8 array of shape `pixels.shape`."""
    with image_files.open_image(path) as image:
        return _decode_image(image, path, pixels)


def _decode_image(image: Image.Image, path: Path, pixels: PixelFormat) -> np.ndarray:
    upright = image_files.load_upright(image, pixels)
    if upright.mode[0] in "IF":
        upright = Image.fromarray(_convert_values(np.asarray(upright), pixels))
    return image_files.resize_image(upright, pixels, background="white")


def convert_array(image: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """Quantize one image for prediction. Raise ValueError if its values are on an unknown scale."""
    if image.dtype.kind in "iu" and pixels.white == 1 and image.max() == 1:  # a mask
        image = image.astype(bool)
    if image.min() < -0.01:
        raise ValueError(f"has values down to {image.min():g}, but the model takes none below 0")
    return _convert_values(image, pixels)


def _convert_values(values: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """Quantize one image by the run's white level if that suits it, or else by its own maximum."""
    if values.dtype == np.uint8:
        return values
    white = _infer_white([values])
    if (pixels.white > 255 and white > 1) or 1 < pixels.white < _MIN_INTEGER_RANGE:
        white = pixels.white
        if errors := pixels.deep_file_format.find_range_errors(np.nan_to_num(values)[None]):
            raise ValueError(errors[0])
    return _quantize_pixels(values, white)


def _read_header(image: Image.Image, path: Path) -> ImageHeader:
    is_transposed = image.format != "PNG" and image_files.is_transposed(image)
    width, height = image.size[::-1] if is_transposed else image.size
    is_deep = image.mode[0] in "IF"
    peak = measure_extremes(np.nanmax(np.asarray(image), keepdims=True)) if is_deep else None
    return ImageHeader(height, width, image_files.is_grayscale(image), peak)


def _plan_decoding(request: DecodeRequest, headers: list[ImageHeader]) -> DecodePlan:
    peak = max((float(h.extremes.maximum[0]) for h in headers if h.extremes), default=255)
    white = peak if UNIT_RANGE_MAX < peak < _MIN_INTEGER_RANGE else _round_white(peak, True)
    return DecodePlan(PixelFormat(*choose_shape(request, headers), white))


def _infer_white(arrays: Iterable[np.ndarray]) -> float:
    deep = [array for array in arrays if array.dtype != np.uint8]
    peak = max((float(array.max()) for array in deep), default=255)
    return _round_white(peak, all(array.dtype.kind in "fb" for array in deep))


def _round_white(peak: float, is_float: bool) -> float:
    if is_float and peak <= UNIT_RANGE_MAX:
        return 1.0
    return 255.0 if peak < 256 else 2.0 ** math.ceil(math.log2(peak + 1)) - 1


def _quantize_pixels(values: np.ndarray, white: float) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    scaled = np.nan_to_num(values.astype(np.float32)) * (255 / white)
    return scaled.round().clip(0, 255).astype(np.uint8)
