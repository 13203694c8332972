"""A finished run, from Python."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.results.artifacts import check_model_file
from fbeta_tuner.results.evaluation import load_complete_summary
from fbeta_tuner.results.prediction import Inputs, Predictor
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import ClassName, require_summary
from fbeta_tuner.results.tables import build_trial_table
from fbeta_tuner.results.tensor_format import TensorFormat
from fbeta_tuner.utils.keras_import import import_keras

if TYPE_CHECKING:
    import keras
    import pandas

# The methods of `load_best`'s model that check their input, and the name of that argument.
_CHECKED_METHODS = {"predict": "x", "predict_on_batch": "x", "__call__": "inputs"}


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever the path of a run directory is expected.

    Attributes:
        path: The run directory.
        summary: The contents of summary.json.
    """

    path: Path
    summary: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.path)

    @property
    def classes(self) -> list[ClassName]:
        """The class of each output column of best.keras."""
        return self.summary["classes"]

    @property
    def trials(self) -> "pandas.DataFrame":
        """The rows of trials.csv."""
        import pandas

        with self.directory.open_for_reading() as storage:
            header, rows = build_trial_table(list(storage.load_state().trials))
        return pandas.DataFrame(rows, columns=header)

    @functools.cached_property
    def predictor(self) -> Predictor:
        """The loaded model. Raises RunError if best.keras is damaged."""
        summary = load_complete_summary(self.directory)
        check_model_file(self.directory, summary)
        import_keras()
        from fbeta_tuner.results.saved_model import load_model

        return Predictor(
            load_model(self.directory.model),
            summary.model.input,
            self.classes,
            summary.data.path_column,
            summary.is_multilabel,
            summary.calibrator,
        )

    def predict(self, inputs: Inputs) -> "pandas.DataFrame":
        """Classify new inputs of the kind that the run was trained on.

        Args:
            inputs: For images: a file, a directory, a CSV manifest, an .npy or .npz file or an
                array. For a table: a DataFrame, a CSV or Parquet file, or an encoded matrix.
                Or a list of those. For a run from `save_run`: arrays, as its model takes them.

        Returns:
            One row for each input: its `path` or `row`, `label`, `score`, `score_<class>` for each
            class, and likewise the calibrated `probability` and `probability_<class>`. A
            multi-label `label` joins the predicted labels with "|". The result for a DataFrame
            has its index.

        Raises:
            InputError: An input is unreadable, lacks a column, or is far outside the training
                range.
            RunError: best.keras is damaged.
        """
        return self.predictor.predict_frame(inputs)


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open the finished run in the directory `path`, without loading its model.

    Raises:
        InputError: `path` is not a finished run, or its summary.json is damaged.
    """
    directory = RunDirectory(path)
    require_summary(directory)
    return Run(directory.path, directory.read_summary() or {})


def load_best(run: str | os.PathLike[str]) -> "keras.Model":
    """Load a run's best.keras.

    Args:
        run: A run directory, or a `Run`.

    Returns:
        The model, with more attributes: `class_names`; `predict_files` and `predict_table`, which
        are `Run.predict`; `encode_table(frame)`, which returns the matrix that a table's model
        takes; and `predict_probabilities(x)`, which calibrates the result of `predict`.
        Calling it, `predict` and `predict_on_batch` encode a DataFrame for a table's model, and
        raise InputError for an array that is far outside the range of the training data.

    Raises:
        InputError: `run` is not a finished run.
        RunError: best.keras is damaged, or needs custom layers that have not been imported.
    """
    finished_run = open_run(run)
    predictor = finished_run.predictor
    model = predictor.model

    def predict_probabilities(x: Any) -> np.ndarray:
        """Return calibrated probabilities of shape (row_count, class_count), for `predict`'s x."""
        assert predictor.calibrator
        return predictor.calibrator.apply(model.predict(x, verbose=0))

    # Bypasses Keras's attribute tracking, which would wrap the list and try to save it.
    vars(model).update(
        class_names=list(finished_run.classes),
        predict_files=finished_run.predict,
        predict_table=finished_run.predict,
        encode_table=predictor.encode_table,
        predict_probabilities=predict_probabilities,
    )
    if not isinstance(predictor.input_format, TensorFormat):  # whose range is not recorded
        _add_input_check(model, functools.partial(_prepare_inputs, predictor))
    return model


def _prepare_inputs(predictor: Predictor, inputs: Any, name: str) -> Any:
    """Return `inputs` as the model takes them, after checking their range."""
    if isinstance(predictor.input_format, TableFormat) and hasattr(inputs, "columns"):
        return predictor.encode_table(inputs)
    if (values := _get_concrete_values(inputs)) is not None:
        predictor.input_format.check_range(values, name)
    return inputs


def _add_input_check(model: "keras.Model", prepare: Callable[[Any, str], Any]) -> None:
    """Change the model's class to a subclass that passes its input through `prepare`.

    The subclass has the name and module of its base, so that the model still saves as stock Keras.
    """
    base = type(model)

    def wrap_method(method: Callable[..., Any], argument_name: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def checked_method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if args:
                args = (prepare(args[0], argument_name), *args[1:])
            elif argument_name in kwargs:
                kwargs[argument_name] = prepare(kwargs[argument_name], argument_name)
            return method(self, *args, **kwargs)

        return checked_method

    methods = {
        name: wrap_method(getattr(base, name), arg) for name, arg in _CHECKED_METHODS.items()
    }
    subclass = type(base.__name__, (base,), {"__module__": base.__module__, **methods})
    object.__setattr__(model, "__class__", subclass)


def _get_concrete_values(inputs: Any) -> np.ndarray | None:
    """Return an array or eager tensor as an array, or None for symbolic tensors and data sets."""
    from keras import ops, tree

    first = next(iter(tree.flatten(inputs)), None)
    if isinstance(first, np.ndarray):
        return first
    # Eager TensorFlow and torch tensors have `numpy`, and concrete JAX arrays have `is_ready`.
    is_eager = hasattr(type(first), "numpy") or hasattr(type(first), "is_ready")
    return ops.convert_to_numpy(first) if is_eager else None
