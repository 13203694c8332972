"""Atomic file writes, so that a killed process or a full disk leaves no partial file."""

import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

PARTIAL_PREFIX = ".fbeta-tuner.partial-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends without an exception.

    A replaced file keeps its permissions.
    """
    temporary = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8, with its line endings unchanged."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace", newline="")


def write_array(
    path: Path, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[np.ndarray]
) -> None:
    """Write an .npy file of `shape`, from consecutive `blocks` of its values.

    This avoids a memory map, through which a full disk would kill the process. The write is
    not atomic: it is for scratch files, and for cache entries, which are committed separately.
    """
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)


def serialize_arrays(arrays: Mapping[str, ArrayLike]) -> bytes:
    """Return `arrays` in the .npz format, without pickles."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def deserialize_arrays(content: bytes) -> dict[str, np.ndarray]:
    """Return the arrays that `serialize_arrays` wrote."""
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def format_relative_path(path: os.PathLike[str]) -> str:
    """Return `path` relative to the working directory if it is inside it."""
    return os.fspath(path).removeprefix(os.getcwd() + os.sep)
