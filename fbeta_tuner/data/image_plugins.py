"""Files that Pillow cannot open alone: HEIC and DICOM through extras, and the reason for others."""

import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from fbeta_tuner.utils.errors import require_extra

_PREFIX_BYTE_COUNT = 132  # ends with a DICOM file's signature
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_SAMPLE_TYPES = {1: "integer", 2: "signed integer", 3: "floating-point"}
_SUBSTITUTES = {
    b"version https://git-lfs": "a Git LFS pointer, not an image; run git lfs pull",
    b"<!doctype html": "an HTML page, not an image; its download probably failed",
    b"<html": "an HTML page, not an image; its download probably failed",
}


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` has the DICOM signature, and is not the index of a study."""
    try:
        return path.name != "DICOMDIR" and path.is_file() and _read_prefix(path)[128:] == b"DICM"
    except OSError:
        return False


def open_with_plugin(path: Path, max_pixels: int) -> Image.Image:
    """Open a file that Pillow has not identified.

    Raises:
        ValueError: The file is neither HEIC nor DICOM, or needs an extra. It says what the file is.
    """
    prefix = _read_prefix(path)
    if prefix[128:] == b"DICM":
        return _read_dicom(path, max_pixels)
    if prefix[4:8] == b"ftyp" and prefix[8:12] in _HEIF_BRANDS:
        require_extra("heic", "a HEIC file", "pillow_heif")
        from pillow_heif import HeifImageFile

        return HeifImageFile(path)
    if prefix[:4] in TiffImagePlugin.PREFIXES:
        raise ValueError(_describe_tiff(path, prefix))
    start = prefix.lstrip().lower()
    reasons = [reason for signature, reason in _SUBSTITUTES.items() if start.startswith(signature)]
    raise ValueError(
        next(iter(reasons), "not an image in a supported format") if prefix else "empty"
    )


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PREFIX_BYTE_COUNT)


def _read_dicom(path: Path, max_pixels: int) -> Image.Image:
    """Return the image in the modality's units, such as Hounsfield units, with high as bright."""
    require_extra("dicom", "a DICOM file", "pydicom")
    import pydicom
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    dataset = pydicom.dcmread(path)
    if "Rows" not in dataset:
        raise ValueError("a DICOM file without an image")
    if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"has {frame_count} pages or frames; save each as a separate file")
    if dataset.Rows * dataset.Columns > max_pixels:
        size = f"{dataset.Columns}x{dataset.Rows}"
        raise ValueError(f"{size} is over the limit of {max_pixels:,} pixels")
    values = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)
        return Image.fromarray((values >> 8 * (values.itemsize - 1)).astype(np.uint8))
    if values.ndim == 3:
        if values.dtype != np.uint8:
            raise ValueError("has a 16-bit color layout that can't be read in full; save it as PNG")
        return Image.fromarray(values)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # stored as a negative
        values = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - values
    rescaled = apply_modality_lut(values, dataset)
    is_8_bit = values.dtype == np.uint8 and np.array_equal(rescaled, values)
    return Image.fromarray(values if is_8_bit else rescaled.astype(np.float32))


def _describe_tiff(path: Path, prefix: bytes) -> str:
    """Name the sample type of a TIFF file for which Pillow has no mode."""
    with suppress(OSError, ValueError, OverflowError, struct.error), path.open("rb") as file:
        tags = TiffImagePlugin.ImageFileDirectory_v2(prefix[: 16 if b"+" in prefix[:4] else 8])
        file.seek(tags.next or 0)
        tags.load(file)
        if bit_depths := tags.get(ExifTags.Base.BitsPerSample):
            sample_type = _TIFF_SAMPLE_TYPES.get(np.max(tags.get(ExifTags.Base.SampleFormat, 1)))
            return (
                f"a {tags.get(ExifTags.Base.SamplesPerPixel, 1)}-band TIFF of "
                f"{np.max(bit_depths)}-bit {sample_type or 'complex'} values, which can't be read; "
                "save one band as float32, or the images as arrays"
            )
    return "a damaged TIFF file"
