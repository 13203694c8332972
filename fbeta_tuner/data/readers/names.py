"""Recognition of the names that people give to subsets, and to group and split columns."""

import re
from collections.abc import Mapping, Sequence

from fbeta_tuner.config.schema import DISABLED
from fbeta_tuner.data.source import TEST, TRAIN, VALIDATION, Note, ReadOptions
from fbeta_tuner.utils.errors import InputError, format_suggestion

FORMAT_1_SUBSET_WORDS = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validation": VALIDATION,
    "test": TEST,
    "testing": TEST,
}
SUBSET_WORDS = FORMAT_1_SUBSET_WORDS | {
    "trainval": TRAIN,
    "validate": VALIDATION,
    "dev": VALIDATION,
    "holdout": TEST,
}
_FILLER = "(?:set|data|dataset|split|images?|imgs?|files?|dir)"
_SUBSET_WORD = re.compile(f"{_FILLER}?({'|'.join(SUBSET_WORDS)}){_FILLER}?")
_IDENTIFIER = "(id|ids|no|nr|num|number|name|code|uid)"
# Rows that share one of these must stay together.
_GROUP_COLUMN = re.compile(
    f"(groups?|patients?|participant|person){_IDENTIFIER}?|subject{_IDENTIFIER}"
)
# Whether rows that share one of these must stay together depends on the data.
_POSSIBLE_GROUP_WORD = re.compile(
    "id|uid|pid|mrn|(patient|subject|participant|person|donor|animal|case|study|series|exam|visit"
    f"|lesion|slide|specimen|session|video|sequence|scene|lot|batch|wafer|user){_IDENTIFIER}?"
)
# A column such as patient_age describes a group, and does not identify it.
_ATTRIBUTE_WORD = re.compile(
    "age|sex|gender|weight|height|width|size|count|type|position|orientation|quality|status|license"
)
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
Columns = Mapping[str, Sequence[str]]


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, split at separators, digits and camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def fold_name(name: str) -> str:
    """Return a column name without case, separators or quotes."""
    return re.sub(r"[\s_\-\"]", "", name).lower()


def parse_subset(name: str, *, exact: bool = False) -> int | None:
    """Return the subset that `name` means, or None.

    Args:
        name: A directory name or cell, such as "val", "TrainSet" or "seg_test".
        exact: Whether to reject a name with unrelated words, such as "test_tube".
    """
    words = ["".join(split_words(name))] if exact else split_words(name)
    subsets = {SUBSET_WORDS[match[1]] for word in words if (match := _SUBSET_WORD.fullmatch(word))}
    if subsets == {TRAIN, VALIDATION}:  # train_val
        return TRAIN
    return subsets.pop() if len(subsets) == 1 else None


def find_column(names: Sequence[str], name: str, setting: str) -> str:
    """Return the one of `names` that the value `name` of `setting` refers to."""
    for candidate in names:
        if fold_name(candidate) == fold_name(name):
            return candidate
    raise InputError(f"{setting}: there is no column '{name}'. {format_suggestion(name, names)}")


def is_group_name(name: str) -> bool:
    """Return whether rows that share a value of the column `name` must stay in one subset."""
    return bool(_GROUP_COLUMN.fullmatch(fold_name(name)))


def choose_group_column(
    columns: Columns, labels: Sequence[object], options: ReadOptions
) -> tuple[str | None, list[Note]]:
    """Return the name of the column whose values must each stay in one subset, if any.

    Args:
        columns: The cells of the columns that have no other role, by name.
        labels: The label of each row.
        options: Its `groups` overrides the detection.

    Raises:
        InputError: A column may hold groups, and only the user can tell.
    """
    if options.groups:
        if options.groups.lower() == DISABLED:
            return None, []
        if not options.is_new_data or fold_name(options.groups) in map(fold_name, columns):
            return find_column(list(columns), options.groups, "data.groups"), []
    standard = sorted((n for n in columns if fold_name(n) in ("group", "groups")), key=fold_name)[
        :1
    ]
    if options.is_format_1:
        return next(iter(standard), None), []
    certain = [n for n in columns if _GROUP_COLUMN.fullmatch(fold_name(n)) and n not in standard]
    if options.is_held_out:  # its groups only reveal an overlap with the training rows
        return next((name for name in standard + certain if all(columns[name])), None), []
    repeating = [name for name, cells in columns.items() if _could_be_groups(cells, labels)]
    possible = [name for name in repeating if _could_name_groups(name)]
    # Unique values may still recur in a separate validation or test set.
    unique = [name for name in certain if len(set(columns[name]) - {""}) == len(labels)]
    certain = [name for name in certain if name in repeating]
    if not (standard or certain):
        certain = unique[:1]
    candidates = standard + certain
    if len(candidates) == 1:
        name = candidates[0]
        text = f"Rows with the same '{name}' stay in one subset. Set data.groups to change that."
        return name, [] if standard else [Note(text)]
    if candidates := candidates or possible:
        raise InputError(
            f"values repeat in {candidates}. Should rows with the same '{candidates[0]}' stay in "
            f"one subset? Set data.groups to that column's name, or to '{DISABLED}'."
        )
    return None, []


def choose_split_column(columns: Columns, options: ReadOptions) -> tuple[str | None, list[Note]]:
    """Return the name of the column that assigns rows to subsets, if any.

    Args:
        columns: The cells of the columns that have no other role, by name.
        options: Its `split_column` overrides the detection.

    Raises:
        InputError: A column may hold subsets, and only the user can tell.
    """
    if name := options.split_column:
        is_disabled = name.lower() == DISABLED
        return None if is_disabled else find_column(list(columns), name, "data.split_column"), []
    standard = sorted((n for n in columns if fold_name(n) in ("split", "subset")), key=fold_name)
    if standard or options.is_format_1:
        return next(iter(standard), None), []
    certain, possible = [], []
    for name, cells in columns.items():
        values = set(cells)
        if not 1 < len(values) <= 10:
            continue
        subsets = {parse_subset(value, exact=True) for value in values}
        if TRAIN in subsets and len(subsets - {None}) > 1:
            certain.append(name)
        elif (
            fold_name(name) in ("set", "partition")
            or "split" in split_words(name)
            or (TRAIN in subsets and any(parse_subset(value) for value in values))
            or (parse_subset(name) is not None and {v.lower() for v in values} <= _BOOLEANS.keys())
        ):
            possible.append(name)
    if len(certain) == 1:
        text = f"'{certain[0]}' assigns rows to subsets. Set data.split_column to change that."
        return certain[0], [Note(text)]
    if candidates := certain or possible:
        raise InputError(
            f"does one of {candidates} assign rows to training, validation and test? "
            f"Set data.split_column to that column's name, or to '{DISABLED}'."
        )
    return None, []


def parse_split_cell(column: str, cell: str) -> int | None:
    """Return the subset for a cell of a split column, which may be a flag such as `is_test`."""
    flagged = parse_subset(column)
    if flagged is not None and cell.lower() in _BOOLEANS:
        return flagged if _BOOLEANS[cell.lower()] else TEST if flagged == TRAIN else TRAIN
    return parse_subset(cell)


def _could_name_groups(name: str) -> bool:
    """Return whether a column's name suggests an identifier."""
    words = split_words(name)
    is_attribute = any(map(_ATTRIBUTE_WORD.fullmatch, words))
    return not is_attribute and any(map(_POSSIBLE_GROUP_WORD.fullmatch, words))


def _could_be_groups(cells: Sequence[str], labels: Sequence[object]) -> bool:
    """Return whether values repeat, without being constant or another name for the classes."""
    filled = [(cell, label) for cell, label in zip(cells, labels, strict=True) if cell]
    value_count = len({cell for cell, _ in filled})
    is_label_alias = value_count == len(set(filled)) == len(set(labels))
    return 1 < value_count < len(filled) and not is_label_alias
