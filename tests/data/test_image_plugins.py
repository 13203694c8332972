import importlib.util
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image

from fbeta_tuner import InputError
from fbeta_tuner.data.image_files import read_image
from fbeta_tuner.data.pixels import PixelFormat
from tests.data.helpers import join_notes, load_source, save_image, save_tree

SCANS = np.random.default_rng(0).integers(0, 4096, (2, 4, 6), np.uint16)


def save_dicom(path, values, photometric="MONOCHROME2", **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, 8 if values.itemsize == 1 else 12)
    dataset.update(elements)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def save_heic(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pillow_heif.from_pillow(Image.fromarray(values)).save(path, quality=-1, **options)
    return Path(path)


def test_dicom_files_give_modality_values():
    save_dicom("d/a/0.dcm", SCANS[0], RescaleSlope=1, RescaleIntercept=-1024)
    save_dicom("d/b/IM0001", 4095 - SCANS[1], "MONOCHROME1", RescaleSlope=1, RescaleIntercept=-1024)
    Path("m.csv").write_text("path,label\nd/a/0,a\nd/b/IM0001,b\n")
    for data in map(load_source, ("d", "m.csv")):
        assert np.allclose(
            data.input_format.recover_raw(data.inputs)[..., 0], SCANS - 1024.0, atol=0.01
        )


def test_8_bit_dicom_equals_png_and_frames_are_refused():
    color = np.dstack([SCANS[0], SCANS[1], SCANS[0]]).astype(np.uint8)
    pixels = PixelFormat(4, 6, 3, max_value=255)
    assert (read_image(save_dicom("a.dcm", color, "RGB"), pixels) == color).all()
    assert (read_image(save_dicom("b.dcm", color[..., 0]), pixels) == color[..., :1]).all()
    with pytest.raises(ValueError, match="2 pages or frames"):
        read_image(save_dicom("c.dcm", SCANS), pixels)


def test_dicom_originals_beside_their_exports_are_skipped():
    root = save_tree("a", "b")
    save_dicom(root / "a/0.dcm", SCANS[0])
    assert "1 .dcm" in join_notes(load_source(root))


def test_heic_photo_is_read_upright():
    image = np.zeros((64, 96, 3), np.uint8)
    image[:32, :48] = 255
    exif = Image.Exif()
    exif[274] = 6
    save_heic("d/a/IMG_1.HEIC", np.rot90(image), exif=exif.tobytes())
    save_image("d/b/0.png", image)
    data = load_source("d", size=[8, 12])
    assert np.abs(data.inputs[0] - data.inputs[1].astype(int)).max() <= 2


def test_missing_extra_is_named(monkeypatch):
    save_heic("d/a/0.heic", np.zeros((64, 64, 3), np.uint8))
    save_dicom("d/b/0.dcm", SCANS[0]), save_dicom("d/b/1.dcm", SCANS[1])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"(?s)0\.heic: .*'heic' extra.*0\.dcm: .*'dicom' extra"):
        load_source("d")


@pytest.mark.parametrize("bigtiff", [False, True])
def test_float64_tiff_is_refused_with_its_type(bigtiff):
    tifffile.imwrite(save_tree("a", "b") / "a/scan.tif", SCANS[0] / 4096, bigtiff=bigtiff)
    with pytest.raises(InputError, match=r"scan\.tif: .*64-bit floating-point.*float32"):
        load_source("d")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "interrupted"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_refusal_of_many_files_gives_the_first_few_and_the_cause(content, cause):
    root = save_tree("a", "b")
    for index in range(180):
        (root / f"b/photo{index}.jpg").write_bytes(content)
    with pytest.raises(
        InputError, match=rf"180 of them in d.b have the same problem.*{cause}"
    ) as info:
        load_source(root)
    lines = str(info.value).splitlines()
    assert len(lines) == 8
    assert len(Path(lines[-2].partition("listed in ")[2]).read_text().splitlines()) == 180


def test_file_that_the_header_sample_misses_still_decides_the_format():
    root = save_tree("a", "b", count=20)
    save_image(root / "a/1.png", np.full((4, 4, 3), (9, 90, 200), np.uint8))
    assert load_source(root).inputs[1, 0, 0].tolist() == [9, 90, 200]
