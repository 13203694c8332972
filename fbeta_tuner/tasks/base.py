"""The interface for label semantics. Only its tensor methods import Keras."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fbeta_tuner.metrics import decision, formula, signal, uncertainty
from fbeta_tuner.metrics.baseline import Baseline
from fbeta_tuner.metrics.curves import Reliability
from fbeta_tuner.metrics.formula import FBetaSpec

type Tensor = Any  # a tensor of the active Keras back end, or a symbolic KerasTensor

LOGIT_EPSILON = 1e-12  # keeps the gradient of a logarithm finite


class LossParams(NamedTuple):
    """Loss hyperparameters. They are tensors, so changing them needs no recompilation.

    Attributes:
        smoothing: The label smoothing factor, a scalar.
        smoothing_targets: The probabilities that labels are smoothed towards, (class_count,).
        logit_offsets: Added to the logits for the logit-adjusted loss, shape (class_count,).
        class_weights: The loss weight of each class's positives, shape (class_count,).
    """

    smoothing: Tensor
    smoothing_targets: Tensor
    logit_offsets: Tensor
    class_weights: Tensor


@dataclass(frozen=True)
class Predictions:
    """Held-out labels with a model's probabilities, before any decision rule.

    Attributes:
        labels: Class indices (row_count,), or multi-hot uint8 rows (row_count, class_count).
        probabilities: Shape (row_count, class_count).
        groups: Group ids of shape (row_count,), or None if the rows are independent.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    groups: np.ndarray | None = None

    def select_rows(self, rows: slice | np.ndarray) -> "Predictions":
        """Return the predictions for a slice or an array of row indices."""
        groups = None if self.groups is None else self.groups[rows]
        return Predictions(self.labels[rows], self.probabilities[rows], groups)


class Threshold(NamedTuple):
    """A two-class rule: predict `class_index` if its probability exceeds `probability`."""

    class_index: int
    probability: float


@dataclass(frozen=True)
class Task(ABC):
    """What a label means: its loss, its probabilities, its decision rule and its statistics.

    "Probabilities" are a network's outputs before the decision rule, and "scores" are the saved
    model's outputs after it. Both have shape (row_count, class_count). `labels`, `y_true` and
    `y_pred` are encoded as in `Predictions`, and so are `groups`.
    """

    class_count: int
    is_multilabel: ClassVar[bool] = False
    decision_phrase: ClassVar[str]  # tells a user how scores become labels

    # Labels

    def encode_indicators(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each row has each class, shape (row_count, class_count)."""
        return formula.encode_indicators(labels, self.class_count)

    @abstractmethod
    def count_classes(self, labels: np.ndarray) -> np.ndarray:
        """Return the number of rows that have each class, shape (class_count,)."""

    @abstractmethod
    def list_class_indices(self, labels: np.ndarray) -> list[list[int]]:
        """Return the classes of each row."""

    # Training

    @property
    def output_widths(self) -> tuple[int, ...]:
        """The numbers of output columns that a model may have."""
        return (self.class_count,)

    @abstractmethod
    def create_loss_params(
        self, labels: np.ndarray, smoothing: float, balance: str, power: float
    ) -> LossParams:
        """Return float32 arrays. `balance` is "none", "weights", "resample" or "logit"."""

    @abstractmethod
    def compute_sampling_rates(self, labels: np.ndarray, power: float) -> np.ndarray:
        """Return each row's rate, with mean 1. A `power` of 1 balances the classes."""

    @abstractmethod
    def encode_targets(self, labels: Tensor) -> Tensor:
        """Return one-hot or multi-hot float32 rows, shape (batch_size, class_count)."""

    @abstractmethod
    def compute_row_weights(self, labels: Tensor, params: LossParams) -> Tensor:
        """Return sample weights for a model's own loss, shape (batch_size,)."""

    @abstractmethod
    def compute_logits(self, outputs: Tensor, is_logits: bool) -> Tensor:
        """Convert a model's outputs to logits, shape (batch_size, class_count)."""

    @abstractmethod
    def compute_loss(self, labels: Tensor, logits: Tensor, params: LossParams) -> Tensor:
        """Return each example's weighted loss, shape (batch_size,).

        `labels` may also be soft targets of the shape of `logits`. The loss is linear in them, so
        mixing two rows' labels equals mixing their losses.
        """

    @abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Convert logits to probabilities with stock Keras layers, shape (N, class_count)."""

    # Decisions

    @abstractmethod
    def build_rule_layers(self, probabilities: Tensor, offsets: Sequence[float]) -> Tensor:
        """Do what `apply_rule` does with stock Keras layers, of which the first is "floor"."""

    def apply_rule(self, probabilities: np.ndarray, offsets: Sequence[float]) -> np.ndarray:
        """Convert probabilities to scores."""
        return decision.apply_offsets(probabilities, offsets, self.is_multilabel)

    def predict_labels(self, scores: np.ndarray) -> np.ndarray:
        """Convert scores to encoded labels."""
        return decision.predict_labels(scores, self.is_multilabel)

    def get_threshold(self, rule: decision.DecisionRule) -> Threshold | None:
        """Return `rule` as a single probability threshold, or None if it is not one."""
        return None

    def get_thresholds(self, offsets: Sequence[float]) -> tuple[float, ...] | None:
        """Return each class's probability threshold, or None if the classes compete."""
        return decision.compute_thresholds(offsets, self.is_multilabel)

    @abstractmethod
    def get_decision_probabilities(
        self, probabilities: np.ndarray, y_pred: np.ndarray
    ) -> np.ndarray:
        """Return the probability that each row's `y_pred` is exactly right, (row_count,)."""

    @abstractmethod
    def suggest_labels(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's most plausible other labelling, and its given label's probability.

        For several labels, that probability is the lowest among the row's binary decisions.
        """

    # Statistics

    def get_metric_arguments(self, fbeta_spec: FBetaSpec) -> dict[str, Any]:
        """Return the arguments of the Keras metric `FBeta` for this task's scores."""
        return asdict(fbeta_spec)

    def compute_fbeta(self, fbeta_spec: FBetaSpec, y_true: np.ndarray, y_pred: np.ndarray) -> float:
        """Return the score of `y_pred`."""
        return fbeta_spec.score_predictions(y_true, y_pred, self.class_count)

    def count_outcomes(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return true positives, support and predicted positives, shape (3, class_count)."""
        return formula.count_outcomes(y_true, y_pred, self.class_count)

    def compute_confusion_matrix(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray | None:
        """Return row counts by true and predicted class, or None if classes are not exclusive."""
        return None

    def compute_intervals(
        self,
        fbeta_spec: FBetaSpec,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> uncertainty.Intervals:
        """Return the 95% intervals of F-beta, precision and recall."""
        return uncertainty.compute_intervals(fbeta_spec, self.class_count, y_true, y_pred, groups)

    def compute_brier_score(self, predictions: Predictions) -> float:
        """Return the squared error of the probabilities, summed over classes, for a mean row."""
        errors = predictions.probabilities - self.encode_indicators(predictions.labels)
        return float(np.square(errors).sum(dtype=float) / len(errors))

    @abstractmethod
    def compute_reliability(
        self, y_true: np.ndarray, probabilities: np.ndarray, y_pred: np.ndarray
    ) -> Reliability:
        """Compare calibrated `probabilities` with the frequencies in `y_true`."""

    @abstractmethod
    def compute_baseline(self, fbeta_spec: FBetaSpec, y_true: np.ndarray) -> Baseline:
        """Return the best rule that ignores its input."""

    def detect_signal(
        self, predictions: Predictions, candidate_count: int, is_cross_validated: bool
    ) -> signal.SignalTest:
        """Test whether the best of `candidate_count` models has learned anything."""
        return signal.detect_signal(
            predictions.labels,
            predictions.probabilities,
            predictions.groups,
            candidate_count,
            is_cross_validated,
        )
