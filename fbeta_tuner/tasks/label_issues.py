"""Labels that out-of-sample probabilities contradict."""

from dataclasses import dataclass

import numpy as np

from fbeta_tuner.tasks.base import Predictions, Task

# A given label with a calibrated probability below this is reported, if another is more likely.
MAX_SUSPECT_CONFIDENCE = 0.2


@dataclass(frozen=True)
class LabelIssues:
    """A result for every row. Each array has `row_count` rows.

    Attributes:
        suspicion: 1 minus the probability of the given label. If labels are wrong at random, this
            orders the rows by the posterior probability of an error.
        suggested_labels: The most plausible other labelling, encoded like the labels.
        probabilities: The probability of that suggestion.
        is_suspect: Whether the row is worth a review.
    """

    suspicion: np.ndarray
    suggested_labels: np.ndarray
    probabilities: np.ndarray
    is_suspect: np.ndarray


def find_label_issues(task: Task, predictions: Predictions) -> LabelIssues:
    """Compare the labels of `predictions` with its calibrated probabilities."""
    suggestions, confidences = task.suggest_labels(predictions)
    suggested, given = (
        task.get_decision_probabilities(predictions.probabilities, labels)
        for labels in (suggestions, predictions.labels)
    )
    is_suspect = (confidences < MAX_SUSPECT_CONFIDENCE) & (suggested > 2 * given)
    return LabelIssues(1 - confidences, suggestions, suggested, is_suspect)
