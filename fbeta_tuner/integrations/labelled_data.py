"""Labelled data in any form that `keras.Model.fit` takes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from fbeta_tuner.utils.errors import InputError

type Structure = Any  # a value, or nested lists, tuples and dicts of values
type OutputName = str | int | None

TF_DATA_INFINITE_CARDINALITY = -1


@dataclass(frozen=True)
class LabelledData:
    """Arrays `x` and `y`, or a data set `x` of (inputs, labels) batches with `y` None.

    Attributes:
        batch_size: For arrays, the rows in one prediction step.
        step_count: The number of batches to read, or None for all.
        argument_name: What error messages call the data.
    """

    x: Any
    y: Structure = None
    batch_size: int | None = None
    step_count: int | None = None
    argument_name: str = "validation_data"

    @classmethod
    def parse_argument(cls, data: Any, **options: Any) -> Self:
        """Wrap a value such as `validation_data`. Sample weights are dropped.

        Raises:
            InputError: The data has no labels, or is infinite without `step_count`.
        """
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        parsed = cls(x, y, **options)
        if y is None and (x is None or tree.is_nested(x) or hasattr(x, "shape")):
            raise parsed._create_missing_labels_error()
        is_infinite = getattr(x, "num_batches", 0) is None or (
            hasattr(x, "cardinality") and x.cardinality() == TF_DATA_INFINITE_CARDINALITY
        )
        if is_infinite and parsed.step_count is None:
            raise InputError(
                f"{parsed.argument_name} is infinite. Remove its repeat(), or limit it with take()."
            )
        return parsed

    @classmethod
    def parse_fit_arguments(cls, arguments: Mapping[str, Any]) -> Self | None:
        """Return the validation data among the keyword arguments of `fit`, if there is any."""
        options: dict[str, Any] = {
            "batch_size": arguments.get("validation_batch_size") or arguments.get("batch_size"),
            "step_count": arguments.get("validation_steps"),
        }
        if arguments.get("validation_data") is not None:
            return cls.parse_argument(arguments["validation_data"], **options)
        if not (fraction := arguments.get("validation_split")) or arguments.get("y") is None:
            return None
        arrays = (arguments["x"], arguments["y"])
        start = int(tree.flatten(arrays)[0].shape[0] * (1.0 - fraction))  # as Keras does
        return cls(*tree.map_structure(lambda array: array[start:], arrays), **options)

    @property
    def is_single_use(self) -> bool:
        """Whether reading the data would leave nothing for `fit`, as with a finite generator."""
        return isinstance(self.x, Iterator) and self.step_count is None

    def iterate_batches(self) -> Iterator[tuple[Structure, Structure]]:
        """Yield inputs and labels. Arrays are one batch."""
        if self.y is not None:
            yield self.x, self.y
            return
        batch_count = 0
        for batch in itertools.islice(self.x, self.step_count):
            x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
            if y is None:
                raise self._create_missing_labels_error()
            batch_count += 1
            yield tree.map_structure(_convert_foreign_tensor, x), y
        if not batch_count:
            raise InputError(f"{self.argument_name} is empty, or is an exhausted generator.")

    def read_labels(self, model: keras.Model, output_name: OutputName) -> np.ndarray:
        """Return the labels of one output of `model`, without running it."""
        batches = self.iterate_batches()
        return concatenate_batches([select_output(y, model, output_name) for _, y in batches])

    def predict_outputs(
        self, model: keras.Model, output_name: OutputName, labels_model: keras.Model | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return labels and outputs from one pass, so that they are paired if the data reshuffles.

        Args:
            model: Runs on the inputs.
            output_name: The output to return.
            labels_model: The model whose outputs the labels are for, if that is not `model`.
        """
        labels, outputs = [], []
        for x, y in self.iterate_batches():
            if self.y is None:
                predicted = model.predict_on_batch(x)
            else:
                predicted = model.predict(x, self.batch_size, verbose=0, steps=self.step_count)
            batch_labels = convert_to_array(select_output(y, labels_model or model, output_name))
            batch_outputs = convert_to_array(select_output(predicted, model, output_name))
            # Under tf.distribute each replica returns the whole batch, and `steps` omits rows.
            row_count = min(len(batch_labels), len(batch_outputs))
            labels.append(batch_labels[:row_count])
            outputs.append(batch_outputs[:row_count])
        return concatenate_batches(labels), concatenate_batches(outputs)

    def select_first_batch(self) -> Self:
        """Return the same data, limited to one batch."""
        return replace(self, step_count=1)

    def _create_missing_labels_error(self) -> InputError:
        return InputError(
            f"{self.argument_name} has no labels. Pass a tuple (x, y), or a data set that yields "
            "(x, y) batches."
        )


def select_output(values: Structure, model: keras.Model, output_name: OutputName) -> Any:
    """Return the item of `values` (outputs, labels or losses) that belongs to one model output.

    Raises:
        InputError: There are several items, and `output_name` does not name one.
    """
    if isinstance(values, Mapping):
        items = dict(values)
    elif isinstance(values, list | tuple):
        names = getattr(model, "output_names", None) or range(len(values))
        items = dict(zip(names, values, strict=False))
        if isinstance(output_name, int) and output_name in range(len(values)):
            return values[output_name]
    else:
        return values
    if len(items) == 1:
        return next(iter(items.values()))
    if output_name not in items:
        problem = "is not set" if output_name is None else f"is {output_name!r}"
        raise InputError(
            f"The model has the outputs {list(items)}, and the objective's output {problem}. "
            f"Name the one to score, as in FBeta(beta=2, output={next(iter(items))!r})."
        )
    return items[output_name]


def convert_to_array(values: Any) -> np.ndarray:
    """Convert a tensor of any framework, a DataFrame or a sparse matrix to a NumPy array."""
    if ops.is_tensor(values):
        return ops.convert_to_numpy(values)
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def concatenate_batches(batches: list[Any]) -> np.ndarray:
    """Join the batches of one tensor along the first axis.

    Raises:
        InputError: The data set yields single rows.
    """
    arrays = [convert_to_array(batch) for batch in batches]
    if arrays[0].ndim == 0:
        raise InputError("The data set yields single rows. Batch it, as in dataset.batch(32).")
    return np.concatenate(arrays)


def _convert_foreign_tensor(value: Any) -> Any:
    """tf.data and torch's DataLoader also feed the other back ends."""
    return value if value is None or ops.is_tensor(value) else np.asarray(value)
