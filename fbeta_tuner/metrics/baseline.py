"""The best F-beta that a classifier can reach without reading its input."""

from dataclasses import dataclass, replace

import numpy as np

from fbeta_tuner.metrics.formula import FBetaSpec


@dataclass(frozen=True)
class Baseline:
    """The best input-independent rule for one set of labels.

    Attributes:
        fbeta: Its score. For a random rule, the score of the expected confusion counts.
        constant_class: The class that it always predicts, or None if it draws among the scored
            classes in proportion to their frequencies, or for multi-label data.
        constant_labels: For multi-label data, the labels that it gives to every row.
    """

    fbeta: float
    constant_class: int | None
    constant_labels: tuple[int, ...] = ()


def compute_baseline(fbeta_spec: FBetaSpec, y_true: np.ndarray, class_count: int) -> Baseline:
    """Score constant prediction and guessing by class frequency, and return the better.

    F-beta increases with a class's frequency, so the best constant is the most frequent scored
    class; for `average="binary"` that flags every row. Guessing by frequency maximizes the macro
    average among all input-independent rules.

    Args:
        fbeta_spec: The objective.
        y_true: Class indices, shape (row_count,).
        class_count: The number of classes.

    >>> compute_baseline(FBetaSpec(1, "binary"), np.array([0, 0, 0, 1]), 2)
    Baseline(fbeta=0.4, constant_class=1, constant_labels=())
    """
    support = np.bincount(y_true, minlength=class_count).astype(float)
    scored_classes = np.array(fbeta_spec.selected_labels or range(class_count))
    constant_class = int(scored_classes[support[scored_classes].argmax()])

    def score_distribution(weights: np.ndarray) -> float:
        probabilities = weights / max(weights.sum(), 1)
        counts = np.stack([support * probabilities, support, len(y_true) * probabilities])
        return float(fbeta_spec.score_counts(counts))

    classes = np.arange(class_count)
    constant_score = score_distribution((classes == constant_class).astype(float))
    frequency_score = score_distribution(support * np.isin(classes, scored_classes))
    if frequency_score > constant_score + 1e-12:
        return Baseline(frequency_score, None)
    return Baseline(constant_score, constant_class)


def compute_multilabel_baseline(fbeta_spec: FBetaSpec, y_true: np.ndarray) -> Baseline:
    """Return the best constant set of labels for multi-hot rows (row_count, class_count)."""
    scored_labels = np.array(fbeta_spec.labels or range(y_true.shape[1]))
    y_true = y_true[:, scored_labels]
    support, set_sizes = y_true.sum(axis=0, dtype=float), np.arange(1, len(scored_labels) + 1)
    if fbeta_spec.average == "samples":
        # At a fixed set size the score is a sum over the set's labels (Dembczynski et al., 2011).
        row_sizes, size_indices = np.unique(y_true.sum(axis=1), return_inverse=True)
        support_by_size = np.array(
            [y_true[size_indices == i].sum(axis=0) for i in range(len(row_sizes))]
        )
        hit_scores = fbeta_spec.score_per_class(1, row_sizes, set_sizes[:, None])
        gains = hit_scores @ support_by_size / len(y_true)
        is_flagged = np.argsort(np.argsort(-gains, kind="stable")) < set_sizes[:, None]
        scores = (gains * is_flagged).sum(axis=1)
    else:
        is_flagged = np.argsort(np.argsort(-support, kind="stable")) < set_sizes[:, None]
        counts = np.broadcast_arrays(support * is_flagged, support, len(y_true) * is_flagged)
        spec = replace(fbeta_spec, labels=tuple(range(len(scored_labels))))
        scores = spec.score_counts(np.stack(counts, axis=1))
    best = scores.argmax()
    return Baseline(float(scores[best]), None, tuple(scored_labels[is_flagged[best]].tolist()))
