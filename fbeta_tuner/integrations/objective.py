"""What an `FBeta` objective means for the labels and the outputs of a user's model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np

from fbeta_tuner.integrations.labelled_data import LabelledData, OutputName, select_output
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.keras_metrics import FBeta
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator
from fbeta_tuner.utils import keras_internals
from fbeta_tuner.utils.errors import InputError

ONE_HOT_SUM_TOLERANCE = 0.01


@dataclass(frozen=True)
class OutputFormat:
    """The scored output of a model.

    Attributes:
        column_count: 1 for the probability or the logit of class 1, and otherwise one per class.
    """

    column_count: int
    is_multilabel: bool
    is_logits: bool = False

    @property
    def class_count(self) -> int:
        return max(2, self.column_count)

    def convert_to_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return float32 probabilities of shape (row_count, class_count)."""
        values = outputs.astype("float32").reshape(-1, self.column_count)
        if self.is_multilabel:
            return np.exp(-np.logaddexp(0, -values)) if self.is_logits else values
        if self.column_count == 1:
            values = np.hstack([np.zeros_like(values) if self.is_logits else 1 - values, values])
        if self.is_logits:
            values = np.exp(values - values.max(axis=1, keepdims=True))
        else:
            values = values + np.finfo("float32").tiny  # independent sigmoids may all be 0
        return values / values.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class ScoringObjective:
    """The arguments of an `FBeta` that is a tuning objective. `FBeta` documents them."""

    name: str
    beta: float
    average: str
    labels: tuple[int, ...] | None
    pos_label: int
    multilabel: bool
    from_logits: bool
    ignore_class: int | None
    output: OutputName

    @classmethod
    def parse_metric(cls, metric: FBeta) -> Self:
        """Read the options of `metric`.

        Raises:
            InputError: An option contradicts scoring under a fitted decision rule.
        """
        config = metric.get_config()
        if metric.average is None:
            raise InputError("average=None gives one score per class, but an objective needs one.")
        if metric.threshold is not None:
            raise InputError(
                f"threshold={metric.threshold}: the threshold is fitted for each trial, so remove "
                "this argument. For a fixed one, compile the model with the metric, and pass its "
                ".objective."
            )
        if config["zero_division"] != 0:
            raise InputError(
                f"zero_division={config['zero_division']}: an objective scores an undefined class "
                "as 0, so remove this argument. To leave classes out, use labels."
            )
        labels = None if config["labels"] is None else tuple(config["labels"])
        names = ("pos_label", "multilabel", "from_logits", "ignore_class")
        options = {name: config[name] for name in names}
        return cls(
            metric.name, metric.beta, metric.average, labels, output=metric.output, **options
        )

    @property
    def log_key(self) -> str:
        """The name of the score in the logs of an epoch."""
        return f"val_{self.name}"

    def create_evaluator(self, output_format: OutputFormat) -> Evaluator:
        """Return the evaluator for a model with this output.

        Raises:
            InputError: `average`, `pos_label` or `labels` does not apply to the output.
        """
        average = self.average
        if output_format.column_count == 1 and (average == "auto" or self.multilabel):
            average = "binary"
        fbeta_spec = FBetaSpec(
            self.beta, "macro" if average == "auto" else average, self.labels, self.pos_label
        )
        try:
            fbeta_spec.validate_class_count(output_format.class_count)
        except ValueError as error:
            raise InputError(str(error)) from None
        task = create_task(output_format.class_count, output_format.is_multilabel)
        return Evaluator(task, fbeta_spec)

    def detect_output_format(self, model: keras.Model, outputs: np.ndarray) -> OutputFormat:
        """Return the format of `outputs`, which `model` predicted for the whole validation set."""
        output_format = self._parse_output_shape(outputs.shape)
        is_declared_logits = self.from_logits or self._has_logits_loss(model)
        is_logits = bool(((outputs < 0) | (outputs > 1)).any()) or (
            is_declared_logits and self._find_output_activation(model) is None
        )
        return OutputFormat(output_format.column_count, output_format.is_multilabel, is_logits)

    def encode_predictions(
        self, labels: np.ndarray, outputs: np.ndarray, output_format: OutputFormat
    ) -> Predictions:
        """Pair encoded labels with probabilities. Raises as `encode_labels` does."""
        encoded, rows = self.encode_labels(labels, output_format)
        return Predictions(encoded, output_format.convert_to_probabilities(outputs[rows]))

    def encode_labels(
        self, labels: np.ndarray, output_format: OutputFormat
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the task's labels, and a mask of the rows that `ignore_class` leaves.

        Args:
            labels: Class ids of shape (row_count,) or (row_count, 1), or one-hot or multi-hot rows.
            output_format: The output that the labels are for.

        Raises:
            InputError: The labels do not match the output.
        """
        column_count, class_count = output_format.column_count, output_format.class_count
        try:
            values = labels.astype(float)
        except (TypeError, ValueError):
            raise InputError(
                f"The labels are not numbers: {_format_values(labels)}. Encode them as class ids "
                "from 0, for example with sklearn.preprocessing.LabelEncoder."
            ) from None
        rows = np.ones(len(values), bool)
        if values.shape[1:] in ((), (1,)) and not output_format.is_multilabel:
            rows = values.ravel() != self.ignore_class
            return _encode_class_ids(values.ravel()[rows], column_count), rows
        if values.shape[1:] != (column_count,):
            expected = "one 0/1 column per label" if self.multilabel else "class ids or one-hot"
            raise InputError(
                f"The labels have shape {labels.shape}, but the model's output has shape (None, "
                f"{column_count}). They must be {expected}, with one output unit for each column."
            )
        is_multi_hot = np.isin(values, (0, 1)).all()
        if output_format.is_multilabel and is_multi_hot:
            return values.astype(np.uint8), rows
        if output_format.is_multilabel:
            raise InputError(
                f"With multilabel=True the labels must be 0 or 1, got {_format_values(values)}."
            )
        if not (np.abs(values.sum(axis=1) - 1) <= ONE_HOT_SUM_TOLERANCE).all():
            raise InputError(
                f"The labels have {class_count} columns, but not every row sums to 1, so they are "
                "not one-hot. For multi-hot labels, add multilabel=True to the objective."
            )
        return values.argmax(axis=1), rows

    def check_validation_data(self, model: keras.Model, data: LabelledData) -> None:
        """Raise `InputError` unless `model` can be scored on `data`. It trains nothing."""
        if data.is_single_use:
            return  # checked when the first epoch is scored
        if (symbolic_outputs := get_symbolic_outputs(model)) is not None:
            shape = select_output(symbolic_outputs, model, self.output).shape
        else:
            shape = data.select_first_batch().predict_outputs(model, self.output)[1].shape
        output_format = self._parse_output_shape(shape)
        if self._find_output_activation(model) == "softmax" and (
            output_format.is_multilabel or output_format.column_count == 1
        ):
            raise InputError(
                f"The model ends with a softmax over {output_format.column_count} column(s), but "
                "each column is a separate decision. Use activation='sigmoid'."
            )
        evaluator = self.create_evaluator(output_format)
        labels, _ = self.encode_labels(data.read_labels(model, self.output), output_format)
        class_counts = evaluator.task.count_classes(labels)
        present = np.flatnonzero(class_counts).tolist()
        hint = "validation_split takes the last rows, so shuffle sorted data or pass other rows."
        for label in evaluator.fbeta_spec.selected_labels or ():
            if not class_counts[label]:
                name = "pos_label" if evaluator.fbeta_spec.average == "binary" else "labels"
                raise InputError(
                    f"{name}: class {label} does not occur in the validation labels, which have "
                    f"the classes {present}. Check {name}. {hint}"
                )
        if len(present) < (1 if output_format.is_multilabel else 2):
            raise InputError(f"The validation labels have only the classes {present}. {hint}")

    def _parse_output_shape(self, shape: Sequence[int | None]) -> OutputFormat:
        column_count = shape[-1] if len(shape) > 1 else 1
        if len(shape) > 2 or column_count is None:
            raise InputError(
                f"The model's output has shape {tuple(shape)}, but a decision rule needs (batch, "
                "classes). To score each pixel or time step at a fixed threshold, compile the "
                "model with FBeta, and pass that metric's .objective."
            )
        return OutputFormat(column_count, self.multilabel and column_count > 1)

    def _has_logits_loss(self, model: keras.Model) -> bool:
        losses = getattr(model, "loss", None)
        if isinstance(losses, dict) and self.output is not None:
            loss = losses.get(self.output)
        else:
            loss = select_output(losses, model, self.output)
        return isinstance(loss, keras.Loss) and loss.get_config().get("from_logits", False)

    def _find_output_activation(self, model: keras.Model) -> str | None:
        """Return "softmax" or "sigmoid" if the model's graph ends with one."""
        if (outputs := get_symbolic_outputs(model)) is None:
            return None
        layer = keras_internals.get_source_operation(select_output(outputs, model, self.output))
        name = getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__.lower())
        return name if name in ("softmax", "sigmoid") else None


def get_symbolic_outputs(model: keras.Model) -> object:
    """Return the output tensors of a Functional or built Sequential model, and otherwise None."""
    if isinstance(model, keras.Function):
        return model.output
    return getattr(model, "outputs", None) if isinstance(model, keras.Sequential) else None


def _encode_class_ids(ids: np.ndarray, column_count: int) -> np.ndarray:
    class_count = max(2, column_count)
    if not np.isin(ids, np.arange(class_count)).all():
        raise InputError(
            f"The labels have the values {_format_values(ids)}, but the model's {column_count} "
            f"output unit(s) stand for the classes 0 to {class_count - 1}. Number the classes "
            "from 0, and give the last layer one unit for each."
        )
    return ids.astype(np.int64)


def _format_values(values: np.ndarray, max_count: int = 12) -> str:
    distinct = np.unique(values if values.dtype.kind == "f" else values.astype(str)).tolist()
    words = [f"{value:g}" if isinstance(value, float) else repr(value) for value in distinct]
    if len(words) > max_count:
        words[max_count - 2 : -1] = ["..."]
    return ", ".join(words)
