"""64-bit content hashes of rows. Runs store them, so their values must never change."""

import hashlib
import math
from collections.abc import Buffer, Iterable

import numpy as np
from numpy.typing import NDArray

from fbeta_tuner.data.pixels import BLOCK_VALUE_COUNT, ROUNDING_TOLERANCE

Hashes = NDArray[np.uint64]


def hash_buffers(buffers: Iterable[Buffer]) -> Hashes:
    """Return the first 8 bytes of the SHA-256 of each buffer."""
    return truncate_digests(hashlib.sha256(buffer).digest() for buffer in buffers)


def truncate_digests(digests: Iterable[bytes]) -> Hashes:
    """Return the first 8 bytes of each digest as an integer."""
    return np.frombuffer(b"".join([digest[:8] for digest in digests]), "<u8")


def hash_images(images: np.ndarray) -> Hashes:
    """Return a hash of the values of each image in `images`, of shape (row_count, ...).

    An image of 8-bit integers has the same hash in every dtype.
    """
    rows = np.asarray(images).reshape(len(images), -1)
    if rows.dtype == np.uint8:
        return hash_buffers(row.data for row in np.ascontiguousarray(rows))
    step, hashes = max(1, BLOCK_VALUE_COUNT // math.prod(images.shape[1:])), []
    for start in range(0, len(rows), step):
        block = np.ascontiguousarray(rows[start : start + step], "<f4") + 0.0  # -0.0 equals 0.0
        rounded = block.clip(0, 255).round()
        is_integral = np.abs(block - rounded).max(axis=1) <= ROUNDING_TOLERANCE
        candidates = zip(is_integral.tolist(), rounded.astype(np.uint8), block, strict=True)
        hashes.append(hash_buffers((a if is_exact else b).data for is_exact, a, b in candidates))
    return np.concatenate(hashes)


def mix_hashes(hashes: Hashes, seed: int) -> Hashes:
    """Return uniformly distributed sort keys that depend on `seed` (the SplitMix64 finalizer)."""
    keys = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def salt_hashes(hashes: Hashes, salt: bytes) -> Hashes:
    """Return one-way hashes of `hashes` that match only those made with the same `salt`."""
    return hash_buffers(salt + value for value in hashes.astype("<u8").view("V8").tolist())
