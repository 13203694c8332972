"""The role of each column of a labelled table: feature, target, split, group or time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fbeta_tuner.config.schema import DISABLED, DataConfig
from fbeta_tuner.data.readers.names import (
    choose_split_column,
    fold_name,
    is_group_name,
    parse_subset,
    split_words,
)
from fbeta_tuner.data.source import Note, ProgressTracker, ReadOptions, truncate_items
from fbeta_tuner.data.tables.format import Column, TableFormat
from fbeta_tuner.data.tables.inference import (
    ColumnBuilder,
    check_declared_type,
    describe_missing_values,
    infer_type,
)
from fbeta_tuner.data.tables.scanning import ColumnScan, is_id_name, scan_columns
from fbeta_tuner.data.tables.sources import TableSource
from fbeta_tuner.utils.errors import InputError, format_suggestion

# The ids of entities that have several rows, and that new data may not share with training.
_ENTITY_ID = re.compile(
    "(customer|client|user|account|member|household|employee|student|donor|animal|case|study|exam"
    "|visit|lesion|specimen|session|lot|batch|wafer)?(id|uid|uuid)|mrn"
)
MIN_ENTITY_COUNT = 20  # an id with fewer values is a category
_MAX_SPLIT_VALUE_COUNT = 100  # spellings of subsets; `choose_split_column` needs no more
_SPLIT_NAME_WORD = re.compile("is|in|data|dataset|(sub)?set|partition|flag")


@dataclass(frozen=True)
class TableSchema:
    """How to read a table. The roles are the names of columns of its source."""

    table_format: TableFormat
    split: str | None = None
    group: str | None = None
    time: Column | None = None
    notes: tuple[Note, ...] = ()


def require_column(source: TableSource, name: str, setting: str) -> str:
    """Return the column that the value `name` of `setting` refers to, or raise InputError."""
    if not (match := source.find_column(name)):
        suggestion = format_suggestion(name, filter(None, source.header))
        raise InputError(f"{setting}: {source.name} has no column '{name}'. {suggestion}")
    return match


def infer_schema(
    source: TableSource,
    settings: DataConfig,
    options: ReadOptions,
    has_test_set: bool,
    track: ProgressTracker,
) -> TableSchema:
    """Scan the training data, and infer the role and type of each column.

    Args:
        source: The table.
        settings: The `data` section of the config.
        options: The settings for the split and group columns.
        has_test_set: Whether the user holds out rows by other means than a split column.
        track: Wraps the scan in a progress bar.

    Raises:
        InputError: A configured column is absent, a role or notation is ambiguous, or there is no
            feature.
    """
    if source.is_array:
        for key in ("exclude", "types", "time"):
            if getattr(settings, key):
                raise InputError(f"data.{key} needs named columns. Pass a DataFrame, not an array.")
        return TableSchema(TableFormat(tuple(Column(name, "numeric") for name in source.header)))
    excluded = [require_column(source, name, "data.exclude") for name in settings.exclude or ()]
    time_name = require_column(source, settings.time, "data.time") if settings.time else None
    skipped = {"", *map(source.find_column, settings.target_columns)}
    skipped |= {name for name in excluded if source.header.count(name) > 1}
    types = {require_column(source, n, "data.types"): t for n, t in (settings.types or {}).items()}
    names = [name for name in source.header if name not in skipped]
    scans = scan_columns(source, names, track, [n for n in types if types[n] == "categorical"])
    builder = ColumnBuilder(source, settings, list(scans.values()))
    time = _create_time_column(builder, scans.get(time_name or "")) if time_name else None
    undeclared = {name: scan for name, scan in scans.items() if name not in types}
    split, notes = _choose_split(source, scans if options.split_column else undeclared, options)
    detects_ids = not (has_test_set or split or time)
    group, group_notes = _choose_group(source, undeclared, options, detects_ids)
    if conflicts := [
        name for name in types if name in {*skipped, *excluded, split, group, time_name}
    ]:
        raise InputError(
            f"data.types: '{conflicts[0]}' is not a feature, because another data setting names "
            "it. Remove it from one of them."
        )
    columns, unused = [], dict[str, list[str]]()
    for name, scan in scans.items():
        if name in (split, group, time_name, *excluded):
            continue
        if name in types:
            check_declared_type(scan, types[name])
        match types.get(name) or infer_type(scan):
            case "identifier" | "free text" | "empty" | "constant" as reason:
                unused.setdefault(reason, []).append(name)
            case column_type:
                columns.append(builder.create_column(scan, column_type))
    # Later rows have times that training has not seen, but the same weekdays and hours.
    if time and time.name not in excluded:
        parts = tuple(part for part in time.parts if part in ("weekday", "hour"))
        columns += [replace(time, parts=parts)] if parts else []
    notes += group_notes + _describe_unused(unused, source) + describe_missing_values(columns)
    if not columns:
        raise InputError(" ".join([f"{source.name}: no column is usable as a feature.", *notes]))
    identifiers = {group, *unused.get("identifier", ()), *filter(is_id_name, excluded)}
    table_format = TableFormat(tuple(columns), tuple(n for n in scans if n in identifiers))
    return TableSchema(table_format, split, group, time, tuple(notes))


def match_schema(
    source: TableSource, table_format: TableFormat, options: ReadOptions, track: ProgressTracker
) -> TableSchema:
    """Return the schema of new data for a saved run. It may lack the split and group columns."""
    features = {source.find_column(column.name) for column in table_format.columns}
    names = [n for n in source.header if n and n not in features and source.header.count(n) == 1]
    scans = scan_columns(source, names, track)
    is_split_absent = options.split_column and not source.find_column(options.split_column)
    split = None if is_split_absent else _choose_split(source, scans, options)[0]
    if options.groups:
        is_disabled = options.groups.lower() == DISABLED
        group = None if is_disabled else source.find_column(options.groups)
        return TableSchema(table_format, split, group)
    groups = (
        name
        for name, scan in scans.items()
        if (is_group_name(name) or _is_entity(name)) and _has_repeats(scan)
        if not scan.missing_count
    )
    return TableSchema(table_format, split, next(groups, None))


def _create_time_column(builder: ColumnBuilder, scan: ColumnScan | None) -> Column:
    if scan and scan.value_count == scan.dates.valid_count > 0:
        return builder.create_column(scan, "date")
    if scan and scan.value_count == scan.numbers.valid_count > 0:
        return builder.create_column(scan, "numeric")
    evidence = scan and max(scan.dates, scan.numbers, key=lambda item: item.valid_count)
    cell = next(iter(evidence.strays.values()), None) if evidence else None
    example = f" {builder.source.format_position(cell.number)} has {cell.text!r}." if cell else ""
    raise InputError(
        f"data.time: '{builder.settings.time}' must hold a date or a number in every row.{example}"
    )


def _choose_split(
    source: TableSource, scans: dict[str, ColumnScan], options: ReadOptions
) -> tuple[str | None, list[Note]]:
    values = {name: list(scan.counts)[:_MAX_SPLIT_VALUE_COUNT] for name, scan in scans.items()}
    if not options.split_column:
        values = {name: cells for name, cells in values.items() if _could_be_split(name, cells)}
    try:
        return choose_split_column(values, options)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None


def _could_be_split(name: str, values: Sequence[str]) -> bool:
    """Return whether a column's whole name, or most of its distinct `values`, refer to subsets.

    One such word is not enough in a table, where stress_test and valid_email are features.
    """
    words = split_words(name)
    is_split_name = words[-1:] == ["split"] or all(
        _SPLIT_NAME_WORD.fullmatch(word) or parse_subset(word) is not None for word in words
    )
    return is_split_name or 2 * sum(parse_subset(v) is not None for v in values) > len(values)


def _choose_group(
    source: TableSource, scans: dict[str, ColumnScan], options: ReadOptions, detects_ids: bool
) -> tuple[str | None, list[Note]]:
    """Return the column whose values must each stay in one subset, if any.

    Args:
        source: The table.
        scans: Its columns.
        options: Its `groups` overrides the detection.
        detects_ids: Whether a repeated id, such as customer_id, is a group. That is harmless
            unless the user has chosen the test rows, whose groups would be dropped from training.
    """
    if options.groups:
        is_disabled = options.groups.lower() == DISABLED
        return None if is_disabled else require_column(source, options.groups, "data.groups"), []
    usable = [scan for scan in scans.values() if scan.distinct_count > 1]
    named = [scan for scan in usable if is_group_name(scan.name)]
    candidates = [scan.name for scan in named if _has_repeats(scan)]
    if not candidates and detects_ids:
        candidates = [
            scan.name
            for scan in usable
            if _is_entity(scan.name) and _has_repeats(scan) and not scan.missing_count
            if scan.distinct_count >= MIN_ENTITY_COUNT
        ]
    if len(candidates) > 1:
        raise InputError(
            f"{source.name}: values repeat in {candidates}. Should rows with the same "
            f"'{candidates[0]}' stay in one subset? Set data.groups to that column's name, or to "
            f"'{DISABLED}'."
        )
    if not candidates:  # unique values may still recur in a separate validation or test set
        return next((scan.name for scan in named if not scan.missing_count), None), []
    text = (
        f"Rows with the same '{candidates[0]}' stay in one subset, and it is not a feature. "
        "Set data.groups to change that."
    )
    return candidates[0], [Note(text)]


def _is_entity(name: str) -> bool:
    return bool(_ENTITY_ID.fullmatch(fold_name(name)))


def _has_repeats(scan: ColumnScan) -> bool:
    return scan.distinct_count < scan.value_count


def _describe_unused(unused: dict[str, list[str]], source: TableSource) -> list[Note]:
    def quote(names: Sequence[str]) -> str:
        return ", ".join(truncate_items([repr(name) for name in names]))

    items = [f"{quote(names)} ({reason})" for reason, names in unused.items()]
    if unnamed_count := source.header.count(""):
        items.append(f"{unnamed_count} without a name")
    hint = " To use one as a feature, name it in data.types." if "identifier" in unused else ""
    return [Note(f"These columns are left out: {'; '.join(items)}.{hint}")] if items else []
