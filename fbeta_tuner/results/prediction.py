"""Prediction for images, tables and a user's own tensors, a batch at a time."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.data.labels import DEFAULT_LABEL_SEPARATOR, ClassName
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.prediction_inputs import BatchReader, InputBatch, InputReader
from fbeta_tuner.data.source import ProgressTracker, hide_progress
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.metrics.calibration import Calibrator
from fbeta_tuner.results.output_files import check_output_path, record_output
from fbeta_tuner.results.tables import write_csv_columns
from fbeta_tuner.results.tensor_format import TensorFormat
from fbeta_tuner.results.tensor_inputs import TensorReader
from fbeta_tuner.tasks import create_task
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    import keras
    import pandas

type Inputs = Any  # see `Run.predict`
type Columns = dict[str, Any]  # a list or an array for each name

DECIMAL_COUNT = 7  # about the precision of float32


@dataclass(frozen=True)
class Predictor:
    """Runs a best.keras on inputs that are read as in training.

    Attributes:
        path_column: The run's `data.path_column`, for manifests in the training format.
        calibrator: Maps scores to probabilities. Without it, predictions have only scores.
    """

    model: keras.Model
    input_format: InputFormat | TensorFormat
    classes: Sequence[ClassName]
    path_column: str | None = None
    is_multilabel: bool = False
    calibrator: Calibrator | None = None

    def predict_frame(self, inputs: Inputs) -> pandas.DataFrame:
        """Implement `Run.predict`. Notes, such as on skipped files, are reported as warnings."""
        import pandas

        reader = self._create_reader()
        frames = list(map(pandas.DataFrame, self._iterate_columns(reader, inputs, hide_progress)))
        for note in reader.notes:
            warnings.warn(note, stacklevel=3)
        reader.raise_errors()
        if not frames:
            key = "path" if isinstance(self.input_format, PixelFormat) else "row"
            empty = self._describe_scores(np.zeros((0, len(self.classes))))
            return pandas.DataFrame({key: [], **empty})
        frame = pandas.concat(frames, ignore_index=True)
        return frame.set_axis(inputs.index) if isinstance(inputs, pandas.DataFrame) else frame

    def write_predictions(
        self,
        inputs: Inputs,
        path: Path,
        overwrite: bool = False,
        report_note: Callable[[str], None] = warnings.warn,
        track: ProgressTracker = hide_progress,
    ) -> int:
        """Stream the rows of `predict_frame` to a CSV file, and return their count.

        Args:
            inputs: As for `Run.predict`.
            path: The file to write.
            overwrite: Whether to replace a file that is not this method's unedited output.
            report_note: Receives each `Note` on the inputs.
            track: Wraps a long loop in a progress bar.

        Raises:
            InputError: `path` may not be replaced, or inputs could not be used. The other inputs'
                rows are written first; if there are none, `path` is left as it was.
        """
        check_output_path(path, overwrite, "predict")
        reader = self._create_reader()
        batches = self._iterate_columns(reader, inputs, track)
        if (first_batch := next(batches, None)) is None:
            reader.raise_errors(f"Nothing was written to {path}: ")
            raise InputError(f"inputs: expected at least one {self.input_format.noun}, got none.")
        path.parent.mkdir(parents=True, exist_ok=True)
        row_count = write_csv_columns(path, itertools.chain([first_batch], batches))
        record_output(path, "predict")
        for note in reader.notes:
            report_note(note)
        reader.raise_errors(f"Wrote {row_count} predictions to {path}, but ")
        return row_count

    def encode_table(self, table: Inputs) -> np.ndarray:
        """Return the float32 matrix, of shape (row_count, feature_count), that best.keras takes.

        Args:
            table: A DataFrame, or the path of a CSV or Parquet file.

        Raises:
            InputError: The run is not of a table, or `table` lacks a column or has an invalid cell.
        """
        if not isinstance(self.input_format, TableFormat):
            raise InputError(
                f"This run is not of a table: it takes {self.input_format.format_contract()}."
            )
        reader = self._create_reader()
        matrices = [batch.values for batch in reader.read_batches(table, hide_progress)]
        reader.raise_errors()
        return np.concatenate(matrices or [np.empty((0, *self.input_format.shape), np.float32)])

    def compute_scores(self, values: Any) -> np.ndarray:
        """Return the scores, of shape (row_count, class_count), for inputs of best.keras."""
        if isinstance(self.input_format, TensorFormat):  # any structure and dtype
            return self.model.predict(values, batch_size=256, verbose=0)
        forward, batch_size = self._compiled_model
        starts = range(0, len(values), batch_size)
        return np.concatenate([forward(values[start : start + batch_size]) for start in starts])

    @functools.cached_property
    def _compiled_model(self) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
        """The compiled forward pass, and its batch size."""
        from fbeta_tuner.training import backends, inference

        batch_size = max(16, 2 * inference.get_batch_size(self.model))
        return backends.compile_forward(self.model), batch_size

    def _create_reader(self) -> BatchReader:
        if isinstance(self.input_format, PixelFormat):
            return InputReader(self.input_format, self.path_column)
        if isinstance(self.input_format, TensorFormat):
            return TensorReader(self.input_format, self.model)
        from fbeta_tuner.data.tables.prediction import TableReader

        assert isinstance(self.input_format, TableFormat)
        return TableReader(self.input_format)

    def _iterate_columns(
        self, reader: BatchReader, inputs: Inputs, track: ProgressTracker
    ) -> Iterator[Columns]:
        def predict_batch(batch: InputBatch) -> Columns:
            columns = self._describe_scores(self.compute_scores(batch.values))
            return {k: v for k, v in batch.keys.items() if k not in columns} | columns

        return map(predict_batch, reader.read_batches(inputs, track))

    def _describe_scores(self, scores: np.ndarray) -> Columns:
        """Return the columns of the predictions that follow from `scores`."""
        labels = create_task(len(self.classes), self.is_multilabel).predict_labels(scores)
        columns: Columns = {"label": self._name_labels(labels)}
        matrices = {"score": scores.astype(float)}
        if self.calibrator:
            matrices["probability"] = self.calibrator.apply(scores)
        for prefix, matrix in matrices.items():
            if self.is_multilabel:  # of the whole set of labels, if they are independent
                predicted = np.where(labels, matrix, 1 - matrix).prod(axis=1)
            else:
                predicted = matrix[np.arange(len(labels)), labels]
            columns[prefix] = predicted.round(DECIMAL_COUNT)
            for name, values in zip(self.classes, matrix.round(DECIMAL_COUNT).T, strict=True):
                columns[f"{prefix}_{name}"] = values
        return columns

    def _name_labels(self, labels: np.ndarray) -> list[ClassName]:
        if not self.is_multilabel:
            return [self.classes[label] for label in labels.tolist()]
        names = list(map(str, self.classes))
        return [
            DEFAULT_LABEL_SEPARATOR.join(itertools.compress(names, row)) for row in labels.tolist()
        ]
