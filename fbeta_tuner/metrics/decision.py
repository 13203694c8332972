"""Decision rules: an offset for each class, added to its log probability or its log odds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fbeta_tuner.metrics.formula import FBetaSpec

LOG_EPSILON = 1e-30  # added to probabilities before the logarithm, here and in the saved model
CROSS_FITTING_FOLD_COUNT = 5
MULTILABEL_THRESHOLD = 0.5  # a label applies if its score is at least this
# The values of `DecisionRule.kind`, which summary.json records.
ARGMAX, THRESHOLD, LABEL_THRESHOLDS = "argmax", "threshold", "label thresholds"
PER_CLASS_OFFSETS = "each class"


@dataclass(frozen=True)
class Floor:
    """The recall or precision that a rule must reach for one class."""

    metric: Literal["recall", "precision"]
    class_index: int
    required: float


@dataclass(frozen=True)
class FloorResult(Floor):
    """A floor, and what a rule reaches on the rows that it was fitted on.

    Attributes:
        estimate: The observed recall or precision.
        lower_bound: Its one-sided 90% confidence bound, corrected for model selection.
        is_met: Whether `lower_bound` is at least `required`.
    """

    estimate: float
    lower_bound: float
    is_met: bool


@dataclass(frozen=True)
class DecisionRule:
    """Converts probabilities to decisions.

    Attributes:
        kind: The rule family.
        offsets: Added to each class's log probability before the argmax, or to each label's log
            odds before the comparison with 0.
        fbeta: The cross-fitted score: each row was predicted with offsets fitted without it.
        argmax_fbeta: The score without offsets.
        pos_label: For two classes, the class whose probability `threshold` applies to.
        is_multilabel: Whether each column is a separate binary decision.
        floors: The result for each required recall or precision.
    """

    kind: str
    offsets: tuple[float, ...]
    fbeta: float
    argmax_fbeta: float
    pos_label: int = 1
    is_multilabel: bool = False
    floors: tuple[FloorResult, ...] = ()

    def apply(self, probabilities: ArrayLike) -> np.ndarray:
        """Return scores of shape (row_count, class_count). Single-label rows sum to 1.

        Args:
            probabilities: As for `fit_decision_rule`.
        """
        values = validate_probabilities(probabilities, self.is_multilabel)
        return apply_offsets(values, self.offsets, self.is_multilabel)

    def predict(self, probabilities: ArrayLike) -> np.ndarray:
        """Return class indices (row_count,), or multi-hot rows (row_count, class_count)."""
        return predict_labels(self.apply(probabilities), self.is_multilabel)

    @property
    def threshold(self) -> float:
        """The probability of class `pos_label` above which that class is predicted.

        Raises:
            ValueError: The rule is not for two exclusive classes.
        """
        if self.is_multilabel:
            raise ValueError("threshold requires 2 classes, got multi-label data. Use thresholds.")
        return self.thresholds[self.pos_label]

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The probability from which each label, or each of two classes, is predicted.

        Raises:
            ValueError: There are more than two exclusive classes.
        """
        if (thresholds := compute_thresholds(self.offsets, self.is_multilabel)) is None:
            raise ValueError(f"threshold requires 2 classes, got {len(self.offsets)}. Use offsets.")
        return thresholds

    @property
    def meets_floors(self) -> bool:
        """Whether every required recall and precision is met."""
        return all(floor.is_met for floor in self.floors)

    @property
    def ranking_score(self) -> float:
        """`fbeta` if the floors are met, and otherwise minus their mean shortfall."""
        if self.meets_floors:
            return self.fbeta
        return float(np.mean([min(floor.lower_bound - floor.required, 0) for floor in self.floors]))


def compute_log_scores(probabilities: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """Return the values that offsets are added to: log probabilities, or multi-label log odds."""
    log_scores = np.log(probabilities + LOG_EPSILON)
    if is_multilabel:
        log_scores -= np.log(np.maximum(1 - probabilities, LOG_EPSILON))
    return log_scores


def apply_offsets(probabilities: np.ndarray, offsets: ArrayLike, is_multilabel: bool) -> np.ndarray:
    """Return the softmax, or the sigmoid, of the log scores plus `offsets`."""
    probabilities = probabilities.astype(float)
    scaled = (probabilities + LOG_EPSILON) * np.exp(offsets)
    if is_multilabel:
        return scaled / (scaled + np.maximum(1 - probabilities, LOG_EPSILON))
    return scaled / scaled.sum(axis=1, keepdims=True)


def predict_labels(scores: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """Convert scores of shape (row_count, class_count) to class indices or multi-hot rows."""
    if is_multilabel:
        return (scores >= MULTILABEL_THRESHOLD).view(np.uint8)
    return scores.argmax(axis=1)


def compute_thresholds(offsets: ArrayLike, is_multilabel: bool) -> tuple[float, ...] | None:
    """Return each class's probability threshold, or None for more than two exclusive classes."""
    margins = np.asarray(offsets, float)
    if not is_multilabel:
        if len(margins) != 2:
            return None
        margins = margins - margins[::-1]
    return tuple((1 / (1 + np.exp(margins))).tolist())


def create_default_rule(
    fbeta_spec: FBetaSpec, y_true: np.ndarray, probabilities: np.ndarray
) -> DecisionRule:
    """Return the rule without offsets, scored on the given rows."""
    class_count, is_multilabel = probabilities.shape[1], y_true.ndim == 2
    y_pred = predict_labels(probabilities, is_multilabel)
    score = fbeta_spec.score_predictions(y_true, y_pred, class_count)
    kind, offsets = LABEL_THRESHOLDS if is_multilabel else ARGMAX, (0.0,) * class_count
    return DecisionRule(kind, offsets, score, score, get_positive_class(fbeta_spec), is_multilabel)


def get_positive_class(fbeta_spec: FBetaSpec) -> int:
    """Return the only scored class if there is one, and otherwise `pos_label`."""
    selected = set(fbeta_spec.selected_labels or ())
    return int(selected.pop() if len(selected) == 1 else fbeta_spec.pos_label)


def assign_folds(y_true: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Assign rows, or whole groups, to cross-fitting folds, stratified by their rarest label."""
    strata = y_true
    if y_true.ndim == 2:
        strata = np.take(y_true, np.argsort(y_true.sum(axis=0)), axis=1).argmax(axis=1)
    group_indices = np.arange(len(y_true))
    if groups is not None:
        _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        strata = strata[first_rows]
    order = np.argsort(strata + np.random.default_rng(0).random(len(strata)))
    return (np.argsort(order) % CROSS_FITTING_FOLD_COUNT)[group_indices]


def validate_probabilities(probabilities: ArrayLike, is_multilabel: bool) -> np.ndarray:
    """Return shape (row_count, class_count), expanding one single-label column to two.

    Raises:
        ValueError: The shape is invalid, or a value is not from 0 to 1.
    """
    values = np.asarray(probabilities, float)
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"probabilities must have shape (row_count, class_count), got {values.shape}."
        )
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(
            f"probabilities must be from 0 to 1 without NaN, got {values.min():g} to "
            f"{values.max():g}. Apply {'a sigmoid' if is_multilabel else 'softmax'} to logits "
            "first."
        )
    if is_multilabel:
        return values.reshape(len(values), -1)
    return np.column_stack([1 - values, values]) if values.size == len(values) else values
