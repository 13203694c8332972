"""A directory of MNIST-style IDX files."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np

from fbeta_tuner.data.readers.arrays import read_mapping
from fbeta_tuner.data.source import Reader, ReadOptions, Source
from fbeta_tuner.utils.errors import InputError

_FILE_NAME = re.compile(r"(.*)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?")


def read_idx_directory(directory: Path, options: ReadOptions) -> Source:
    """Read the image and label files in `directory`, gzipped or not.

    Raises:
        InputError: A file is incomplete, or the directory holds several data sets.
    """
    paths, prefixes = dict[str, Path](), dict[str, str]()
    for path, match in _list_idx_files(directory):
        subset = "test" if re.search("t10k|test", match[1]) else "train"
        if re.search(r"(\b|_)val", match[1]) and not options.is_format_1:
            subset = "validation"
        if prefixes.setdefault(subset, match[1]) != match[1] and not options.is_format_1:
            raise InputError(
                f"{directory}: both '{match[1]}' and '{prefixes[subset]}' name {subset} files. "
                "Keep one data set in the directory."
            )
        paths[f"{match[2]}_{subset}"] = path
    arrays = {key: _read_idx_file(path) for key, path in paths.items()}
    return read_mapping(arrays, options, str(directory))


def _list_idx_files(directory: Path) -> list[tuple[Path, re.Match[str]]]:
    """List the IDX files, an uncompressed one after its gzipped copy."""
    return [
        (path, match)
        for path in sorted(directory.glob("*"), reverse=True)
        if (match := _FILE_NAME.fullmatch(path.name.lower())) and path.is_file()
    ]


def _read_idx_file(path: Path) -> np.ndarray:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            shape = np.frombuffer(file.read(4 * file.read(4)[3]), ">u4")
            return np.frombuffer(file.read(), np.uint8).reshape(shape)
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise InputError(f"{path}: not a complete IDX file: {error}.") from None


READER = Reader(
    "a directory of IDX files",
    lambda path: path.is_dir() and bool(_list_idx_files(path)),
    read_idx_directory,
)
