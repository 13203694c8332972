"""The same weights under a decision rule for another objective, as a new run directory."""

import os
from collections.abc import Mapping

from pydantic import ValidationError

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.results.report.html import write_report
from fbeta_tuner.results.rule_update import save_with_rule
from fbeta_tuner.results.run import Run, open_run
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import require_summary
from fbeta_tuner.results.verdict import raise_if_unusable
from fbeta_tuner.tasks.objective import serialize_objective
from fbeta_tuner.utils.errors import InputError

type FloorArgument = float | Mapping[str, float] | Mapping[int, float] | None


def decide(
    run: str | os.PathLike[str],
    beta: float | None = None,
    output: str | os.PathLike[str] | None = None,
    code: str | os.PathLike[str] | None = None,
    *,
    min_recall: FloorArgument = None,
    min_precision: FloorArgument = None,
) -> Run:
    """Refit only the decision rule, on the validation predictions that the run has stored.

    No input is scored: the new file must have the verified weights, and its own rule layers are
    applied to the stored output of those weights. An argument that is None keeps the run's value.
    With a floor, the new model has only the networks that did not train on validation rows.

    Args:
        run: A run directory, or a `Run`. It is not modified.
        beta: The new beta, from 0 to infinity.
        output: A new or empty directory. It is required.
        code: The Python file that defines any custom layers.
        min_recall: The recall to reach with 90% confidence: one value for each scored class, or
            a mapping of class to value. An empty mapping removes the run's floor.
        min_precision: Likewise.

    Returns:
        The new run.

    Raises:
        InputError: An argument is invalid, `output` is not empty, `run` is not a finished run, or
            its validation set is too small for a floor.
        RunError: A floor cannot be met, the model is damaged, altered or unusable, or
            verification failed.
    """
    if output is None:
        raise InputError("--output: decide needs a directory for the new run.")
    arguments = {"beta": beta, "min_recall": min_recall, "min_precision": min_precision}
    changes = {key: value for key, value in arguments.items() if value is not None}
    if not changes:
        raise InputError("decide needs at least one of --beta, --min-recall and --min-precision.")
    source, target = RunDirectory(run), RunDirectory(output)
    objective = _update_objective(require_summary(source).objective, changes)
    summary = save_with_rule(source, target, objective, code)
    write_report(target.path)
    raise_if_unusable(summary, target.path)
    return open_run(target.path)


def _update_objective(objective: ObjectiveConfig, changes: Mapping[str, object]) -> ObjectiveConfig:
    """Return `objective` with `changes` and a decision rule, or raise InputError."""
    settings = serialize_objective(objective) | {"decision_rule": True}
    for key, value in changes.items():
        settings[key] = value
        if key != "beta" and isinstance(value, Mapping):
            settings[key] = {str(name): floor for name, floor in value.items()} or None
    try:
        return ObjectiveConfig.model_validate(settings)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        expected = "from 0 to inf" if key == "beta" else "above 0 and below 1"
        raise InputError(
            f"--{key.replace('_', '-')}: expected a number {expected}, got {changes[key]!r}."
        ) from None
