"""The F-beta formula. Every score in the package comes from `FBetaSpec.score_counts`."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np

AVERAGES = ("macro", "weighted", "micro", "binary", "samples", None)

type Array = Any  # a NumPy array or a back-end tensor


@dataclass(frozen=True)
class FBetaSpec:
    """An F-beta score, defined by the arguments of `sklearn.metrics.fbeta_score`."""

    beta: float = 1.0
    average: str | None = "macro"
    labels: tuple[int, ...] | None = None
    pos_label: int = 1
    zero_division: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.beta, Real) or not self.beta >= 0:
            raise ValueError(f"beta must be a number from 0 to infinity, not {self.beta!r}.")
        if self.average not in AVERAGES:
            raise ValueError(f"average must be one of {AVERAGES}, not {self.average!r}.")
        if self.zero_division not in (0, 1) and not math.isnan(self.zero_division):
            raise ValueError(f"zero_division must be 0, 1 or nan, not {self.zero_division!r}.")
        if self.labels is not None and not self.labels:
            raise ValueError("labels is empty. Leave it out to average over all classes.")

    @property
    def selected_labels(self) -> tuple[int, ...] | None:
        """The classes to average over, or None for all that occur."""
        return (self.pos_label,) if self.average == "binary" else self.labels

    def validate_class_count(self, class_count: int) -> None:
        """Raise `ValueError` if this score is undefined for `class_count` classes."""
        if self.average == "binary" and class_count != 2:
            raise ValueError(
                f"average='binary' needs two classes, but there are {class_count}. "
                "For one class among many, use average='macro' with labels."
            )
        for label in self.selected_labels or ():
            if not 0 <= label < class_count:
                name = "pos_label" if self.average == "binary" else "labels"
                raise ValueError(
                    f"{name}: {label} is not among the classes 0 to {class_count - 1}."
                )

    def score_per_class(
        self, true_positives: Array, support: Array, predicted_positives: Array, xp: ModuleType = np
    ) -> Array:
        """Return F-beta element by element, or `zero_division` where it is undefined.

        Args:
            true_positives: Counts of any shape.
            support: The number of true labels of each class, with the same shape.
            predicted_positives: The number of predictions of each class, with the same shape.
            xp: The array namespace: NumPy or `keras.ops`.
        """
        # (1 + b^2) TP / (b^2 support + predicted), divided by 1 + b^2 so that b may be infinite.
        precision_weight = 1 / (1 + self.beta * self.beta)
        recall_weight = self.beta * self.beta * precision_weight if precision_weight else 1.0
        denominator = recall_weight * support + precision_weight * predicted_positives
        is_defined = (
            support * float(self.beta > 0) + predicted_positives * float(self.beta < math.inf) > 0
        )
        score = true_positives / xp.where(denominator > 0, denominator, 1.0)
        return xp.where(is_defined, score, float(self.zero_division))

    def score_counts(
        self, counts: Array, is_present: Array | None = None, xp: ModuleType = np
    ) -> Array:
        """Return the averaged score.

        Args:
            counts: Shape (..., 3, class_count): true positives, support and predicted positives.
            is_present: Shape (class_count,): the classes to average over if `labels` is None.
                By default, those with support or predictions.
            xp: The array namespace: NumPy or `keras.ops`.

        Returns:
            Shape (...), or one score for each selected class if `average` is None.
        """
        if self.selected_labels is not None:
            counts = xp.take(counts, np.array(self.selected_labels, np.int32), axis=-1)
        if self.average in ("micro", "binary", "samples"):
            counts = xp.sum(counts, axis=-1)
            return self.score_per_class(counts[..., 0], counts[..., 1], counts[..., 2], xp)
        support, predicted_positives = counts[..., 1, :], counts[..., 2, :]
        scores = self.score_per_class(counts[..., 0, :], support, predicted_positives, xp)
        if self.average is None:
            return scores
        weights = xp.where(xp.isnan(scores), 0.0, xp.ones_like(scores))
        if self.selected_labels is None:
            if is_present is None:
                is_present = support + predicted_positives > 0
            weights = xp.where(is_present, weights, 0.0)
        if self.average == "weighted":
            # Like scikit-learn, take the plain mean when no selected class has any support.
            has_support = xp.sum(weights * support, axis=-1, keepdims=True) > 0
            weights = xp.where(has_support, weights * support, weights)
        total_weight = xp.sum(weights, axis=-1)
        weighted_sum = xp.sum(xp.where(weights > 0, scores, 0.0) * weights, axis=-1)
        mean = weighted_sum / xp.where(total_weight > 0, total_weight, 1.0)
        return xp.where(total_weight > 0, mean, float(self.zero_division))

    def fill_labels(self, class_count: int) -> "FBetaSpec":
        """Default `labels` to all classes, as scikit-learn does for multi-hot rows."""
        return replace(self, labels=self.labels or tuple(range(class_count)))

    def score_rows(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return the score of each multi-hot row, whose mean is the samples average."""
        columns = slice(None) if self.labels is None else list(self.labels)
        y_true, y_pred = y_true[:, columns], y_pred[:, columns]
        true_positives = (y_true & y_pred).sum(axis=1)
        return self.score_per_class(true_positives, y_true.sum(axis=1), y_pred.sum(axis=1))

    def score_predictions(self, y_true: np.ndarray, y_pred: np.ndarray, class_count: int) -> float:
        """Return the score of class ids (row_count,) or multi-hot rows (row_count, class_count)."""
        if self.average == "samples":
            return float(self.score_rows(y_true, y_pred).mean())
        fbeta_spec = self.fill_labels(class_count) if y_true.ndim == 2 else self
        return float(fbeta_spec.score_counts(count_outcomes(y_true, y_pred, class_count)))


def encode_indicators(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Convert class ids or multi-hot rows to booleans of shape (row_count, class_count)."""
    return labels.astype(bool) if labels.ndim == 2 else labels[:, None] == np.arange(class_count)


def count_outcomes(y_true: np.ndarray, y_pred: np.ndarray, class_count: int) -> np.ndarray:
    """Count the true positives, support and predicted positives of each class.

    Args:
        y_true: Class ids (row_count,), or multi-hot rows (row_count, class_count).
        y_pred: The predicted labels, encoded like `y_true`.
        class_count: The number of classes.

    Returns:
        Floats of shape (3, class_count).
    """
    if y_true.ndim == 2:
        return np.array([flags.sum(axis=0) for flags in (y_true & y_pred, y_true, y_pred)], float)
    class_ids = (y_true[y_true == y_pred], y_true, y_pred)
    return np.array([np.bincount(ids, minlength=class_count) for ids in class_ids], float)
