"""Which flips preserve the label, measured with kernel ridge regression on thumbnails.

A kernel summed over mirror images gives the regression on all those copies, at the size of the
original problem, and its leave-one-out errors have a closed form.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
from threadpoolctl import threadpool_limits

# The axes of the mirror images that each flip adds to those of the flips before it.
ADDED_VIEWS: dict[str, list[tuple[int, ...]]] = {
    "none": [()],
    "horizontal": [(2,)],
    "both": [(1,), (1, 2)],
}
FLIPS = tuple(ADDED_VIEWS)
MAX_ROW_COUNT = 900  # the time grows with its cube, and is about 0.2 s here
THUMBNAIL_SIDE = 12
KERNEL_SHARPNESS = 3.0
RIDGE_PENALTY = 0.3
MIN_GAIN_STANDARD_ERRORS = 2.0


def select_flip(images: Iterable[np.ndarray], labels: np.ndarray, prior: str) -> str:
    """Return the value of `FLIPS` that predicts best, or `prior` if none is clearly better.

    Args:
        images: Training images, each of shape (height, width, channels).
        labels: Their class indices, shape (row_count,), or their multi-hot rows.
        prior: The flip that is usual for such images.
    """
    with threadpool_limits(1):  # the workers are starting on the other cores
        errors = _compute_errors(_create_thumbnails(images), labels)
    best = min(FLIPS, key=lambda flip: errors[flip].mean())
    gains = errors[prior] - errors[best]
    standard_error = gains.std() / math.sqrt(len(gains))
    return best if gains.mean() > MIN_GAIN_STANDARD_ERRORS * standard_error else prior


def _compute_errors(thumbnails: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Return each row's squared leave-one-out error under each flip."""
    targets = labels if labels.ndim == 2 else labels[:, None] == np.unique(labels)
    targets = (targets - targets.mean(axis=0)).astype("float32")
    rows = thumbnails.reshape(len(thumbnails), -1)
    kernel, errors = np.zeros((len(rows), len(rows)), "float32"), {}
    for flip, added_views in ADDED_VIEWS.items():
        for axes in added_views:
            similarity = rows @ np.flip(thumbnails, axes).reshape(rows.shape).T
            kernel += np.exp(KERNEL_SHARPNESS * (similarity - 1))
        inverse = np.linalg.inv(kernel + RIDGE_PENALTY * np.eye(len(rows), dtype="float32"))
        errors[flip] = np.square(inverse @ targets / np.diag(inverse)[:, None]).sum(axis=1)
    return errors


def _create_thumbnails(images: Iterable[np.ndarray]) -> np.ndarray:
    """Shrink `images`, and give each a mean of 0 and a norm of 1."""
    small = np.stack([_shrink_image(image) for image in images])
    small -= small.mean(axis=(1, 2, 3), keepdims=True)
    return small / np.sqrt(np.square(small).sum(axis=(1, 2, 3), keepdims=True) + 1e-6)


def _shrink_image(image: np.ndarray) -> np.ndarray:
    down, across = map(_create_resize_matrix, image.shape[:2])
    return across @ np.tensordot(down, image.astype("float32"), 1)


@functools.cache
def _create_resize_matrix(side: int) -> np.ndarray:
    """Return triangular filters that commute with a flip, shape (thumbnail side, side)."""
    count = min(side, THUMBNAIL_SIDE)
    distances = np.abs((np.arange(side) + 0.5) * count / side - (np.arange(count)[:, None] + 0.5))
    weights = np.maximum(1 - distances, 0).astype("float32")
    return weights / weights.sum(axis=1, keepdims=True)
