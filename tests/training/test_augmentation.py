import keras
import numpy as np
import pytest
from keras import ops

from fbeta_tuner.training.augmentation import Augmentation, augment_images, mix_images
from tests.helpers import make_random_images

IMAGES = make_random_images(160, (6, 9, 3))


def augment(images=IMAGES, group_size=16, **magnitudes):
    augmentation = Augmentation(*map(ops.convert_to_tensor, np.float32(Augmentation(**magnitudes))))
    tensor, seed = ops.convert_to_tensor(images), keras.random.SeedGenerator(0)
    return ops.convert_to_numpy(augment_images(tensor, augmentation, seed, group_size))


@pytest.mark.parametrize("shape", [(160, 6, 9, 3), (7, 1, 5, 1), (1, 4, 1, 2)])
def test_zero_magnitudes_change_nothing(shape):
    images = make_random_images(shape[0], shape[1:])
    np.testing.assert_array_equal(augment(images), images)


@pytest.mark.parametrize("group_size", [1, 16])
@pytest.mark.parametrize(("name", "axis"), [("vertical_flip", 1), ("horizontal_flip", 2)])
def test_flip_mirrors_some_images(name, axis, group_size):
    result = augment(group_size=group_size, **{name: 0.5})
    is_same, is_mirrored = ((result == x).all((1, 2, 3)) for x in (IMAGES, np.flip(IMAGES, axis)))
    assert (is_same | is_mirrored).all() and is_same.any() and is_mirrored.any()


def test_shift_moves_whole_pixels_up_to_its_magnitude():
    images = np.zeros((160, 11, 11, 1), "uint8")
    images[:, 5, 5] = 200
    result = augment(images, 1, shift=0.2)
    assert set(np.unique(result)) == {0, 200}
    assert set(np.nonzero(result)[1]) == set(np.nonzero(result)[2]) == {3, 4, 5, 6, 7}


def test_rotation_turns_a_gradient_by_at_most_its_angle():
    images = np.broadcast_to(np.arange(11, dtype="float32")[:, None], (160, 11, 11, 1)).copy()
    result = augment(images, 1, rotation=30)[..., 0]
    down, right = result[:, 6, 5] - result[:, 5, 5], result[:, 5, 6] - result[:, 5, 5]
    np.testing.assert_allclose(np.hypot(down, right), 1, atol=1e-4)
    assert 28 < np.abs(np.degrees(np.arctan2(down, right))).max() <= 30.01


def test_erase_covers_a_box_on_half_of_the_images():
    changed_counts = (augment(group_size=1, erase=0.34) != IMAGES).any(axis=3).sum(axis=(1, 2))
    assert set(changed_counts) == {0, 2 * 3}
    assert 0.35 < np.mean(changed_counts > 0) < 0.65


def test_mix_weights_equal_the_fraction_of_the_other_image():
    levels = np.arange(160, dtype="float32") ** 2
    images = ops.convert_to_tensor(np.ones((160, 8, 8, 1), "float32") * levels[:, None, None, None])
    mixed, weights = map(
        ops.convert_to_numpy, mix_images(images, 0.5, keras.random.SeedGenerator(0))
    )
    expected = levels * (1 - weights) + np.roll(levels, 1) * weights
    np.testing.assert_allclose(mixed.mean(axis=(1, 2, 3)), expected, rtol=1e-4)
    assert 0.35 < np.mean(weights > 0) < 0.65
