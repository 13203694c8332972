"""Checks, before any training, that the validation labels can support the objective."""

from collections.abc import Sequence

import numpy as np

from fbeta_tuner.metrics.decision import Floor
from fbeta_tuner.metrics.floors import (
    CONFIDENCE,
    compute_highest_bound,
    count_independent_rows,
    count_required_positives,
)
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.tasks.objective import format_lower_bound
from fbeta_tuner.utils.errors import InputError


def check_scored_classes(
    fbeta_spec: FBetaSpec, indicators: np.ndarray, classes: Sequence[object]
) -> None:
    """Raise InputError if a class that the objective names has no row in `indicators`."""
    for class_index in fbeta_spec.selected_labels or ():
        if not indicators[:, class_index].any():
            raise InputError(
                f"objective: the validation set has no examples of '{classes[class_index]}'. "
                "Add some, or use data.folds."
            )


def check_floor_support(
    floors: Sequence[Floor],
    candidate_count: int,
    indicators: np.ndarray,
    groups: np.ndarray | None,
    classes: Sequence[object],
) -> None:
    """Raise InputError if even a perfect model could not meet a floor on these rows."""
    for floor in floors:
        is_positive = indicators[:, floor.class_index]
        positive_count = int(is_positive.sum())
        size = positive_count if groups is None else count_independent_rows(groups[is_positive])
        highest_bound = compute_highest_bound(floor, size, candidate_count)
        if highest_bound >= floor.required:
            continue
        found = f"{positive_count}"
        if size < positive_count:
            found += f", whose groups make them worth {int(size)} independent ones"
        selection = ""
        if candidate_count > 1:
            selection = (
                f" for the best of several trials ({count_required_positives(floor, 1)} for a "
                "single trial)"
            )
        raise InputError(
            f"objective.min_{floor.metric}: a {floor.metric} of {floor.required:g} with "
            f"{CONFIDENCE:.0%} confidence needs at least "
            f"{count_required_positives(floor, candidate_count)} validation positives of "
            f"'{classes[floor.class_index]}'{selection}. There are {found}, enough for at most "
            f"{format_lower_bound(highest_bound)}. Add examples, use data.folds so that every "
            "training row is validated on, or lower the value."
        )
