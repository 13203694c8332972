"""Labelled tables of features. `data.tables`, which needs PyArrow, is imported only for one."""

import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.readers.names import split_words
from fbeta_tuner.data.readers.sources import create_read_options
from fbeta_tuner.data.source import ProgressTracker, ReadOptions, hide_progress
from fbeta_tuner.data.tables.format import TableFormat

if TYPE_CHECKING:
    from fbeta_tuner.data.tables.loading import TableData


def is_table_source(settings: DataConfig, data: object) -> bool:
    """Return whether `data`, or else `settings.source`, is a table and not a set of images."""
    if data is None:
        if str(settings.source).lower().endswith(".npz"):
            return _has_table_array(str(settings.source))
        return settings.suggests_table
    if isinstance(data, Mapping):
        return any(is_table_array(key, value) for key, value in data.items())
    if isinstance(data, Sequence) and len(data) == 2:
        is_nested = all(isinstance(item, tuple | list) and len(item) == 2 for item in data)
        return is_table_array("x", data[0][0] if is_nested else data[0])
    return hasattr(data, "columns")


def is_table_array(key: object, value: Any) -> bool:
    """Return whether `value` has two axes, and `key`, such as "x_train", is that of inputs."""
    if not _is_input_key(key):
        return False
    if isinstance(value, list | tuple):
        return bool(value) and np.asarray(value[0], object).ndim == 1
    return len(getattr(value, "shape", ())) == 2


def load_table(
    settings: DataConfig,
    data: object = None,
    table_format: TableFormat | None = None,
    options: ReadOptions | None = None,
    track: ProgressTracker = hide_progress,
) -> "TableData":
    """Read and encode a table, with any separate validation and test sets.

    Args:
        settings: The `data` section of the config.
        data: Replaces `settings.source`: a DataFrame with the target, a pair of those for training
            and test, or arrays as for images, with a DataFrame or (N, features) array for each x.
        table_format: The format of a saved run. Without it, the types are inferred, and the
            vocabularies have every category until `fit_encoders` limits them.
        options: Default to those for `settings`.
        track: Wraps each pass over the rows in a progress bar.

    Raises:
        InputError: The table is unreadable, ambiguous or too large, or lacks a column or a label.
    """
    from fbeta_tuner.data.tables.loading import load_parts

    return load_parts(settings, data, table_format, options or create_read_options(settings), track)


def _is_input_key(key: object) -> bool:
    return not {"x", "images"}.isdisjoint(split_words(str(key)))


def _has_table_array(path: str) -> bool:
    """Read only the headers of an .npz file. Its reader reports a file that is damaged."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        for name in filter(_is_input_key, archive.namelist()):
            with archive.open(name) as file:
                np.lib.format.read_magic(file)
                return len(np.lib.format.read_array_header_1_0(file)[0]) == 2
    return False
