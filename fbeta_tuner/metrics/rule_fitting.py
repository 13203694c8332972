"""The entry points that fit a decision rule, for every kind of label."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from fbeta_tuner.metrics.class_offsets import fit_class_offsets
from fbeta_tuner.metrics.decision import DecisionRule, Floor, validate_probabilities
from fbeta_tuner.metrics.floors import apply_floors
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.thresholds import fit_binary_threshold, fit_label_thresholds

type FloorSetting = float | Mapping[int, float] | None


def fit_decision_rule(
    y_true: ArrayLike,
    probabilities: ArrayLike,
    *,
    beta: float = 1.0,
    average: str = "macro",
    labels: Sequence[int] | None = None,
    pos_label: int = 1,
    groups: ArrayLike | None = None,
    cautious: bool = True,
    multilabel: bool | None = None,
    min_recall: FloorSetting = None,
    min_precision: FloorSetting = None,
    candidate_count: int = 1,
) -> DecisionRule:
    """Fit a decision rule that maximizes F-beta on held-out predictions.

    Args:
        y_true: Class indices (row_count,), or multi-hot rows (row_count, class_count).
        probabilities: Shape (row_count, class_count), or one column with the probability of
            class 1, whatever `pos_label` is.
        beta: As in `sklearn.metrics.fbeta_score`.
        average: "macro", "weighted", "micro", "binary", or for multi-hot rows "samples".
        labels: The classes to average over. By default, all.
        pos_label: The positive class for `average="binary"` and for the rule's `threshold`.
        groups: Group ids, shape (row_count,), if the rows are not independent.
        cautious: If true, maximize a smoothed estimate of the score on new rows. If false, fit
            the labels of exactly these rows.
        multilabel: Whether each column is a separate binary decision. By default, whether a row
            of `y_true` has several labels or none.
        min_recall: The recall to reach with 90% confidence: one value for each scored class, or
            a mapping of class index to value. Check `meets_floors` on the result.
        min_precision: Likewise.
        candidate_count: The number of models among which you select on these rows. The floors'
            confidence is corrected for it.

    Returns:
        The fitted rule.

    Raises:
        ValueError: An argument has an invalid value or shape.

    >>> y, p = [0, 0, 1, 1], [0.1, 0.2, 0.3, 0.9]
    >>> fit_decision_rule(y, p, beta=2, average="binary", cautious=False).predict(p).tolist()
    [0, 0, 1, 1]
    """
    y_true = np.asarray(y_true)
    if multilabel is None:
        multilabel = _is_multi_hot(y_true)
    probabilities = validate_probabilities(probabilities, multilabel)
    row_count, class_count = probabilities.shape
    averages = ("macro", "weighted", "micro", "samples" if multilabel else "binary")
    if average not in averages:
        raise ValueError(
            f"average must be one of {averages} with multilabel={multilabel}, got {average!r}."
        )
    y_true = _validate_labels(y_true, row_count, class_count, multilabel)
    if not multilabel and pos_label not in range(class_count):
        raise ValueError(f"pos_label must be from 0 to {class_count - 1}, got {pos_label!r}.")
    if groups is not None and np.shape(groups) != (row_count,):
        raise ValueError(f"groups must have shape ({row_count},), got {np.shape(groups)}.")
    if not candidate_count >= 1:
        raise ValueError(f"candidate_count must be at least 1, got {candidate_count!r}.")
    spec = FBetaSpec(beta, average, None if labels is None else tuple(labels), pos_label)
    spec.validate_class_count(class_count)
    floors = create_floors(spec, class_count, min_recall, min_precision)
    group_ids = None if groups is None else np.asarray(groups)
    (rule,) = fit_rules(spec, [beta], y_true, probabilities, group_ids, cautious)
    return apply_floors(rule, spec, floors, y_true, probabilities, group_ids, candidate_count)


def fit_rules(
    fbeta_spec: FBetaSpec,
    betas: Sequence[float],
    y_true: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray | None = None,
    cautious: bool = True,
) -> list[DecisionRule]:
    """Fit one rule for each of `betas`, counting once for all of them.

    The other arguments are those of `fit_decision_rule`, already validated.
    """
    if y_true.ndim == 2:
        fit = fit_label_thresholds
    else:
        fit = fit_binary_threshold if probabilities.shape[1] == 2 else fit_class_offsets
    return fit(fbeta_spec, betas, y_true, probabilities, groups, cautious)


def create_floors(
    fbeta_spec: FBetaSpec, class_count: int, min_recall: FloorSetting, min_precision: FloorSetting
) -> tuple[Floor, ...]:
    """Return the floors of two settings. A single value applies to each scored class.

    Raises:
        ValueError: A class index or a value is out of range.
    """
    scored_classes = fbeta_spec.selected_labels or range(class_count)
    floors: list[Floor] = []
    for metric in ("recall", "precision"):
        setting = min_recall if metric == "recall" else min_precision
        if setting is None:
            continue
        values = setting if isinstance(setting, Mapping) else dict.fromkeys(scored_classes, setting)
        for class_index, value in values.items():
            if class_index not in range(class_count) or not isinstance(value, Real):
                raise ValueError(
                    f"min_{metric} must be a number, or map classes from 0 to {class_count - 1} "
                    f"to numbers, got {setting!r}."
                )
            if not 0 < value < 1:
                raise ValueError(f"min_{metric} must be above 0 and below 1, got {value!r}.")
            floors.append(Floor(metric, int(class_index), float(value)))
    return tuple(floors)


def _is_multi_hot(y_true: np.ndarray) -> bool:
    """Return whether `y_true` has several columns, and is neither one-hot nor a row of indices."""
    return y_true.ndim == 2 and min(y_true.shape) > 1 and bool((y_true.sum(axis=1) != 1).any())


def _validate_labels(
    y_true: np.ndarray, row_count: int, class_count: int, is_multilabel: bool
) -> np.ndarray:
    """Return multi-hot uint8 rows, or class indices."""
    if is_multilabel:
        if len(y_true) != row_count or y_true.size != row_count * class_count:
            raise ValueError(
                f"y_true must have the shape of probabilities, {(row_count, class_count)}, got "
                f"{y_true.shape}."
            )
        if not np.isin(y_true, (0, 1)).all():
            raise ValueError(f"y_true must hold 0 and 1, got {np.unique(y_true)[:10].tolist()}.")
        return y_true.reshape(row_count, class_count).astype(np.uint8)
    if y_true.shape == (row_count, class_count):
        if not (np.isin(y_true, (0, 1)).all() and (y_true.sum(axis=1) == 1).all()):
            raise ValueError("y_true must be one-hot with multilabel=False, but a row is not.")
        return y_true.argmax(axis=1)
    if y_true.size != row_count or not np.isin(y_true, np.arange(class_count)).all():
        raise ValueError(
            f"y_true must hold a class index from 0 to {class_count - 1} for each of the "
            f"{row_count} rows, got {y_true.size} values among {np.unique(y_true)[:10].tolist()}."
        )
    return y_true.ravel().astype(int)
