"""The validation labels of every fold. The search never receives the test set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator

type FoldProbabilities = Mapping[int, np.ndarray]


class FoldScorer(Protocol):
    def score_folds(self, probabilities: FoldProbabilities) -> tuple[float, float]:
        """Return the pooled score of some folds' probabilities, and its standard error."""

    def estimate_paired_error(self, first: FoldProbabilities, second: FoldProbabilities) -> float:
        """Return the standard error of the difference of two scores on the same folds."""


@dataclass(frozen=True)
class ValidationSet:
    """The rows that are validated on, in data set order.

    Attributes:
        labels: The encoded labels, shape (row_count,).
        folds: The fold of each row, shape (row_count,).
        groups: The group id of each row, or None.
    """

    evaluator: Evaluator
    labels: np.ndarray
    folds: np.ndarray
    groups: np.ndarray | None = None

    def pool_predictions(self, probabilities: FoldProbabilities) -> Predictions:
        """Concatenate the probabilities of some folds in fold order, with their labels."""
        folds = sorted(probabilities)
        rows = np.concatenate([np.flatnonzero(self.folds == fold) for fold in folds])
        return Predictions(
            self.labels[rows],
            np.concatenate([probabilities[fold] for fold in folds]),
            None if self.groups is None else self.groups[rows],
        )

    def score_folds(self, probabilities: FoldProbabilities) -> tuple[float, float]:
        evaluation = self.evaluator.evaluate_predictions(self.pool_predictions(probabilities))
        return evaluation.score, evaluation.standard_error

    def estimate_paired_error(self, first: FoldProbabilities, second: FoldProbabilities) -> float:
        pooled = self.pool_predictions(first), self.pool_predictions(second)
        return self.evaluator.compare_predictions(*pooled).standard_error
