"""A CSV file of image paths and labels, with optional group and split columns."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.image_files import DICOM_SUFFIX, IMAGE_SUFFIX
from fbeta_tuner.data.labels import find_missing_labels, find_placeholders, get_label_keys
from fbeta_tuner.data.multilabel import check_single_labels, parse_flags
from fbeta_tuner.data.readers.csv_table import Table, read_table
from fbeta_tuner.data.readers.manifest_paths import resolve_paths
from fbeta_tuner.data.readers.names import (
    choose_group_column,
    choose_split_column,
    find_column,
    fold_name,
    parse_split_cell,
)
from fbeta_tuner.data.source import (
    SUBSET_NAMES,
    TRAIN,
    DataPartition,
    Note,
    Reader,
    ReadOptions,
    Source,
    format_items,
    truncate_items,
)
from fbeta_tuner.utils.errors import InputError, format_suggestion

_PROBE_BYTE_COUNT = 65536
_MISSING_CELLS = {"", "na", "n/a", "#n/a", "nan", "null"}
_IMAGE = "(?:image|img|photo|picture|pic|scan|frame|file)"


@dataclass(frozen=True)
class _ColumnRole:
    """A required column: its setting, and patterns for its folded header, best first."""

    setting: str
    patterns: tuple[str, ...]

    def select_header(self, configured: str | None, is_optional: bool) -> "_ColumnRole":
        """Return the role that matches `configured`, and the usual headers if that is optional."""
        if not configured:
            return self
        fallbacks = self.patterns if is_optional else ()
        return _ColumnRole(self.setting, (re.escape(fold_name(configured)), *fallbacks))

    def find_candidates(self, header: list[str]) -> list[str]:
        """Return the headers that match the best pattern that has a match."""
        for pattern in self.patterns:
            if names := [name for name in header if re.fullmatch(pattern, fold_name(name))]:
                return names
        return []

    def choose_column(self, header: list[str]) -> str:
        """Return the only candidate, or raise InputError if there are several."""
        names = self.find_candidates(header)
        if len(set(map(fold_name, names))) > 1:
            raise InputError(f"set {self.setting} to the column to use, one of {names}.")
        return names[0]


_PATH = _ColumnRole(
    "data.path_column",
    (
        *("path", "filepath", "imagepath", "file", "filename", "image"),
        f"(rel|relative|abs|absolute|full|local)?{_IMAGE}*(path|file|filename|fname|location)s?",
        f"{_IMAGE}+(name)?s?",
        f"{_IMAGE}+ids?",
        "id|name",
    ),
)
_LABEL = _ColumnRole(
    "data.label_column",
    (
        *("label", "class", "classname", "category", "target"),
        f"({_IMAGE}|true|gt|class|target)?(label|class|classe|category|categorie|target)(name)?s?",
        "(label|class|category|target)(id|idx|index|code|number)s?",
        "y|groundtruth|classification|diagnosis|dx|species|breed",
        "tags?|finding(label)?s?",
    ),
)


def read_manifest(path: Path, options: ReadOptions) -> Source:
    """Read the rows of a manifest. Image paths are relative to it.

    Raises:
        InputError: A column is missing or ambiguous, or cells are invalid. Lines are named.
    """
    with _prefix_errors(path):
        table, path_column, label_columns = _read_columns(path, options)
        labels = _parse_labels(table, label_columns, options)
        used = {path_column, *label_columns}
        unused = {name: cells for name, cells in table.columns.items() if name not in used}
        split_column, notes = choose_split_column(unused, options)
        if split_column is not None:
            del unused[split_column]
        group_column, group_notes = choose_group_column(unused, get_label_keys(labels), options)
        notes += group_notes
        if not options.is_format_1:
            label_column = label_columns[0] if labels.ndim == 1 else None
            required = [path_column, *filter(None, [group_column])]
            notes += _check_cells(table, required, label_column, options)
        subsets = _parse_subsets(table, split_column)
        groups = None
        if group_column is not None:
            del unused[group_column]
            groups = np.array(
                [_normalize_group(c, options) for c in table.get_column(group_column)]
            )
        paths = resolve_paths(path.parent, table.get_column(path_column))
    if names := [name for name in unused if name]:
        notes.append(Note(f"These columns are not used: {', '.join(truncate_items(names))}."))
    partitions = DataPartition(TRAIN, paths, labels, groups).divide_rows(subsets)
    return Source(partitions, options.target if labels.ndim == 2 else None, tuple(notes))


READER = Reader(
    "a .csv file of paths and labels",
    lambda path: path.suffix.lower() in (".csv", ".tsv", ".txt"),
    read_manifest,
)


def read_manifest_paths(path: Path, path_column: str | None = None) -> list[Path]:
    """Return the image paths of a manifest, in its order. It needs no other column.

    Args:
        path: The manifest.
        path_column: A header to use if the manifest has it, in preference to the usual ones.

    Raises:
        InputError: The path column is missing or ambiguous, or has empty cells.
    """
    role = _PATH.select_header(path_column, is_optional=True)
    with _prefix_errors(path):
        table = read_table(
            path, lambda header: bool(role.find_candidates(header)), "the column path"
        )
        name = role.choose_column(table.header)
        _raise_cell_errors(table, {name: {""}})
        return resolve_paths(path.parent, table.get_column(name))


def is_image_manifest(settings: DataConfig) -> bool:
    """Return whether `data.source` is a CSV file of images whose labels `data.target` names.

    It is if `data.path_column` is set, or if the target is a list and a column that is not in
    `data.exclude` starts with image file names. Otherwise it is a table of features.
    """
    path = Path(settings.source or "")
    if not (settings.target and READER.matches(path) and path.is_file()):
        return False
    if settings.path_column or len(settings.target_columns) < 2:
        return bool(settings.path_column)
    with _prefix_errors(path):
        try:
            with path.open("rb") as file:
                start = file.read(_PROBE_BYTE_COUNT)
        except OSError as error:
            raise InputError(f"{error.strerror}.") from None
    # Headers and suffixes are ASCII, so dropping zero bytes covers every encoding that is read.
    cells = re.split(r"[,;|\t\r\n]", start.replace(b"\0", b"").decode("ascii", "ignore"))
    excluded = set(map(fold_name, settings.exclude or ()))
    suffixes = {Path(cell.strip(' "')).suffix.lower() for cell in cells}
    has_file_names = DICOM_SUFFIX in suffixes or any(map(IMAGE_SUFFIX.fullmatch, suffixes))
    path_columns = _PATH.find_candidates(cells)
    return has_file_names and bool(set(map(fold_name, path_columns)) - excluded)


def _read_columns(path: Path, options: ReadOptions) -> tuple[Table, str, list[str]]:
    """Return the table, and the names of its path column and label columns."""
    path_role = _PATH.select_header(options.path_column, options.is_new_data)
    label_role = _LABEL.select_header(options.label_column, options.is_new_data)

    def is_header(header: list[str]) -> bool:
        if not path_role.find_candidates(header):
            return False
        if options.target:
            return not set(map(fold_name, header)).isdisjoint(map(fold_name, options.target))
        return bool(label_role.find_candidates(header))

    expected_labels = ", ".join(options.target) or options.label_column or "label"
    table = read_table(
        path,
        is_header,
        f"the columns {options.path_column or 'path'} and {expected_labels}, or else "
        "data.path_column and data.label_column must name its columns. For a table of features, "
        "or a 0/1 column for each label, set data.target",
        check_quotes=not options.is_format_1,
    )
    label_columns = [find_column(table.header, name, "data.target") for name in options.target]
    label_columns = label_columns or [label_role.choose_column(table.header)]
    return table, path_role.choose_column(table.header), label_columns


def _parse_labels(table: Table, label_columns: list[str], options: ReadOptions) -> np.ndarray:
    """Return the cells of one label column, or the multi-hot rows of several."""
    columns = [table.get_column(name) for name in label_columns]
    if len(columns) > 1:
        named_columns = zip(columns, label_columns, strict=True)
        return np.stack([parse_flags(c, name, table.line_numbers) for c, name in named_columns], 1)
    if options.label_separator:  # "1,0" is two labels
        return np.array(columns[0])
    return np.array([_strip_decimals(cell) for cell in columns[0]])


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _check_cells(
    table: Table, columns: list[str], label_column: str | None, options: ReadOptions
) -> list[Note]:
    """Refuse missing values in `columns` and `label_column`. "NA" among codes gets a note."""
    missing = {}
    for name in columns:
        values = set(table.get_column(name))
        missing[name] = find_placeholders(values) | {
            v for v in values if v.lower() in _MISSING_CELLS
        }
    codes = []
    if label_column is not None:
        labels = set(table.get_column(label_column))
        missing[label_column] = find_missing_labels(labels)
        labels -= missing[label_column]
        codes = [label for label in labels if label.lower() == "na"]
        if options.label_separator:
            missing[label_column].discard("")  # a row without labels
        elif "" in missing[label_column]:  # a better message than that a label is missing
            check_single_labels(labels)
    _raise_cell_errors(table, missing)
    return [
        Note(f"The label '{code}' is read as a class, not as a missing value.") for code in codes
    ]


def _raise_cell_errors(table: Table, missing: dict[str, set[str]]) -> None:
    """Name the lines on which a column has one of its `missing` values."""
    errors = [
        f"line {line_number}: the {name} is missing ({cell!r}). Fill it in or drop the row."
        for name, values in missing.items()
        for line_number, cell in zip(table.line_numbers, table.columns[name], strict=True)
        if cell in values
    ]
    if errors:
        raise InputError(format_items(errors).lstrip())


def _parse_subsets(table: Table, split_column: str | None) -> np.ndarray:
    if split_column is None:
        return np.full(len(table.line_numbers), TRAIN)
    cells = table.get_column(split_column)
    subset_by_cell = {cell: parse_split_cell(split_column, cell) for cell in set(cells)}
    errors = [
        f"line {line_number}: '{cell}' is not a split. {format_suggestion(cell, SUBSET_NAMES)}"
        for line_number, cell in zip(table.line_numbers, cells, strict=True)
        if subset_by_cell[cell] is None
    ]
    if errors:
        hint = f"To ignore the column '{split_column}', set data.split_column to 'none'."
        raise InputError(f"{format_items(errors).lstrip()}\n  {hint}")
    return np.array([subset_by_cell[cell] for cell in cells])


def _normalize_group(cell: str, options: ReadOptions) -> str:
    """Merge spellings generously: a divided group leaks between subsets, a merged one does not."""
    group = _strip_decimals(unicodedata.normalize("NFKC", cell).casefold())
    return group if options.is_format_1 else re.sub(r"^0+(?=\d+$)", "", " ".join(group.split()))


def _strip_decimals(cell: str) -> str:
    """Undo the 3.0 that spreadsheets and pandas write for the id 3."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
