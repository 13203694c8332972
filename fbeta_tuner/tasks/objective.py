"""Conversions of the configured objective: to class indices, to JSON and to text."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.metrics.decision import Floor, FloorResult
from fbeta_tuner.metrics.floors import CONFIDENCE
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.rule_fitting import FloorSetting, create_floors
from fbeta_tuner.utils.errors import InputError, format_suggestion

MAX_LISTED_FLOORS = 5


def create_fbeta_spec(
    objective: ObjectiveConfig, classes: Sequence[object], is_multilabel: bool = False
) -> FBetaSpec:
    """Resolve the class names in `objective` to indices into `classes`.

    Raises:
        InputError: `objective` names an unknown class, or its average does not apply.
    """
    names = [str(name) for name in classes]
    if objective.average == "samples" and not is_multilabel:
        raise InputError(
            "objective.average: samples is for multi-label data, and this data has one class for "
            "each row. Use micro, which is the accuracy, or macro."
        )
    if objective.average != "binary":
        labels = {_get_class_index("labels", name, names) for name in objective.labels or ()}
        return FBetaSpec(objective.beta, objective.average, tuple(sorted(labels)) or None)
    if is_multilabel:
        raise InputError(
            "objective.average: binary is for two exclusive classes, and this data is "
            "multi-label. To score one label, use labels: [name] with the macro average."
        )
    if len(names) != 2:
        raise InputError(
            f"objective.average: binary is for two classes, and the data has {len(names)}. "
            "To score one class among many, use labels: [name] with the macro average."
        )
    if objective.pos_label is None and "1" not in names:
        raise InputError(
            f"objective.pos_label: average: binary needs the positive class: {' or '.join(names)}."
        )
    pos_label = _get_class_index("pos_label", objective.pos_label or "1", names)
    return FBetaSpec(objective.beta, "binary", pos_label=pos_label)


def resolve_floors(
    objective: ObjectiveConfig, fbeta_spec: FBetaSpec, classes: Sequence[object]
) -> tuple[Floor, ...]:
    """Return the floors of `objective`. A single value applies to each scored class.

    Raises:
        InputError: A floor names an unknown class, or `decision_rule` is false.
    """
    names = [str(name) for name in classes]

    def resolve_setting(key: str) -> FloorSetting:
        setting = getattr(objective, key)
        if setting and not objective.decision_rule:
            raise InputError(
                f"objective.{key} is met by the decision rule. Remove decision_rule: false."
            )
        if not isinstance(setting, dict):
            return setting
        return {_get_class_index(key, name, names): value for name, value in setting.items()}

    return create_floors(
        fbeta_spec, len(names), resolve_setting("min_recall"), resolve_setting("min_precision")
    )


def serialize_objective(objective: ObjectiveConfig) -> dict[str, Any]:
    """Return JSON-compatible arguments of `ObjectiveConfig`. An infinite beta becomes "inf"."""
    beta = "inf" if math.isinf(objective.beta) else objective.beta
    return {"beta": beta, "average": objective.average} | objective.model_dump(
        mode="json", exclude={"beta", "average"}, exclude_defaults=True
    )


def format_objective(objective: ObjectiveConfig) -> str:
    """Return a short description, such as "binary F2 of defect"."""
    names = objective.labels or ([objective.pos_label] if objective.pos_label else [])
    return f"{objective.average} F{objective.beta:g}" + (f" of {', '.join(names)}" if names else "")


def format_floor(result: FloorResult, classes: Sequence[object]) -> str:
    """Return one line that gives a floor and what the rule reaches on the validation rows."""
    return (
        f"{result.metric} of '{classes[result.class_index]}' is {result.estimate:.3f} on "
        f"validation, at least {format_lower_bound(result.lower_bound)} with {CONFIDENCE:.0%} "
        f"confidence ({result.required:g} required{'' if result.is_met else ', not met'})"
    )


def format_lower_bound(bound: float) -> str:
    """Round down to 3 decimals, so that the printed value can be met as a floor."""
    return f"{math.floor(bound * 1000) / 1000:.3f}"


def describe_unmet_floors(results: Sequence[FloorResult], classes: Sequence[object]) -> str | None:
    """Return a message that says which values can be met, or None if every floor is met."""
    lines = [
        f"objective.min_{result.metric}: {result.required:g} cannot be met for "
        f"'{classes[result.class_index]}'. With {CONFIDENCE:.0%} confidence this model reaches "
        f"{format_lower_bound(result.lower_bound)} ({result.estimate:.3f} observed on validation)."
        for result in results
        if not result.is_met
    ]
    if not lines:
        return None
    if len(lines) > MAX_LISTED_FLOORS:
        lines[MAX_LISTED_FLOORS:] = [f"Further unmet floors: {len(lines) - MAX_LISTED_FLOORS}."]
    advice = "Lower the value, or add data or search time."
    if len(results) > 1:
        advice = "The floors constrain each other. Lower one, or add data or search time."
    return "\n".join([*lines, advice])


def _get_class_index(key: str, name: str, names: list[str]) -> int:
    if (name := unicodedata.normalize("NFC", name)) not in names:
        raise InputError(
            f"objective.{key}: '{name}' is not a class. {format_suggestion(name, names)}"
        )
    return names.index(name)
