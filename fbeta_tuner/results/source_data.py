"""A run's link to its data, of which the run directory holds only a description."""

import os
from typing import Any

from fbeta_tuner.config.schema import DISABLED, DataConfig
from fbeta_tuner.data.dataset import Dataset, load_dataset, load_new_dataset
from fbeta_tuner.data.input_format import InputFormat, parse_input_format
from fbeta_tuner.data.loading import keep_classes
from fbeta_tuner.data.row_hashes import RowHashes, create_row_hashes
from fbeta_tuner.data.source import SUBSET_NAMES, ProgressTracker, hide_progress
from fbeta_tuner.data.splits import Split
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.storage.metadata import DataRecord
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.utils.errors import InputError

type DataArgument = Any  # what `tune` takes as `data`: a path, a built-in name, or arrays


def load_run_dataset(
    record: DataRecord, fingerprint: str | None, data: DataArgument = None
) -> Dataset:
    """Load the data set that a run was made with, under the rules of the run's format.

    Args:
        record: The run's description of its data.
        fingerprint: The expected fingerprint, or None to accept any.
        data: Replaces the recorded source.

    Raises:
        InputError: The data cannot be read, or differs from the run's.
    """
    settings, data = _resolve_source(keep_classes(DataConfig(**record.settings)), data)
    input_format = _get_input_format(record)
    dataset = load_dataset(settings, data, hide_progress, record.format_version, input_format)
    if fingerprint not in (None, dataset.fingerprint):
        raise InputError(
            f"data: {settings.source if data is None else 'this data'} is not what the run was "
            f"made with (fingerprint {dataset.fingerprint}, expected {fingerprint}). Pass the "
            "original with --data."
        )
    return dataset


def load_labelled_data(
    record: DataRecord, data: DataArgument, track: ProgressTracker = hide_progress
) -> Dataset:
    """Load every row of a labelled source in a run's input format, with the run's classes.

    Args:
        record: The run's description of its data.
        data: Any source that `tune` takes. None reads the run's own sources, in the run's order.
        track: Wraps slow loops in a progress bar.

    Raises:
        InputError: The source is refused, or has inputs or labels that the run cannot take.
    """
    settings = DataConfig(**record.settings)
    if data is not None:
        overrides = {"validation": None, "test": None, "time": None, "split_column": DISABLED}
        settings = settings.model_copy(update=overrides)
    settings, data = _resolve_source(settings, data)
    input_format = _get_input_format(record)
    return load_new_dataset(
        settings, data, input_format, record.classes, record.is_multilabel, track
    )


def load_row_hashes(directory: RunDirectory) -> RowHashes | None:
    """Return the hashes of a run's rows.

    For a run that stored none they are computed from its source. The result is None if that is
    missing or has changed.
    """
    with directory.open_for_reading() as storage:
        if arrays := storage.load_arrays(ArrayKey.ROW_HASHES):
            return RowHashes.from_arrays(arrays)
        metadata, arrays = storage.load_metadata(), storage.load_arrays(ArrayKey.SPLIT)
    try:
        dataset = load_run_dataset(metadata.data, None)
    except InputError:
        return None
    if not metadata.signature["data"].endswith(dataset.fingerprint):
        return None
    return create_row_hashes(dataset, Split(arrays["parts"], arrays["folds"]))


def count_classes(data: Dataset, split: Split) -> dict[str, list[int]]:
    """Return the number of rows of each class, for each non-empty subset by name."""
    return {
        name: data.count_classes(rows).tolist()
        for subset, name in enumerate(SUBSET_NAMES)
        if len(rows := split.get_rows(subset))
    }


def _resolve_source(settings: DataConfig, data: DataArgument) -> tuple[DataConfig, object]:
    """Move a path from `data` into the settings."""
    if isinstance(data, str | os.PathLike):
        return settings.model_copy(update={"source": os.fspath(data)}), None
    if data is None and settings.source is None:
        raise InputError("data: this run's data came from Python. Pass it as data= or --data.")
    return settings, data


def _get_input_format(record: DataRecord) -> InputFormat:
    try:
        return parse_input_format(record.pixels)
    except ValueError:
        raise InputError("data: this run's inputs are neither images nor a table.") from None
