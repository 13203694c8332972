"""Parallel decoding of image files into the disk cache, which is read as a memory map."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fbeta_tuner.data.decode_errors import raise_decode_errors
from fbeta_tuner.data.hashing import truncate_digests
from fbeta_tuner.data.image_files import ImageHeader, decode_image, open_image, read_header
from fbeta_tuner.data.normalization import (
    ImageData,
    fit_pixel_format,
    get_full_scale,
    report_outliers,
)
from fbeta_tuner.data.pixels import DEFAULT_SIDE, NORMALIZED_MAX, Extremes, PixelFormat
from fbeta_tuner.data.source import TRAIN, Note, ProgressTracker, format_items
from fbeta_tuner.utils.cache import load_cached_array
from fbeta_tuner.utils.errors import InputError, format_count
from fbeta_tuner.utils.files import write_array

_DECODER_VERSION = 4  # increment when decoding changes, to invalidate the cache
_HEADER_SAMPLE_COUNT = 32
_MAX_THREADS = 16
_FILES_PER_TASK = 32
_TASKS_PER_THREAD = 8  # bounds the number of decoded images in memory


@dataclass(frozen=True)
class DecodeRequest:
    """The files of a data set, and the settings that determine their pixels."""

    cache_key: str  # identifies the source, so that a changed file supersedes its cache entry
    paths: list[Path]
    labels: np.ndarray
    subsets: np.ndarray
    size: tuple[int, int] | None
    channels: int | None
    track: ProgressTracker


@dataclass(frozen=True)
class DecodePlan:
    """What is decided from the headers."""

    pixels: PixelFormat
    dtype: type[np.generic] = np.uint8
    notes: Sequence[Note] = ()


def decode_files(request: DecodeRequest) -> ImageData:
    """Return the files' normalized pixels, from the cache if no file has changed.

    Raises:
        InputError: Files are unreadable or on incompatible scales, or the disk is too small.
    """
    return decode_cached(request, read_header, _plan_decoding, decode_image)


def decode_cached(
    request: DecodeRequest,
    inspect: Callable[[Image.Image, Path], ImageHeader],
    create_plan: Callable[[DecodeRequest, list[ImageHeader]], DecodePlan],
    decode: Callable[[Image.Image, Path, PixelFormat], np.ndarray],
) -> ImageData:
    """Do the work of `decode_files`, with the three steps that depend on the run format."""
    paths = request.paths

    def inspect_file(path: Path) -> ImageHeader:
        with open_image(path) as image:
            return inspect(image, path)

    def decode_file(
        path: Path, pixels: PixelFormat, has_header: bool
    ) -> tuple[np.ndarray, bytes, ImageHeader | None]:
        content = path.read_bytes()
        with open_image(path, content) as image:
            header = None if has_header else inspect(image, path)
            # A digest of the bytes, which unlike pixels don't depend on the JPEG library.
            return decode(image, path, pixels), hashlib.sha256(content).digest(), header

    def write_images(
        array_path: Path, plan: DecodePlan, has_headers: bool
    ) -> tuple[list[bytes], list[ImageHeader]]:
        """Return the files' digests, and their headers unless the plan was made from all."""
        shape, errors = (len(paths), *plan.pixels.shape), dict[str, str]()
        _check_disk_space(array_path.parent, math.prod(shape) * np.dtype(plan.dtype).itemsize)
        digests, headers = list[bytes](), list[ImageHeader]()

        def iterate_images() -> Iterator[np.ndarray]:
            results = read_files(lambda p: decode_file(p, plan.pixels, has_headers), paths, errors)
            for image, digest, header in request.track(results, len(paths), "Decoding images"):
                digests.append(digest)
                headers.extend(filter(None, [header]))
                yield image if np.can_cast(image.dtype, plan.dtype) else image.round()
            raise_decode_errors(errors)

        write_array(array_path, shape, plan.dtype, iterate_images())
        return digests, headers

    def read_headers() -> list[ImageHeader]:
        errors: dict[str, str] = {}
        results = read_files(inspect_file, paths, errors)
        headers = list(request.track(results, len(paths), "Checking images"))
        if errors:  # decode the other files too, to name every unreadable one at once
            thumbnail = PixelFormat(1, 1, 1)
            list(read_files(lambda path: decode_file(path, thumbnail, True)[1], paths, errors))
            raise_decode_errors(errors)
        return headers

    def build_entry(array_path: Path) -> dict[str, Any]:
        # If a sample of the headers agrees, the rest probably do, and each file is opened once.
        sample_paths = paths[:: len(paths) // _HEADER_SAMPLE_COUNT + 1]
        sample = list(read_files(inspect_file, sample_paths, {}))
        assumed_plan = None
        if sample and all(not header.extremes and header == sample[0] for header in sample):
            assumed_plan = create_plan(request, sample)
            digests, headers = write_images(array_path, assumed_plan, has_headers=False)
        else:
            headers = read_headers()
        plan = create_plan(request, headers)
        if plan != assumed_plan:
            digests, _ = write_images(array_path, plan, has_headers=True)
        return {
            "pixels": plan.pixels.serialize(),
            "digest": hashlib.sha256(b"".join(digests)).hexdigest(),
            "file_hashes": truncate_digests(digests).tobytes().hex(),
            "notes": [(note, note.details) for note in plan.notes],
        }

    version = hashlib.sha256(bytes([_DECODER_VERSION]))
    version.update(request.labels.tobytes() + request.subsets.tobytes())
    for path in request.paths:
        version.update(_get_file_stamp(path))
    key = repr((request.cache_key, request.size, request.channels))
    cached = load_cached_array(
        "images", key, build_entry, version=version.digest(), lease_until_exit=False
    )
    metadata = cached.metadata
    notes = tuple(Note(text, details) for text, details in metadata["notes"])
    file_hashes = np.frombuffer(bytes.fromhex(metadata["file_hashes"]), "<u8")
    pixels = PixelFormat(**metadata["pixels"])
    return ImageData(cached.array, pixels, metadata["digest"], notes, file_hashes)


def read_files[T](
    read: Callable[[Path], T], paths: Sequence[Path], errors: dict[str, str]
) -> Iterator[T]:
    """Yield `read(path)` for each readable file, in order, using several threads.

    The reason for each failure is added to `errors`, by path.
    """

    def read_chunk(chunk: Sequence[Path]) -> list[T]:
        results = []
        for path in chunk:
            try:
                results.append(read(path))
            except Exception as error:  # Pillow's decoders raise errors of many types
                errors[str(path)] = getattr(error, "strerror", None) or str(error)
        return results

    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    chunks = [paths[i : i + _FILES_PER_TASK] for i in range(0, len(paths), _FILES_PER_TASK)]
    step = _TASKS_PER_THREAD * thread_count
    with ThreadPoolExecutor(thread_count) as executor:
        for start in range(0, len(chunks), step):
            for results in executor.map(read_chunk, chunks[start : start + step]):
                yield from results


def choose_shape(request: DecodeRequest, headers: list[ImageHeader]) -> tuple[int, int, int]:
    """Return the requested shape, or by default the median one at about `DEFAULT_SIDE`."""
    channels = request.channels or (1 if all(header.is_grayscale for header in headers) else 3)
    if request.size is not None:
        return (*request.size, channels)
    height, width = np.median([(header.height, header.width) for header in headers], axis=0)
    factor = DEFAULT_SIDE / math.sqrt(height * width)
    if factor < 1:  # a CNN can halve multiples of 8 repeatedly
        height, width = (8 * max(1, round(side * factor / 8)) for side in (height, width))
    return int(height), int(width), channels


def _plan_decoding(request: DecodeRequest, headers: list[ImageHeader]) -> DecodePlan:
    shape = choose_shape(request, headers)
    deep = {row: header.extremes for row, header in enumerate(headers) if header.extremes}
    if not deep:
        return DecodePlan(PixelFormat(*shape, max_value=NORMALIZED_MAX))
    rows, extremes = np.array(list(deep)), Extremes.concatenate(list(deep.values()))
    subsets = request.subsets[rows]
    is_fitted = subsets == TRAIN if (subsets == TRAIN).any() else np.ones(len(rows), bool)
    pixels = fit_pixel_format(shape, extremes[is_fitted], request.labels[rows][is_fitted])
    is_far = np.logical_or(*pixels.compare_extremes(extremes))
    notes = report_outliers(pixels, extremes, is_far, subsets, lambda i: request.paths[rows[i]])
    if len(deep) == len(headers):
        return DecodePlan(pixels, np.float32, notes)
    is_mostly_deep = 2 * len(deep) > len(headers)
    minority = [path for row, path in enumerate(request.paths) if (row in deep) != is_mostly_deep]
    mixture = (
        f"{format_count(len(deep), 'deep file')} beside {len(headers) - len(deep):,} of 8 bits"
    )
    if pixels.min_value < 0:
        raise InputError(
            f"data: {mixture}, with values from {pixels.format_range()}. Save all on one scale. "
            f"The less common type:{format_items(minority)}"
        )
    white = get_full_scale(pixels.white)
    notes.append(Note(f"{mixture}: 0 to {white:g} is scaled to 0 to 255.", minority))
    mixed_format = replace(PixelFormat(*shape, white), max_value=NORMALIZED_MAX)
    return DecodePlan(mixed_format, np.float32 if is_mostly_deep else np.uint8, notes)


def _check_disk_space(directory: Path, byte_count: int) -> None:
    if byte_count > shutil.disk_usage(directory).free:
        raise InputError(
            f"The decoded images need {byte_count / 1e9:.1f} GB, more than is free in {directory}. "
            "Lower data.size, or set FBETA_TUNER_CACHE to a directory on a larger disk."
        )


def _get_file_stamp(path: Path) -> bytes:
    """Return bytes that change whenever the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # reported when the file is read
        return b"missing"
    return repr((os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
