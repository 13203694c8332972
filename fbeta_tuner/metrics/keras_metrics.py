"""F-beta for Keras: `FBeta` over all batches since a reset, `batch_fbeta` over one batch."""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from fbeta_tuner.metrics import keras_compat
from fbeta_tuner.metrics.confusion_counts import ConfusionCounter, Tensor, has_malformed_input
from fbeta_tuner.metrics.formula import FBetaSpec

if TYPE_CHECKING:
    import keras_tuner


class _FBetaMetric(keras.metrics.Metric):
    """The options and the config that both metrics share."""

    def __init__(
        self,
        beta: float = 1.0,
        average: str | None = "auto",
        *,
        labels: Sequence[int] | None = None,
        pos_label: int = 1,
        zero_division: float | str = "warn",
        multilabel: bool = False,
        threshold: float | None = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        output: str | int | None = None,
        name: str = "fbeta",
        dtype: str | None = None,
    ) -> None:
        super().__init__(name=name, dtype="float32")  # counts overflow 16 bits, whatever `dtype`
        keras_compat.mark_as_maximized(self)
        self._scored_output = output
        if average == "auto" and (multilabel or labels is not None):
            average = "macro"
        elif average == "auto" and pos_label != 1:
            average = "binary"
        self._is_average_automatic = average == "auto"
        fbeta_spec = FBetaSpec(
            float(beta),
            "macro" if self._is_average_automatic else average,
            None if labels is None else tuple(int(label) for label in labels),
            int(pos_label),
            0.0 if zero_division == "warn" else float(zero_division),
        )
        self._counter = ConfusionCounter(
            fbeta_spec, multilabel, threshold, from_logits, ignore_class
        )

    @property
    def beta(self) -> float:
        """The weight of recall relative to precision."""
        return self._counter.fbeta_spec.beta

    @property
    def average(self) -> str | None:
        """How per-class scores are averaged. "auto" depends on the number of outputs."""
        return "auto" if self._is_average_automatic else self._counter.fbeta_spec.average

    @property
    def threshold(self) -> float | None:
        """The probability above which a prediction is positive, or None for the default."""
        return self._counter.threshold

    @property
    def output(self) -> str | int | None:
        """The name or index of the model output that a tuner scores."""
        return self._scored_output

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, as strict JSON values. Saved models store these."""
        counter, fbeta_spec = self._counter, self._counter.fbeta_spec
        return {
            "name": self.name,
            "multilabel": counter.multilabel,
            "threshold": counter.threshold,
            "from_logits": counter.from_logits,
            "ignore_class": counter.ignore_class,
            "beta": _encode_float(fbeta_spec.beta),
            "average": self.average,
            "labels": fbeta_spec.labels,
            "pos_label": fbeta_spec.pos_label,
            "zero_division": _encode_float(fbeta_spec.zero_division),
        } | ({} if self.output is None else {"output": self.output})

    def _select_counter(self, y_pred: Tensor) -> ConfusionCounter:
        """Resolve `average="auto"`: one output is the probability of the positive class."""
        if self._is_average_automatic:
            shape = ops.convert_to_tensor(y_pred).shape
            if len(shape) == 1 or shape[-1] == 1:
                return self._counter.use_binary_average()
        return self._counter


@keras.saving.register_keras_serializable(package="fbeta_tuner")
class FBeta(_FBetaMetric):
    """The F-beta score of all batches since the last reset, equal to scikit-learn's.

    Labels are class ids, a column of ids, or one-hot rows. Predictions have the classes on their
    last axis. A NaN score or an invalid label makes the result NaN until the next reset.

    Args:
        beta: The weight of recall, from 0 (precision) to infinity (recall).
        average: "macro", "weighted", "micro", "binary", "samples", or None for one score per
            class. "auto" is "binary" for a single output or with `pos_label=0`, else "macro".
        labels: The classes to average over. By default, those in the labels or the predictions.
        pos_label: The class that "binary" scores.
        zero_division: The score where it is undefined: 0, 1 or NaN. "warn" means 0.
        multilabel: Whether each output is a separate binary decision.
        threshold: The probability above which a binary or multi-label prediction is positive.
        from_logits: Whether a single output, or multi-label outputs, are logits.
        ignore_class: Entries with this label are not counted.
        output: As a tuner's objective, the name or index of the model output to score.
        name: The key in the logs.
        dtype: Ignored. The state is float32.

    Raises:
        ValueError: An argument is invalid, or conflicts with another.

    >>> metric = FBeta(beta=2)
    >>> metric.update_state([0, 0, 1, 1], [0.1, 0.2, 0.3, 0.9])
    >>> round(float(metric.result()), 6)
    0.555556
    """

    _counts: Any = None
    _is_in_tuner = False

    @property
    def objective(self) -> "keras_tuner.Objective":
        """This metric on validation data, as a keras-tuner objective."""
        if self.average is None:
            raise ValueError("average=None gives one score per class, but an objective needs one.")
        from fbeta_tuner.metrics.tuner_objective import FBetaObjective

        return FBetaObjective(self.name)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        """Add a batch to the counts.

        Raises:
            ValueError: The shapes do not match, the number of classes changed, or `y_true` is
                multi-hot without `multilabel`. A compiled graph reports the last as the back
                end's runtime error.
        """
        self._active_counter = self._select_counter(y_pred)
        # keras-tuner would record a graph's error as one failed trial, and start the next.
        is_in_tuner = _is_called_by_keras_tuner()
        batch_counts = self._active_counter.count_batch(
            y_true, y_pred, sample_weight, reject_multi_hot=not is_in_tuner
        )
        if self._counts is None:
            self._counts = self.add_variable(tuple(batch_counts.shape), "zeros", name="counts")
            self._carry = self.add_variable(tuple(batch_counts.shape), "zeros", name="carry")
        elif self._counts.shape[-1] != batch_counts.shape[-1]:
            raise ValueError(
                f"This metric has counted {self._counts.shape[-1]} classes and now got "
                f"{batch_counts.shape[-1]}. Give each model and each output its own FBeta."
            )
        self._is_in_tuner = is_in_tuner
        # Kahan summation: the float32 rounding error is carried into the next batch.
        previous_counts = ops.convert_to_tensor(self._counts)
        increment = batch_counts + self._carry
        counts = previous_counts + increment
        self._carry.assign(increment - (counts - previous_counts))
        self._counts.assign(counts)

    def result(self) -> Tensor:
        """Return the score: a scalar, or one value per class if `average` is None."""
        if self._counts is None:
            return ops.zeros(())
        return self._active_counter.score_counts(self._counts + self._carry)

    def reset_state(self) -> None:
        """Clear the counts. Keras calls this before each epoch and before validation.

        Raises:
            keras_tuner.errors.FatalValueError: In a keras-tuner search, the counted input did not
                match this metric's options. Every trial would score NaN, so the search ends.
        """
        is_fatal = (
            self._is_in_tuner
            and not keras_compat.is_building_tensorflow_graph()
            and has_malformed_input(self._counts)
        )
        super().reset_state()
        if is_fatal:
            import keras_tuner

            raise keras_tuner.errors.FatalValueError(
                f"{self.name} is NaN, since its input does not match its options (multilabel="
                f"{self._counter.multilabel}, from_logits={self._counter.from_logits}). "
                "Multi-hot labels need multilabel=True. Thresholded logits need from_logits=True. "
                f"Class ids must be from 0 to {self._counts.shape[-1] - 1}, or equal ignore_class."
            )


@keras.saving.register_keras_serializable(package="fbeta_tuner")
class BatchFBeta(_FBetaMetric):
    """The result of `batch_fbeta`. Calling it is stateless; Keras logs its mean over batches.

    It is a `Metric`, since Keras passes neither masks nor sample weights to a plain function.
    """

    _total: Any = None

    def __init__(self, name: str = "batch_fbeta", **options: Any) -> None:
        super().__init__(name=name, **options)
        self.__name__ = name

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        """Return the score of this batch alone."""
        counter = self._select_counter(y_pred)
        return counter.score_counts(counter.count_batch(y_true, y_pred, sample_weight))

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        """Add the score of this batch to the running mean."""
        score = ops.mean(self(y_true, y_pred, sample_weight))
        if self._total is None:  # not in __init__, so that a traced function may create one
            self._total = self.add_variable((), "zeros", name="total")
            self._batch_count = self.add_variable((), "zeros", name="count")
        self._total.assign_add(score)
        self._batch_count.assign_add(1.0)

    def result(self) -> Tensor:
        """Return the mean score of the batches since the last reset."""
        if self._total is None:
            return ops.zeros(())
        return ops.divide_no_nan(self._total, self._batch_count)


def batch_fbeta(
    beta: float = 1.0, average: str | None = "auto", **options: Any
) -> Callable[..., Tensor]:
    """Return a function of (y_true, y_pred, sample_weight=None) that scores one batch.

    The arguments are those of `FBeta`. In `compile`, give each output its own function. Keras
    logs the mean of the batch scores, which is not the score of the whole set: select models by
    `FBeta`.
    """
    return BatchFBeta(beta=beta, average=average, **options)


def _encode_float(value: float) -> float | str:
    """JSON has no infinity or NaN."""
    return value if math.isfinite(value) else str(value)


def _is_called_by_keras_tuner() -> bool:
    module_names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(name).partition(".")[0] == "keras_tuner" for name in module_names)
