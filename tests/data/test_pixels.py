import json
from dataclasses import asdict

import numpy as np
import pytest

from fbeta_tuner import InputError
from fbeta_tuner.data.pixels import PixelFormat
from tests.data.helpers import load_arrays
from tests.helpers import make_random_images

X, Y = make_random_images(200, (8, 8)), np.arange(200) % 2
UNIFORM = np.random.default_rng(0).random(X.shape)


def recover_images(data):
    return data.input_format.recover_raw(data.inputs)[..., 0]


@pytest.mark.parametrize(
    ("images", "dtype"),
    [
        (X, "uint8"),
        (X / 255, "uint8"),
        (X.astype("float32") / 255, "uint8"),
        (X > 127, "uint8"),
        (X // 128, "uint8"),
        (X.astype("uint16") * 16, "float32"),
        ((X / 255).astype("float16"), "float32"),
        (X - 128.0, "uint8"),
        (X.astype("int8"), "uint8"),
        ((UNIFORM - 0.5) / 0.29, "float32"),
        (UNIFORM * 500 - 800, "float32"),
        (UNIFORM * 1e-6, "float32"),
        (UNIFORM * 2.5, "float32"),
        (UNIFORM * 100 + 30_000, "float32"),
    ],
)
def test_normalization_is_reversible_and_accepts_its_own_data(images, dtype):
    data = load_arrays((images, Y))
    assert np.allclose(recover_images(data), images, rtol=1e-6, atol=1e-6 * np.ptp(images * 1.0))
    assert np.allclose(data.input_format.normalize(images), data.inputs[..., 0], atol=1e-3)
    assert data.inputs.min() >= 0 and 127 < data.inputs.max() <= 255
    assert data.inputs.dtype == dtype
    assert not data.input_format.find_range_errors(images) and not data.notes
    assert PixelFormat(**json.loads(json.dumps(asdict(data.input_format)))) == data.input_format


def test_scale_is_part_of_the_fingerprint():
    assert load_arrays((X / 255, Y)).fingerprint != load_arrays((X, Y)).fingerprint


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (np.s_[7, 0, 0], 65535),
        (np.s_[7], 65535),
        (np.s_[:9, :4], 1e30),
        (np.s_[7, :2], -9999),
        (np.s_[:, 0, 0], 65535),
    ],
)
def test_outliers_do_not_set_the_scale(index, value):
    clean = (UNIFORM * 2000).round()
    images = clean.copy()
    images[index] = value
    data = load_arrays((images, Y))
    assert data.input_format.raw_range[0] == 0 and data.input_format.white <= 4095
    is_clean = images == clean
    assert np.allclose(recover_images(data)[is_clean], clean[is_clean], atol=0.01)
    assert "outlying values" in data.notes[0]


@pytest.mark.parametrize("fill_value", [-9999, 65535, np.finfo("float32").min])
def test_fill_value_does_not_set_the_scale_and_is_accepted_in_prediction(fill_value):
    images = UNIFORM.copy()
    images[::2, :3], images[5] = fill_value, fill_value
    data, is_clean = load_arrays((images, Y)), images != fill_value
    assert np.allclose(recover_images(data)[is_clean], images[is_clean], atol=1e-4)
    assert np.ptp(data.inputs[is_clean]) > 120
    assert not np.isin(data.inputs[~is_clean], data.inputs[is_clean]).any()
    assert not data.input_format.find_range_errors(images)
    rescaled = np.where(is_clean, UNIFORM * 255, fill_value)
    assert len(data.input_format.find_range_errors(rescaled)) == len(images) - 1


def test_small_bright_features_and_rare_bright_classes_are_kept():
    images = (UNIFORM * 100).round()
    images[:, 3, 3] = np.where(Y, 2000, 3000)
    assert np.allclose(recover_images(load_arrays((images, Y))), images, atol=0.01)
    images, labels = (UNIFORM * 1000).round(), Y.copy()
    images[:3] += 50_000
    labels[:3] = 2
    assert np.allclose(recover_images(load_arrays((images, labels))), images, atol=0.05)


def test_test_rows_do_not_affect_the_scale():
    test_images = UNIFORM[:10] * 1000
    test_images[:4] *= 3
    expected = load_arrays((UNIFORM * 1000, Y)).input_format
    assert load_arrays(((UNIFORM * 1000, Y), (test_images, Y[:10]))).input_format == expected


@pytest.mark.parametrize(
    ("training", "other"),
    [
        (X / 255, X),
        (X / 255, X / 127.5 - 1),
        (X, X / 255),
        (X, X // 128),
        (X, (X - X.mean()) / X.std()),
        (X, X - 120.0),
        (X, X * 16.0),
        (X * 16.0, X * 257.0),
        (X * 257.0, X * 16.0),
        (X / 127.5 - 1, X),
        (X, X * np.nan),
    ],
)
def test_input_on_another_scale_is_refused(training, other):
    with pytest.raises(
        InputError, match=r"images\[0\]: (values run from .* the model takes|contains NaN)"
    ):
        load_arrays((training, Y)).input_format.check_range(other)


def test_dark_blank_and_hot_pixel_images_are_accepted():
    assert not load_arrays((X, Y)).input_format.find_range_errors(np.stack([X[0] // 32, X[0] * 0]))
    images = X / 255
    pixels = load_arrays((images, Y)).input_format
    images[0, 0, 0], images[1], images[2] = 255, 0, X[2]
    assert list(pixels.find_range_errors(images)) == [2]


def test_format_1_input_keeps_the_8_bit_contract():
    pixels = PixelFormat(height=8, width=8, channels=1, white=4095.0)
    assert pixels.is_format_1 and pixels.raw_range == (0, 255)
    assert (pixels.normalize(X) == X).all() and not pixels.find_range_errors(X)
    for rescaled in (X / 255, (X - 33) / 78.0 - 0.4):
        assert len(pixels.find_range_errors(rescaled)) == len(X)
