"""The expected values were computed with release 0.1.0. Never update them."""

import zlib
from pathlib import Path

import numpy as np
import pytest

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import load_dataset

X = (np.arange(12 * 16).reshape(12, 4, 4) ** 2 * 31 % 251).astype(np.uint8)
Y = np.arange(12) % 2


def save_files(*directories, images=X):
    """Write PGM files, whose bytes depend on no library."""
    for index, image in enumerate(images):
        path = Path("d", directories[index % len(directories)], f"{index}.pgm")
        path.parent.mkdir(parents=True, exist_ok=True)
        header = f"P5 4 4 {np.iinfo(image.dtype).max}\n".encode()
        path.write_bytes(header + image.astype(image.dtype.newbyteorder(">")).tobytes())
    return "d"


def save_manifest(header, get_cells):
    save_files("all")
    rows = "".join(f"all/{index}.pgm,{get_cells(index)}\n" for index in range(12))
    Path("d/m.csv").write_text(f"{header}\n{rows}")
    return "d/m.csv"


def add_hot_pixel():
    images = X.astype(np.uint16) * 16
    images[0, 0, 0] = 65535
    return images


SOURCES = {
    "bytes": lambda: (X, Y),
    "floats": lambda: (np.sqrt(X / 255), Y),
    "mask": lambda: (X // 128, Y),
    "deep_array": lambda: (add_hot_pixel(), Y),
    "mixed_scales": lambda: ((X, Y), (X / 255, Y)),
    "labels": lambda: (
        X,
        np.array(["a b", "a  b", "M", "m", "01", "1", "?", "nan"])[np.arange(12) % 8],
    ),
    "keys": lambda: {"x": X, "y": Y, "x_dev": X, "y_dev": Y, "patient_id": np.arange(12) // 3},
    "classes": lambda: save_files("a", "b"),
    "splits": lambda: save_files("train/a", "train/b", "seg_test/a", "dev/b"),
    "splits_as_classes": lambda: save_files("TrainSet/a", "TrainSet/b", "TestSet/a", "TestSet/b"),
    "masks": lambda: save_files("train_images/a", "train_images/b", "train_masks/a"),
    "deep_files": lambda: save_files("a", "b", images=add_hot_pixel()),
    "groups": lambda: save_manifest(
        "path,label,group", lambda i: f"{i % 2}.0,{'0' * (i % 3)}{i // 6}"
    ),
    "ignored_columns": lambda: save_manifest(
        "path,label,patient_id,set", lambda i: f"{'ab'[i % 2]},{i // 3},{['train', 'test'][i // 6]}"
    ),
    "quotes": lambda: save_manifest(
        "path,label,notes", lambda i: "ab"[i % 2] + (',"' if i in (2, 8) else ",")
    ),
}
# The fingerprint, the CRC-32 of the pixels, and the white level.
EXPECTED = {
    "bytes": ("6932e30f061a92fe", 3527975035, 255.0),
    "floats": ("504ad1c818490b4a", 1377119535, 1.0),
    "mask": ("c5c7bda58b8c0389", 2702866377, 255.0),
    "deep_array": ("4f89e486792c6946", 2070939653, 65535.0),
    "mixed_scales": ("9a84e8b7fa6e43a9", 3734082126, 1.0),
    "labels": ("bc56997c4ce26b1c", 3527975035, 255.0),
    "keys": ("6932e30f061a92fe", 3527975035, 255.0),
    "classes": ("bb942183cbcbe9f7", 2563216245, 255.0),
    "splits": ("ffc2e19c618a807e", 1612475425, 255.0),
    "splits_as_classes": ("e75dce677b3734dd", 2963902831, 255.0),
    "masks": ("5f380663e0000cd3", 2151875756, 255.0),
    "deep_files": ("14903bdedb1e9416", 1015261312, 65535.0),
    "groups": ("17c706ac268e9482", 3527975035, 255.0),
    "ignored_columns": ("b269e78dc48bd8a1", 3527975035, 255.0),
    "quotes": ("f567f8a79995c210", 3286361998, 255.0),
}


def load_format_1(name, **options):
    source = SOURCES[name]()
    if isinstance(source, str):
        return load_dataset(DataConfig(source=source), **options)
    return load_dataset(DataConfig(), source, **options)


@pytest.mark.parametrize("name", SOURCES)
def test_format_1_reproduces_the_released_data(name):
    data = load_format_1(name, format_version=1)
    assert (data.fingerprint, zlib.crc32(data.inputs), data.input_format.white) == EXPECTED[name]
    assert data.input_format.is_format_1 and data.input_format.is_identity


@pytest.mark.parametrize("name", ["bytes", "classes"])
def test_8_bit_data_keeps_its_fingerprint(name):
    assert load_format_1(name).fingerprint == EXPECTED[name][0]
