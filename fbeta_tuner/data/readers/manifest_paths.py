"""Resolution of a manifest's path cells to files."""

import os
import unicodedata
from pathlib import Path

from fbeta_tuner.data.image_files import DICOM_SUFFIX, IMAGE_SUFFIX
from fbeta_tuner.utils.errors import InputError

_PROBE_ROW_COUNT = 100  # rows that must resolve in a subdirectory for it to be chosen


def resolve_paths(directory: Path, cells: list[str]) -> list[Path]:
    """Return the file for each cell.

    A cell is relative to `directory`, or, if none resolves there, to the one subdirectory in which
    they do. It may omit the extension, and differ in case or Unicode form, as on Windows and macOS.
    A path that matches no file is returned unchanged, and reported when images are decoded.

    Raises:
        InputError: A cell matches several files, or the cells resolve in several subdirectories.
    """
    locator = _FileLocator()
    paths = [cell.replace("\\", "/") for cell in cells]
    if not any(locator.find_file(directory / path) for path in paths):
        bases = [
            base
            for base in sorted(directory.glob("*/"))
            if all(locator.find_file(base / path) for path in paths[:_PROBE_ROW_COUNT])
        ]
        if len(bases) > 1:
            raise InputError(
                f"its images could be in any of {[base.name for base in bases]}. "
                "Write the directory in the paths."
            )
        directory = bases[0] if bases else directory
    return [locator.find_file(directory / path) or directory / path for path in paths]


class _FileLocator:
    """Finds paths by inexact name, listing each directory at most once."""

    def __init__(self) -> None:
        self._indices: dict[Path, dict[str, list[str]]] = {}

    def find_file(self, path: Path) -> Path | None:
        return path if os.path.isfile(path) else self._find_entry(path, is_directory=False)

    def _find_entry(self, path: Path, *, is_directory: bool) -> Path | None:
        parent: Path | None = path.parent
        if path.parent != path and not os.path.isdir(path.parent):
            parent = self._find_entry(path.parent, is_directory=True)
        if parent is None:
            return None
        names = self._get_index(parent).get(_fold_file_name(path.name), [])
        names = [name for name in names if os.path.isdir(parent / name) == is_directory]
        if len(names) > 1:
            raise InputError(f"'{path.name}' could be any of {sorted(names)}. Write its full name.")
        return parent / names[0] if names else None

    def _get_index(self, directory: Path) -> dict[str, list[str]]:
        """Return the names in `directory` by folded name, and images by folded stem too."""
        if directory not in self._indices:
            index = self._indices[directory] = {}
            entries = list(directory.glob("*"))
            for entry in entries:
                index.setdefault(_fold_file_name(entry.name), []).append(entry.name)
                if IMAGE_SUFFIX.fullmatch(entry.suffix):
                    index.setdefault(_fold_file_name(entry.stem), []).append(entry.name)
            for entry in entries:  # an export of a DICOM file takes precedence over it
                if entry.suffix.lower() == DICOM_SUFFIX:
                    index.setdefault(_fold_file_name(entry.stem), [entry.name])
        return self._indices[directory]


def _fold_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
