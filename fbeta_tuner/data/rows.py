"""One form for the rows of image and table sources, before their labels are encoded."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data import format_1
from fbeta_tuner.data.decode import DecodeRequest, decode_files
from fbeta_tuner.data.hashing import Hashes, hash_images
from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.data.new_images import convert_images
from fbeta_tuner.data.normalization import ImageData, normalize_arrays
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.readers import tabular
from fbeta_tuner.data.readers.csv_manifest import is_image_manifest
from fbeta_tuner.data.readers.sources import create_read_options, read_sources
from fbeta_tuner.data.source import DataPartition, Note, ProgressTracker, ReadOptions
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.utils.errors import InputError, format_count


@dataclass(frozen=True)
class LoadRequest:
    """What to read, and by which rules.

    Attributes:
        data: Data from Python, which replaces `settings.source`.
        input_format: The format of a saved run.
        is_new_data: Whether the source is not the one that `input_format` was fitted to.
        is_multilabel: Whether one-hot rows are known to be multi-label.
    """

    settings: DataConfig
    data: object
    track: ProgressTracker
    is_format_1: bool = False
    input_format: InputFormat | None = None
    is_new_data: bool = False
    is_multilabel: bool = False


@dataclass(frozen=True)
class Content:
    """The inputs of a `Dataset`, with the fields that describe them.

    Attributes:
        identity: Starts the fingerprint, which `identity_suffix` ends.
    """

    inputs: np.ndarray
    input_format: InputFormat
    input_hashes: Hashes
    source_hashes: Hashes
    identity: tuple[object, ...]
    identity_suffix: bytes = b""
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class SourceRows:
    """The rows of all subsets, in ascending order of subset.

    Attributes:
        labels: Integers or strings of shape (row_count,), or multi-hot uint8 rows.
        group_names: The group of each row for which `has_group` is true.
        load_content: Decodes the inputs, given a class index for each row. It is the slow step,
            so it follows the validation of the labels.
    """

    name: str
    labels: np.ndarray
    class_names: tuple[str, ...] | None
    subsets: np.ndarray
    source_indices: np.ndarray
    group_names: np.ndarray
    has_group: np.ndarray
    load_content: Callable[[np.ndarray], Content]
    notes: tuple[Note, ...]
    paths: list[Path] | None = None
    times: np.ndarray | None = None


def read_rows(request: LoadRequest) -> SourceRows:
    """Read a source of images or a table.

    Raises:
        InputError: The source is refused.
    """
    settings, data = request.settings, request.data
    options = replace(
        create_read_options(settings, request.is_format_1),
        is_held_out=request.is_new_data,
        is_new_data=request.is_new_data,
        is_multilabel=request.is_multilabel,
    )
    if request.input_format:
        is_table = request.input_format.is_table
    else:
        is_manifest = data is None and is_image_manifest(settings)
        is_table = not is_manifest and tabular.is_table_source(settings, data)
    name = "arrays" if data is not None else Path(str(settings.source)).stem
    return (_read_table_rows if is_table else _read_image_rows)(request, options, name)


def _read_table_rows(request: LoadRequest, options: ReadOptions, name: str) -> SourceRows:
    settings, table_format = request.settings, request.input_format
    _refuse_settings(settings, ("size", "channels", "path_column"), "images", "a table")
    assert table_format is None or isinstance(table_format, TableFormat)
    table = tabular.load_table(settings, request.data, table_format, options, request.track)
    content = Content(
        table.inputs, table.input_format, table.row_hashes, table.source_hashes, (table.digest,)
    )
    groups = np.full(len(table.labels), "") if table.groups is None else table.groups
    has_group = groups != ""
    return SourceRows(
        name=name,
        labels=table.labels,
        class_names=table.class_names,
        subsets=table.subsets,
        source_indices=table.source_indices,
        group_names=groups[has_group],
        has_group=has_group,
        load_content=lambda _: content,
        notes=table.notes,
        times=table.times,
    )


def _refuse_settings(
    settings: DataConfig, keys: tuple[str, ...], expected: str, actual: str
) -> None:
    for key in keys:
        if getattr(settings, key):
            raise InputError(
                f"data.{key} applies to {expected}, but the data is {actual}. Remove the setting."
            )


def _read_image_rows(request: LoadRequest, options: ReadOptions, name: str) -> SourceRows:
    settings = request.settings
    table_keys = ("time", "exclude", "types", "decimal", "date_order")
    _refuse_settings(settings, table_keys, "a table", "images")
    source = read_sources(settings, request.data, options)
    partitions = source.partitions
    subsets = np.concatenate([np.full(len(p.labels), p.subset, np.int8) for p in partitions])
    paths = None
    if all(isinstance(partition.inputs, list) for partition in partitions):
        paths = [path for partition in partitions for path in partition.inputs]

    def load_content(labels: np.ndarray) -> Content:
        if request.is_new_data:
            assert isinstance(request.input_format, PixelFormat)
            blocks = [partition.inputs for partition in partitions]
            return _describe_images(convert_images(blocks, request.input_format, request.track))
        if paths is not None:
            return _describe_images(_decode_paths(request, paths, labels, subsets))
        arrays = _get_arrays(partitions, settings)
        if request.is_format_1:
            return _describe_images(format_1.normalize_arrays(arrays))
        return _describe_images(normalize_arrays(arrays, labels, subsets))

    group_columns = [p.groups for p in partitions if p.groups is not None]
    return SourceRows(
        name=name,
        labels=np.concatenate([partition.labels for partition in partitions]),
        class_names=source.class_names,
        subsets=subsets,
        source_indices=np.concatenate(
            [
                np.arange(len(p.labels)) if p.source_indices is None else p.source_indices
                for p in partitions
            ]
        ),
        group_names=np.concatenate(group_columns or [np.empty(0, str)]),
        has_group=np.concatenate(
            [np.full(len(p.labels), p.groups is not None) for p in partitions]
        ),
        load_content=load_content,
        notes=source.notes,
        paths=paths,
    )


def _decode_paths(
    request: LoadRequest, paths: list[Path], labels: np.ndarray, subsets: np.ndarray
) -> ImageData:
    settings = request.settings
    locations = (settings.source, settings.validation, settings.test)
    key = [request.is_format_1, *(os.path.abspath(p) for p in locations if isinstance(p, str))]
    decode = format_1.decode_files if request.is_format_1 else decode_files
    size, channels = settings.size, settings.channels
    return decode(DecodeRequest(repr(key), paths, labels, subsets, size, channels, request.track))


def _describe_images(data: ImageData) -> Content:
    pixels, input_hashes = data.pixels, hash_images(data.images)
    return Content(
        data.images,
        pixels,
        input_hashes,
        input_hashes if data.source_hashes is None else data.source_hashes,
        identity=(data.digest, pixels.shape),
        # x and x / 255 have equal pixels, but need different models.
        identity_suffix=b"" if pixels.is_identity else repr(pixels.raw_range).encode(),
        notes=data.notes,
    )


def _get_arrays(partitions: list[DataPartition], settings: DataConfig) -> list[np.ndarray]:
    """Return the partitions' image arrays, after checking that they can be concatenated."""
    blocks = [p.inputs for p in partitions if isinstance(p.inputs, np.ndarray)]
    shapes = {block.shape[1:] for block in blocks}
    if len(blocks) < len(partitions):
        raise InputError("data: the subsets must all be files or all be arrays, but are a mixture.")
    if len(shapes) > 1:
        raise InputError(f"data: all subsets must have one image shape, got {sorted(shapes)}.")
    if settings.channels not in (None, blocks[0].shape[3]):
        raise InputError(
            f"data.channels ({settings.channels}) applies only to image files, and these arrays "
            f"have {format_count(blocks[0].shape[3], 'channel')}. Remove the setting."
        )
    return blocks
