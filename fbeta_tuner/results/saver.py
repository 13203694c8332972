"""From a reloaded model's outputs to a verified run directory: for tune, decide and save_run."""

import importlib.metadata
import platform
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.data.source import TEST, VALIDATION
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.metrics.calibration import Calibrator
from fbeta_tuner.metrics.decision import DecisionRule
from fbeta_tuner.results import artifacts, checks
from fbeta_tuner.results.evaluation import build_summary, save_predictions
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import Provenance, Summary, save_summary
from fbeta_tuner.storage.sqlite import ArrayKey, SQLiteStorage
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import create_evaluator
from fbeta_tuner.utils.errors import InputError
from fbeta_tuner.utils.files import write_atomically

RECORDED_PACKAGES = (
    *("fbeta-tuner", "keras", "tensorflow", "jax", "torch"),
    *("optuna", "keras-tuner", "scikit-learn", "numpy"),
)


@dataclass(frozen=True)
class ReloadedModel:
    """Model files that are not yet in a run directory, and their outputs after reloading.

    Attributes:
        provenance: The summary's fields that do not depend on the rule.
        files: Temporary files, with the names that they will have in the run directory.
        subsets: The encoded labels and the scores: of best.keras for TEST, and of the held-out
            networks for VALIDATION. Cross-validation has no VALIDATION entry.
        test_groups: The group ids of the test rows, if any.
        test_probabilities: The input of the rule for the test rows, if there are any.
        held_out_test: In a refitted run, the held-out networks' test probabilities.
        discrepancies: What the checks of the caller have found.
    """

    provenance: Provenance
    files: Sequence[Path]
    subsets: Mapping[int, tuple[np.ndarray, np.ndarray]]
    test_groups: np.ndarray | None = None
    test_probabilities: np.ndarray | None = None
    held_out_test: np.ndarray | None = None
    discrepancies: Sequence[str] = ()


@dataclass(frozen=True)
class CheckedModel:
    """What `commit_model` writes. `summary.verified` is false if there are `discrepancies`."""

    summary: Summary
    files: Sequence[Path]
    predictions: Mapping[ArrayKey, Predictions]
    discrepancies: list[str]


def check_model(
    model: ReloadedModel,
    objective: ObjectiveConfig,
    rule: DecisionRule,
    validation: Predictions,
    test_evaluation_count: int,
    executor: LocalExecutor | None,
    calibrator: Calibrator | None = None,
) -> CheckedModel:
    """Score the outputs with `FBeta` and scikit-learn, and build the summary.

    Args:
        model: The reloaded files.
        objective: What `rule` was fitted for.
        rule: The rule in the files.
        validation: The held-out predictions that `rule` was fitted on.
        test_evaluation_count: How often the test set has been scored, including this time.
        executor: Runs the Keras metric. If it is None, this process does.
        calibrator: The one for `validation` and `rule`, if it has been fitted already.

    Raises:
        RunError: The outputs contain NaN or infinity.
    """
    provenance = model.provenance
    evaluator = create_evaluator(objective, provenance.classes, provenance.is_multilabel)
    scored = checks.score_subsets(executor, evaluator, model.subsets) if model.subsets else {}
    discrepancies = [*checks.find_metric_discrepancies(scored), *model.discrepancies]
    predictions, test = {ArrayKey.VALIDATION: validation}, scored.get(TEST)
    if test:
        probabilities = model.test_probabilities
        assert probabilities is not None
        predictions[ArrayKey.TEST] = Predictions(test.labels, probabilities, model.test_groups)
        if model.held_out_test is not None:
            predictions[ArrayKey.HELD_OUT_TEST] = replace(
                predictions[ArrayKey.TEST], probabilities=model.held_out_test
            )
    summary = build_summary(
        provenance,
        objective,
        rule,
        validation,
        test,
        test_predictions=predictions.get(ArrayKey.TEST),
        test_evaluation_count=test_evaluation_count,
        fitted_val_fbeta=scored[VALIDATION].fbeta if VALIDATION in scored else None,
        has_passed_checks=not discrepancies,
        calibrator=calibrator,
    )
    return CheckedModel(summary, model.files, predictions, discrepancies)


def commit_model(
    directory: RunDirectory, storage: SQLiteStorage, model: CheckedModel, **metadata: Any
) -> None:
    """Move the files into the locked run, and write its predictions, `metadata` and summary.

    An earlier model moves to previous/N. summary.json is written last, so a run that has one is
    consistent.
    """
    if directory.summary.exists() or directory.model.exists():
        artifacts.archive_result(directory)
    with storage.transaction():
        storage.update_metadata(**metadata)
        storage.save_arrays(ArrayKey.HELD_OUT_TEST, {})
        for key, predictions in model.predictions.items():
            save_predictions(storage, key, predictions)
    for source in model.files:
        with write_atomically(directory.path / source.name) as temporary:
            shutil.move(source, temporary)
    save_summary(directory, model.summary)


def check_empty_directory(directory: RunDirectory, argument_name: str) -> None:
    """Raise InputError, naming `argument_name`, unless the directory is new or empty."""
    path = directory.path
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{argument_name}: {path} is not empty. Name a new directory.")


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed `RECORDED_PACKAGES`."""
    versions = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions
