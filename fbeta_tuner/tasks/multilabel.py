"""Any number of labels for each row, each a separate binary decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fbeta_tuner.metrics import baseline, curves
from fbeta_tuner.metrics.decision import LOG_EPSILON, MULTILABEL_THRESHOLD
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.tasks.base import LOGIT_EPSILON, LossParams, Predictions, Task, Tensor


@dataclass(frozen=True)
class MultilabelTask(Task):
    """Labels are multi-hot rows, probabilities are sigmoids, and a score of 0.5 gives the label.

    `Task` documents the methods.
    """

    is_multilabel: ClassVar[bool] = True
    decision_phrase: ClassVar[str] = "a label applies if its score is at least 0.5"

    def count_classes(self, labels: np.ndarray) -> np.ndarray:
        return labels.sum(axis=0, dtype=np.int64)

    def list_class_indices(self, labels: np.ndarray) -> list[list[int]]:
        return [row.nonzero()[0].tolist() for row in labels]

    def create_loss_params(
        self, labels: np.ndarray, smoothing: float, balance: str, power: float
    ) -> LossParams:
        fractions = self._compute_fractions(labels)
        odds = fractions / (1 - fractions)
        # Smoothing towards 0.5 would outweigh the positives of a rare label.
        params = (
            smoothing,
            fractions,
            power * (balance == "logit") * np.log(odds),
            np.maximum(1 / odds, 1) ** (power * (balance == "weights")),
        )
        return LossParams(*(np.asarray(value, "float32") for value in params))

    def compute_sampling_rates(self, labels: np.ndarray, power: float) -> np.ndarray:
        # Repeat factor sampling (Gupta et al., 2019): a row has the rate of its rarest label.
        fractions = self._compute_fractions(labels)
        label_rates = ((fractions.max() / fractions) ** power).astype("float32")
        rates = (labels * label_rates).max(axis=1, initial=1).astype(float)
        return rates / rates.mean()

    def encode_targets(self, labels: Tensor) -> Tensor:
        from keras import ops

        return ops.cast(labels, "float32")

    def compute_row_weights(self, labels: Tensor, params: LossParams) -> Tensor:
        from keras import ops

        weights = ops.maximum(ops.max(self.encode_targets(labels) * params.class_weights, -1), 1.0)
        return weights / ops.mean(weights)

    def compute_logits(self, outputs: Tensor, is_logits: bool) -> Tensor:
        from keras import ops

        if is_logits:
            return outputs
        return ops.log(outputs + LOGIT_EPSILON) - ops.log(ops.maximum(1.0 - outputs, LOGIT_EPSILON))

    def compute_loss(self, labels: Tensor, logits: Tensor, params: LossParams) -> Tensor:
        from keras import ops

        targets = self.encode_targets(labels) * (1 - params.smoothing)
        targets = targets + params.smoothing * params.smoothing_targets
        logits = logits + params.logit_offsets
        positive_losses = targets * params.class_weights * ops.softplus(-logits)
        return ops.sum(positive_losses + (1 - targets) * ops.softplus(logits), axis=-1)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        from keras import layers

        return layers.Activation("sigmoid")(logits)

    def build_rule_layers(self, probabilities: Tensor, offsets: Sequence[float]) -> Tensor:
        from keras import layers, ops

        floored = layers.Rescaling(1.0, LOG_EPSILON, name="floor")(probabilities)
        log_odds = ops.log(floored) - ops.log(ops.maximum(1.0 - floored, LOG_EPSILON))
        logits = layers.Rescaling(1.0, list(offsets), name="decision_rule")(log_odds)
        return layers.Activation("sigmoid", name="scores")(logits)

    def get_decision_probabilities(
        self, probabilities: np.ndarray, y_pred: np.ndarray
    ) -> np.ndarray:
        return np.where(y_pred, probabilities, 1 - probabilities).prod(axis=1)

    def suggest_labels(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        labels, probabilities = predictions.labels, predictions.probabilities
        confidences = np.where(labels, probabilities, 1 - probabilities)
        lowest = confidences.min(axis=1)
        # Most doubtful labels are right, so change only those about as implausible as the worst.
        is_changed = confidences <= np.maximum(np.minimum(2 * lowest, 0.5), lowest)[:, None]
        return labels ^ is_changed, lowest

    def get_metric_arguments(self, fbeta_spec: FBetaSpec) -> dict[str, Any]:
        # `FBeta` tests score > threshold, and the saved model's contract is score >= 0.5.
        threshold = float(np.nextafter(np.float32(MULTILABEL_THRESHOLD), np.float32(0)))
        arguments = super().get_metric_arguments(fbeta_spec)
        return arguments | {"multilabel": True, "threshold": threshold}

    def compute_reliability(
        self, y_true: np.ndarray, probabilities: np.ndarray, y_pred: np.ndarray
    ) -> curves.Reliability:
        return curves.compute_reliability(y_true > 0, probabilities)

    def compute_baseline(self, fbeta_spec: FBetaSpec, y_true: np.ndarray) -> baseline.Baseline:
        return baseline.compute_multilabel_baseline(fbeta_spec, y_true)

    def _compute_fractions(self, labels: np.ndarray) -> np.ndarray:
        """Return each label's frequency, above 0 and below 1."""
        return (self.count_classes(labels) + 0.5) / (len(labels) + 1)
