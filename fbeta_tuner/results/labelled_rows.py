"""Labelled data as a saved run takes it: which rows it has seen, and its scores for the others."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.labels import ClassName
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.row_hashes import NEW, RowMatches
from fbeta_tuner.data.source import TRAIN, VALIDATION, ProgressTracker
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.results.artifacts import check_model_file
from fbeta_tuner.results.model_runner import run_saved_model
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument, load_labelled_data, load_row_hashes
from fbeta_tuner.results.summary import Summary, require_summary
from fbeta_tuner.results.tensor_data import encode_tensor_labels, predict_tensors, read_tensors
from fbeta_tuner.results.tensor_format import TensorFormat
from fbeta_tuner.search.inputs import share_images
from fbeta_tuner.storage.metadata import DataRecord
from fbeta_tuner.utils.errors import InputError, RunError, format_count
from fbeta_tuner.utils.files import format_relative_path

_UNCHECKED = "so any rows that it trained on are scored too."


@dataclass(frozen=True)
class SavedRun:
    """A finished run with an intact best.keras. `name` is its path, for messages."""

    name: str
    directory: RunDirectory
    summary: Summary
    record: DataRecord

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Raise InputError if `path` is no finished run, and RunError if its model is damaged."""
        directory = RunDirectory(path)
        summary = require_summary(directory)
        check_model_file(directory, summary)
        with directory.open_for_reading() as storage:
            name = format_relative_path(directory.path)
            return cls(name, directory, summary, storage.load_metadata().data)

    def open_comparable(self, path: str | os.PathLike[str]) -> Self:
        """Open a run of the same task. It may lack classes, which it then never predicts."""
        other = self.open(path)
        if other.summary.is_multilabel != self.summary.is_multilabel:
            raise InputError(
                f"--baseline: only one of {self.name} and {other.name} is multi-label."
            )
        inputs = (self.summary.model.input, other.summary.model.input)
        if {type(input_format) for input_format in inputs} == {PixelFormat, TableFormat}:
            raise InputError(f"--baseline: only one of {self.name} and {other.name} takes a table.")
        names = set(map(str, self.summary.classes))
        if extra := [name for name in other.summary.classes if str(name) not in names]:
            raise InputError(
                f"--baseline: {other.name} has classes that {self.name} lacks, such as "
                f"'{extra[0]}'. Evaluate the run with more classes, against the other."
            )
        return other

    def load_rows(
        self, data: DataArgument, reference: DataRecord, track: ProgressTracker
    ) -> "LabelledRows":
        """Read `data` as this run takes it, with the classes and the settings of `reference`."""
        if isinstance(self.summary.model.input, TensorFormat):
            return self._load_tensors(data, reference)
        dataset = load_labelled_data(replace(reference, pixels=self.record.pixels), data, track)
        is_seen, notes = self._find_seen_rows(dataset)

        def run_model(
            rows: np.ndarray, executor: LocalExecutor, code: ModelFactory | None
        ) -> np.ndarray:
            with TemporaryDirectory() as scratch:
                inputs = share_images(dataset, Path(scratch))[rows]
                path, input_format = self.directory.model, dataset.input_format
                return run_saved_model(executor, path, inputs, input_format, code).scores

        notes = [*map(str, dataset.notes), *notes]
        return LabelledRows(
            self, reference.classes, dataset.labels, dataset.groups, is_seen, notes, run_model
        )

    def _load_tensors(self, data: DataArgument, reference: DataRecord) -> "LabelledRows":
        assert isinstance(self.summary.model.input, TensorFormat)
        arrays, y = read_tensors(data, self.summary.model.input)
        if y is None:
            raise InputError("data: expected labels too, as in (x, y).")
        labels = encode_tensor_labels(y, reference.classes, reference.is_multilabel)

        def run_model(
            rows: np.ndarray, executor: LocalExecutor, code: ModelFactory | None
        ) -> np.ndarray:
            selected = [array[rows] for array in arrays]
            return executor.submit(predict_tensors, self.directory.model, code, selected).result()

        note = f"{self.name} was written by save_run, which stores no row hashes, {_UNCHECKED}"
        is_seen = np.zeros(len(labels), bool)
        return LabelledRows(self, reference.classes, labels, None, is_seen, [note], run_model)

    def _find_seen_rows(self, dataset: Dataset) -> tuple[np.ndarray, list[str]]:
        """Return the mask of the rows that the run was fitted on, and notes on any doubt."""
        if (hashes := load_row_hashes(self.directory)) is None:
            note = f"{self.name} stores no row hashes and its data is unavailable, {_UNCHECKED}"
            return np.zeros(len(dataset.labels), bool), [note]
        matches = hashes.match_rows(dataset)
        count = int((np.isin(matches.subsets, (TRAIN, VALIDATION)) & matches.is_ambiguous).sum())
        note = (
            f"Scored {format_count(count, 'row')} with the values of a training or validation row "
            f"of {self.name}, since different rows of this table can have equal values."
        )
        notes = [note] if count else []
        return matches.is_seen, notes + _describe_seen_groups(self.name, matches, dataset.groups)


@dataclass(frozen=True)
class LabelledRows:
    """Labelled data in the input format of `run`.

    Attributes:
        classes: What `labels` refers to. They include those of `run`.
        is_seen: The mask of the rows that the run trained or validated on.
        run_model: Returns the output of best.keras for some rows.
    """

    run: SavedRun
    classes: Sequence[ClassName]
    labels: np.ndarray
    groups: np.ndarray | None
    is_seen: np.ndarray
    notes: Sequence[str]
    run_model: Callable[[np.ndarray, LocalExecutor, ModelFactory | None], np.ndarray]

    def get_groups(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the group ids of `rows`, or None if the data has no groups."""
        return None if self.groups is None else self.groups[rows]

    def compute_scores(
        self, rows: np.ndarray, executor: LocalExecutor, code: ModelFactory | None
    ) -> np.ndarray:
        """Return the scores of best.keras for `rows`, with one column for each of `classes`."""
        if not np.isfinite(scores := self.run_model(rows, executor, code)).all():
            raise RunError(f"{self.run.directory.model} gives NaN scores on this data.")
        return _align_columns(scores, self.run.summary.classes, self.classes)


def _describe_seen_groups(name: str, matches: RowMatches, groups: np.ndarray | None) -> list[str]:
    """Return a note if scored rows share, or may share, a group with the rows of the run `name`."""
    if groups is None:
        return []
    is_seen = matches.is_seen
    if count := int((np.isin(groups, groups[is_seen]) & ~is_seen).sum()):
        return [
            f"Scored {format_count(count, 'row')} of groups that {name} trained or validated on, "
            "so the score may be too high for new groups."
        ]
    if (matches.subsets == NEW).any():
        return [
            f"{name} stores no group names, so any new rows of a group that it trained on are "
            "scored too."
        ]
    return []


def _align_columns(
    scores: np.ndarray, classes: Sequence[ClassName], all_classes: Sequence[ClassName]
) -> np.ndarray:
    """Reorder the columns from `classes` to `all_classes`, with 0 for each other class."""
    indices = {str(name): index for index, name in enumerate(all_classes)}
    aligned = np.zeros((len(scores), len(all_classes)), scores.dtype)
    aligned[:, [indices[str(name)] for name in classes]] = scores
    return aligned
