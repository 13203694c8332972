"""Class directories, with optional split directories above or below them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fbeta_tuner.config.schema import DISABLED
from fbeta_tuner.data.image_files import has_few_colors
from fbeta_tuner.data.readers.names import parse_subset, split_words
from fbeta_tuner.data.readers.tree import Directory, report_other_files, scan_directory
from fbeta_tuner.data.source import (
    SUBSET_NAMES,
    TRAIN,
    DataPartition,
    Note,
    Reader,
    ReadOptions,
    Source,
)
from fbeta_tuner.utils.errors import InputError, format_count

_MASK_WORDS = {"gt", "ground", "truth", "groundtruth"} | {
    word + ending
    for word in ("mask", "label", "annotation", "segmentation")
    for ending in ("", "s")
}
_IMAGE_WORDS = {"image", "images", "img", "imgs"}
_MASK_STEM = re.compile(
    r"(.+?)[-_ .](mask|seg|segmentation|gt|label|annotation)([-_ ]?\d+)?|mask[-_ ]?(.+)", re.I
)
_IMAGE_AFFIX = re.compile(r"^(image|img)[-_ ]?|[-_ .](image|img)$", re.I)
_MIN_OTHER_CLASSES = 3  # with fewer siblings, a "train" with subdirectories may be a split
_USE_MANIFEST = "or list the images in a CSV file with the columns path, label and split."
Classes = dict[str, list[Path]]  # the images of each class
Layout = list[tuple[int, Classes]]  # with the subset that they belong to


def read_directory(path: Path, options: ReadOptions) -> Source:
    """Read images whose classes and subsets are given by directory names.

    Raises:
        InputError: There are no class directories, or the layout has several interpretations.
    """
    if options.groups and options.groups.lower() != DISABLED and not options.is_new_data:
        raise InputError(
            f"data.groups ('{options.groups}') needs a CSV or .npz file, but the source is a "
            "directory. List the images and their groups in a CSV file."
        )
    masks: list[Path] = []
    root = _remove_masks(scan_directory(path), masks)
    source = create_source(root, _find_layout(_skip_wrappers(root)))
    if not masks:
        return source
    note = Note(
        f"Skipped {format_count(len(masks), 'image')} named as masks of other images.", masks
    )
    return replace(source, notes=(*source.notes, note))


READER = Reader("a directory of class directories", Path.is_dir, read_directory)


def list_classes(directory: Directory) -> Classes:
    """Return the images of each subdirectory that has any."""
    return {child.path.name: child.images for child in directory.populated}


def create_source(root: Directory, layout: Layout) -> Source:
    """Return the images of `layout`, with notes on everything else in `root`."""
    partitions = [
        DataPartition(
            subset,
            [path for paths in classes.values() for path in paths],
            np.repeat(list(classes), [len(paths) for paths in classes.values()]),
        )
        for subset, classes in layout
        if classes
    ]
    notes = report_other_files(root)
    if not partitions:
        skipped = "".join(f"{note} " for note in notes)
        raise InputError(
            f"{root.path}: found no class directories with images. {skipped}"
            f"Put each class in its own directory, such as {root.path / 'cat' / '1.jpg'}, "
            f"{_USE_MANIFEST}"
        )
    used = {path for partition in partitions for path in partition.inputs}
    if unused := [path for path in root.images if path not in used]:
        counts = Counter(path.relative_to(root.path).parts[:-1][:1] for path in unused)
        summary = ", ".join(
            f"{count} in {root.path.joinpath(*top)}" for top, count in counts.items()
        )
        text = (
            f"Skipped {format_count(len(unused), 'image')} outside the class directories of a "
            f"split: {summary}."
        )
        notes.append(Note(text, unused))
    class_names = {name for _, classes in layout for name in classes}
    notes += [Note(f"Skipped {path}: it has no images.") for path in _find_empty(root, class_names)]
    return Source(partitions, notes=tuple(notes))


def _find_empty(directory: Directory, class_names: set[str]) -> Iterator[Path]:
    """Yield the directories without images, at the level of the classes or above."""
    for child in directory.children:
        if not child.images:
            yield child.path
        elif child.path.name not in class_names and class_names & _list_names(child):
            yield from _find_empty(child, class_names)


def _list_names(directory: Directory) -> set[str]:
    """Return the names of the directories at any depth below `directory`."""
    return {name for child in directory.children for name in (child.path.name, *_list_names(child))}


def _find_layout(root: Directory) -> Layout:
    """Return the classes of each subset, whether the splits are above them, below, or absent."""
    if splits := _find_splits(root):
        training = [_skip_wrappers(directory) for directory, subset in splits if subset == TRAIN]
        names = {name for directory in training for name in list_classes(directory)}
        parents = [(subset, _skip_wrappers(directory, names)) for directory, subset in splits]
        for _, parent in parents:
            _check_class_level(parent)
        return [(subset, list_classes(parent)) for subset, parent in parents]
    nested = [
        (parse_subset(child.path.name, exact=True), parent.path.name, child.images)
        for parent in root.populated
        for child in parent.populated
    ]
    subsets = {subset for subset, _, _ in nested}
    has_direct_images = any(parent.direct_images for parent in root.populated)
    if TRAIN in subsets and None not in subsets and not has_direct_images:  # cat/train, cat/test
        by_subset: dict[int, Classes] = {}
        for subset, name, images in nested:
            by_subset.setdefault(subset or TRAIN, {}).setdefault(name, []).extend(images)
        return list(by_subset.items())
    _check_class_level(root)
    return [(TRAIN, list_classes(root))]


def _find_splits(root: Directory) -> list[tuple[Directory, int]]:
    """Return the split directories with their subsets, or nothing if "train" is a class."""
    splits = {
        child: subset
        for child in root.populated
        if (subset := parse_subset(child.path.name)) is not None
    }
    training = [directory for directory, subset in splits.items() if subset == TRAIN]
    class_names = {
        name for directory in training for name in list_classes(_skip_wrappers(directory))
    }
    if not class_names:
        return []
    others = [child for child in root.populated if child not in splits]
    similar = [
        child for child in others if class_names & list_classes(_skip_wrappers(child)).keys()
    ]
    if others and len(splits) == 1:
        if not similar and len(others) >= _MIN_OTHER_CLASSES:
            return []  # among classes such as "bus", "train" is a class with subdirectories
        raise InputError(
            f"{root.path}: is {(similar or others)[0].path.name} a split or a class, and is "
            f"{training[0].path.name}? Name the splits train, val and test, pass the training "
            f"directory alone, {_USE_MANIFEST}"
        )
    for subset, name in enumerate(SUBSET_NAMES):
        members = [directory.path.name for directory in splits if splits[directory] == subset]
        # Numbered shards, such as train1 and train2, are concatenated.
        if len({tuple(split_words(member)) for member in members}) > 1:
            raise InputError(
                f"{root.path}: {members} all look like the {name} split. Keep one there, "
                f"{_USE_MANIFEST}"
            )
    return list(splits.items())


def _check_class_level(parent: Directory) -> None:
    """Refuse subdirectories of `parent` that look more like splits or batches than classes."""
    names = [child.path.name for child in parent.populated]
    if len(names) < 2:
        return
    exact_subsets = {parse_subset(name, exact=True) for name in names} - {None}
    subsets = {parse_subset(name) for name in names}
    if len(exact_subsets) > 1 or (TRAIN in subsets and None not in subsets and len(subsets) > 1):
        raise InputError(
            f"{parent.path}: {names[:10]} look like splits, not classes. Use a layout such as "
            f"train/cat/1.jpg, {_USE_MANIFEST}"
        )
    contents = [
        {name.casefold() for name in list_classes(_skip_wrappers(child))} - _IMAGE_WORDS
        for child in parent.populated
    ]
    counts = Counter(name for content in contents for name in content)
    shared = sorted(name for name, count in counts.items() if count > max(1, len(names) / 2))
    if shared and max(map(len, contents)) > 1:
        raise InputError(
            f"{parent.path}: {names[:10]} have the same subdirectories, {shared[:10]}, so either "
            f"level could be the classes. Name the splits train, val and test, put the images "
            f"directly in their class directories, {_USE_MANIFEST}"
        )


def _skip_wrappers(directory: Directory, class_names: set[str] | None = None) -> Directory:
    """Descend through directories whose only content is one directory of directories."""
    while len(directory.populated) == 1:
        child = directory.populated[0]
        if not child.populated or child.path.name in (class_names or ()):
            break
        if 2 * len(directory.direct_images) > len(directory.images):
            break
        directory = child
    return directory


def _remove_masks(directory: Directory, masks: list[Path]) -> Directory:
    """Return `directory` without segmentation masks, which are appended to `masks`."""
    stems = {path.stem for path in directory.direct_images}
    stems |= {_IMAGE_AFFIX.sub("", stem) for stem in stems}
    entries: list[Path | Directory] = []
    for entry in directory.entries:
        if isinstance(entry, Path):
            is_mask = _get_masked_stem(entry) in stems
            (masks if is_mask else entries).append(entry)
        elif _is_mask_directory(entry, directory, stems):
            masks += entry.images
        else:
            entries.append(_remove_masks(entry, masks))
    return Directory(directory.path, entries, directory.other_files)


def _get_masked_stem(path: Path) -> str | None:
    """Return "a" for a file such as a_mask.png."""
    match = _MASK_STEM.fullmatch(path.stem)
    return match and (match[1] or match[4])


def _is_mask_directory(directory: Directory, parent: Directory, parent_stems: set[str]) -> bool:
    """Tell masks/ beside images/, or train_masks/ beside train/, from a class called "mask"."""
    words = set(split_words(directory.path.name))
    if not words & _MASK_WORDS or not directory.images:
        return False
    remainder = words - _MASK_WORDS
    stems = [_get_masked_stem(path) or path.stem for path in directory.images]
    if not remainder and parent_stems.issuperset(stems):
        return True
    for sibling in parent.populated:
        sibling_words = set(split_words(sibling.path.name))
        is_split = parse_subset(sibling.path.name, exact=True) is not None
        if sibling is directory or sibling_words - _IMAGE_WORDS != remainder:
            continue
        if sibling_words & _IMAGE_WORDS or is_split:
            return True
        # cat_masks/ beside cat/, but not photos in face_mask/ beside face/
        is_paired = {path.stem for path in sibling.images}.issuperset(stems)
        if is_paired and ("masks" in words or all(map(has_few_colors, directory.images[:10]))):
            return True
    return False
