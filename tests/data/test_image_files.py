import os
from pathlib import Path

import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from fbeta_tuner import InputError
from fbeta_tuner.data import decode
from fbeta_tuner.data.image_files import open_image, read_header, read_image
from fbeta_tuner.data.pixels import PixelFormat
from tests.data.helpers import join_notes, load_source, save_image, save_tree
from tests.helpers import make_random_images

IMAGE = make_random_images(1, (4, 6))[0]
GRAY = PixelFormat(4, 6, 1, max_value=255)
DEEP = np.random.default_rng(0).integers(0, 4096, (2, 4, 6, 3), np.uint16)


def load_written(write, images, suffix):
    """Write one image for each of two classes, and return the data set's raw values."""
    for name, image in zip("ab", images, strict=True):
        Path("d", name).mkdir(parents=True)
        write(f"d/{name}/0{suffix}", image)
    data = load_source("d")
    return data.input_format.recover_raw(data.inputs)


def test_content_decides_the_format_and_all_corrupt_files_are_named():
    root = save_tree("cat", "dog")
    for name in ("bmp.JPG", "no_suffix"):
        save_image(root / "cat" / name, IMAGE, format="BMP")
    assert len(load_source(root).labels) == 6
    (root / "cat/empty.jpg").touch()
    truncated = save_image(root / "dog/cut.png", make_random_images(1, (64, 64))[0])
    truncated.write_bytes(truncated.read_bytes()[:900])
    Image.new("1", (12_000, 12_000)).save(root / "dog/huge.png")
    with pytest.raises(
        InputError, match=r"(?s)3 image.*empty\.jpg: empty.*cut\.png.*huge\.png.*limit"
    ):
        load_source(root)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("RGB", "bmp"), ("RGBA", "png"), ("LA", "png"), ("P", "gif"), ("CMYK", "tif")],
)
def test_every_mode_gives_the_same_pixels(mode, suffix):
    Image.fromarray(IMAGE).convert(mode).save(f"a.{suffix}")
    assert (read_image(Path(f"a.{suffix}"), PixelFormat(4, 6, 3)) == IMAGE[..., None]).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_exif_rotation_applies_once(name):
    exif = Image.Exif()
    exif[274] = 6
    path = save_image(name, np.rot90(IMAGE), exif=exif, lossless=True)
    with open_image(path) as image:
        header = read_header(image, path)
    assert (header.height, header.width) == IMAGE.shape
    assert (read_image(path, GRAY)[..., 0] == IMAGE).all()


@pytest.mark.parametrize(("ink", "expected"), [(255, IMAGE), (0, 255 - IMAGE)])
def test_ink_on_transparency_survives(ink, expected):
    path = save_image("a.png", np.dstack([np.full_like(IMAGE, ink)] * 3 + [IMAGE]))
    assert (read_image(path, GRAY)[..., 0] == expected).all()


@pytest.mark.parametrize(("content", "expected"), [(IMAGE, IMAGE), (0 * IMAGE, 255)])
def test_zero_alpha_channel_is_ignored_unless_the_image_is_blank(content, expected):
    path = save_image("a.png", np.dstack([content] * 3 + [0 * IMAGE]))
    assert (read_image(path, GRAY)[..., 0] == expected).all()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_16_bit_png_keeps_its_low_bits(mode):
    expected = DEEP[..., : len(mode.rstrip("A"))]
    images = np.concatenate([expected, np.full_like(DEEP, 65535)], axis=3)[..., : len(mode)]

    def write_png(path, image):
        png.from_array(image.reshape(4, -1), f"{mode};16").save(path)

    assert np.allclose(load_written(write_png, images, ".png"), expected, atol=0.01)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
def test_16_bit_color_tiff_keeps_its_low_bits(compression, byteorder):
    def write_tiff(path, image):
        tifffile.imwrite(path, image, compression=compression, byteorder=byteorder, rowsperstrip=2)

    assert np.allclose(load_written(write_tiff, DEEP, ".tif"), DEEP, atol=0.01)


@pytest.mark.parametrize(
    "images",
    [
        DEEP[..., 0].astype("int16") // 8 - 800,
        (DEEP[..., 0] // 16 - 128).astype("int8"),
        DEEP[..., 0].astype("uint32") << 20,
        (DEEP[..., 0] / 2048 - 1).astype("float32"),
    ],
)
def test_signed_and_float_tiffs_keep_their_values(images):
    actual = load_written(tifffile.imwrite, images, ".tif")[..., 0]
    assert np.allclose(actual, images, atol=1e-5 * np.ptp(images.astype(float)))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.stack([IMAGE] * 5), {"photometric": "minisblack"}, "has 5 pages"),
        (np.dstack([IMAGE] * 4), {"photometric": "rgb", "extrasamples": [0]}, "has 4 bands"),
        (DEEP[0].transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, "16-bit"),
        (np.full((4, 6), np.nan, "float32"), {}, "contains NaN"),
    ],
)
def test_tiff_that_would_lose_content_is_refused_by_name(values, options, message):
    root = save_tree("a", "b")
    tifffile.imwrite(root / "a/scan.tif", values, **options)
    with pytest.raises(InputError, match=rf"scan\.tif: .*{message}"):
        load_source(root)


def test_thumbnail_page_is_ignored_but_animation_is_refused():
    tifffile.imwrite("a.tif", IMAGE)
    tifffile.imwrite("a.tif", IMAGE[::2, ::2], append=True, subfiletype=1)
    assert (read_image(Path("a.tif"), GRAY)[..., 0] == IMAGE).all()
    path = save_image("a.gif", IMAGE, save_all=True, append_images=[Image.fromarray(~IMAGE)])
    with pytest.raises(ValueError, match="2 pages or frames"):
        read_image(path, GRAY)


def test_hot_pixel_is_clipped_and_other_depths_are_refused():
    scans = np.random.default_rng(0).integers(500, 3000, (20, 8, 8), np.uint16)
    scans[3, 0, 0] = 65535
    for index, scan in enumerate(scans):
        save_image(f"d/{index % 2}/{index}.png", scan)
    data = load_source("d")
    assert data.input_format.white == 4095 and "outlying values in 1 image " in join_notes(data)
    assert data.notes[0].details == (str(Path("d/1/3.png")),)
    assert np.allclose(read_image(Path("d/1/3.png"), data.input_format), data.inputs[11])
    for values, actual in ((scans[0] * 16, r"\d+ to \d{5}"), (scans[0] // 16, r"\d+ to \d{3}")):
        with pytest.raises(ValueError, match=f"from {actual}, but the model takes 0 to 4095"):
            read_image(save_image("new.png", values), data.input_format)
    with pytest.raises(ValueError, match=r"8-bit values.*0 to 4095"):
        read_image(save_image("new.png", IMAGE), data.input_format)


def test_mixed_depths_share_the_8_bit_scale():
    save_image("d/a/0.png", IMAGE)
    save_image("d/a/1.png", IMAGE)
    deep_path = save_image("d/b/0.png", IMAGE.astype(np.uint16) * 257)
    data = load_source("d")
    assert data.input_format.is_identity and (data.inputs[..., 0] == IMAGE).all()
    assert np.allclose(read_image(deep_path, data.input_format)[..., 0], IMAGE)
    assert "0 to 65535 is scaled to 0 to 255" in join_notes(data)
    tifffile.imwrite("d/b/1.tif", IMAGE.astype("int16") - 800)
    with pytest.raises(InputError, match="Save all on one scale"):
        load_source("d")


def test_cache_keeps_one_copy_and_serves_until_a_file_changes(monkeypatch):
    monkeypatch.setenv("FBETA_TUNER_CACHE", os.path.abspath("cache"))
    root = save_tree("a", "b")
    fingerprint = load_source(root).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(decode, "open_image")
        assert load_source(root).fingerprint == fingerprint
    for name in ("a/0.png", "a/new.png"):
        save_image(root / name, IMAGE)
        assert load_source(root).fingerprint != fingerprint
    assert len(list(Path("cache").rglob("*.npy"))) == 1
