"""Data for a run that `save_run` wrote, whose model takes the user's own tensors."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.data.labels import ClassName
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.results.tensor_format import TensorFormat, TensorSpec
from fbeta_tuner.utils.errors import InputError, format_suggestion


def read_tensors(data: Any, inputs: TensorFormat) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Return one array for each of the model's inputs, and the labels if `data` has any.

    Args:
        data: `x` or `(x, y)`, where `x` is an array, or a list or dict of them. Or an .npz file of
            `x` and `y`, `x_test` and `y_test`, or `y` and the inputs by name. Or a finite
            `tf.data.Dataset` or `keras.utils.PyDataset` of such batches.
        inputs: The model's inputs.

    Raises:
        InputError: `data` has none of these forms, or does not fit the inputs.
    """
    try:
        batches = [_convert_batch(batch, inputs.tensors) for batch in _list_batches(data)]
        *arrays, labels = (
            None if column[0] is None else np.concatenate(column)
            for column in zip(*batches, strict=True)
        )
        if len({len(array) for array in (*arrays, labels) if array is not None}) > 1:
            raise ValueError("the arrays differ in length")
    except (KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"data: expected (x, y), a batched data set or an .npz file of x and y, for the inputs "
            f"({inputs.format_contract()}). {type(error).__name__}: {error!s:.200}"
        ) from None
    return [array for array in arrays if array is not None], labels


def encode_tensor_labels(
    y: np.ndarray, classes: Sequence[ClassName], is_multilabel: bool
) -> np.ndarray:
    """Convert multi-hot rows to uint8, and one-hot rows or class names to class indices.

    Raises:
        InputError: The labels have another shape, or a value that is not a class.
    """
    is_indicator = y.shape[1:] == (len(classes),) and bool(np.isin(y, (0, 1)).all())
    if is_indicator and is_multilabel:
        return y.astype(np.uint8)
    if is_indicator and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1)
    if is_multilabel or y.size != len(y):
        expected = "multi-hot rows" if is_multilabel else "one class for each row, or one-hot rows"
        raise InputError(
            f"data: expected {expected} of {len(classes)} classes, got y of {y.shape}."
        )
    values, inverse = np.unique(y.ravel(), return_inverse=True)
    names = [f"{value:g}" if values.dtype.kind in "bf" else str(value) for value in values.tolist()]
    indices = {str(name): index for index, name in enumerate(classes)}
    is_index = values.dtype.kind in "biuf" and np.isin(values, np.arange(len(classes))).all()
    if unknown := [name for name in names if name not in indices]:
        if is_index:  # as in training, although `save_run` was given `class_names`
            return y.ravel().astype(int)
        raise InputError(
            f"data: '{unknown[0]}' is not a class. {format_suggestion(unknown[0], indices)}"
        )
    return np.array([indices[name] for name in names])[inverse]


def predict_tensors(path: Path, code: ModelFactory | None, arrays: list[np.ndarray]) -> np.ndarray:
    """Return the output of the model in `path` for one array for each input. It imports Keras."""
    import keras

    from fbeta_tuner.results.saved_model import load_model

    model = load_model(path, code)
    return model.predict(keras.tree.pack_sequence_as(model.input, arrays), 256, verbose=0)


def _list_batches(data: Any) -> list[Any]:
    if isinstance(data, str | os.PathLike):
        with np.load(data, allow_pickle=False) as file:
            suffix = "_test" if "x_test" in file else ""
            return [
                (file[f"x{suffix}"] if f"x{suffix}" in file else dict(file), file.get(f"y{suffix}"))
            ]
    if hasattr(data, "as_numpy_iterator"):
        if data.cardinality() == -1:  # tf.data.INFINITE_CARDINALITY
            raise ValueError("the data set repeats without end")
        return list(data.as_numpy_iterator())
    if hasattr(data, "on_epoch_end"):  # a PyDataset
        return [data[index] for index in range(len(data))]
    return [data]


def _convert_batch(batch: Any, specs: Sequence[TensorSpec]) -> list[np.ndarray | None]:
    """Return the array of each input, followed by the labels or None."""
    x, y = (*batch, None)[:2] if isinstance(batch, tuple) else (batch, None)
    if isinstance(x, Mapping):
        x = [x[spec.name] for spec in specs]
    pairs = zip(specs, x if isinstance(x, list | tuple) else [x], strict=True)
    return [*(_convert_tensor(*pair) for pair in pairs), None if y is None else np.asarray(y)]


def _convert_tensor(spec: TensorSpec, values: Any) -> np.ndarray:
    """Cast `values`, and add or remove a last axis of size 1, as Keras does."""
    array = np.asarray(values, object if spec.dtype == "string" else spec.dtype)
    if array.ndim == len(spec.shape) and spec.shape[-1:] == (1,):
        array = array[..., None]
    elif array.ndim == len(spec.shape) + 2 and array.shape[-1] == 1:
        array = array[..., 0]
    sizes = zip(spec.shape, array.shape[1:], strict=False)
    if array.ndim != len(spec.shape) + 1 or any(e not in (None, actual) for e, actual in sizes):
        raise ValueError(f"'{spec.name}' has shape {array.shape}")
    return array
