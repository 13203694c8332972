"""One class for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fbeta_tuner.metrics import baseline, curves
from fbeta_tuner.metrics.decision import LOG_EPSILON
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.tasks.base import LOGIT_EPSILON, LossParams, Predictions, Task, Tensor


@dataclass(frozen=True)
class MulticlassTask(Task):
    """Labels are class indices, probabilities sum to 1, and the decision is the argmax.

    `Task` documents the methods.
    """

    decision_phrase: ClassVar[str] = "take the argmax"

    def count_classes(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=self.class_count)

    def list_class_indices(self, labels: np.ndarray) -> list[list[int]]:
        return labels[:, None].tolist()

    def create_loss_params(
        self, labels: np.ndarray, smoothing: float, balance: str, power: float
    ) -> LossParams:
        fractions = np.maximum(self.count_classes(labels), 1) / len(labels)
        weights = self._compute_class_weights(labels, power * (balance in ("weights", "resample")))
        # Smoothing towards the uniform distribution would put a lower bound on the scores of rare
        # classes, which any later offset in their favor would raise above all other scores.
        params = (
            smoothing,
            fractions * weights,
            power * (balance == "logit") * np.log(fractions),
            weights if balance == "weights" else np.ones_like(fractions),
        )
        return LossParams(*(np.asarray(value, "float32") for value in params))

    def compute_sampling_rates(self, labels: np.ndarray, power: float) -> np.ndarray:
        return self._compute_class_weights(labels, power)[labels]

    def encode_targets(self, labels: Tensor) -> Tensor:
        from keras import ops

        if len(labels.shape) == 2:
            return ops.cast(labels, "float32")
        return ops.one_hot(labels, self.class_count, dtype="float32")

    def compute_row_weights(self, labels: Tensor, params: LossParams) -> Tensor:
        from keras import ops

        return ops.sum(self.encode_targets(labels) * params.class_weights, axis=-1)

    def compute_logits(self, outputs: Tensor, is_logits: bool) -> Tensor:
        from keras import ops

        return outputs if is_logits else ops.log(outputs + LOGIT_EPSILON)

    def compute_loss(self, labels: Tensor, logits: Tensor, params: LossParams) -> Tensor:
        from keras import ops

        weighted = self.encode_targets(labels) * params.class_weights
        smoothing_mass = params.smoothing * ops.sum(weighted, axis=-1, keepdims=True)
        targets = (1 - params.smoothing) * weighted + smoothing_mass * params.smoothing_targets
        return -ops.sum(targets * ops.log_softmax(logits + params.logit_offsets), axis=-1)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        from keras import layers

        return layers.Softmax()(logits)

    def build_rule_layers(self, probabilities: Tensor, offsets: Sequence[float]) -> Tensor:
        from keras import layers, ops

        floored = layers.Rescaling(1.0, LOG_EPSILON, name="floor")(probabilities)
        logits = layers.Rescaling(1.0, list(offsets), name="decision_rule")(ops.log(floored))
        return layers.Softmax(name="scores")(logits)

    def get_decision_probabilities(
        self, probabilities: np.ndarray, y_pred: np.ndarray
    ) -> np.ndarray:
        return probabilities[np.arange(len(y_pred)), y_pred]

    def suggest_labels(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        labels, probabilities = predictions.labels, predictions.probabilities
        suggestions = np.where(self.encode_indicators(labels), -1, probabilities).argmax(axis=1)
        return suggestions, self.get_decision_probabilities(probabilities, labels)

    def compute_confusion_matrix(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        cells = y_true.astype(np.int64) * self.class_count + y_pred
        return np.bincount(cells, minlength=self.class_count**2).reshape(self.class_count, -1)

    def compute_reliability(
        self, y_true: np.ndarray, probabilities: np.ndarray, y_pred: np.ndarray
    ) -> curves.Reliability:
        confidences = self.get_decision_probabilities(probabilities, y_pred)
        return curves.compute_reliability(y_true == y_pred, confidences)

    def compute_baseline(self, fbeta_spec: FBetaSpec, y_true: np.ndarray) -> baseline.Baseline:
        return baseline.compute_baseline(fbeta_spec, y_true, self.class_count)

    def _compute_class_weights(self, labels: np.ndarray, power: float) -> np.ndarray:
        """Return the loss weight or sampling rate of each class. Its mean over the rows is 1."""
        class_counts = self.count_classes(labels)
        weights = np.maximum(class_counts, 1.0) ** -power
        return weights * len(labels) / (weights @ class_counts)
