"""Reading of the inputs of a model from the user's own script."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fbeta_tuner.data.prediction_inputs import InputBatch
from fbeta_tuner.data.readers.arrays import read_npy, read_npz
from fbeta_tuner.data.source import Note, ProgressTracker
from fbeta_tuner.results.tensor_format import TensorFormat, TensorSpec
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    import keras

ROWS_PER_BATCH = 8192


@dataclass(frozen=True)
class TensorReader:
    """A `BatchReader` for arrays that `model` takes unchanged."""

    tensor_format: TensorFormat
    model: "keras.Model"
    notes: list[Note] = field(default_factory=list)

    def read_batches(self, inputs: Any, track: ProgressTracker) -> Iterator[InputBatch]:
        """Return the rows of the model's inputs, keyed by `row`.

        Args:
            inputs: An array or .npy file for each input of the model: alone, in a list, or in a
                mapping or .npz file by the inputs' names.
            track: Wraps the batches in a progress bar.

        Raises:
            InputError: An input is missing or has the wrong shape.
        """
        from keras import tree

        arrays = self._list_arrays(inputs)
        specs = self.tensor_format.tensors
        if len(arrays) == len(specs):
            arrays = list(map(_add_feature_axis, arrays, specs))
        is_valid = len(arrays) == len(specs) and all(map(_has_shape, arrays, specs))
        if not is_valid or len({len(array) for array in arrays}) > 1:
            raise InputError(
                f"inputs: the model takes {self.tensor_format.format_contract()}, but got the "
                f"shape(s) {', '.join(str(array.shape) for array in arrays) or 'of no array'}."
            )
        rows = np.arange(len(arrays[0]))
        starts = range(0, len(rows), ROWS_PER_BATCH)
        return (
            InputBatch(
                {"row": rows[i : i + ROWS_PER_BATCH]},
                tree.pack_sequence_as(
                    self.model.input, [x[i : i + ROWS_PER_BATCH] for x in arrays]
                ),
            )
            for i in (track(starts, len(starts), "Predicting") if len(starts) > 1 else starts)
        )

    def raise_errors(self, prefix: str = "") -> None:
        """Do nothing, since no single row is refused."""

    def _list_arrays(self, inputs: Any) -> list[np.ndarray]:
        """Return the arrays in `inputs`, in the order of the model's inputs."""
        specs = self.tensor_format.tensors
        if isinstance(inputs, list | tuple):
            is_flat = len(specs) > 1 or (len(inputs) == 1 and _is_file(inputs[0]))
            if is_flat:
                return [array for item in inputs for array in self._list_arrays_of(item)]
        return self._list_arrays_of(inputs)

    def _list_arrays_of(self, item: Any) -> list[np.ndarray]:
        if _is_file(item):
            item = read_npz(Path(item)) if Path(item).suffix.lower() == ".npz" else read_npy(item)
        if not isinstance(item, Mapping):
            return [_convert_array(item)]
        structure = self.model.input
        names = (
            sorted(structure)
            if isinstance(structure, dict)
            else [x.name for x in self.model.inputs]
        )
        if len(item) == len(names) == 1:
            names = list(item)
        if missing := [name for name in names if name not in item]:
            raise InputError(f"inputs: lacks the array(s) {missing}; got {list(item)}.")
        return [_convert_array(item[name]) for name in names]


def _is_file(item: object) -> bool:
    return isinstance(item, os.PathLike) or (
        isinstance(item, str) and item.lower().endswith((".npy", ".npz"))
    )


def _convert_array(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return (
        array.astype(object) if array.dtype.kind == "U" else array
    )  # Keras refuses Unicode arrays


def _add_feature_axis(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Add a last axis of length 1 if the input has one, as Keras does."""
    return array[..., None] if array.ndim == len(spec.shape) and spec.shape[-1:] == (1,) else array


def _has_shape(array: np.ndarray, spec: TensorSpec) -> bool:
    return array.ndim == len(spec.shape) + 1 and all(
        expected in (None, size) for expected, size in zip(spec.shape, array.shape[1:], strict=True)
    )
