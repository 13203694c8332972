"""The cost of each row's errors under an objective."""

import numpy as np

from fbeta_tuner.metrics.formula import FBetaSpec, count_outcomes, encode_indicators


def compute_error_costs(
    fbeta_spec: FBetaSpec, class_count: int, y_true: np.ndarray, y_pred: np.ndarray
) -> np.ndarray:
    """Return by how much correcting each row would raise the score, shape (row_count,).

    The costs of a row's false negatives and false positives are added, which is exact for the
    macro, weighted and samples averages, and otherwise a first-order approximation.
    """
    if fbeta_spec.average == "samples":
        best_scores = fbeta_spec.score_rows(y_true, y_true)
        return (best_scores - fbeta_spec.score_rows(y_true, y_pred)) / len(y_true)
    counts = count_outcomes(y_true, y_pred, class_count)
    is_present = np.ones(class_count, bool) if y_true.ndim == 2 else counts[1:].any(axis=0)
    score = fbeta_spec.score_counts(counts, is_present)

    def compute_gains(change: list[int]) -> np.ndarray:
        changes = np.eye(class_count)[:, None, :] * np.array(change)[:, None]
        return fbeta_spec.score_counts(counts + changes, is_present) - score

    is_true, is_predicted = (encode_indicators(labels, class_count) for labels in (y_true, y_pred))
    rows, classes = np.nonzero(is_true != is_predicted)
    gains = np.where(
        is_true[rows, classes],
        compute_gains([1, 0, 1])[classes],
        compute_gains([0, 0, -1])[classes],
    )
    return np.bincount(rows, gains, len(y_true))
