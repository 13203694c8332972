"""Selection of the reader for a source. A new format is one module and one entry in `READERS`."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from fbeta_tuner.config.schema import BUILTIN_DATASETS
from fbeta_tuner.data.readers import archives, arrays, builtin, csv_manifest, directories, idx
from fbeta_tuner.data.source import Reader, ReadOptions, Source
from fbeta_tuner.utils.errors import InputError, format_suggestion

# The first match is used.
READERS = (
    idx.READER,
    arrays.READER,
    csv_manifest.READER,
    archives.READER,
    directories.READER,
)


def read_source(source: str, options: ReadOptions, readers: Sequence[Reader] = READERS) -> Source:
    """Read a built-in data set by name, or a path with the first of `readers` that matches it.

    Raises:
        InputError: The path does not exist, has no reader, or is refused by its reader.
    """
    if source in BUILTIN_DATASETS:
        return builtin.read_builtin_dataset(source, options)
    path = Path(source)
    if not path.exists():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        similar = difflib.get_close_matches(path.name, siblings, n=1)
        hint = (
            f"Did you mean '{similar[0]}'?"
            if similar
            else format_suggestion(path.name, BUILTIN_DATASETS)
        )
        raise InputError(f"data: {path} does not exist. {hint}")
    for reader in readers:
        if reader.matches(path):
            return reader.read(path, options)
    descriptions = ", ".join(reader.description for reader in readers)
    raise InputError(f"data: {path} is not a supported source. Expected one of: {descriptions}.")
