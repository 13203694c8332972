"""Reading of unlabelled inputs as the raw values that a run's best.keras takes."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from fbeta_tuner.data import format_1
from fbeta_tuner.data.decode import read_files
from fbeta_tuner.data.decode_errors import raise_decode_errors
from fbeta_tuner.data.image_files import read_image, resize_image, resize_values
from fbeta_tuner.data.pixels import BLOCK_VALUE_COUNT, PixelFormat
from fbeta_tuner.data.readers import csv_manifest
from fbeta_tuner.data.readers.arrays import read_image_arrays, validate_images
from fbeta_tuner.data.readers.tree import report_other_files, scan_directory
from fbeta_tuner.data.source import Note, ProgressTracker
from fbeta_tuner.utils.errors import InputError

Input = str | os.PathLike[str] | np.ndarray
NamedImage = tuple[str, np.ndarray]
IMAGES_PER_BATCH = 128
MIN_TRACKED_IMAGE_COUNT = 1000  # fewer are done before a progress bar is of use


@dataclass(frozen=True)
class InputBatch:
    """Consecutive usable inputs.

    Attributes:
        keys: The columns that identify each input in the predictions: lists or arrays, by name.
        values: What best.keras takes for them.
    """

    keys: dict[str, Any]
    values: Any


class BatchReader(Protocol):
    """Reads one kind of input for one call of `predict`."""

    @property
    def notes(self) -> list[Note]:
        """Messages on the inputs. Filled while iterating."""

    def read_batches(self, inputs: Any, track: ProgressTracker, /) -> Iterable[InputBatch]:
        """Validate `inputs` now, and return their batches lazily, without the unusable inputs."""

    def raise_errors(self, prefix: str = "") -> None:
        """Raise an InputError that starts with `prefix`, if any input was unusable."""


@dataclass
class InputReader:
    """Converts each image by `pixels` alone, so that no image affects another.

    Attributes:
        errors: The reason for each image that could not be used, by name. Filled while iterating.
        notes: On files that were skipped.
        image_count: The number of images in the items that `read_input` has validated.
    """

    pixels: PixelFormat
    path_column: str | None = None
    errors: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    image_count: int = 0

    def read_batches(
        self, inputs: Input | Sequence[Input], track: ProgressTracker
    ) -> Iterator[InputBatch]:
        """Return the images of one or several items of `read_input`, keyed by `path`."""
        if hasattr(inputs, "columns"):
            raise InputError("inputs: this run takes images, but got a DataFrame.")
        items = [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray) else list(inputs)
        images: Iterable[NamedImage] = itertools.chain(*[self.read_input(item) for item in items])
        if self.image_count >= MIN_TRACKED_IMAGE_COUNT:
            images = track(images, self.image_count, "Predicting")
        size = int(
            np.clip(4 * BLOCK_VALUE_COUNT // math.prod(self.pixels.shape), 1, IMAGES_PER_BATCH)
        )
        return (
            InputBatch({"path": [name for name, _ in batch]}, np.stack([x for _, x in batch]))
            for batch in itertools.batched(images, size)
        )

    def raise_errors(self, prefix: str = "") -> None:
        """Raise an InputError that names the images in `errors`, if there are any."""
        raise_decode_errors(self.errors, prefix)

    def read_input(self, item: Input) -> Iterator[NamedImage]:
        """Validate `item` now, and return a lazy iterator of names and images of `pixels.shape`.

        Raises:
            InputError: The item does not exist, holds no images, or has an unusable shape.
        """
        if not isinstance(item, str | os.PathLike):
            return self._read_array("", np.asarray(item))
        path = Path(item)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if path.is_dir():
            directory = scan_directory(path)
            paths, notes = directory.images, report_other_files(directory)
            if not paths:
                raise InputError(" ".join([f"{path} has no images.", *notes]))
            self.notes.extend(notes)
        elif path.suffix.lower() in (".npy", ".npz"):
            arrays = read_image_arrays(path).items()
            return itertools.chain(*[self._read_array(name, array) for name, array in arrays])
        elif csv_manifest.READER.matches(path):
            paths = csv_manifest.read_manifest_paths(path, self.path_column)
        else:
            paths = [path]
        self.image_count += len(paths)
        return read_files(self.read_file, paths, self.errors)

    def read_file(self, path: Path) -> NamedImage:
        """Return the name and raw values of one image file."""
        read = format_1.read_image if self.pixels.is_format_1 else read_image
        return str(path), self.pixels.recover_raw(read(path, self.pixels))

    def _read_array(self, name: str, array: np.ndarray) -> Iterator[NamedImage]:
        shape = self.pixels.shape
        has_channel_axis = array.ndim == 3 and array.shape[2] <= 4 and array.shape[1:] != shape[:2]
        is_single = array.ndim == 2 or array.shape == shape or has_channel_axis
        images = validate_images(array[None] if is_single else array, name or "images")
        self.image_count += len(images)
        return self._iterate_array(name, images)

    def _iterate_array(self, name: str, images: np.ndarray) -> Iterator[NamedImage]:
        step = max(1, BLOCK_VALUE_COUNT // math.prod(images.shape[1:]))
        for start in range(0, len(images), step):
            block = np.asarray(images[start : start + step])
            range_errors = {} if self.pixels.is_format_1 else self.pixels.find_range_errors(block)
            for index, image in enumerate(block):
                row_name = f"{name}[{start + index}]"
                if index in range_errors:
                    self.errors[row_name] = range_errors[index]
                    continue
                try:
                    yield row_name, self._convert_image(image)
                except ValueError as error:
                    self.errors[row_name] = str(error)

    def _convert_image(self, image: np.ndarray) -> np.ndarray:
        pixels = self.pixels
        if pixels.is_format_1:
            image = format_1.convert_array(image, pixels)
        if image.shape == pixels.shape:
            return image
        is_standard_image = image.shape[2] <= 4 and pixels.channels in (1, 3)
        if image.dtype == np.uint8 and pixels.is_identity and is_standard_image:
            return resize_image(
                Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), pixels
            )
        return pixels.recover_raw(resize_values(pixels.normalize(image), pixels))
