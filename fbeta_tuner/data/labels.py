"""Encoding of labels and groups as integers, and detection of misspelled or missing labels."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from fbeta_tuner.data.hashing import Hashes, hash_buffers
from fbeta_tuner.data.source import (
    TRAIN,
    Note,
    get_natural_sort_key,
    truncate_items,
)
from fbeta_tuner.utils.errors import InputError

DEFAULT_LABEL_SEPARATOR = "|"  # between the labels of one multi-label row

MAX_CLASSES = 5000
MIN_ALPHABET_CASE_PAIRS = 3  # this many pairs such as "M" and "m" indicate character recognition
ClassName = str | int
# What pandas and spreadsheets write for a missing value or a failed formula.
_PLACEHOLDER = re.compile(r"|nan|NaN|<NA>|#[A-Z/0_]+[!?]|#N/A|#{3,}|Err:\d+")


def normalize_label(label: str) -> str:
    """Return `label` in NFC form, with single ordinary spaces and no zero-width ones."""
    visible = re.sub("[\u200b\u2060\ufeff]", "", label)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def find_placeholders(labels: Collection[str]) -> set[str]:
    """Return those of the distinct `labels` that stand for a missing value."""
    placeholders = {label for label in labels if _PLACEHOLDER.fullmatch(normalize_label(label))}
    symbols = [label for label in labels if label and not any(map(str.isalnum, label))]
    # Beside other symbols, as in "+" and "-", a symbol is a class.
    if all(re.fullmatch(r"\s*(\?+|[-\u2013\u2014.]+)\s*", label) for label in symbols):
        placeholders.update(symbols)
    return placeholders


def find_missing_labels(labels: Collection[str]) -> set[str]:
    """Return the distinct `labels` that are missing values. "NA" beside codes like "EU" is not."""
    missing = find_placeholders(labels) | {
        label for label in labels if label.lower() in ("na", "n/a", "#n/a", "nan", "null")
    }
    others = set(labels) - missing
    are_codes = all(label.isalpha() and len(label) <= 5 for label in others)
    cases = {label.isupper() for label in others if are_codes and len(label) == 2}
    return {label for label in missing if label.lower() != "na" or label.isupper() not in cases}


def check_spellings(labels: Collection[str]) -> list[Note]:
    """Look for distinct `labels` that probably mean one class.

    Returns:
        Notes on labels that were merged, and on similar labels that may be separate classes.

    Raises:
        InputError: Labels differ only in case or in the notation of a number.
    """
    notes = [
        Note(
            f"Merged the labels {_quote_labels(group)}, which differ only in whitespace or "
            "encoding."
        )
        for group in _group_equal(labels, normalize_label)
    ]
    names = {normalize_label(label) for label in labels}
    case_groups = _group_equal(names, str.casefold)
    letter_groups = [group for group in case_groups if len(group[0]) == 1]
    is_only_pair = len(names) == 2  # merging "A" and "a" would leave one class
    if len(letter_groups) >= MIN_ALPHABET_CASE_PAIRS or is_only_pair:
        case_groups = [group for group in case_groups if len(group[0]) > 1]
    number_groups = _group_equal(names, normalize_number)
    for groups, difference in ((case_groups, "case"), (number_groups, "number format")):
        if groups:
            spellings = "; ".join(truncate_items([_quote_labels(group) for group in groups]))
            raise InputError(
                f"data: the labels {spellings} differ "
                f"only in {difference}. Use one spelling for one class, or distinct names for two."
            )
    if similar := [_quote_labels(group) for group in _group_equal(names, _fold_label)]:
        notes.append(
            Note(f"Similar labels are separate classes: {'; '.join(truncate_items(similar))}.")
        )
    return notes


def encode_labels(
    labels: np.ndarray,
    subsets: np.ndarray,
    class_names: tuple[str, ...] | None,
    normalize: Callable[[str], str],
) -> tuple[np.ndarray, tuple[ClassName, ...]]:
    """Map labels to class indices. The classes come from the training rows alone.

    Args:
        labels: Integers or strings, of shape (row_count,).
        subsets: The subset of each row.
        class_names: The names of integer labels, by id.
        normalize: Maps a string label to its class name.

    Returns:
        The class index of each row, and the classes.

    Raises:
        InputError: There are too few or too many classes, or one has no training rows.
    """
    distinct, inverse = np.unique(labels, return_inverse=True)
    is_text = labels.dtype.kind == "U"
    values: list[Any] = [normalize(value) if is_text else value for value in distinct.tolist()]
    trained = {values[i] for i in np.flatnonzero(np.bincount(inverse[subsets == TRAIN]))}
    classes = sorted(trained, key=get_natural_sort_key if is_text else None)
    if not 2 <= len(classes) <= MAX_CLASSES:
        actual = "1 class" if len(classes) == 1 else f"{len(classes):,} classes"
        raise InputError(
            f"data: the training rows have {actual}, starting with {classes[:3]}; "
            f"expected 2 to {MAX_CLASSES:,}. Check the labels or class directories."
        )
    if unseen := sorted(set(values) - trained, key=str):
        raise InputError(
            f"data: {unseen[:20]} occur in the validation or test set but have no training rows. "
            "Check their spelling, or add training rows."
        )
    indices = {value: index for index, value in enumerate(classes)}
    if class_names and not is_text:
        is_covered = classes[0] >= 0 and classes[-1] < len(class_names)
        if not is_covered or len(set(class_names)) < len(class_names):
            raise InputError(
                f"data: class_names must have a distinct name for each id, {classes[0]} to "
                f"{classes[-1]}, starting at 0; got {len(set(class_names))} distinct names."
            )
        classes = [class_names[value] for value in classes]
    return np.array([indices[value] for value in values])[inverse], tuple(classes)


def find_class_indices(names: Iterable[ClassName], classes: tuple[ClassName, ...]) -> list[int]:
    """Return the index of each of `names` among a saved run's `classes`.

    Whitespace and number format are ignored, so the id 3 matches a directory called "03".

    Raises:
        InputError: A name is not one of `classes`.
    """

    def fold_class(name: ClassName) -> str:
        return normalize_number(normalize_label(str(name)))

    exact = {str(name): index for index, name in enumerate(classes)}
    folded = {fold_class(name): index for index, name in enumerate(classes)}
    indices = [(name, exact.get(str(name), folded.get(fold_class(name)))) for name in names]
    if unknown := [repr(name) for name, index in indices if index is None]:
        raise InputError(
            f"data: the run has no class {', '.join(truncate_items(unknown))}. Its classes are "
            f"{', '.join(truncate_items(classes))}. Correct those labels, or remove their rows."
        )
    return [index for _, index in indices if index is not None]


def map_to_classes(
    labels: np.ndarray, class_names: tuple[str, ...] | None, classes: tuple[ClassName, ...]
) -> tuple[np.ndarray, list[Note]]:
    """Return the index of each of `labels` among a saved run's `classes`.

    Args:
        labels: Integers or strings, of shape (row_count,).
        class_names: The names of integer labels, by id. Without them, integers are indices into
            `classes` if no class is a number.
        classes: The run's classes.

    Raises:
        InputError: A label is not one of `classes`.
    """
    distinct, inverse = np.unique(labels, return_inverse=True)
    names, notes = distinct.tolist(), []
    if labels.dtype.kind != "U":
        id_names: tuple[ClassName, ...] | None = class_names
        if id_names is None and not any(str(name).lstrip("-").isdigit() for name in classes):
            id_names = classes
            notes.append(Note(f"The labels are read as indices into {list(classes[:5])}."))
        if id_names is not None and names[0] >= 0 and names[-1] < len(id_names):
            names = [id_names[value] for value in names]
    return np.array(find_class_indices(names, classes))[inverse], notes


def normalize_group(name: str) -> str:
    """Remove differences in case, whitespace and number format, which could split a group."""
    return normalize_number(normalize_label(name).casefold())


def encode_groups(
    names: np.ndarray, has_group: np.ndarray, normalize: Callable[[str], str]
) -> tuple[np.ndarray, Hashes]:
    """Return a group id and a hash of the group's name for each row.

    Args:
        names: The group of each row that has one.
        has_group: The mask of those rows. Each other row gets an id of its own, and the hash 0.
        normalize: Names with the same result get the same id.
    """
    group_ids = np.arange(len(has_group)) + len(has_group)
    hashes = np.zeros(len(has_group), np.uint64)
    distinct, inverse = np.unique(names.astype(str), return_inverse=True)
    normalized = [normalize(name) for name in distinct.tolist()]
    group_ids[has_group] = np.unique(normalized, return_inverse=True)[1][inverse]
    hashes[has_group] = hash_buffers(ascii(name).encode() for name in normalized)[inverse]
    return group_ids, hashes


def get_label_keys(labels: np.ndarray) -> list[object]:
    """Return a hashable value for each row of single or multi-hot `labels`."""
    return labels.tolist() if labels.ndim == 1 else [row.tobytes() for row in labels]


def _group_equal(labels: Iterable[str], get_key: Callable[[str], str]) -> list[list[str]]:
    """Return the groups of two or more labels that have the same key."""
    groups: dict[str, list[str]] = {}
    for label in sorted(labels):
        groups.setdefault(get_key(label), []).append(label)
    return [group for group in groups.values() if len(group) > 1]


def normalize_number(name: str) -> str:
    """Return "1" for "01", "+1" and "1.0"."""
    return re.sub(r"^\+?0*(\d+)([.,]0+)?$", r"\1", name)


def _fold_label(label: str) -> str:
    """Remove case, accents, word separators, quotes and a plural ending."""
    folded = unicodedata.normalize("NFKD", label).casefold()
    folded = re.sub(r"[\u0300-\u036f\s_'\"]|(?<=[a-z])-(?=\w)|\.$", "", folded)
    return re.sub(r"(?<=[a-z]{3})s$", "", folded) or label


def _quote_labels(labels: list[str]) -> str:
    return " and ".join(map(repr, labels))
