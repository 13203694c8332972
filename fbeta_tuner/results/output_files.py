"""Which files outside a run directory a command may replace."""

import hashlib
from contextlib import suppress
from pathlib import Path

from fbeta_tuner.utils.cache import open_cache_directory
from fbeta_tuner.utils.errors import InputError


def check_output_path(path: Path, overwrite: bool, command: str) -> None:
    """Refuse to replace anything that could hold the user's work.

    Raises:
        InputError: `path` is not a regular file or, unless `overwrite`, is not empty and is not
            the unedited output of `command`.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"--output: {path} is not a regular file. Name a file to write.")
    if not (overwrite or path.stat().st_size == 0 or _get_marker(path, command).exists()):
        raise InputError(
            f"--output: {path} exists, and is not an unedited file from {command}. "
            "Name another file, or pass --overwrite."
        )


def record_output(path: Path, command: str) -> None:
    """Record that `command` wrote `path`. Without a cache, replacing it will need `overwrite`."""
    with suppress(InputError, OSError):
        _get_marker(path, command).touch(mode=0o600)


def _get_marker(path: Path, command: str) -> Path:
    """Return the empty file in the cache whose existence shows that `command` wrote the content."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return open_cache_directory("outputs") / f"{command}-{digest}"
