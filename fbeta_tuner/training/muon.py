"""Muon (Jordan et al., 2024): momentum that is orthogonalized before each update.

On small CNNs it reaches a given score in far fewer steps than AdamW. Keras's own Muon takes longer
for each step, with five iterations in float32.
"""

import numpy as np
from keras import ops

from fbeta_tuner.tasks.base import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATION_COUNT = 3
UPDATE_RMS = 0.2  # that of a typical AdamW update, so that one learning rate serves both


def compute_muon_update(gradient: Tensor, velocity: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Return the update for a learning rate of 1, and the new velocity.

    Args:
        gradient: The gradient of a kernel whose last axis is the output.
        velocity: The previous velocity, in the same shape.
        dtype: The precision of the orthogonalization.
    """
    velocity = MOMENTUM * velocity + gradient
    matrix = ops.reshape(gradient + MOMENTUM * velocity, (-1, gradient.shape[-1]))
    update = orthogonalize(matrix, dtype) * (UPDATE_RMS * max(matrix.shape) ** 0.5)
    return ops.reshape(update, gradient.shape), velocity


def orthogonalize(matrix: Tensor, dtype: str) -> Tensor:
    """Move the singular values of `matrix` towards 1 by Newton-Schulz iteration.

    Each iteration multiplies by a polynomial of the Gram matrix. The factors are accumulated at
    the Gram matrix's size, so only two products, in `dtype`, involve the full matrix.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = ops.cast(matrix * ops.rsqrt(ops.sum(matrix * matrix) + 1e-12), dtype)
    gram = ops.cast(ops.transpose(x) @ x if is_tall else x @ ops.transpose(x), "float32")
    diagonal = ops.convert_to_tensor(a * np.eye(min(matrix.shape), dtype="float32"))
    product = factor = diagonal + b * gram + c * (gram @ gram)
    for _ in range(ITERATION_COUNT - 1):
        gram = factor @ gram @ factor
        factor = diagonal + b * gram + c * (gram @ gram)
        product = product @ factor
    product = ops.cast(product, dtype)
    return ops.cast(x @ product if is_tall else product @ x, "float32")
