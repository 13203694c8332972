"""The disk cache: private to its owner, size-limited, and safe to share between processes.

An entry is one directory. A process that uses an entry holds a lease, which is a locked file in
that directory, so the operating system releases it if the process is killed.
"""

import hashlib
import json
import math
import os
import re
import shutil
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import platformdirs

from fbeta_tuner.utils.errors import InputError
from fbeta_tuner.utils.files import write_text

DEFAULT_LIMIT_GB = 10.0
_ENTRY_NAME = re.compile(r"[a-z_]+-[0-9a-f]{24}-[0-9a-f]{16}")
_ARRAY_FILE, _METADATA_FILE, _LEASE_DIRECTORY = "array.npy", "metadata.json", ".leases"
_process_leases: dict[Path, filelock.BaseFileLock] = {}


@dataclass(frozen=True)
class CachedArray:
    """A read-only memory map, its .npy file, and the metadata stored with it."""

    array: np.memmap
    path: Path
    metadata: dict[str, Any]


def load_cached_array(
    kind: str,
    key: str | bytes,
    build: Callable[[Path], Mapping[str, Any]],
    *,
    version: str | bytes = "",
    lease_until_exit: bool = True,
) -> CachedArray:
    """Return a cached array, building it first if it is missing or damaged.

    Args:
        kind: A lowercase word for the content, such as "features".
        key: Identifies the entry among those of `kind`.
        build: Writes an .npy file to the path that it receives (see `files.write_array`), and
            returns JSON-serializable metadata.
        version: Identifies the state of the inputs. Other versions of `key` are deleted as soon
            as no process uses them.
        lease_until_exit: Whether the entry is protected from eviction until this process exits.
            If false, it is protected while the array or a view of it is referenced.

    Raises:
        InputError: The cache directory is not writable, or FBETA_TUNER_CACHE_GB is invalid.
    """
    directory, lease = _lease_entry(kind, key, version)
    try:
        with filelock.FileLock(directory / "build.lock", mode=0o600):
            cached = _read_entry(directory) or _build_entry(directory, build)
    except BaseException:
        lease.release()
        raise
    if lease_until_exit:
        _hold_until_exit(directory, lease)
    else:
        weakref.finalize(cached.array, lease.release)
    evict_entries()
    return cached


def open_cache_directory(kind: str, key: str | bytes = "") -> Path:
    """Return a private directory in the cache, for files that the caller manages.

    The directory is protected from eviction until this process exits. Afterwards it may be
    evicted as a whole, so its content must be reproducible.

    Args:
        kind: A lowercase word for the content, such as "gallery" or "compilation".
        key: Identifies the directory among those of `kind`.

    Raises:
        InputError: The cache directory is not writable, or FBETA_TUNER_CACHE_GB is invalid.
    """
    directory, lease = _lease_entry(kind, key, "")
    _hold_until_exit(directory, lease)
    evict_entries()
    (directory / "files").mkdir(mode=0o700, exist_ok=True)
    return directory / "files"


def evict_entries() -> None:
    """Delete superseded versions, then least recently used entries until the limit is met.

    Entries that a running process uses are kept, even if they exceed the limit.
    """
    limit_bytes = _get_limit_bytes()
    with _lock_cache() as root:
        entries = [path for path in root.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
        entries.sort(key=lambda path: path.stat().st_mtime_ns)
        sizes = {path: _measure_directory(path) for path in entries}
        total_bytes = sum(sizes.values())
        latest = {path.name.rpartition("-")[0]: path for path in entries}
        current = set(latest.values())
        for path in sorted(entries, key=lambda path: path in current):
            if (path not in current or total_bytes > limit_bytes) and not _is_leased(path):
                shutil.rmtree(path, ignore_errors=True)  # a later call retries
                total_bytes -= sizes[path]


def _get_limit_bytes() -> float:
    text = os.environ.get("FBETA_TUNER_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InputError(f"FBETA_TUNER_CACHE_GB must be a number of gigabytes, got {text!r}.")
    return gigabytes * 1e9


@contextmanager
def _lock_cache() -> Iterator[Path]:
    """Yield the private directory of all entries, locked against other processes."""
    parent = os.environ.get("FBETA_TUNER_CACHE") or platformdirs.user_cache_dir("fbeta-tuner")
    # A subdirectory, because an existing FBETA_TUNER_CACHE may be readable by other users.
    root = Path(parent).expanduser().absolute() / "entries"
    try:
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
        root.chmod(0o700)
    except OSError as error:
        raise InputError(
            f"The cache directory {root} is not writable: {error.strerror}. "
            "Set FBETA_TUNER_CACHE to a directory that you own."
        ) from None
    with filelock.FileLock(root / "cache.lock", mode=0o600):
        yield root


def _lease_entry(
    kind: str, key: str | bytes, version: str | bytes
) -> tuple[Path, filelock.BaseFileLock]:
    """Create an entry's directory if necessary, mark it as recently used, and lease it."""
    with _lock_cache() as root:
        directory = root / f"{kind}-{_hash_key(key)[:24]}-{_hash_key(version)[:16]}"
        directory.mkdir(mode=0o700, exist_ok=True)
        (directory / _LEASE_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
        _is_leased(directory)  # deletes the leases of finished processes
        lease_path = directory / _LEASE_DIRECTORY / uuid.uuid4().hex
        lease = filelock.FileLock(lease_path, mode=0o600, thread_local=False)
        lease.acquire()
        now = time.time_ns()  # finer than the file system's own clock
        os.utime(directory, ns=(now, now))
    return directory, lease


def _hold_until_exit(directory: Path, lease: filelock.BaseFileLock) -> None:
    previous = _process_leases.get(directory)
    _process_leases[directory] = lease
    if previous is not None:
        previous.release()


def _is_leased(directory: Path) -> bool:
    """Return whether a running process uses the entry, and delete released leases."""
    is_leased = False
    for path in (directory / _LEASE_DIRECTORY).glob("*"):
        try:
            with filelock.FileLock(path, mode=0o600, blocking=False):
                pass
        except filelock.Timeout:
            is_leased = True
        else:
            path.unlink(missing_ok=True)
    return is_leased


def _read_entry(directory: Path) -> CachedArray | None:
    """Return the entry's array, or None if a file is missing, malformed or fails its checksum."""
    path = directory / _ARRAY_FILE
    try:
        record = json.loads((directory / _METADATA_FILE).read_bytes())
        if record["checksum"] != _compute_checksum(path, record["metadata"]):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return CachedArray(np.load(path, mmap_mode="r"), path, record["metadata"])


def _build_entry(directory: Path, build: Callable[[Path], Mapping[str, Any]]) -> CachedArray:
    path = directory / _ARRAY_FILE
    path.unlink(missing_ok=True)  # another process may still map a damaged file
    metadata = json.loads(json.dumps(dict(build(path))))
    record = {"metadata": metadata, "checksum": _compute_checksum(path, metadata)}
    write_text(directory / _METADATA_FILE, json.dumps(record))
    for name in (_ARRAY_FILE, _METADATA_FILE):
        (directory / name).chmod(0o600)
    return CachedArray(np.load(path, mmap_mode="r"), path, metadata)


def _compute_checksum(path: Path, metadata: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(metadata).encode())
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _measure_directory(directory: Path) -> int:
    size = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):  # another process may rename its temporary file
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def _hash_key(key: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()
