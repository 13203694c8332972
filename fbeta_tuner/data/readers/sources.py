"""Reading of `data.source` together with any separate validation and test sets."""

import os
from dataclasses import replace

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data import format_1
from fbeta_tuner.data.readers.arrays import read_python_data
from fbeta_tuner.data.readers.registry import READERS, read_source
from fbeta_tuner.data.source import SUBSET_NAMES, TEST, TRAIN, VALIDATION, Note, ReadOptions, Source
from fbeta_tuner.utils.errors import InputError


def create_read_options(settings: DataConfig, is_format_1: bool = False) -> ReadOptions:
    """Return the options for reading `settings.source`."""
    return ReadOptions(
        settings.groups,
        settings.path_column,
        settings.label_column,
        settings.split_column,
        is_format_1,
        target=settings.target_columns,
        label_separator=settings.separator,
    )


def read_sources(settings: DataConfig, data: object, options: ReadOptions) -> Source:
    """Return the partitions of all the configured sources, ordered by subset.

    Args:
        settings: The `data` section of the config.
        data: Arrays from Python, which replace `settings.source`.
        options: The result of `create_read_options`.

    Raises:
        InputError: A source is refused, or the sources disagree about the labels.
    """
    readers = format_1.READERS if options.is_format_1 else READERS
    if data is not None:
        source = read_python_data(data, options)
    elif settings.source is not None:
        source = read_source(settings.source, options, readers)
    else:
        raise InputError("data.source: no data was given. Try --data photos/ or --data mnist-5k.")
    partitions, notes = source.partitions, list(source.notes)
    for subset, path in ((VALIDATION, settings.validation), (TEST, settings.test)):
        if not isinstance(path, str):
            continue
        name = SUBSET_NAMES[subset]
        held_out_options = replace(
            options,
            groups=None if os.path.isdir(path) else options.groups,
            split_column=None,
            is_held_out=True,
            is_multilabel=source.partitions[0].labels.ndim == 2,
        )
        held_out = read_source(path, held_out_options, readers)
        if held_out.class_names not in (None, source.class_names):
            raise InputError(f"data.{name}: {path} must have the class_names of data.source.")
        selected = [p for p in held_out.partitions if p.subset == subset]
        if not selected and len(held_out.partitions) > 1:
            actual = [SUBSET_NAMES[partition.subset] for partition in held_out.partitions]
            raise InputError(
                f"data.{name}: {path} contains the subsets {actual}; expected '{name}'."
            )
        if replaced_count := sum(len(p.labels) for p in partitions if p.subset == subset):
            notes.append(
                Note(f"data.{name} replaces {replaced_count} {name} images of data.source.")
            )
        partitions = [partition for partition in partitions if partition.subset != subset]
        partitions += [replace(p, subset=subset) for p in selected or held_out.partitions]
        notes += held_out.notes
    partitions = sorted(partitions, key=lambda partition: partition.subset)
    if partitions[0].subset != TRAIN and not options.is_new_data:
        raise InputError(f"data.source: {settings.source or 'data'} has no training images.")
    if len({partition.labels.shape[1:] for partition in partitions}) > 1:
        shapes = ", ".join(f"{SUBSET_NAMES[p.subset]} {p.labels.shape}" for p in partitions)
        raise InputError(f"data: multi-hot labels need the same columns in every subset: {shapes}.")
    return Source(partitions, source.class_names, tuple(notes))
