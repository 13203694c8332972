"""Decoding and resizing of one image. Training and prediction share this code."""

import io
import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fbeta_tuner.data.image_plugins import open_with_plugin
from fbeta_tuner.data.pixels import NORMALIZED_MAX, Extremes, PixelFormat, measure_extremes

MAX_PIXELS = 120_000_000
# Pillow would pass other formats, such as EPS, to external programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[gp]m|avif|jp2|hei[cf])", re.I)
DICOM_SUFFIX = ".dcm"
MIN_LIGHT_LEVEL = 224  # content this light would vanish against a white background
MAX_MASK_COLORS = 8
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # as in Pillow's "L" mode

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS applies


@dataclass(frozen=True)
class ImageHeader:
    """What is needed of a file to choose the `PixelFormat`."""

    height: int
    width: int
    is_grayscale: bool
    extremes: Extremes | None = None  # only for an image deeper than 8 bits


def is_image_file(path: Path) -> bool:
    """Test the suffix, then the content, so that a corrupt .jpg is reported and not skipped."""
    if IMAGE_SUFFIX.fullmatch(path.suffix):
        return True
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def has_few_colors(path: Path) -> bool:
    """Return whether a file is readable and has as few colors as a segmentation mask."""
    try:
        with open_image(path) as image:
            return image.getcolors(MAX_MASK_COLORS) is not None
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def open_image(path: Path, content: bytes | None = None) -> Image.Image:
    """Open a file, or its `content` if that has been read. Only a DICOM file is decoded at once.

    Raises:
        ValueError: The file is not an image in a supported format, or exceeds `MAX_PIXELS`.
    """
    image: Image.Image
    try:
        image = Image.open(path if content is None else io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        image = open_with_plugin(path, MAX_PIXELS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def read_header(image: Image.Image, path: Path) -> ImageHeader:
    """Return the displayed size and color type of `image`, opened from `path`.

    Only a deep image is decoded.
    """
    if (values := _read_deep_values(image, path)) is not None:
        height, width, channels = values.shape
        return ImageHeader(height, width, channels == 1, measure_extremes(values[None]))
    # Pillow has already rotated a TIFF's size, and must decode a PNG to find trailing EXIF.
    has_exif = "exif" in image.info if image.format == "PNG" else image.format != "TIFF"
    width, height = image.size[::-1] if has_exif and is_transposed(image) else image.size
    return ImageHeader(height, width, is_grayscale(image))


def is_transposed(image: Image.Image) -> bool:
    """Return whether the EXIF orientation swaps the axes."""
    return image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)


def is_grayscale(image: Image.Image) -> bool:
    """Return whether the mode or palette has only gray levels."""
    if image.mode != "P":
        return Image.getmodebase(image.mode) == "L"
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    return bool((palette == palette[:, :1]).all())


def read_image(path: Path, pixels: PixelFormat, *, check_range: bool = True) -> np.ndarray:
    """Decode a file to normalized pixels.

    Args:
        path: The image file.
        pixels: The shape and scaling to apply.
        check_range: Whether to refuse values far outside the training range, or clip them.

    Returns:
        An array of shape `pixels.shape`: uint8 for an 8-bit file, float32 for a deeper one.

    Raises:
        ValueError: The file's content can't be represented in `pixels`. Pillow raises other
            types for a corrupt file.
    """
    with open_image(path, path.read_bytes()) as image:
        return decode_image(image, path, pixels, check_range=check_range)


def decode_image(
    image: Image.Image, path: Path, pixels: PixelFormat, *, check_range: bool = False
) -> np.ndarray:
    """Do the work of `read_image` on `image`, opened from `path`."""
    _check_single_image(image)
    if (values := _read_deep_values(image, path)) is not None:
        deep_format = pixels.deep_file_format
        if check_range and (errors := deep_format.find_range_errors(values[None])):
            raise ValueError(errors[0])
        return resize_values(deep_format.normalize(values).clip(0, NORMALIZED_MAX), pixels)
    if pixels.offset != 0 or pixels.scale not in (1, NORMALIZED_MAX):
        raise ValueError(
            f"has 8-bit values, 0 to 255, but the model takes {pixels.format_range()}, "
            "as in training"
        )
    return resize_image(load_upright(image, pixels), pixels)


def get_draft_size(pixels: PixelFormat) -> tuple[int, int]:
    """Return the smallest size at which a JPEG is decoded: the argument of `Image.draft`."""
    side = 2 * max(pixels.height, pixels.width)
    return side, side


def load_upright(image: Image.Image, pixels: PixelFormat) -> Image.Image:
    """Decode `image` with its EXIF orientation applied. A large JPEG is decoded at reduced size."""
    image.draft(None, get_draft_size(pixels))
    image.load()  # a PNG's EXIF may follow its pixels
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return image if is_upright else ImageOps.exif_transpose(image)


def resize_image(
    image: Image.Image, pixels: PixelFormat, background: str | None = None
) -> np.ndarray:
    """Convert an 8-bit image to a uint8 array of shape `pixels.shape`.

    Transparent areas become `background`: by default white, or black behind light content.
    """
    if pixels.channels not in (1, 3):
        raise ValueError(f"is a grayscale or color image, but the model takes {pixels.shape}")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        # Some programs write zeros to an alpha channel that they don't use.
        is_invisible = not background and image.getchannel("A").getbbox() is None
        if is_invisible and image.getcolors(1) is None:
            image.putalpha(255)
        canvas = Image.new("RGBA", image.size, background or _choose_background(image))
        image = Image.alpha_composite(canvas, image)
    mode = "L" if pixels.channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)  # which would copy it
    image = image.resize((pixels.width, pixels.height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(pixels.shape)


def resize_values(values: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """Convert float32 `values`, of shape (height, width, channels), to `pixels.shape`."""
    conversion = (values.shape[2], pixels.channels)
    if conversion == (3, 1):
        values = values @ _LUMA_WEIGHTS
    elif conversion not in ((1, 3), (pixels.channels, pixels.channels)):
        raise ValueError(f"has shape {values.shape}, but the model takes {pixels.shape}")
    size = (pixels.width, pixels.height)
    planes = [
        np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))
        for plane in np.moveaxis(values, 2, 0)
    ]
    return np.broadcast_to(np.stack(planes, axis=2), pixels.shape)


def _choose_background(image: Image.Image) -> str:
    """Return "black" if most of an RGBA image's visible content is light, else "white"."""
    histogram = image.convert("L").histogram(mask=image.getchannel("A"))
    return "black" if 2 * sum(histogram[MIN_LIGHT_LEVEL:]) > sum(histogram) else "white"


def _check_single_image(image: Image.Image) -> None:
    """Refuse a file with frames or bands that decoding would discard."""
    if image.format == "TIFF":
        band_count = image.getexif().get(ExifTags.Base.SamplesPerPixel, 1)
        if band_count > len(image.getbands()):
            raise ValueError(f"has {band_count} bands; save the images as arrays to use them all")
    # An MPO is a camera's JPEG with a preview or depth map attached.
    if image.format == "MPO" or (frame_count := getattr(image, "n_frames", 1)) == 1:
        return
    width, height = image.size
    for index in range(1, frame_count):
        image.seek(index)
        is_thumbnail = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        if not (is_thumbnail and image.width * image.height < width * height):
            raise ValueError(f"has {frame_count} pages or frames; save each as a separate file")
    image.seek(0)


def _read_deep_values(image: Image.Image, path: Path) -> np.ndarray | None:
    """Return a deep or signed image's values as (height, width, channels), or None for 8 bits."""
    if image.format in ("JPEG", "MPO"):
        return None
    tags = image.getexif() if image.format == "TIFF" else Image.Exif()
    bit_depth = np.max(tags.get(ExifTags.Base.BitsPerSample, 8))
    is_signed = np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == 2
    if image.mode[0] in "IF" or (image.mode == "L" and is_signed):
        values = np.asarray(ImageOps.exif_transpose(image))[..., None]
        # Pillow's modes have no signed 8-bit or unsigned 32-bit integers.
        if image.mode == "L" or (image.mode == "I" and bit_depth == 32):
            values = values.view(f"{'i' if is_signed else 'u'}{values.itemsize}")
        if not np.isfinite(values).all():
            raise ValueError("contains NaN or infinite values")
        return values
    if not isinstance(image, ImageFile.ImageFile):
        return None
    raw_mode, *arguments = _get_decoder_arguments(image, 0) if image.tile else [None]
    if image.format in ("PNG", "TIFF") and re.fullmatch(r"(RGBA?|LA);16[BLN]", str(raw_mode)):
        return _read_16_bit_color(path, str(raw_mode))
    if bit_depth > 8 or (image.format == "PPM" and arguments == [65535]):
        raise ValueError("has a 16-bit color layout that can't be read in full; save it as PNG")
    return None


def _read_16_bit_color(path: Path, raw_mode: str) -> np.ndarray:
    """Decode once for each byte of the samples, since Pillow's color modes keep only one."""
    if raw_mode == "LA;16B":  # as many bytes a pixel as 8-bit RGBA
        values = _decode_with_raw_mode(path, "RGBA").view(">u2")
    else:
        bands, byte_order = raw_mode.split(";16")
        first, second = (_decode_with_raw_mode(path, f"{bands};16{order}") for order in "BL")
        is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
        values = np.stack([first, second], axis=3).view(">u2" if is_big_endian else "<u2")[..., 0]
    if values.shape[2] in (2, 4):
        if values[..., -1].min() != values[..., -1].max():
            raise ValueError("has 16-bit transparency; save it without an alpha channel")
        values = values[..., :-1]
    return values.astype(np.uint16)


def _decode_with_raw_mode(path: Path, raw_mode: str) -> np.ndarray:
    with Image.open(path, formats=FORMATS) as image:
        for index, tile in enumerate(image.tile):
            arguments = (raw_mode, *_get_decoder_arguments(image, index)[1:])
            image.tile[index] = tile._replace(args=raw_mode if len(arguments) == 1 else arguments)
        return np.asarray(ImageOps.exif_transpose(image))


def _get_decoder_arguments(image: ImageFile.ImageFile, tile_index: int) -> list[object]:
    """Return a tile descriptor's arguments, which start with the raw mode in PNG, PPM and TIFF."""
    arguments = image.tile[tile_index].args
    return list(arguments) if isinstance(arguments, tuple) else [arguments]
