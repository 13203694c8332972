import numpy as np
import pytest

from fbeta_tuner.data.flip_probe import FLIPS, select_flip


def make_blobs(row_signs, column_signs, labels):
    """Return noisy images with a blob in the quadrant that the signs give, sized by the label."""
    rng, axis = np.random.default_rng(0), np.linspace(-1, 1, 16)
    centers = np.stack([row_signs, column_signs]) * rng.uniform(0.1, 0.8, (2, len(labels)))
    rows, columns = (axis - centers[..., None]) ** 2
    distances = rows[:, :, None] + columns[:, None, :]
    blobs = np.exp(-distances / (0.05 + 0.05 * labels[:, None, None]))
    return (blobs + rng.normal(0, 0.2, blobs.shape))[..., None]


@pytest.mark.parametrize("prior", FLIPS)
@pytest.mark.parametrize("expected", FLIPS)
def test_probe_finds_the_flips_that_preserve_the_label(expected, prior):
    labels, *signs = np.random.default_rng(1).integers(2, size=(3, 150))
    row_signs, column_signs = 2 * np.array(signs) - 1
    if expected == "none":
        labels = (column_signs > 0).astype(int)
    elif expected == "horizontal":
        labels = (row_signs > 0).astype(int)
    images = make_blobs(row_signs, column_signs, labels * (expected == "both"))
    assert select_flip(images, labels, prior) == expected


def test_constant_images_keep_the_prior():
    assert select_flip(np.zeros((4, 1, 3, 1)), np.eye(2)[[0, 1, 0, 1]], "none") == "none"
