"""One scan of a directory tree for image files."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fbeta_tuner.data.image_files import is_image_file
from fbeta_tuner.data.image_plugins import is_dicom_file
from fbeta_tuner.data.source import Note, get_natural_sort_key
from fbeta_tuner.utils.errors import InputError, format_count

_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}
_RUN_MARKER = "state.db"


@dataclass(frozen=True, eq=False)
class Directory:
    """A scanned directory, without hidden files, system files and run directories."""

    path: Path
    entries: list[Path | Directory] = field(default_factory=list)  # in natural order
    other_files: list[Path] = field(default_factory=list)  # not images in a supported format

    @cached_property
    def children(self) -> list[Directory]:
        """The subdirectories."""
        return [entry for entry in self.entries if isinstance(entry, Directory)]

    @cached_property
    def populated(self) -> list[Directory]:
        """The subdirectories that have images at any depth."""
        return [child for child in self.children if child.images]

    @cached_property
    def direct_images(self) -> list[Path]:
        """The images that are not in a subdirectory."""
        return [entry for entry in self.entries if isinstance(entry, Path)]

    @cached_property
    def images(self) -> list[Path]:
        """The images at any depth."""
        return [
            path
            for entry in self.entries
            for path in (entry.images if isinstance(entry, Directory) else [entry])
        ]

    def iterate_other_files(self) -> Iterator[Path]:
        """Yield the files at any depth that are not images."""
        yield from self.other_files
        for child in self.children:
            yield from child.iterate_other_files()


def scan_directory(path: Path) -> Directory:
    """List `path` recursively.

    DICOM files count as images only if they outnumber the others, which are otherwise likely to
    be their exports.

    Raises:
        InputError: A directory can't be listed.
    """
    directory = _scan_tree(path, is_image_file, frozenset())
    dicom_paths = set(filter(is_dicom_file, directory.iterate_other_files()))
    if len(dicom_paths) <= len(directory.images):
        return directory
    return _scan_tree(path, (dicom_paths | set(directory.images)).__contains__, frozenset())


def _scan_tree(
    path: Path, is_image: Callable[[Path], bool], ancestors: frozenset[Path]
) -> Directory:
    """Symbolic links are followed, except to one of `ancestors`."""
    real_path = path.resolve()
    try:
        with os.scandir(path) as iterator:
            is_directory = {entry.name: entry.is_dir() for entry in iterator}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if real_path in ancestors or _RUN_MARKER in is_directory:
        return Directory(path)
    entries, other_files = list[Path | Directory](), []
    for name in sorted(is_directory, key=get_natural_sort_key):
        if name.startswith(".") or name.lower() in _SYSTEM_NAMES:
            continue
        child = path / name
        if is_directory[name]:
            entries.append(_scan_tree(child, is_image, ancestors | {real_path}))
        elif is_image(child):
            entries.append(child)
        else:
            other_files.append(child)
    return Directory(path, entries, other_files)


def report_other_files(directory: Directory) -> list[Note]:
    """Return a note that counts by extension the files that are not images, if there are any."""
    paths = list(directory.iterate_other_files())
    # Any other suffix may be part of a name, which must stay out of the note's text.
    counts = Counter(
        path.suffix.lower()
        if re.fullmatch(r"\.([a-z][a-z\d]{0,3}|[A-Z]{1,4})", path.suffix)
        else "other"
        for path in paths
    )
    summary = ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(10))
    text = f"Skipped {format_count(len(paths), 'file')} in no supported image format: {summary}."
    return [Note(text, paths)] if paths else []
