"""The fixed filters of the CNN's whitening first layer."""

import itertools

import numpy as np

# Brightness and two color differences, with their typical relative variances in photos.
OPPONENT_COLORS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
OPPONENT_VARIANCES = (1.0, 0.03, 0.008)


def create_whitening_kernel(size: int, channels: int, max_pair_count: int) -> np.ndarray:
    """Return cosine filters, each with its negative, so that a ReLU after them loses nothing.

    The cosine basis is close to the principal components of image patches, whatever the data set.
    Normalizing each output therefore whitens the patches, and later layers learn from fine detail
    as fast as from brightness.

    Args:
        size: The side of a patch.
        channels: The number of input channels.
        max_pair_count: The number of components to keep, those with the most variance first.

    Returns:
        A kernel of shape (size, size, channels, 2 * pair_count).
    """
    frequencies = np.arange(size)
    waves = np.cos(np.pi * frequencies[:, None] * (frequencies + 0.5) / size)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    colors, variances = np.eye(channels), np.ones(channels)
    if channels == 3:
        colors, variances = OPPONENT_COLORS, np.array(OPPONENT_VARIANCES)

    def estimate_variance(component: tuple[int, int, int]) -> float:
        row, column, color = component
        return variances[color] / (row**2 + column**2 + 0.1) ** 1.5

    components = itertools.product(range(size), range(size), range(channels))
    kept = sorted(components, key=estimate_variance, reverse=True)[: max(max_pair_count, channels)]
    filters = [np.einsum("i,j,k->ijk", waves[i], waves[j], colors[k]) for i, j, k in kept]
    return np.stack([*filters, *np.negative(filters)], axis=-1).astype("float32")
