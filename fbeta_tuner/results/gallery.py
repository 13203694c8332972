"""Thumbnails of samples, test errors and suspect labels. They stay in the user's private cache."""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, TypeAdapter, ValidationError

from fbeta_tuner.config.schema import BUILTIN_DATASETS, DataConfig
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.source import TEST, TRAIN
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.utils.cache import open_cache_directory
from fbeta_tuner.utils.errors import InputError, escape_control_characters
from fbeta_tuner.utils.files import write_atomically

DISPLAYED_COUNT = 24
THUMBNAIL_SIDE = 96
_GALLERY_FILE, _SUSPECTS_FILE = "gallery.json", "suspects.json"


class Thumbnail(BaseModel):
    """`uri` is a PNG data URI. `label` is the given label, as text."""

    uri: str
    name: str
    label: str


class Disagreement(BaseModel):
    """An image with the label that a model gives it instead, and that label's score."""

    image: Thumbnail
    label: str
    score: float


class Gallery(BaseModel):
    """Random training images, and test images by their index in the test set."""

    samples: list[Thumbnail]
    test_images: dict[int, Thumbnail]


_SUSPECTS = TypeAdapter(list[Disagreement])


def create_gallery(data: Dataset, subsets: np.ndarray, test_indices: Iterable[int]) -> Gallery:
    """Create thumbnails of random training images and of some test images.

    Args:
        data: The run's data set.
        subsets: The subset of each row of `data`.
        test_indices: Indices into the test set.
    """
    test_rows = np.flatnonzero(subsets == TEST)
    sample_rows = np.random.default_rng(0).permutation(np.flatnonzero(subsets == TRAIN))
    return Gallery(
        samples=[create_thumbnail(data, row) for row in sample_rows[:DISPLAYED_COUNT]],
        test_images={index: create_thumbnail(data, test_rows[index]) for index in test_indices},
    )


def create_thumbnail(data: Dataset, row: int) -> Thumbnail:
    """Return the thumbnail of one row of an image data set."""
    pixels = np.asarray(data.inputs[row]).round().astype(np.uint8)
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return Thumbnail(
        uri=f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}",
        name=escape_control_characters(data.get_row_name(row)),
        label=escape_control_characters(data.get_label_name(row)),
    )


def is_public_data(settings: DataConfig) -> bool:
    """Return whether every image comes from a built-in public data set."""
    overrides = [value for value in (settings.validation, settings.test) if isinstance(value, str)]
    return all(source in BUILTIN_DATASETS for source in (settings.source, *overrides))


def load_gallery(summary: Summary) -> Gallery | None:
    """Return the cached gallery of the summary's weights, or None if it is missing or damaged."""
    return _load_file(summary, _GALLERY_FILE, Gallery.model_validate_json)


def save_gallery(summary: Summary, gallery: Gallery) -> None:
    """Cache `gallery` for the summary's weights."""
    _save_file(summary, _GALLERY_FILE, gallery.model_dump_json())


def load_suspects(summary: Summary) -> list[Disagreement]:
    """Return the cached result of the latest audit, if any."""
    return _load_file(summary, _SUSPECTS_FILE, _SUSPECTS.validate_json) or []


def save_suspects(summary: Summary, suspects: list[Disagreement]) -> None:
    """Cache the images whose labels an audit doubts most."""
    _save_file(summary, _SUSPECTS_FILE, _SUSPECTS.dump_json(suspects).decode())


def save_gallery_page(summary: Summary, page: str) -> Path | None:
    """Cache the gallery's HTML page. Return its path, or None without a usable cache."""
    return _save_file(summary, _get_page_name(summary), page)


def find_gallery_page(summary: Summary) -> Path | None:
    """Return the path of the gallery's page for `summary`, if it has one that is cached."""
    if not isinstance(summary.model.input, PixelFormat):
        return None
    directory = _open_directory(summary)
    path = directory and directory / _get_page_name(summary)
    return path if path and path.exists() else None


def _open_directory(summary: Summary) -> Path | None:
    """An unusable cache is only a warning, because the run is complete without its gallery."""
    key = f"{summary.data.fingerprint} {summary.model.weights_sha256}"
    try:
        return open_cache_directory("gallery", key)
    except InputError as error:
        warnings.warn(f"The image gallery is unavailable. {error}", stacklevel=1)
        return None


def _get_page_name(summary: Summary) -> str:
    """Runs made by `decide` share the weights and thumbnails, but not the errors."""
    key = repr((summary.rule.offsets, summary.objective))
    return f"{hashlib.sha256(key.encode()).hexdigest()[:8]}.html"


def _load_file[T](summary: Summary, name: str, parse: Callable[[bytes], T]) -> T | None:
    directory = _open_directory(summary)
    try:
        return parse((directory / name).read_bytes()) if directory else None
    except (FileNotFoundError, ValidationError):
        return None


def _save_file(summary: Summary, name: str, text: str) -> Path | None:
    if (directory := _open_directory(summary)) is None:
        return None
    with write_atomically(directory / name) as temporary:
        temporary.touch(mode=0o600)
        temporary.write_text(text, "utf-8", "backslashreplace")
    return directory / name
